"""What each library knows about its own models. To add one, give it a `describe` and list it here."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from prunecli.models.adapters import huggingface, timm, torchvision
from prunecli.models.info import ModelInfo, from_structure


def describe_model(
    module: nn.Module, reference: str | None, config: Mapping[str, Any], blocks: Sequence[str]
) -> ModelInfo:
    """`reference` is what the module was built from, and `config` the config.json that came with its weights."""
    info = from_structure(module, blocks)
    described = (adapter.describe(info, module, reference, config) for adapter in (huggingface, timm, torchvision))
    return next(filter(None, described), info)
