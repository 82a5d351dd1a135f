"""Example inputs for a model, and the tensors in whatever it returns."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from prunecli.checkpoint.tensor import Shape
from prunecli.models.huggingface import is_hugging_face

_TOKENS = 128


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


def takes_tokens(module: nn.Module) -> bool:
    if is_hugging_face(module):
        return bool(module.main_input_name == "input_ids")
    return isinstance(_first_layer(module), nn.Embedding | nn.EmbeddingBag)


def _first_layer(module: nn.Module) -> nn.Module | None:
    return next((layer for layer in module.modules() if layer._parameters and not layer._modules), None)


def as_inputs(examples: Any) -> Inputs:
    """A tensor, a tuple of arguments, or a dict of keyword arguments."""
    if isinstance(examples, Mapping):
        return Inputs((), dict(examples))
    return Inputs(examples if isinstance(examples, tuple) else (examples,))


def random_inputs(module: nn.Module, shapes: Sequence[Shape], seed: int) -> Inputs:
    """Token ids where the model starts with an embedding, noise otherwise."""
    generator = torch.Generator().manual_seed(seed)
    weight = next((p for p in module.parameters() if p.is_floating_point()), torch.empty(0))
    first_layer = _first_layer(module)

    def make(shape: Shape, table: Any) -> torch.Tensor:
        if isinstance(table, nn.Embedding | nn.EmbeddingBag) and len(shape) <= 2:
            return torch.randint(min(table.num_embeddings, 1000), shape, generator=generator)
        return torch.randn(shape, generator=generator).to(weight.dtype)

    if not is_hugging_face(module):
        return Inputs(tuple(make(shape, first_layer) for shape in shapes))
    model: Any = module
    parameters = inspect.signature(model.forward).parameters
    is_text = model.main_input_name == "input_ids"
    kwargs: dict[str, Any] = {model.main_input_name: make(shapes[0], is_text and model.get_input_embeddings())}
    if model.config.is_encoder_decoder and "decoder_input_ids" in parameters:
        shape = shapes[-1] if len(shapes) > 1 or is_text else (shapes[0][0], 16)
        kwargs["decoder_input_ids"] = make(shape, model.get_decoder().get_input_embeddings())
    if "use_cache" in parameters:
        kwargs["use_cache"] = False
    return Inputs((), kwargs)


def default_shape(module: nn.Module, reference: str | None, config: Mapping[str, Any]) -> Shape | None:
    """The input that a registered or Hugging Face model was made for."""
    model: Any = module
    if is_hugging_face(module):
        return _hugging_face_shape(model.main_input_name, model.config)
    first = next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d | nn.Conv3d)), None)
    if size := (config.get("pretrained_cfg") or getattr(module, "pretrained_cfg", {})).get("input_size"):
        fixed = getattr(getattr(module, "patch_embed", None), "img_size", None)
        return (1, getattr(module, "in_chans", size[0]), *(fixed if isinstance(fixed, tuple) else size[1:]))
    if first is not None and reference and reference.startswith("torchvision:"):
        side = getattr(module, "image_size", 299 if "inception" in reference else 224)
        return (1, first.in_channels, *[16] * isinstance(first, nn.Conv3d), side, side)
    return None


def _hugging_face_shape(input_name: str, config: Any) -> Shape | None:
    if input_name == "input_ids":
        return (1, min(_TOKENS, getattr(config, "max_position_embeddings", None) or _TOKENS))
    if input_name == "pixel_values":
        size = getattr(config, "image_size", 224)
        return (1, getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size))
    if input_name == "input_features" and hasattr(config, "max_source_positions"):
        return (1, config.num_mel_bins, 2 * config.max_source_positions)
    return (1, 16_000) if input_name == "input_values" else None
