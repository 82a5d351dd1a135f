# A task that needs its own loss and metric: slim a torchvision detector and train it again.
#   prunecli finetune -c configs/detection.yaml --from-scratch -o detector.pt
#   prunecli slim -c configs/detection.yaml detector.pt
#   prunecli finetune -c configs/detection.yaml detector.slim.pt
model:
  ref: torchvision:ssdlite320_mobilenet_v3_large
  args: {num_classes: 2}
data:
  train: detection.py:boxes
  val: detection.py:boxes
  metric: detection.py:top_box_iou
  batch_size: 2
slim:
  macs: 0.7
finetune:
  loss: detection.py:loss
  steps: 2  # enough to show the wiring; real work takes epochs
