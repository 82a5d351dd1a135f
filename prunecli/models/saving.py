"""Putting a model's new weights back into the checkpoint that it came from."""

from collections.abc import Mapping

import torch

from prunecli.checkpoint.live import from_torch
from prunecli.checkpoint.tensor import Tensor
from prunecli.models import huggingface
from prunecli.models.model import Model


def replacements(model: Model, weights: Mapping[str, torch.Tensor]) -> dict[Tensor, Tensor]:
    """For each of the model's copies, in its own types."""
    converted: dict[str, torch.Tensor] = {}
    if huggingface.is_hugging_face(model.module) and len(model.copies[0].keys) < len(weights):
        converted = huggingface.as_on_disk(model.module, weights)  # experts are stacked in memory only
    result: dict[Tensor, Tensor] = {}
    for copy in model.copies:
        saved = copy.state_dict.tensors
        values = {key: value for key, value in converted.items() if key in saved and value.shape == saved[key].shape}
        values |= {saved_key: weights[key] for key, saved_key in copy.keys.items()}
        for key, value in values.items():
            if saved[key] not in result:
                result[saved[key]] = from_torch(value.to(getattr(torch, saved[key].dtype.name)))
    return result
