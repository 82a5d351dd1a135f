# Slim, then mask to 2:4, both repaired from unlabelled samples; then pack the result and check it.
#   prunecli finetune -c configs/calibration.yaml --from-scratch -o net.pt
#   prunecli slim -c configs/calibration.yaml net.pt
#   prunecli sparsify -c configs/calibration.yaml net.slim.pt
#   prunecli export -c configs/calibration.yaml net.slim.sparse.pt --pack
#   prunecli report -c configs/calibration.yaml net.slim.sparse.packed.safetensors --baseline net.pt --html report.html
model:
  ref: signals.py:SignalNet
  input_shape: [1, 1, 60]
data:
  train: signals.py:train_set
  calibration: signals.py:train_set
  val: signals.py:val_set
finetune:
  epochs: 2
slim:
  macs: 0.6
report:
  check: 2:4
  max_drop: 2
