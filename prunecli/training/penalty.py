"""The L1 penalty on BatchNorm scales that prepares a network for slimming."""

from collections.abc import Mapping, Sequence

import torch
from torch import nn

from prunecli.errors import InputError
from prunecli.reporting.checks import gain
from prunecli.results import Scales
from prunecli.training.parallel import local, whole

# How far `auto` would move a scale over the run if nothing held it, in units of the mean scale.
_AUTO_PULL = 4.5
_PULL_ON_THE_STRONG = 0.25
_SMOOTHING = 10  # steps, over which the loss is averaged
_TOLERATED = 0.2  # the rise in the loss at which the pull has faded to nothing
_HARM = 0.05  # of the input's score
PROBED_SAMPLES = 256
Restraint = tuple[float, float, float]  # the smoothed loss, its lowest value so far, and a step's mean deviation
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


def restrained(state: Restraint, loss: float, step: int, steps: int) -> tuple[Restraint, float]:
    """The new state, and the share of the full pull for this step: 1 while the task's loss is at its lowest, and
    0 once it has risen by more than is tolerated. That tolerance ends at the noise, so the run ends recovered."""
    mean, lowest, noise = state if step else (loss, loss, 0.0)
    rate = 1 / min(step + 1, _SMOOTHING)
    mean, noise = mean + rate * (loss - mean), noise + rate * (abs(loss - mean) - noise)
    lowest = mean if step < _SMOOTHING else min(lowest, mean)
    tolerated = _TOLERATED * abs(lowest) * (1 - step / steps) + noise
    return (mean, lowest, noise), min(max(1 - (mean - lowest) / (tolerated or 1), 0.0), 1.0)


def is_harmed(metrics: Mapping[str, float], given: Mapping[str, float]) -> bool:
    """An error may be next to 0, so one that doubles is still let through."""
    drop, size = -gain(metrics, given), abs(next(iter(given.values())))
    is_error = gain(given, dict.fromkeys(given, 0.0)) < 0
    return not drop <= size * (1 if is_error else _HARM)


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
