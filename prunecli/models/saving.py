"""Putting a model's new weights back into the checkpoint that it came from."""

from collections.abc import Mapping

import torch

from prunecli.checkpoint.extra_state import is_extra
from prunecli.checkpoint.live import from_torch, to_torch
from prunecli.checkpoint.tensor import Tensor
from prunecli.models.binding import Binding, pieces_of, tensors_of
from prunecli.models.model import Model


def as_stored(
    model: Model, weights: Mapping[str, torch.Tensor], copy: Binding | None = None
) -> dict[str, torch.Tensor]:
    """By the checkpoint's keys and in its types. Experts are stacked in memory only."""
    copy = copy or model.copies[0]
    values = {copy.keys[key]: value for key, value in weights.items() if key in copy.keys}
    saved = copy.state_dict.tensors
    values |= {name: weights[key] for key, name in copy.extra.items() if name in saved and key in weights}
    for key in copy.pieces.keys() & weights.keys():
        values |= pieces_of(model.module, copy, key, weights[key])
    # FSDP holds a scalar as a vector of one.
    values = {key: value if saved[key].shape or is_extra(key) else value.reshape(()) for key, value in values.items()}
    return {key: as_type(value.detach(), saved[key]) for key, value in values.items()}


def as_type(value: torch.Tensor, saved: Tensor) -> torch.Tensor:
    dtype = getattr(torch, saved.dtype.name)
    if dtype.is_floating_point and dtype.itemsize < value.dtype.itemsize:  # a finite number stays finite
        value = value.where(value.isinf(), value.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max))
    return value.to(dtype)


def replacements(model: Model, weights: Mapping[str, torch.Tensor]) -> dict[Tensor, Tensor]:
    """For each of the model's copies."""
    result: dict[Tensor, Tensor] = {}
    for copy in model.copies:
        for key, value in as_stored(model, weights, copy).items():
            result.setdefault(copy.state_dict.tensors[key], from_torch(value))
    return result


def shared_with_copies(model: Model, changes: Mapping[str, Tensor], copies: list[Binding]) -> dict[Tensor, Tensor]:
    """`changes` go by the first copy's keys. `copies` were equal to it, and stay so."""
    first = model.copies[0]
    saved = first.state_dict.tensors
    result = {saved[key]: tensor for key, tensor in changes.items()}
    owners: dict[torch.Tensor, Tensor] = {}
    for name, tensor in tensors_of(model.module).items():  # tied weights may have been saved once under each name
        if name in first.keys and (owner := owners.setdefault(tensor, saved[first.keys[name]])) in result:
            result[saved[first.keys[name]]] = result[owner]
    for copy in copies:
        for name in (*copy.keys, *copy.pieces):
            for own_key, key in zip(copy.saved_keys(name), first.saved_keys(name), strict=False):
                own, new = copy.state_dict.tensors[own_key], result.get(saved[key], saved[key])
                if own not in result and own != saved[key] != new:
                    is_alike = own.dtype is new.dtype and key in changes
                    result[own] = new if is_alike else from_torch(as_type(to_torch(new), own))
    return result
