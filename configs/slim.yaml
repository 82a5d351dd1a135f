# Keep the 70% of a network's BatchNorm channels that have the largest scales.
#   prunecli slim -c configs/slim.yaml signals.pt
#   prunecli report -c configs/slim.yaml signals.slim.pt
model:
  ref: signals.py:SignalNet
  args: {classes: 2}
  input_shape: [1, 1, 60]
slim:
  keep: 0.7
