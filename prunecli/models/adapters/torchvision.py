"""torchvision's models: building them, their input, and their preprocessing presets."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from prunecli.errors import InputError, suggestion
from prunecli.models.info import Boxes, Detector, ModelInfo
from prunecli.usercode import require_package


def describe(info: ModelInfo, module: nn.Module, reference: str | None, config: Mapping[str, Any]) -> ModelInfo | None:
    if not (reference and reference.startswith("torchvision:")):
        with suppress(AttributeError):  # one that the user has put together, perhaps with a head of their own
            return _as_detector(info, module) if has_detector_forward(module) else None
        return None
    first = next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d | nn.Conv3d)), None)
    side = getattr(module, "image_size", 299 if "inception" in reference else 224)
    shape = None if first is None else (1, first.in_channels, *[16] * isinstance(first, nn.Conv3d), side, side)
    info = replace(info, library="torchvision", task=info.task or "classification", input_shape=shape)
    if not has_detector_forward(module):
        return info
    count = _class_count(module)
    weights = require_package("torchvision", "vision").models.get_model_weights(reference.partition(":")[2])
    names = weights.DEFAULT.meta["categories"]
    labels = {name: label for label, name in enumerate(names)} if len(names) == count else {}
    return replace(_as_detector(info, module), labels=labels)


def has_detector_forward(module: nn.Module) -> bool:
    return type(module).forward.__module__.startswith("torchvision.models.detection")


def _as_detector(info: ModelInfo, module: nn.Module) -> ModelInfo:
    return replace(info, task="detection", detector=Detector(_detect, _loss, range(1, _class_count(module))))


def _class_count(module: Any) -> int:
    """With the background, which is class 0."""
    if hasattr(module, "roi_heads"):
        return int(module.roi_heads.box_predictor.cls_score.out_features)
    head = module.head.classification_head
    return int(getattr(head, "num_classes", None) or head.num_columns)


def _detect(module: Any, images: torch.Tensor) -> list[Boxes]:
    size = torch.tensor(images.shape[:1:-1] * 2, device=images.device)
    return [{"boxes": own["boxes"] / size, "scores": own["scores"], "labels": own["labels"]} for own in module(images)]


def _loss(module: Any, images: torch.Tensor, targets: Sequence[Boxes]) -> torch.Tensor:
    size = torch.tensor(images.shape[:1:-1] * 2, device=images.device)
    return torch.stack(list(module(images, [own | {"boxes": own["boxes"] * size} for own in targets]).values())).sum()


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
