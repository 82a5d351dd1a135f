"""Batching samples that differ in length."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from prunecli.errors import trying
from prunecli.models.inputs import tensors_in

IGNORED = -100  # a label that is neither scored nor trained on
LABEL_KEYS = ("labels", "label", "y", "target")


def padded(tensors: Sequence[torch.Tensor], value: float = 0) -> torch.Tensor:
    """At the end of each axis, to the longest."""
    batch = tensors[0].new_full((len(tensors), *map(max, zip(*(t.shape for t in tensors), strict=True))), value)
    for row, tensor in zip(batch, tensors, strict=True):
        row[tuple(map(slice, tensor.shape))] = tensor
    return batch


def collate(samples: list[Any], pad_token: int = 0) -> Any:
    """Sequences are padded. Images stay lists if they or their targets differ in size, or if those are dicts."""
    is_tuple = isinstance(samples[0], tuple | list)
    if not (is_tuple and isinstance(samples[0][-1], dict)):
        with trying(RuntimeError):
            is_image = next(tensors_in(samples[0]), torch.empty(0)).ndim > 2
            return default_collate(samples) if is_image else _collated(samples, pad_token)
    return tuple(map(list, zip(*samples, strict=True))) if is_tuple else samples


def _collated(samples: Sequence[Any], filler: int) -> Any:
    first = samples[0]
    if isinstance(first, Mapping):
        fillers = dict.fromkeys(LABEL_KEYS, IGNORED) | {"input_ids": filler, "decoder_input_ids": filler}
        batch = {key: _collated([_unlisted(own[key]) for own in samples], fillers.get(key, 0)) for key in first}
        if len({len(own["input_ids"]) for own in samples if "input_ids" in own}) > 1 and "attention_mask" not in batch:
            batch["attention_mask"] = padded([torch.ones(len(own["input_ids"]), dtype=torch.long) for own in samples])
        return batch
    if type(first) in (tuple, list) and len(set(map(len, samples))) == 1:
        parts = list(zip(*samples, strict=True))
        return [_collated(own, IGNORED if 0 < at == len(parts) - 1 else filler) for at, own in enumerate(parts)]
    if isinstance(first, torch.Tensor | np.ndarray) and first.ndim <= 2 and len({own.shape for own in samples}) > 1:
        tensors = list(map(torch.as_tensor, samples))
        return padded(tensors, 0 if tensors[0].is_floating_point() else filler)
    return default_collate(list(samples))


def _unlisted(value: Any) -> Any:
    """A tokenizer gives lists of numbers, which `default_collate` would transpose."""
    return torch.tensor(value) if type(value) is list and value and isinstance(value[0], int | float) else value
