"""The L1 penalty on BatchNorm scales that prepares a network for slimming."""

from collections.abc import Sequence

import torch
from torch import nn

from prunecli.errors import InputError
from prunecli.results import Scales
from prunecli.training.parallel import local, whole

# How far `auto` would move a scale over the run if nothing held it, in units of the mean scale.
_AUTO_PULL = 4.5
_PULL_ON_THE_STRONG = 0.25
_FREE_BELOW = 0.01  # of the layer's largest scale
_EDGES = (0.001, 0.01, 0.1, 0.3, 1.0)


def bn_scales(model: nn.Module) -> dict[str, nn.Parameter]:
    """Of 1-D, 2-D, 3-D and synchronised BatchNorm layers."""
    norms = {path: layer for path, layer in model.named_modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)}
    return {f"{path}.weight".lstrip("."): layer.weight for path, layer in norms.items() if layer.weight is not None}


def bn_penalty(model: nn.Module, strength: float) -> torch.Tensor:
    """`strength` times the sum of all BatchNorm scales' magnitudes, to add to the loss.

    Its gradient is `strength * sign(scale)`. As part of the loss, it is scaled and accumulated with it.
    """
    scales = require_scales(model)
    return strength * torch.stack([scale.float().abs().sum() for scale in scales]).sum()


def require_scales(model: nn.Module) -> list[nn.Parameter]:
    scales = [scale for scale in bn_scales(model).values() if scale.requires_grad]
    if not scales:
        raise InputError("The model has no BatchNorm scales to penalise, or they are frozen. Leave the penalty out.")
    return scales


@torch.no_grad()
def add_penalty(scales: Sequence[nn.Parameter], strength: float, separates: bool) -> None:
    """Once a step, after the gradients are accumulated and unscaled.

    A ReLU network can shrink a whole layer at no cost, so an even pull may shrink it without separating it,
    or a strong one wipe it out. `separates` goes easy on the scales above their layer's mean.
    """
    for scale in scales:
        if scale.grad is not None:
            pull = local(scale).sign()
            if separates:
                pull *= torch.where(local(scale).abs() > whole(scale).abs().mean(), _PULL_ON_THE_STRONG, 1.0)
            local(scale.grad).add_(pull, alpha=strength)


def auto_strength(scales: Sequence[nn.Parameter], travel: float) -> float:
    """`travel` is how far a constant gradient of 1 moves a scale over the run."""
    mean = float(torch.cat([scale.detach().abs().flatten() for scale in scales]).mean())
    return _AUTO_PULL * (mean or 1.0) / travel


def describe_scales(scales: Sequence[torch.Tensor], strength: float) -> Scales:
    magnitudes = [scale.detach().float().abs().flatten().cpu() for scale in scales]
    everything = torch.cat(magnitudes)
    counts = torch.bincount(torch.bucketize(everything, torch.tensor(_EDGES), right=True), minlength=len(_EDGES) + 1)
    free = sum(int((layer < _FREE_BELOW * layer.max()).sum()) for layer in magnitudes)
    return Scales(strength, _EDGES, tuple(counts.tolist()), free / len(everything))
