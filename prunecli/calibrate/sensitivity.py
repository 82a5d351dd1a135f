"""How much an error in each output channel of a layer moves the model's output y.

For a layer's output z that is |∂y/∂z|² / |y|², summed over positions. With random signs s, the squared gradient of
s·y / |y| has that as its mean (Hutchinson's estimator), so one backward pass serves all layers.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch

from prunecli.calibrate.forward.events import Use, Watcher, announcing
from prunecli.calibrate.forward.pair import ModelPair, read_values
from prunecli.calibrate.gradient.losses import floats_in
from prunecli.calibrate.samples import real_tokens
from prunecli.models.inputs import Inputs, tensors_in
from prunecli.models.structure import Removal, first_input


class Sensitivities(NamedTuple):
    layers: Mapping[tuple[str, float], torch.Tensor]  # by weight and where in it a layer starts, [outputs]
    modules: Mapping[str, float]  # by block or branch, the error from losing all that it adds to the stream


def sensitivities(
    pair: ModelPair, batches: Sequence[Inputs], names: Collection[str], removable: Mapping[str, Removal], seed: int
) -> Sensitivities:
    probe, generator = _Probe(pair, names), torch.Generator().manual_seed(seed)
    with ExitStack() as hooks:
        hooks.enter_context(announcing(pair.dense, pair.model.info))
        for path, removal in removable.items():
            hook = partial(probe.leave, path, removal.kind)
            hooks.enter_context(pair.dense.get_submodule(path).register_forward_hook(hook, with_kwargs=True))
        if pair.model.on_disk:
            hooks.enter_context(_rereading(pair))
        for inputs in batches:
            probe.real = real_tokens(inputs, pair.runner.device)
            with torch.enable_grad():
                with probe:
                    outputs = [output for output in floats_in(pair.runner(pair.dense, inputs)) if output.requires_grad]
                if outputs:
                    directions = [_direction(output.detach(), generator) for output in outputs]
                    torch.autograd.grad(outputs, probe.anchor, directions, allow_unused=True)
    layers = {place: squares.nan_to_num(0, 0, 0) for place, squares in probe.sums.items()}
    return Sensitivities(layers, probe.modules)


def _direction(output: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    signs = torch.randint(2, output.shape, generator=generator, dtype=torch.int8).to(output) * 2 - 1
    return signs.div(output.float().nan_to_num(0, 0, 0).norm().clamp_min(1e-30))


def _rereading(pair: ModelPair) -> torch.autograd.graph.saved_tensors_hooks:
    """The backward pass reads a block's weights from the disk again, so that the graph does not hold them all."""
    names = {id(pair.dense_tensors[name]): name for name in pair.model.absent}

    def pack(tensor: torch.Tensor) -> Any:
        name = names.get(id(tensor if tensor._base is None else tensor._base))
        return (name, tensor.shape, tensor.stride(), tensor.storage_offset()) if name else tensor.detach()

    def unpack(packed: Any) -> Any:
        if torch.is_tensor(packed):
            return packed
        return read_values(pair.model, packed[:1], {}, pair.runner, {})[packed[0]].as_strided(*packed[1:])

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


class _Probe(Watcher):
    def __init__(self, pair: ModelPair, wanted: Collection[str]) -> None:
        super().__init__(pair.dense, pair.follow)
        self.wanted = wanted
        self.anchor = torch.zeros((), device=pair.runner.device, requires_grad=True)  # for gradients to flow to
        self.real: torch.Tensor | None = None
        self.sums: dict[tuple[str, float], torch.Tensor] = {}
        self.modules: dict[str, float] = {}

    def tracked(self, use: Use, output: torch.Tensor) -> torch.Tensor:
        if use.name not in self.wanted:
            return output
        return self._hooked(output, partial(self._add, (use.name, use.start), 1 if use.convolution else -1))

    def leave(self, path: str, kind: str, module: Any, args: Any, kwargs: Any, output: Any) -> Any:
        x: Any = first_input(args, kwargs)
        y = next(tensors_in(output))
        axis = 1 if any(weight.ndim > 2 for weight in module.parameters()) and y.ndim > 3 else -1
        added = (y - x if kind == "block" else y).detach().float().movedim(axis, -1)
        is_padded = self.real is not None and self.real.shape == added.shape[:-1]
        squares = (added[self.real] if is_padded else added).flatten(0, -2).square().mean(0)

        def add(gradient: torch.Tensor) -> None:
            self.modules[path] = self.modules.get(path, 0) + float((_by_channel(gradient, axis) @ squares).nan_to_num())

        y = self._hooked(y, add)
        return (y, *output[1:]) if isinstance(output, tuple) else y

    def _hooked(self, tensor: torch.Tensor, hook: Callable[[torch.Tensor], None]) -> torch.Tensor:
        tensor = tensor + self.anchor
        if tensor.requires_grad:
            tensor.register_hook(hook)
        return tensor

    def _add(self, place: tuple[str, float], channel_axis: int, gradient: torch.Tensor) -> None:
        squares, earlier = _by_channel(gradient, channel_axis), self.sums.get(place)
        self.sums[place] = squares + earlier if earlier is not None and earlier.shape == squares.shape else squares


def _by_channel(gradient: torch.Tensor, axis: int) -> torch.Tensor:
    return gradient.movedim(axis, -1).float().square().reshape(-1, gradient.shape[axis]).sum(0)
