"""torchvision's models: building them, their input, and their preprocessing presets."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from prunecli.errors import InputError, suggestion
from prunecli.models.info import ModelInfo
from prunecli.usercode import require_package


def describe(info: ModelInfo, module: nn.Module, reference: str | None, config: Mapping[str, Any]) -> ModelInfo | None:
    if not (reference and reference.startswith("torchvision:")):
        return None
    first = next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d | nn.Conv3d)), None)
    side = getattr(module, "image_size", 299 if "inception" in reference else 224)
    shape = None if first is None else (1, first.in_channels, *[16] * isinstance(first, nn.Conv3d), side, side)
    return replace(info, library="torchvision", task=info.task or "classification", input_shape=shape)


def factory(name: str) -> Callable[..., Any]:
    models = require_package("torchvision", "vision").models
    if name.lower() not in models.list_models():
        raise InputError(f"torchvision has no model '{name}'.{suggestion(name, models.list_models())}")
    builder = models.get_model_builder(name)
    # Detection and segmentation builders download a backbone unless told not to.
    offline = {"weights_backbone": None} if "weights_backbone" in inspect.signature(builder).parameters else {}
    return lambda **arguments: builder(**offline | arguments)


def preset(reference: str) -> Any:
    weights = require_package("torchvision", "vision").models.get_model_weights(reference.partition(":")[2])
    return weights.DEFAULT.transforms if hasattr(weights, "DEFAULT") else None
