"""Refusing samples that are far from a model's training data, as its BatchNorms' statistics describe that.

A channel's distance is √(shift² + spread²): how far its mean has moved in standard deviations, and the logarithm of
the change in its standard deviation. A layer has its channels' median. On ImageNet networks, photographs of any kind
stay under 0.5 in most layers and noise is over 0.7. Leaving out the normalisation puts the first layer at 1.4.
"""

from contextlib import ExitStack
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import nn

from prunecli.config.schema import DataSpec
from prunecli.data.source import Data, in_order, own_randomness
from prunecli.errors import InputError, trying
from prunecli.models.calling import call
from prunecli.models.info import trained_statistics
from prunecli.models.model import Model
from prunecli.models.resize import assigned
from prunecli.training.batches import split
from prunecli.training.evaluation import placement, to_device
from prunecli.training.masks import pruned_weights

_FIRST_LAYER, _MOST_LAYERS = 1.2, 0.6
_FEWEST_VALUES = 16  # of a channel


def require_familiar(model: Model, data: Data, settings: DataSpec, must_be_typical: bool) -> None:
    """Calibration needs typical samples. Other data may be of a new kind, so there only a guessed scale is checked."""
    if settings.trust_data or not (must_be_typical or data.guesses_scale):
        return
    distances = _distances(model, data)
    if distances and distances[0] > _FIRST_LAYER:
        raise InputError(
            f"{data.name} is not scaled as the model's training data was, to judge by its first BatchNorm. "
            "Set --divide-by (1 leaves bytes as they are), or data.mean and data.std in the spec for images. "
            "If the data is right, add --trust-data."
        )
    # Pruning without repair moves the later layers' inputs too.
    is_checked = must_be_typical and distances and not model.was_slimmed
    if is_checked and median(distances) > _MOST_LAYERS and not pruned_weights(model.module):
        raise InputError(
            f"{data.name} is unlike the model's training data, to judge by its BatchNorms, and calibrating on it "
            "would ruin the model. Give real inputs, prepared as in training. If these are, add --trust-data."
        )


def _distances(model: Model, data: Data) -> list[float]:
    """Of each trained BatchNorm as they run. One that runs twice remembers a mixture, and is left out."""
    statistics, seen = trained_statistics(model.module, model.copies[0].keys), dict[nn.Module, list[float]]()
    if not statistics:
        return []

    def measure(layer: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        rows = inputs[0].transpose(0, 1).flatten(1).float()
        if rows.shape[1] >= _FEWEST_VALUES:
            (mean, variance), own = statistics[layer], torch.var_mean(rows, 1)
            shift = (own[1].cpu() - mean) / (variance + layer.eps).sqrt()
            spread = ((own[0].cpu() + layer.eps) / (variance + layer.eps)).log() / 2
            seen.setdefault(layer, []).append(float(shift.hypot(spread)[variance > 10 * layer.eps].median()))

    # If the model cannot run on this data, the step that needs it to will say why.
    with trying(), own_randomness(), torch.no_grad(), assigned(model.module, {}), ExitStack() as hooks:
        spaced = np.unique(np.linspace(0, data.count - 1, max(data.batch_size // 2, 2)).astype(np.int64))
        batch = data.fetch(spaced, None) if data.fetch else next(in_order(data, None))
        for layer in statistics:
            hooks.enter_context(layer.register_forward_pre_hook(measure))
        call(model.module.eval(), split(to_device(batch, *placement(model.module)))[0], {})
    return [own[0] for own in seen.values() if len(own) == 1 and not np.isnan(own[0])]
