"""How much an error in each output of a layer moves the model's output."""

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
    """By weight, the squared change of the model's output for a unit of squared error in each output channel.

    The gradient of a random projection of the output has that as its expected square.
    """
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
    return {
        name: (squares * (together.sum() / apart.sum()).nan_to_num(1.0)).nan_to_num(0, 0, 0)
        for name, (squares, together, apart) in probe.sums.items()
    }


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
            tracked.register_hook(partial(self._add, self.latest[1], result.detach(), func.__name__.startswith("conv")))
        return tracked

    def _add(self, name: str, output: torch.Tensor, is_convolution: bool, gradient: torch.Tensor) -> None:
        """An error that is alike all over a sample adds up before it is squared. The output shows by how much."""
        output, gradient = (
            torch.atleast_2d(t).movedim(1 if is_convolution else -1, -1).float() for t in (output, gradient)
        )
        output, gradient = (t.reshape(len(t), -1, t.shape[-1]) for t in (output, gradient))
        effects = (output - output.mean((0, 1))).mul_(gradient)
        sums = [gradient.square().sum((0, 1)), effects.sum(1).square().sum(0), effects.square_().sum((0, 1))]
        earlier = self.sums.get(name)
        is_alike = earlier is not None and earlier.shape[1] == len(sums[0])
        self.sums[name] = torch.stack(sums) + (earlier if is_alike and earlier is not None else 0)
