"""A loss, a metric and data for a torchvision detector. The images are generated: a bright box on noise."""

import torch
from torchvision.ops import box_iou


def loss(model, batch):
    """In train mode a torchvision detector returns a dict of losses, which prunecli adds up."""
    images, targets = batch
    return model(images, targets)


def top_box_iou(model, batch):
    """The overlap of each image's most confident box with the true one. Batches are averaged."""
    images, targets = batch
    overlaps = [
        box_iou(found["boxes"][:1], target["boxes"]).sum() for found, target in zip(model(images), targets, strict=True)
    ]
    return sum(overlaps) / len(overlaps)


def boxes():
    """Any object with `__len__` and `__getitem__` serves as a Dataset."""
    samples = []
    for left, top in torch.randint(32, (8, 2)).tolist():
        image = torch.rand(3, 64, 64) / 4
        image[:, top : top + 32, left : left + 32] = 1
        box = torch.tensor([[left, top, left + 32, top + 32]]).float()
        samples.append((image, {"boxes": box, "labels": torch.tensor([1])}))
    return samples
