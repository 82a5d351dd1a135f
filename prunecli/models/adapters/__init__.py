"""What each library knows about its own models. To add one, give it a `describe` and list it here."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from prunecli.models.adapters import diffusers, huggingface, timm, torchvision, ultralytics
from prunecli.models.info import ModelInfo, from_structure
from prunecli.models.pooling import read_pooling


def describe_model(
    module: nn.Module,
    reference: str | None,
    config: Mapping[str, Any],
    blocks: Sequence[str],
    folder: Path | None = None,
) -> ModelInfo:
    """`reference` is what the module was built from, and `config` the config.json that came with its weights."""
    if isinstance(module, torch.jit.ScriptModule):
        return ModelInfo("torchscript")
    info = from_structure(module, blocks)
    adapters = (huggingface, diffusers, ultralytics, timm, torchvision)
    info = next(filter(None, (adapter.describe(info, module, reference, config) for adapter in adapters)), info)
    return replace(info, pooling=read_pooling(folder)) if info.task == "features" and info.takes_tokens else info
