"""Running a model to verify a rewrite: in full precision, sampling every layer, with some channels silenced."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from prunecli.graph.groups import Graph
from prunecli.graph.labels import Axis
from prunecli.graph.reindex import Indices
from prunecli.graph.trace import EagerMode, inference
from prunecli.models.inputs import tensors_in
from prunecli.models.model import Model
from prunecli.models.resize import assigned

Values = dict[torch.Tensor, torch.Tensor]
_HALF = (torch.float16, torch.bfloat16)


class Run(NamedTuple):
    outputs: list[torch.Tensor]
    samples: list[tuple[Axis, torch.Tensor]]  # of each layer's output, channels last
    shapes: list[torch.Size]  # of the outputs for the traced input


def probe(model: Model, graph: Graph, values: Values, silenced: Indices | None = None) -> Run:
    """With `silenced`, each layer reads zeros for the channels that those indices leave out."""
    recorder, samples = graph.trace.recorder, []
    layers = _plain_layers(model, graph)
    values = dict(values)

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
            if silenced and 0 < len(silenced.get(axis.tensor, {}).get(axis.dim, ())) < tensor.shape[axis.dim]:
                mask = torch.zeros(tensor.shape[axis.dim], dtype=torch.bool, device=tensor.device)
                mask[silenced[axis.tensor][axis.dim]] = True
                if axis.tensor in layers:
                    stack.enter_context(layers[axis.tensor].register_forward_pre_hook(partial(_silence, mask)))
                else:  # the same in effect, at the price of a copy
                    values[tensor] = values.get(tensor, tensor).detach() * _along(mask, tensor.ndim - axis.dim - 1)
        stack.enter_context(assigned(model.module, values))
        examples = model.all_inputs(graph.trace.batch) + [s.copy_to(model.device) for s in [model.samples] if s]
        stack.enter_context(inference())
        if any(tensor.dtype in _HALF for tensor in graph.trace.tensors.values()):
            stack.enter_context(_FullPrecision())
        outputs = [list(tensors_in(inputs.run(model.module.eval()))) for inputs in examples]
    return Run([tensor for own in outputs for tensor in own], samples, [tensor.shape for tensor in outputs[0]])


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
