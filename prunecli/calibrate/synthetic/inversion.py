"""Moving drawn samples towards the training data, by gradient steps on them (DeepInversion: Yin et al. 2020).

The loss is Σ over BatchNorms of √mean(shift² + spread²), as in `training/familiarity.py`, plus the cross-entropy to a
class for each sample. The change is a sum of maps at several scales, so a few steps make structure and not noise.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from prunecli.training.batches import named_outputs

Statistics = Mapping[nn.Module, tuple[torch.Tensor, torch.Tensor]]
Tensors = Sequence[torch.Tensor]  # one for each of the model's inputs
_RATE = 0.012
_CLASS_WEIGHT = 0.005  # any more, and the steps serve the class and leave the statistics behind
_COLOURS, _HUE = ((1, 1.2, -0.7), (1, 0, 1.4), (1, -1.2, -0.7)), 0.2
_JITTER = 1 / 16  # of a side
_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}


class _Enough(Exception):
    """Ends a forward pass early."""


@dataclass(frozen=True)
class Inversion:
    run: Callable[[Tensors], Any]  # the dense model
    statistics: Statistics
    has_classes: bool

    def loss(self, inputs: Tensors, classes: torch.Tensor | None) -> torch.Tensor:
        """`classes` run from 0 to 1 over the model's outputs. Without them, only the first BatchNorm counts."""
        distances, output = [], None

        def measure(layer: Any, given: tuple[torch.Tensor, ...]) -> None:
            (mean, variance), own = (t.to(given[0].device) for t in self.statistics[layer]), _Moments.apply(given[0])
            shift = (own[0] - mean).square() / (variance.clamp_min(0) + layer.eps)
            spread = ((own[1] + layer.eps) / (variance.clamp_min(0) + layer.eps)).log() / 2
            if (is_alive := variance > 10 * layer.eps).any():
                distances.append(((shift + spread.square())[is_alive].mean() + 1e-8).sqrt())
            if classes is None and distances:
                raise _Enough

        with ExitStack() as hooks, suppress(_Enough):
            for layer in self.statistics:
                hooks.enter_context(layer.register_forward_pre_hook(measure))
            output = self.run(inputs)
        loss = torch.stack(distances).mean() if distances else torch.zeros(())
        outputs = named_outputs(output) if self.has_classes and output is not None else {}
        scores = outputs.get("logits", next(iter(outputs.values()), None))
        if classes is None or scores is None or scores.ndim != 2 or scores.shape[1] < 2:
            return loss
        scores = scores.float().clamp_min(1e-20).log() if scores.min() >= 0 else scores.float()
        return loss + _CLASS_WEIGHT * F.cross_entropy(scores, (classes * scores.shape[1]).long().to(scores.device))

    def scale(self, samples: Tensors, steps: int = 150) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """For inputs whose units nothing records: each channel's offset and gain that suit the first BatchNorm."""
        shapes = [(2, own.shape[1], *[1] * (own.ndim - 2)) for own in samples]
        free = [torch.zeros(shape, device=samples[0].device, requires_grad=True) for shape in shapes]
        common = torch.zeros((), device=samples[0].device, requires_grad=True)

        def scales() -> list[tuple[torch.Tensor, torch.Tensor]]:
            return [((own[0] - 0.5) * (gain := (common + own[1]).exp()), gain) for own in free]

        optimizer = torch.optim.Adam([{"params": free, "lr": 0.05}, {"params": [common], "lr": 0.2}], betas=(0.5, 0.9))
        _descend(
            optimizer, steps, lambda: self.loss([a + b * x for x, (a, b) in zip(samples, scales(), strict=True)], None)
        )
        return [(offset.detach(), gain.detach()) for offset, gain in scales()]

    def refined(
        self,
        samples: Tensors,
        convert: Callable[[Tensors], Tensors],
        classes: torch.Tensor,
        steps: int,
        generator: np.random.Generator,
        advance: Callable[[], None],
    ) -> Tensors:
        """`samples` are in the drawing's units, and `convert` gives the model's."""
        pyramids = [[own.new_zeros(shape, requires_grad=True) for shape in _levels(own.shape)] for own in samples]

        def current() -> Tensors:
            return convert([own + _collapsed(levels) for own, levels in zip(samples, pyramids, strict=True)])

        def loss() -> torch.Tensor:
            advance()
            return self.loss(list(map(partial(_jittered, generator.uniform(-1, 1, 3)), current())), classes)

        _descend(
            torch.optim.Adam([own for levels in pyramids for own in levels], _RATE, (0.5, 0.9), 1e-12), steps, loss
        )
        return current()


def _descend(optimizer: torch.optim.Optimizer, steps: int, loss: Callable[[], torch.Tensor]) -> None:
    rates = [(group, group["lr"]) for group in optimizer.param_groups]
    for step in range(steps):
        with torch.enable_grad():
            value = loss()
        if not (value.requires_grad and value.isfinite()):
            return
        value.backward()
        for group, rate in rates:
            group["lr"] = rate * min(2 * (1 - step / steps), 1)
            for tensor in (tensor for tensor in group["params"] if tensor.grad is not None):
                tensor.grad.nan_to_num_(0, 0, 0)
        optimizer.step()
        optimizer.zero_grad()


def _levels(shape: torch.Size) -> list[tuple[int, ...]]:
    """Coarsest first, each with half the sides of the next."""
    count = max(max(shape[2:], default=1).bit_length() - 3, 1) if len(shape) <= 5 else 1
    return [(*shape[:2], *(max(side >> level, 1) for side in shape[2:])) for level in reversed(range(count))]


def _collapsed(levels: Tensors) -> torch.Tensor:
    total = levels[0]
    for level in levels[1:]:
        total = F.interpolate(total, level.shape[2:], mode=_MODES[level.ndim - 2]) + level
    if total.ndim == 4 and total.shape[1] == 3:  # brightness, and two hues that change less
        total = F.conv2d(total, (torch.tensor(_COLOURS) * torch.tensor([1, _HUE, _HUE])).to(total)[..., None, None])
    return total


def _jittered(shares: Any, x: torch.Tensor) -> torch.Tensor:
    """What survives a shift is a pattern, and not an adversarial accident."""
    axes = list(range(2, min(x.ndim, 5)))
    return (
        x.roll([round(share * _JITTER * x.shape[axis]) for axis, share in zip(axes, shares, strict=False)], axes)
        if axes
        else x
    )


class _Moments(torch.autograd.Function):
    """Each channel's mean and variance. Autograd's own way back takes several passes over the map, and this one."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        mean, variance = (
            torch.batch_norm_update_stats(x.float(), None, None, 0.0)
            if x.is_cpu
            else torch.var_mean(x.float(), [0, *range(2, x.ndim)], correction=0)[::-1]
        )
        context.save_for_backward(x, mean)
        return mean, variance

    @staticmethod
    def backward(context: Any, to_mean: torch.Tensor, to_variance: torch.Tensor) -> torch.Tensor:
        x, mean = context.saved_tensors
        count, along = x.numel() // len(mean), (-1, *[1] * (x.ndim - 2))
        slope = 2 * to_variance / count
        return torch.addcmul((to_mean / count - slope * mean).view(along).to(x.dtype), x, slope.view(along).to(x.dtype))
