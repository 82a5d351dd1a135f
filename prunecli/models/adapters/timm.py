"""timm's models: building them, their input, and the config.json of their folders."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from prunecli.errors import InputError, suggestion
from prunecli.models.info import ModelInfo
from prunecli.usercode import require_package


def describe(info: ModelInfo, module: Any, reference: str | None, config: Mapping[str, Any]) -> ModelInfo | None:
    if not (recorded := pretrained_cfg(module, config)):
        return None
    shape, fixed = None, getattr(getattr(module, "patch_embed", None), "img_size", None)
    if size := recorded.get("input_size"):
        shape = (1, getattr(module, "in_chans", size[0]), *(fixed if isinstance(fixed, tuple) else size[1:]))
    return replace(info, library="timm", input_shape=shape)


def pretrained_cfg(module: nn.Module, config: Mapping[str, Any]) -> Mapping[str, Any]:
    """How its images are prepared."""
    return config.get("pretrained_cfg") or getattr(module, "pretrained_cfg", {})


def factory(name: str, is_plain: bool) -> Callable[..., Any]:
    """A name that is not plain could make timm download something."""
    timm = require_package("timm", "vision")
    if not is_plain or not timm.is_model(name):
        raise InputError(f"timm has no model '{name}'.{suggestion(name, timm.list_models())}")
    return lambda **arguments: timm.create_model(name, **arguments)


def folder_config(module: Any, name: str, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    """What timm needs to load a folder."""
    keys = ("input_size", "interpolation", "crop_pct", "mean", "std")
    config = {"architecture": name.partition(".")[0], "num_classes": module.num_classes, "model_args": arguments}
    config["pretrained_cfg"] = {key: module.pretrained_cfg[key] for key in keys if key in module.pretrained_cfg}
    return dict(json.loads(json.dumps(config)))
