"""Following channels through a forward pass, operation by operation."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from prunecli.errors import trying
from prunecli.graph import shape_only, shape_rules
from prunecli.graph.flow import Flow, LayerCall, Op, Recorder
from prunecli.graph.labels import FIXED, Axis, dim_of
from prunecli.graph.rules import MOVING, RULES, SELECTING, TRANSPARENT
from prunecli.models.binding import tensors_of
from prunecli.models.devices import own_generators, seed_torch, without_tf32
from prunecli.models.inputs import Inputs, tensors_in
from prunecli.models.model import Model
from prunecli.models.resize import assigned
from prunecli.models.streaming import streaming
from prunecli.usercode import blame

OUTPUT = "they are the model's output"


@dataclass(frozen=True)
class Trace:
    tensors: Mapping[str, torch.Tensor]  # a tied tensor once, under its first name
    recorder: Recorder
    calls: Sequence[LayerCall]  # in eval mode; the recorder also has those that only training makes
    macs: int  # at the batch size that the user gave
    batch: int | None  # what it was traced at, if not that size
    output_shapes: list[torch.Size]
    steps_in_eval: int  # of the recorder's sequence
    unused: Sequence[str]  # parameters and buffers that no pass reached
    uncounted: Mapping[str, str]  # by weight, the operation on it that `macs` leaves out


def trace(model: Model, with_training: bool = True) -> Trace:
    # Two samples show up code that mixes the batch into a reshape, and let BatchNorm train.
    can_double = with_training and model.examples is None and all(shape[0] == 1 for shape in model.shapes)
    # Some models fix their batch size, and some branch on values, which a shape-only pass gets wrong.
    for batch in (2, None) if can_double else (None,):
        with trying():
            return _trace(model, True, batch, with_training)
    shapes = [list(shape) for shape in model.shapes] if model.examples is None else "its examples"
    with blame(f"Running the model on {shapes} (see --input-shape, or model.example_inputs in the spec)"):
        return _trace(model, False, None, with_training)


def _trace(model: Model, is_shape_only: bool, batch: int | None, with_training: bool) -> Trace:
    module, recorder = model.module, Recorder(is_shape_only)
    tensors: dict[str, torch.Tensor] = {}
    for name, tensor in tensors_of(module).items():
        if id(tensor) not in recorder.names:
            tensors[name], recorder.names[id(tensor)] = tensor, name
            sizes = enumerate(tensor.shape)
            dims = tuple(dim_of(recorder.ledger.fresh(n, Axis(name, i))) if n > 1 else FIXED for i, n in sizes)
            recorder.weights[id(tensor)] = Flow(tensor.shape, dims)
    handwritten = {path: norm.kind for path, norm in model.info.norms.items() if norm.is_handwritten}
    scales = {attrgetter(f"{path}.weight".lstrip("."))(module): kind for path, kind in handwritten.items()}
    recorder.handwritten.update({id(scale): kind for scale, kind in scales.items()})
    tracer = _Tracer(recorder)
    with assigned(module, {scale: torch.zeros_like(scale) for scale in scales if is_shape_only}), _with_stacks(model):
        result = tracer.run(module.eval(), model.inputs(batch))
    calls, shapes = list(recorder.calls), [tensor.shape for tensor in tensors_in(result)]
    macs, steps = recorder.fixed_macs // (batch or 1), len(recorder.sequence)
    for call in calls:
        call.macs //= batch or 1
        macs += call.macs
    uncounted = dict(recorder.uncounted)
    for inputs in model.all_inputs(batch)[1:] if with_training else ():
        with assigned(module, {}), _with_stacks(model):
            tracer.run(module.eval(), inputs)

    def unused() -> list[str]:
        stored = (name for name, tensor in tensors.items() if tensor.is_floating_point() and tensor.numel() > 1)
        return [name for name in stored if id(tensors[name]) not in tracer.used]

    if with_training and unused():  # an auxiliary head, say
        # If it needs targets to train, what stays unused is protected by its size.
        with trying(), assigned(module, {}), _with_stacks(model):
            tracer.run(module.train(), model.inputs(batch))
    return Trace(tensors, recorder, calls, macs, batch, shapes, steps, unused(), uncounted)


def _with_stacks(model: Model) -> AbstractContextManager[None]:
    """Stand-ins do for a trace, except in the kernels for stacked experts."""
    tensors = tensors_of(model.module) if model.on_disk else {}
    return streaming(model, {}) if any(tensors[key].ndim > 2 for key in model.absent) else nullcontext()


def run_shape_only(module: nn.Module, inputs: Inputs) -> Any:
    """A forward pass for its shapes and errors alone."""
    return _Tracer(Recorder(is_shape_only=True), follow=False).run(module, inputs)


@contextmanager
def inference() -> Iterator[None]:
    """No gradients, the same random numbers every time, true float32, and no fused kernel that hides a layer."""
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with own_generators(), without_tf32(), torch.inference_mode():
            seed_torch(0)
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)


@lru_cache(maxsize=4096)
def _signature(function: Any) -> tuple[str, tuple[str, ...], dict[str, Any], bool]:
    schema = function._schema
    name = schema.name.partition("::")[2]
    defaults = {a.name: a.default_value if a.has_default_value() else None for a in schema.arguments}
    return name.removesuffix("_"), tuple(defaults), defaults, torch.Tag.pointwise in function.tags


class EagerMode(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # shielding the mode from the compiler would import it, which takes a second


class _Tracer(EagerMode):
    """In inference mode this sees `linear` and `chunk` themselves, before they become lower operations."""

    def __init__(self, recorder: Recorder, follow: bool = True) -> None:
        super().__init__()
        self.recorder, self.follow = recorder, follow
        self.used: set[int] = set()
        self.unread: dict[int, Flow] = {}

    def run(self, module: nn.Module, inputs: Inputs) -> Any:
        recorder = self.recorder
        for tensor in tensors_in(inputs.values):
            recorder.remember(tensor, Flow(tensor.shape, (FIXED,) * tensor.ndim, is_weight=False))
        with ExitStack() as hooks:
            for path, layer in module.named_modules() if self.follow else ():
                hooks.enter_context(layer.register_forward_pre_hook(partial(self._enter, path), prepend=True))
                hooks.enter_context(layer.register_forward_hook(self._leave, always_call=True))
            with inference(), self:
                result = inputs.run(module)
        for tensor in tensors_in(result):
            recorder.ledger.pin(*recorder.flow(tensor).dims, reason=OUTPUT)
        # What no operation reads has left torch, as with `.numpy()`, or is kept on the module.
        for flow in self.unread.values():
            recorder.ledger.pin(*flow.dims, reason=OUTPUT)
        return result

    def _enter(self, path: str, *_: Any) -> None:
        self.recorder.modules.append(path)

    def _leave(self, layer: nn.Module, inputs: Any, output: Any) -> None:
        recorder = self.recorder
        recorder.outputs.setdefault(recorder.modules.pop(), [recorder.flow(t).dims for t in tensors_in(output)])

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        recorder, kwargs = self.recorder, kwargs or {}
        name, parameters, defaults, is_pointwise = _signature(func)
        rule = RULES.get(name) or (shape_rules.pointwise if is_pointwise else None)
        if rule is None:
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        arguments = defaults | dict(zip(parameters, args, strict=False)) | kwargs
        tensors = _tensors(arguments.values())
        inputs = [recorder.flow(tensor) for tensor in tensors]
        result = shape_only.output(recorder, func, name, arguments) if recorder.is_shape_only else None
        if result is None:
            result = func(*args, **kwargs)
        op = Op(name, arguments, inputs, _tensors([result]))
        dims = self._apply(rule or shape_rules.unknown, op, tensors) if self.follow and op.outputs else ()
        is_weight = all(flow.is_weight for flow in inputs)
        if rule is None and not is_weight and not MOVING.search(name):
            for flow in (flow for flow in inputs if flow.is_weight and len(flow.shape) > 1):
                if axis := next(filter(None, map(recorder.ledger.owner, flow.dims)), None):
                    recorder.uncounted[axis.tensor] = name
        sources = self._sources(op) if self.follow and op.outputs else ()
        for flow in inputs:
            self.unread.pop(id(flow), None)
        for tensor in op.outputs:
            own = dims if len(dims) == tensor.ndim else (FIXED,) * tensor.ndim
            recorder.remember(tensor, flow := Flow(tensor.shape, own, is_weight, sources))
            if len(op.outputs) == 1 and not is_weight and not name.endswith("_like"):
                self.unread[id(flow)] = flow
        return result

    def _apply(self, rule: shape_rules.Rule, op: Op, tensors: Sequence[torch.Tensor]) -> Any:
        recorder = self.recorder
        recorder.op_name = op.name
        recorder.is_discrete |= op.name in SELECTING or op.name == "round"
        recorder.is_chain &= sum(not flow.is_weight for flow in op.inputs) < 2
        self.used.update(id(tensor) for tensor in tensors if id(tensor) in recorder.names)
        for tensor, flow in zip(tensors, op.inputs, strict=True):
            if role := recorder.handwritten.get(id(tensor)):
                recorder.give_role(flow.dims[0], role)
        return rule(recorder, op)

    def _sources(self, op: Op) -> tuple[tuple[LayerCall, int], ...]:
        if op.name == "convolution" or (op.name == "linear" and op.outputs[0].ndim == 2):
            return tuple((call, 0) for call in self.recorder.calls[-1:] if op.inputs[1].is_weight)
        if op.name in TRANSPARENT:
            return op.inputs[0].sources
        if op.name == "add" and op.arguments.get("alpha") == 1:
            same_size = (flow for flow in op.inputs if flow.shape[:2] == op.outputs[0].shape[:2])
            return tuple(source for flow in same_size for source in flow.sources)[:1000]
        sources, start = [], 0
        for flow in op.inputs if op.name == "cat" and op.arguments["dim"] == 1 else ():
            sources += [(call, start + offset) for call, offset in flow.sources]
            start += flow.shape[1] if len(flow.shape) > 1 else 0
        return tuple(sources[:1000])


def _tensors(values: Any) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += [item for item in value if isinstance(item, torch.Tensor)]
    return found
