"""How a model wants its images: from the spec, else from what its library recorded."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from math import floor
from pathlib import Path
from typing import Any

from prunecli.errors import InputError
from prunecli.models.model import Model
from prunecli.spec import DataSpec
from prunecli.usercode import blame, require_package

_PIL_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}


@dataclass(frozen=True)
class Preprocessing:
    channels: int
    size: tuple[int, int]  # height and width after the centre crop
    resize: int | tuple[int, int]  # the shorter side before it, or both sides
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    rounds_down: bool  # where a centre crop falls between pixels, as transformers has it


def preprocessing_for(model: Model, settings: DataSpec) -> Preprocessing:
    with blame("Reading the model's image preprocessing"):
        own = _hugging_face(model.folder) or _timm(model) or _torchvision(model)
    shape = model.shapes[0] if model.shapes and len(model.shapes[0]) == 4 else None
    if shape is None and not (settings.size or "size" in own):
        raise InputError("The images' size is unknown. Add --input-shape, such as 1,3,224,224.")
    size = own.get("size") if shape is None or ("size" in own and not model.has_given_shape) else shape[2:]
    height, width = (settings.size, settings.size) if settings.size else size or (0, 0)
    crop = own.get("crop", 1.0)
    is_squashed = own.get("squash") or height != width
    resize = (floor(height / crop + 1e-6), floor(width / crop + 1e-6))
    result = Preprocessing(
        shape[1] if shape else 3,
        (height, width),
        settings.resize or (resize if is_squashed else resize[0]),
        settings.interpolation or own.get("interpolation", "bilinear"),
        tuple(settings.mean or own.get("mean", (0.0,))),
        tuple(settings.std or own.get("std", (1.0,))),
        own.get("rounds_down", False),
    )
    if result.channels not in (1, 3) or not {len(result.mean), len(result.std)} <= {1, result.channels}:
        raise InputError(
            f"Images have 1 or 3 channels, and this model takes {result.channels}. Check data.mean and data.std."
        )
    return result


def _timm(model: Model) -> dict[str, Any]:
    recorded = model.config.get("pretrained_cfg") or getattr(model.module, "pretrained_cfg", None) or {}
    known = {key: recorded[key] for key in ("mean", "std", "interpolation") if key in recorded}
    return (
        known | {"crop": recorded.get("crop_pct") or 0.875, "squash": recorded.get("crop_mode") == "squash"}
        if known
        else {}
    )


def _torchvision(model: Model) -> dict[str, Any]:
    library, _, name = str(model.reference).partition(":")
    if library != "torchvision":
        return {}
    weights = require_package("torchvision", "vision").models.get_model_weights(name)
    preset = vars(weights.DEFAULT.transforms()) if hasattr(weights, "DEFAULT") else {}
    known = {key: preset[key] for key in ("mean", "std") if key in preset}
    if "crop_size" in preset:
        crop, resize = preset["crop_size"][0], preset["resize_size"][0]
        known |= {"size": (crop, crop), "crop": crop / resize, "interpolation": preset["interpolation"].value}
    return known


def _hugging_face(folder: Path | None) -> dict[str, Any]:
    if folder is None or not (folder / "preprocessor_config.json").is_file():
        return {}
    config = json.loads((folder / "preprocessor_config.json").read_bytes())
    known: dict[str, Any] = {"interpolation": _PIL_FILTERS.get(config.get("resample"), "bilinear"), "rounds_down": True}
    if config.get("do_normalize", True):
        known |= {key: config[f"image_{key}"] for key in ("mean", "std") if f"image_{key}" in config}
    size = config.get("size", 224)
    height, width = _sides(size)
    if config.get("crop_size") and config.get("do_center_crop", True):
        cropped = _sides(config["crop_size"])
        return known | {"size": cropped, "crop": cropped[0] / height, "squash": "height" in str(size)}
    if config.get("crop_pct") and height < 384:  # as ConvNeXt's processor, which ResNet shares, has it
        return known | {"size": (height, width), "crop": config["crop_pct"]}
    return known | {"size": (height, width), "squash": True}


def _sides(size: int | Mapping[str, int]) -> tuple[int, int]:
    if isinstance(size, int):
        return size, size
    return (size["height"], size["width"]) if "height" in size else (size["shortest_edge"],) * 2
