"""`load`: a checkpoint as a module, slimmed or not."""

import warnings
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from typing import Unpack

import torch
from torch import nn

from prunecli.checkpoint.reader import open_checkpoint
from prunecli.config.keywords import ModelKeywords
from prunecli.config.resolve import load_spec, model_settings, require_known
from prunecli.config.schema import ModelSpec
from prunecli.config.values import PathLike
from prunecli.deploy import sparse_kernels
from prunecli.models.loader import open_model
from prunecli.models.model import Model


def load(
    checkpoint: PathLike,
    *,
    key: str | None = None,
    config: PathLike | None = None,
    accelerate: bool = False,
    **model: Unpack[ModelKeywords],
) -> nn.Module:
    """The model resized to the checkpoint and loaded, in eval mode.

    timm, torchvision, Hugging Face and cfg models rebuild themselves; pass any other as `model=`.
    A spec is read only if `config` names it. `accelerate` takes the model to a CUDA GPU and runs its 2:4
    Linear layers on sparse kernels, each only if that measures faster on inputs of `input_shape`.
    """
    require_known(model, ModelSpec)
    spec, _ = load_spec(config, no_config=config is None)
    settings = model_settings(spec.model, model)
    if accelerate and settings.device is None and torch.cuda.is_available():
        settings = replace(settings, device="cuda")
    with ExitStack() as resources:
        loaded = open_model(open_checkpoint(checkpoint, key, resources, quiet=False), settings)
    if accelerate and (reason := _accelerate(loaded)):
        warnings.warn(f"No layer was accelerated: {reason}. The model runs dense.", stacklevel=2)
    return loaded.module


def _accelerate(model: Model) -> str | None:
    """Returns the main reason if it achieved nothing."""
    if model.device.type != "cuda":
        return "2:4 makes nothing faster without a CUDA GPU"
    reasons = sparse_kernels.accelerate(model.module, model.inputs(), torch.sparse.to_sparse_semi_structured)
    if None in reasons.values():
        return None
    common = Counter(reasons.values()).most_common(1)
    return (
        f"for {common[0][1]} of its Linear layers, {common[0][0]}"
        if common
        else "torch has sparse kernels for Linear layers only"
    )
