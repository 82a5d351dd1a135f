# The same network with no code: the built-in chain takes the checkpoint's tensors in order.
#   prunecli slim -c configs/chain.yaml signals.pt
model:
  ref: cfg
  args:
    cfg: [6, A, 16, A]
    pool_kernel: 3
    pool_stride: 1
    head: [512, 256, 128, 2]
  input_shape: [1, 1, 60]
slim:
  cfg: [4, A, 11, A]
