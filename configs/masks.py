"""A mask function takes one weight as a torch tensor and returns True where it stays."""

import torch


def strongest_kernels(weight: torch.Tensor) -> torch.Tensor:
    """Keep whole kernels: those of each output whose magnitude is above that output's median."""
    strength = weight.float().abs().reshape(*weight.shape[:2], -1).sum(2)
    keep = strength > strength.median(dim=1, keepdim=True).values
    return keep.reshape(*keep.shape, *[1] * (weight.ndim - 2)).expand_as(weight)
