# A ResNet with its own pattern for each stage. The first stage and the classifier stay dense.
#   prunecli sparsify resnet.pt -c configs/per-layer.yaml
#   prunecli report resnet.sparse.pt -c configs/per-layer.yaml
sparsify:
  pattern: 2:4
  exclude: [layer1, fc]
  patterns:
    layer3: m4n2_2d_best
    layer4: 1:4
    "*.downsample": masks.py:strongest_kernels  # a later entry wins
report:
  max_density: 0.4
