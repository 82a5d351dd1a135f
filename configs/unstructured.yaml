# Keep the largest 30% of all Linear and convolution weights, under one threshold.
#   prunecli sparsify model.pt -c configs/unstructured.yaml
#   prunecli report model.sparse.pt -c configs/unstructured.yaml
sparsify:
  pattern: unstructured
  density: 0.3
  scope: global
report:
  max_density: 0.3
