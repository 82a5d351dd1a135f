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
from prunecli.graph.flow import Flow, Hints, LayerCall, Op, Product, Recorder
from prunecli.graph.labels import FIXED, Axis, dim_of
from prunecli.graph.rules import LAYERS, MOVING, RULES, SELECTING, TRANSPARENT
from prunecli.models.adapters.huggingface import separate_experts
from prunecli.models.binding import tensors_of
from prunecli.models.devices import own_generators, seed_torch, without_tf32
from prunecli.models.inputs import Inputs, tensors_in
from prunecli.models.model import Model
from prunecli.models.resize import assigned
from prunecli.models.streaming import streaming
from prunecli.models.structure import first_input
from prunecli.usercode import blame

OUTPUT = "they are the model's output"


@dataclass(frozen=True)
class Trace:
    tensors: Mapping[str, torch.Tensor]  # a tied tensor once, under its first name
    recorder: Recorder
    calls: Sequence[LayerCall]  # in eval mode; the recorder also has those that only training makes
    products: Sequence[Product]  # likewise
    macs: int  # at the batch size that the user gave
    batch: int | None  # what it was traced at, if not that size
    output_shapes: list[torch.Size]
    steps_in_eval: int  # of the recorder's sequence
    unused: Sequence[str]  # parameters and buffers that no pass reached
    uncounted: Mapping[str, str]  # by weight, the operation on it that `macs` leaves out


def trace(model: Model, with_training: bool = True, hints: Hints | None = None) -> Trace:
    # Two samples show up code that mixes the batch into a reshape, and let BatchNorm train.
    can_double = with_training and model.examples is None and all(shape[0] == 1 for shape in model.shapes)
    # Some models fix their batch size, and some branch on values, which a shape-only pass gets wrong.
    for batch in (2, None) if can_double else (None,):
        with trying():
            return _trace(model, Recorder(True, hints), batch, with_training)
    shapes = [list(shape) for shape in model.shapes] if model.examples is None else "its examples"
    with blame(f"Running the model on {shapes} (see --input-shape, or model.example_inputs in the spec)"):
        return _trace(model, Recorder(False, hints), None, with_training)


def _trace(model: Model, recorder: Recorder, batch: int | None, with_training: bool) -> Trace:
    module, is_shape_only = model.module, recorder.is_shape_only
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
    products = [own._replace(macs=own.macs // (batch or 1)) for own in recorder.products]
    macs, steps = recorder.fixed_macs // (batch or 1) + sum(own.macs for own in products), len(recorder.sequence)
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
    return Trace(tensors, recorder, calls, products, macs, batch, shapes, steps, unused(), uncounted)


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
        recorder.residuals.called.clear()
        with ExitStack() as hooks:
            for path, layer in module.named_modules() if self.follow else ():
                enter = partial(self._enter, path)
                hooks.enter_context(layer.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
                hooks.enter_context(layer.register_forward_hook(self._leave, always_call=True))
            with inference(), separate_experts(module), self:
                result = inputs.run(module)
        for flow in map(recorder.flow, tensors_in(result)):
            recorder.ledger.pin(*flow.dims, *flow.layers, reason=OUTPUT)
        # What no operation reads has left torch, as with `.numpy()`, or is kept on the module.
        for flow in self.unread.values():
            recorder.ledger.pin(*flow.dims, reason=OUTPUT)
        return result

    def _enter(self, path: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
        recorder, first = self.recorder, first_input(args, kwargs)
        recorder.modules.append(path)
        recorder.residuals.enter(path, *((None, 0) if first is None else (first.shape, recorder.flow(first).born)))

    def _leave(self, layer: nn.Module, inputs: Any, output: Any) -> None:
        recorder = self.recorder
        path, flows = recorder.modules.pop(), [recorder.flow(tensor) for tensor in tensors_in(output)]
        recorder.outputs.setdefault(path, [flow.dims for flow in flows])
        recorder.residuals.leave(path, output, flows[0].born if flows else 0)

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
        sources, born = (self._sources(op), self._born(op)) if self.follow and op.outputs else ((), 0)
        for flow in inputs:
            self.unread.pop(id(flow), None)
        for index, tensor in enumerate(op.outputs):
            own = dims[index] if isinstance(dims, list) else dims
            own = own if len(own) == tensor.ndim else (FIXED,) * tensor.ndim
            layers = recorder.state_layers if index else ()
            recorder.remember(tensor, flow := Flow(tensor.shape, own, is_weight, sources, born, layers))
            if len(op.outputs) == 1 and not is_weight and not name.endswith("_like"):
                self.unread[id(flow)] = flow
        return result

    def _apply(self, rule: shape_rules.Rule, op: Op, tensors: Sequence[torch.Tensor]) -> Any:
        recorder = self.recorder
        recorder.op_name, recorder.state_layers = op.name, ()
        for flow in op.inputs if not shape_rules.picks_layer(op) else ():
            recorder.ledger.unify_all(flow.layers)  # a state that is used whole has the same units in every layer
        recorder.is_discrete |= op.name in SELECTING or op.name == "round"
        recorder.is_chain &= sum(not flow.is_weight for flow in op.inputs) < 2
        self.used.update(id(tensor) for tensor in tensors if id(tensor) in recorder.names)
        for tensor, flow in zip(tensors, op.inputs, strict=True):
            if role := recorder.handwritten.get(id(tensor)):
                recorder.give_role(flow.dims[0], role)
        return rule(recorder, op)

    def _born(self, op: Op) -> int:
        residuals, size = self.recorder.residuals, op.outputs[0].numel()
        residuals.step += 1
        carried = [flow.born for flow in op.inputs if not flow.is_weight and flow.shape.numel() == size]
        if op.name == "add":
            residuals.add(carried)
        return min(carried) if carried and not LAYERS.search(op.name) else residuals.step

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
