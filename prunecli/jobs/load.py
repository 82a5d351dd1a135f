"""`load`: a checkpoint as a module, slimmed or not."""

from contextlib import ExitStack
from typing import Unpack

from torch import nn

from prunecli.checkpoint.reader import open_checkpoint
from prunecli.jobs.modelling import ModelFlags, model_settings
from prunecli.models.loader import open_model
from prunecli.spec import PathLike, load_spec


def load(
    checkpoint: PathLike, *, key: str | None = None, config: PathLike | None = None, **model: Unpack[ModelFlags]
) -> nn.Module:
    """The model resized to the checkpoint and loaded, in eval mode.

    timm, torchvision, Hugging Face and cfg models rebuild themselves; pass any other as `model=`.
    A spec is read only if `config` names it.
    """
    spec, _ = load_spec(config, no_config=config is None)
    with ExitStack() as resources:
        opened = open_checkpoint(checkpoint, key, resources, quiet=False)
        return open_model(opened, model_settings(spec.model, model)).module
