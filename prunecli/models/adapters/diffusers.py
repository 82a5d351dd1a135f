"""One component of a diffusers pipeline, such as its `unet` or `vae` folder."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from prunecli.errors import InputError
from prunecli.models.info import ModelInfo
from prunecli.usercode import require_package

_TEXT_TOKENS, _TIMESTEP = 77, 500


def is_component(config: Mapping[str, Any]) -> bool:
    return "_class_name" in config and "_diffusers_version" in config


def factory(config: Mapping[str, Any]) -> Callable[..., Any]:
    library = require_package("diffusers", "diffusers")
    kind = getattr(library, str(config["_class_name"]), None)
    if not (isinstance(kind, type) and issubclass(kind, library.ModelMixin)) or config.get("quantization_config"):
        raise InputError(f"diffusers has no plain model {config['_class_name']!r:.60}. Name its class with --model.")
    return lambda **arguments: kind.from_config({**config, **arguments})  # type: ignore[attr-defined]


def describe(info: ModelInfo, module: Any, reference: str | None, config: Mapping[str, Any]) -> ModelInfo | None:
    if not any(base.__name__ == "ModelMixin" for base in type(module).__mro__):
        return None
    settings, parameters = module.config, inspect.signature(module.forward).parameters
    size, channels = settings.get("sample_size"), settings.get("in_channels")
    shape = (1, channels, *((size, size) if isinstance(size, int) else size)) if size and channels else None
    further: dict[str, torch.Tensor] = {}
    if "timestep" in parameters:
        further["timestep"] = torch.tensor([_TIMESTEP])
    if "encoder_hidden_states" in parameters and isinstance(width := settings.get("cross_attention_dim"), int):
        noise = torch.randn(1, _TEXT_TOKENS, width, generator=torch.Generator().manual_seed(0))
        further["encoder_hidden_states"] = noise
    if "class_labels" in parameters and (settings.get("num_class_embeds") or settings.get("num_embeds_ada_norm")):
        further["class_labels"] = torch.zeros(1, dtype=torch.long)
    name = next(iter(parameters))
    return replace(
        info, library="diffusers", task="regression", input_shape=shape, input_name=name, further_inputs=further
    )
