# The whole ASP recipe: mask to 2:4, retrain with the masks held, and check the pattern and the accuracy.
#   prunecli finetune -c configs/retrain.yaml --from-scratch -o net.pt
#   prunecli sparsify -c configs/retrain.yaml net.pt
#   prunecli finetune -c configs/retrain.yaml net.sparse.pt --teacher net.pt
#   prunecli report -c configs/retrain.yaml net.sparse.tuned.pt --baseline net.pt
model:
  ref: signals.py:SignalNet
  input_shape: [1, 1, 60]
data:
  train: signals.py:train_set
  val: signals.py:val_set
sparsify:
  pattern: m4n2_1d
finetune:
  epochs: 2
report:
  check: m4n2_1d
  max_drop: 1.5
