"""Running a model to verify a rewrite: in full precision, sampling every layer, with some channels silenced."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from prunecli.graph.groups import Graph
from prunecli.graph.labels import Axis, labels_in
from prunecli.graph.reindex import Indices, reindex
from prunecli.graph.trace import EagerMode, inference
from prunecli.models.adapters.huggingface import separate_experts
from prunecli.models.inputs import map_tensors, tensors_in
from prunecli.models.model import Model
from prunecli.models.resize import assigned

Values = dict[torch.Tensor, torch.Tensor]
_HALF = (torch.float16, torch.bfloat16)


class Run(NamedTuple):
    outputs: list[torch.Tensor]
    samples: list[tuple[Axis, torch.Tensor]]  # of each layer's output, channels last
    shapes: list[torch.Size]  # of the outputs for the traced input


def probe(model: Model, graph: Graph, values: Values, silenced: Indices | None = None) -> Run:
    """With `silenced`, each layer reads zeros for the channels that those indices leave out, no norm counts them, and
    no router picks an expert that they leave out."""
    recorder, samples = graph.trace.recorder, []
    layers = _plain_layers(model, graph)
    values, absent = dict(values), model.absent

    def sample(axis: Axis, layer: nn.Module, inputs: Any, output: torch.Tensor) -> None:
        if output.numel():
            positions = output.movedim(-1 - _spatial_rank(layer), -1).unsqueeze(0)
            picks = tuple(torch.linspace(0, n - 1, 5).long() for n in positions.shape[:-1])
            samples.append((axis, positions[picks].cpu().double()))

    with ExitStack() as stack:
        for axis in recorder.roles["output"]:
            # A weight that is tied to an embedding has outputs along both axes.
            if axis.tensor in layers and axis.dim == _output_axis(layers[axis.tensor]):
                stack.enter_context(layers[axis.tensor].register_forward_hook(partial(sample, axis)))
        for axis in recorder.roles["input"] if silenced else ():
            tensor = graph.trace.tensors[axis.tensor]
            if silenced and (mask := _mask(tensor, axis, silenced)) is not None and axis.tensor not in absent:
                if axis.tensor in layers:
                    stack.enter_context(layers[axis.tensor].register_forward_pre_hook(partial(_silence, mask)))
                else:  # the same in effect, at the price of a copy
                    values[tensor] = silence_inputs(graph, axis.tensor, values.get(tensor, tensor).detach(), silenced)
        values |= _narrow_norms(model, graph, values, silenced or {}, stack)
        stack.enter_context(assigned(model.module, values))
        examples = model.all_inputs(graph.trace.batch) + [s.copy_to(model.device) for s in [model.samples] if s]
        stack.enter_context(in_full_precision(model))
        if silenced and recorder.routers:
            stack.enter_context(_Unrouted(model, graph, silenced, stack))
        outputs = [list(tensors_in(inputs.run(model.module.eval()))) for inputs in examples]
    return Run([tensor for own in outputs for tensor in own], samples, [tensor.shape for tensor in outputs[0]])


@contextmanager
def in_full_precision(model: Model) -> Iterator[None]:
    is_half = any(tensor.dtype in _HALF for tensor in model.module.parameters())
    with inference(), separate_experts(model.module), _FullPrecision() if is_half else nullcontext():
        yield


def silence_inputs(graph: Graph, name: str, weight: torch.Tensor, silenced: Indices) -> torch.Tensor:
    for axis in (Axis(name, dim) for dim in silenced.get(name, ())):
        if axis in graph.trace.recorder.roles["input"] and (mask := _mask(weight, axis, silenced)) is not None:
            weight = weight * _along(mask, weight.ndim - axis.dim - 1)
    return weight


def _mask(weight: torch.Tensor, axis: Axis, silenced: Indices) -> torch.Tensor | None:
    kept, width = silenced.get(axis.tensor, {}).get(axis.dim), weight.shape[axis.dim]
    if kept is None or len(kept) == width:
        return None
    return torch.zeros(width, dtype=torch.bool).index_fill(0, kept, True).to(weight.device)


def _narrow_norms(model: Model, graph: Graph, values: Values, silenced: Indices, hooks: ExitStack) -> Values:
    """Each norm over channels runs on those that stay, and puts out zeros for the rest. Returns its weights."""
    recorder, narrowed = graph.trace.recorder, Values()

    def narrow(axis: int, kept: torch.Tensor, norm: nn.Module, args: Any) -> Any:
        return map_tensors(args, lambda x: x.index_select(axis, kept.to(x.device)))

    def widen(axis: int, kept: torch.Tensor, width: int, norm: nn.Module, args: Any, y: torch.Tensor) -> torch.Tensor:
        return y.new_zeros(*y.shape[:axis], width, *y.shape[axis + 1 :]).index_copy(axis, kept.to(y.device), y)

    for path in {path for _, path in recorder.ledger.mixed} & model.info.norms.keys() if silenced else ():
        norm = model.module.get_submodule(path)
        own = {weight: name for weight in norm.parameters() if (name := recorder.names[id(weight)]) in silenced}
        axes = [axis for axis, dim in enumerate(recorder.outputs[path][0]) if labels_in(dim)]
        if own and len(axes) == 1 and all(weight.ndim == 1 for weight in own):
            narrowed |= {weight: reindex(values.get(weight, weight), silenced[name]) for weight, name in own.items()}
            weight, name = next(iter(own.items()))
            hooks.enter_context(norm.register_forward_pre_hook(partial(narrow, axes[0], silenced[name][0])))
            hooks.enter_context(norm.register_forward_hook(partial(widen, axes[0], silenced[name][0], len(weight))))
    return narrowed


class _Unrouted(EagerMode):
    """Gives the silenced experts the lowest scores. A router is known by its module and its shape, since its code may
    cast the weight."""

    def __init__(self, model: Model, graph: Graph, silenced: Indices, hooks: ExitStack) -> None:
        super().__init__()
        self.active: tuple[torch.Size, torch.Tensor] | None = None
        for axis in (group.first_layer for group in graph.groups if group.kind == "experts"):
            if (kept := silenced.get(axis.tensor, {}).get(axis.dim)) is not None:
                router, shape = axis.tensor.rpartition(".")[0], graph.trace.tensors[axis.tensor].shape
                scores = torch.full((shape[axis.dim],), -1e30).index_fill(0, kept, 0)
                enter = partial(self._enter, (shape, scores))
                hooks.enter_context(model.module.get_submodule(router).register_forward_pre_hook(enter))

    def _enter(self, router: tuple[torch.Size, torch.Tensor], *_: Any) -> None:
        self.active = router

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.active and func is torch.ops.aten.linear.default and args[1].shape == self.active[0]:
            result, self.active = result + self.active[1].to(result), None
        return result


def _plain_layers(model: Model, graph: Graph) -> Mapping[str, nn.Module]:
    """By weight, the modules that are its only user and do nothing else to their input and output."""
    recorder = graph.trace.recorder
    modules = dict(model.module.named_modules())
    users: dict[str | None, set[str]] = {}
    for call in recorder.calls:
        users.setdefault(call.tensor, set()).add(call.module)
    layers = {name: modules[min(paths)] for name, paths in users.items() if name and len(paths) == 1}
    return {
        name: layer
        for name, layer in layers.items()
        if (type(layer).forward.__module__.startswith("torch.nn.") or type(layer).__name__ == "Conv1D")
        and recorder.names.get(id(layer._parameters.get("weight"))) == name
        and not (getattr(layer, "transposed", False) and layer.groups != 1)
    }


def _output_axis(layer: nn.Module) -> int:
    return int(getattr(layer, "transposed", False) or hasattr(layer, "nf"))


def _spatial_rank(layer: nn.Module) -> int:
    return len(getattr(layer, "kernel_size", ()))


def _along(mask: torch.Tensor, trailing_axes: int) -> torch.Tensor:
    return mask.view(-1, *[1] * trailing_axes)


def _silence(mask: torch.Tensor, layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    every_group = mask.repeat(getattr(layer, "groups", 1))
    return (inputs[0] * _along(every_group, _spatial_rank(layer)), *inputs[1:]) if inputs else inputs


class _FullPrecision(EagerMode):
    """Rounding in 16 bits grows through a deep model until it looks like an error. Widening one
    operation at a time avoids both that and a float32 copy of the model."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        # A view must be of the tensor itself, and rounds nothing.
        first = [args[0] if func.is_view else _widened(args[0])] if args else []
        return func(*first, *map(_widened, args[1:]), **{key: _widened(value) for key, value in (kwargs or {}).items()})


def _widened(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_widened(item) for item in value]
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype in _HALF else value
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALF else value
