"""How much an error in a layer's output z moves the model's output y.

For an error e that is (∂y/∂z · e)². With random signs s, the gradient g of s·y gives (g · e)² that mean (Hutchinson's
estimator), so one backward pass serves all layers. y is scaled to unit length, or for a transformer's logits by the
root of their Fisher information, which makes the error a KL divergence.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch

from prunecli.calibrate.agreement import Prediction
from prunecli.calibrate.forward.events import Use, Watcher, announcing
from prunecli.calibrate.forward.pair import ModelPair, read_values
from prunecli.calibrate.forward.spill import Spill
from prunecli.calibrate.gradient.losses import floats_in
from prunecli.calibrate.samples import size_of
from prunecli.models.inputs import Inputs, tensors_in
from prunecli.models.structure import Removal, first_input

PHRASE = 32  # tokens of a long text that count as one sample
_TEMPERATURE = 2.0  # at 1, a classifier's few uncertain samples would be all that counts


class Sensitivities(NamedTuple):
    layers: Mapping[tuple[str, float], torch.Tensor]  # by weight and where in it a layer starts, Σg² [outputs]
    gradients: Mapping[str, Sequence[torch.Tensor]]  # g itself for each batch, with its channels last
    modules: Mapping[str, float]  # by block or branch, the error from losing what it adds to the stream


def sensitivities(
    pair: ModelPair,
    batches: Sequence[Inputs],
    names: Collection[str],
    removable: Mapping[str, Removal],
    prediction: Prediction,
    seed: int,
    spill: Spill | None = None,
) -> Sensitivities:
    """A convolution's g is as large as its output, and is kept only if there is a `spill` to take it."""
    probe, generator = _Probe(pair, names, spill), torch.Generator().manual_seed(seed)
    with ExitStack() as hooks:
        hooks.enter_context(announcing(pair.dense, pair.model.info))
        for path, removal in removable.items():
            hook = partial(probe.leave, path, removal.kind)
            hooks.enter_context(pair.dense.get_submodule(path).register_forward_hook(hook, with_kwargs=True))
        if pair.model.on_disk:
            hooks.enter_context(_rereading(pair))
        for inputs in batches:
            probe.samples, real = (
                size_of(inputs),
                inputs.kwargs.get("decoder_attention_mask", inputs.kwargs.get("attention_mask")),
            )
            with torch.enable_grad(), probe:
                outputs = [output for output in floats_in(pair.runner(pair.dense, inputs)) if output.requires_grad]
            outputs = outputs[:1] if prediction else outputs
            directions = [_direction(output.detach(), real, prediction, generator) for output in outputs]
            if outputs:
                torch.autograd.grad(outputs, probe.anchor, directions, allow_unused=True)
    layers = {place: squares.nan_to_num(0, 0, 0) for place, squares in probe.sums.items()}
    return Sensitivities(layers, probe.gradients, probe.modules)


def _direction(y: torch.Tensor, real: torch.Tensor | None, prediction: Prediction, generator: Any) -> torch.Tensor:
    signs = torch.randint(2, y.shape, generator=generator, dtype=torch.int8).to(y.device).float().mul_(2).sub_(1)
    if real is not None and real.shape == y.shape[:-1]:
        signs *= real.to(y.device)[..., None]
    if prediction and y.ndim in (2, 3) and y.shape[-1] > 1:
        chances = (y.float() / (_TEMPERATURE if prediction == "class" else 1)).softmax(-1)
        signs *= chances.sqrt()
        return signs.addcmul_(chances, signs.sum(-1, keepdim=True), value=-1)
    return signs.div_((signs * y).nan_to_num(0, 0, 0).norm().clamp_min(1e-30))


def first_order_error(gradient: torch.Tensor, error: torch.Tensor, samples: int, is_long_text: bool) -> float:
    """Σ (g · e)² over the samples. Each one's positions are summed first, since their errors tend the same way."""
    dots = torch.linalg.vecdot(gradient.float(), error.float())
    dots = dots.movedim(1, 0) if dots.ndim == 2 and len(dots) != samples == dots.shape[1] else dots  # time first
    dots = dots.reshape(samples if dots.numel() % samples == 0 else 1, -1)
    parts = dots.split(PHRASE, 1) if is_long_text else [dots]
    return float(sum(part.sum(1).square().nansum() for part in parts))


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
    def __init__(self, pair: ModelPair, wanted: Collection[str], spill: Spill | None) -> None:
        super().__init__(pair.dense, pair.follow)
        self.wanted, self.is_long_text = wanted, pair.model.info.task == "language"
        self.anchor = torch.zeros((), device=pair.runner.device, requires_grad=True)  # for gradients to flow to
        self.samples, self.spill = 1, spill
        self.sums: dict[tuple[str, float], torch.Tensor] = {}
        self.gradients: dict[str, list[torch.Tensor]] = {}
        self.modules: dict[str, float] = {}

    def tracked(self, use: Use, output: torch.Tensor) -> torch.Tensor:
        if use.name not in self.wanted:
            return output
        is_kept = bool(self.spill) if use.convolution else output.shape[:-1] == use.x.shape[:-1]
        add = partial(self._add, use.name, use.start, 1 if use.convolution else -1, is_kept and not use.is_routed)
        return self._hooked(output, add)

    def leave(self, path: str, kind: str, module: Any, args: Any, kwargs: Any, output: Any) -> Any:
        x: Any = first_input(args, kwargs)
        y = next(tensors_in(output))
        added = (y - x if kind == "block" else y).detach()

        def add(gradient: torch.Tensor) -> None:
            error = first_order_error(gradient, added, self.samples, self.is_long_text)
            self.modules[path] = self.modules.get(path, 0) + error

        y = self._hooked(y, add)
        return (y, *output[1:]) if isinstance(output, tuple) else y

    def _hooked(self, tensor: torch.Tensor, hook: Callable[[torch.Tensor], None]) -> torch.Tensor:
        tensor = tensor + self.anchor
        if tensor.requires_grad:
            tensor.register_hook(hook)
        return tensor

    def _add(self, name: str, start: float, channel_axis: int, is_kept: bool, gradient: torch.Tensor) -> None:
        squares = gradient.movedim(channel_axis, -1).float().square().reshape(-1, gradient.shape[channel_axis]).sum(0)
        earlier = self.sums.get((name, start))
        self.sums[name, start] = (
            squares + earlier if earlier is not None and earlier.shape == squares.shape else squares
        )
        if is_kept:
            own = gradient.movedim(channel_axis, -1).to(
                torch.bfloat16, memory_format=torch.contiguous_format, copy=True
            )
            if self.spill and own.is_cpu and channel_axis == 1:
                self.spill.move([own])
            self.gradients.setdefault(name, []).append(own)
