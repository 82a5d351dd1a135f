"""How much an error in each output channel of a layer moves the model's output y.

For a layer's output z that is |∂y/∂z|² / |y|², summed over positions. With random signs s, the squared gradient of
s·y / |y| has that as its mean (Hutchinson's estimator), so one backward pass serves all layers.
"""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from prunecli.calibrate.forward.events import Watcher
from prunecli.calibrate.forward.runner import Runner
from prunecli.calibrate.gradient.losses import floats_in
from prunecli.models.inputs import Inputs


def sensitivities(
    module: nn.Module, runner: Runner, batches: Sequence[Inputs], names: Collection[str], seed: int
) -> dict[str, torch.Tensor]:
    """By weight, [outputs]."""
    probe, generator = _Probe(module, names, runner.device), torch.Generator().manual_seed(seed)
    for inputs in batches:
        with torch.enable_grad():
            with probe:
                outputs = [output for output in floats_in(runner(module, inputs)) if output.requires_grad]
            signs = [torch.randint(2, o.shape, generator=generator, dtype=torch.int8).to(o) * 2 - 1 for o in outputs]
            scaled = [
                sign / output.detach().float().nan_to_num(0, 0, 0).norm().clamp_min(1e-30)
                for sign, output in zip(signs, outputs, strict=True)
            ]
            if outputs:
                torch.autograd.grad(outputs, probe.anchor, scaled, allow_unused=True)
    return {name: squares.nan_to_num(0, 0, 0) for name, squares in probe.sums.items()}


class _Probe(Watcher):
    def __init__(self, module: nn.Module, wanted: Collection[str], device: torch.device) -> None:
        super().__init__(module, lambda event: None)
        self.wanted = wanted
        self.anchor = torch.zeros((), device=device, requires_grad=True)  # for gradients to flow to
        self.sums: dict[str, torch.Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        if not (self.latest and self.latest[0] == id(result) and self.latest[1] in self.wanted):
            return result
        tracked = result + self.anchor
        if tracked.requires_grad:
            tracked.register_hook(partial(self._add, self.latest[1], 1 if func.__name__.startswith("conv") else -1))
        return tracked

    def _add(self, name: str, channel_axis: int, gradient: torch.Tensor) -> None:
        squares = gradient.movedim(channel_axis, -1).float().square().reshape(-1, gradient.shape[channel_axis]).sum(0)
        earlier = self.sums.get(name)
        self.sums[name] = squares + earlier if earlier is not None and earlier.shape == squares.shape else squares
