# The whole slimming recipe, offline: train with the penalty, keep 70% of the channels, recover, check.
#   prunecli finetune -c configs/tutorial.yaml --from-scratch --bn-l1 auto --epochs 4 -o net.pt
#   prunecli slim -c configs/tutorial.yaml net.pt
#   prunecli finetune -c configs/tutorial.yaml net.slim.pt
#   prunecli report -c configs/tutorial.yaml net.slim.tuned.pt --baseline net.pt
model:
  ref: signals.py:SignalNet  # your own class, or a function that returns the module
  args: {classes: 2}
  input_shape: [1, 1, 60]
data:
  train: signals.py:train_set  # your own Dataset or DataLoader, an image folder, .npz or text
  val: signals.py:val_set
slim:
  keep: 0.7
finetune:
  epochs: 2
report:
  max_drop: 1.5
