"""What a model's BatchNorms remember of the data that it was trained on."""

from typing import Any

import torch
from torch import nn

from prunecli.models.model import Model

_FEWEST_UPDATES = 10


def trained_statistics(model: Model) -> dict[nn.Module, tuple[torch.Tensor, torch.Tensor]]:
    """By BatchNorm, the mean and variance of its input in training, for those that have seen enough of it."""
    statistics: dict[nn.Module, tuple[torch.Tensor, torch.Tensor]] = {}
    norms: Any = (pair for pair in model.module.named_modules() if isinstance(pair[1], nn.modules.batchnorm._BatchNorm))
    for path, layer in (pair for pair in norms if pair[1].running_var is not None):
        mean, variance = (tensor.detach().float().cpu() for tensor in (layer.running_mean, layer.running_var))
        is_counted = f"{path}.num_batches_tracked".lstrip(".") in model.copies[0].keys  # not so in old checkpoints
        updates = int(layer.num_batches_tracked) if is_counted else 1 << 20
        # A running average still holds this share of the 0 and 1 that it started from.
        start = (1 - layer.momentum) ** updates if layer.momentum is not None else 0.0
        if updates >= _FEWEST_UPDATES and start < 0.5 and (variance != 1).any():
            statistics[layer] = mean / (1 - start), (variance - start) / (1 - start)
    return statistics
