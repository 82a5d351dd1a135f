# 2:4 as Apex ASP applies it, keeping the removed values, and the check for CI.
#   prunecli sparsify model.pt -c configs/asp.yaml
#   prunecli report model.sparse.pt -c configs/asp.yaml
sparsify:
  pattern: m4n2_1d
  keep_removed: true
report:
  check: m4n2_1d
  max_density: 0.5
