"""Example inputs for a model, and the tensors in whatever it returns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from prunecli.checkpoint.tensor import Shape
from prunecli.models.info import ModelInfo, first_layer


@dataclass(frozen=True)
class Inputs:
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    method: str | None = None  # to call instead of the module itself

    @property
    def values(self) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
        return self.args, self.kwargs

    def run(self, module: nn.Module) -> Any:
        return (attrgetter(self.method)(module) if self.method else module)(*self.args, **self.kwargs)

    def with_batch(self, batch: int) -> "Inputs":
        """Its samples over again, or only the first few."""
        size = next(tensors_in(self.values)).shape[:1]

        def resized(tensor: torch.Tensor) -> torch.Tensor:
            return tensor[torch.arange(batch) % len(tensor)] if size and tensor.shape[:1] == size else tensor

        return Inputs(*map_tensors(self.values, resized))

    def copy_to(self, device: torch.device) -> "Inputs":
        """Fresh tensors, since a model may change its input in place."""
        args, kwargs = map_tensors(self.values, lambda tensor: tensor.detach().to(device, copy=True))
        return replace(self, args=args, kwargs=kwargs)


def map_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, Mapping):
        return {key: map_tensors(item, change) for key, item in value.items()}
    return type(value)(map_tensors(item, change) for item in value) if type(value) in (list, tuple) else value


def tensors_in(value: Any, depth: int = 0) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth < 8 and not isinstance(value, nn.Module | type):
        items = value.values() if isinstance(value, Mapping) else value
        for item in items if isinstance(value, Mapping | list | tuple) else _attributes(value):
            yield from tensors_in(item, depth + 1)


def _attributes(value: Any) -> list[Any]:
    slots = getattr(type(value), "__slots__", ())
    return [*getattr(value, "__dict__", {}).values(), *(getattr(value, name, None) for name in slots)]


def as_inputs(examples: Any) -> Inputs:
    """A tensor, a tuple of arguments, or a dict of keyword arguments."""
    if isinstance(examples, Mapping):
        return Inputs((), dict(examples))
    return Inputs(examples if isinstance(examples, tuple) else (examples,))


def random_inputs(module: Any, info: ModelInfo, shapes: Sequence[Shape], seed: int) -> Inputs:
    """Token ids where the model starts with an embedding, noise otherwise."""
    generator = torch.Generator().manual_seed(seed)
    weight = next((p for p in module.parameters() if p.is_floating_point()), torch.empty(0))

    def make(shape: Shape, table: Any) -> torch.Tensor:
        if isinstance(table, nn.Embedding | nn.EmbeddingBag) and len(shape) <= 2:
            return torch.randint(min(table.num_embeddings, 1000), shape, generator=generator)
        return torch.randn(shape, generator=generator).to(weight.dtype)

    if info.input_name is None:
        return Inputs(tuple(make(shape, first_layer(module)) for shape in shapes))
    kwargs = {info.input_name: make(shapes[0], info.takes_tokens and module.get_input_embeddings())}
    for name, value in info.further_inputs.items():
        kwargs[name] = value.repeat_interleave(shapes[0][0], 0).to(weight.dtype if value.is_floating_point() else None)
    if info.has_decoder:
        shape = shapes[-1] if len(shapes) > 1 or info.takes_tokens else (shapes[0][0], 16)
        kwargs["decoder_input_ids"] = make(shape, module.get_decoder().get_input_embeddings())
    return Inputs((), {**kwargs, **info.options})
