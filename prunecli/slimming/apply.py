"""Applying edits to every copy of the weights in a checkpoint, to its config, and to the user's own module."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from prunecli.checkpoint.live import from_torch, to_torch
from prunecli.checkpoint.revision import revised
from prunecli.checkpoint.table import Checkpoint, Revision
from prunecli.checkpoint.tensor import Shape, Tensor
from prunecli.graph.reindex import Indices, reindex
from prunecli.models.binding import Binding, first_names, module_paths, tensors_of
from prunecli.models.copies import owned_tensors
from prunecli.models.model import Model, saved_values
from prunecli.models.resize import assign, assigned
from prunecli.slimming.edits import Edit, Keep, SetAttribute, SetCfg, SetConfig, Shift


@dataclass(frozen=True)
class Edited:
    checkpoint: Checkpoint
    shapes: Mapping[str, Shape]  # of the tensors that shrank, by their names in the checkpoint
    groups: Mapping[str, int]  # of the convolutions whose groups changed
    cfg: tuple[int | str, ...]  # the checkpoint's own, if it has one
    values: Mapping[torch.Tensor, torch.Tensor]  # the module's new tensors
    change_module: Callable[[], None]  # until this is called, the module is as it was


def apply_edits(
    checkpoint: Checkpoint,
    model: Model,
    edits: Sequence[Edit],
    sliced: Mapping[str, torch.Tensor],
    repaired: Mapping[Tensor, Tensor],
) -> Edited:
    """`sliced` holds the module's tensors after the Keep edits, and `repaired` the saved ones, calibrated."""
    module, tensors, first = model.module, first_names(model.module), model.copies[0]
    indices, shifts = _indices(edits), _shifts(edits, first)
    ready = dict(sliced) | {name: _edited(tensors[name], name, indices, shifts) for name in shifts}
    replacements = edited_tensors(model, edits, ready) | dict(repaired)
    values = {tensors[name]: value for name, value in ready.items()}
    if repaired:
        changes = {
            key: replacements[tensor] for key, tensor in first.state_dict.tensors.items() if tensor in replacements
        }
        values |= saved_values(module, first.with_tensors(changes))

    with assigned(module, values) as resized:
        attributes = {path: dict(own) for path, own in resized.items()}
    for path, name, value in (edit for edit in edits if isinstance(edit, SetAttribute)):
        attributes.setdefault(path, {})[name] = value
    config = {edit.key: edit.value for edit in edits if isinstance(edit, SetConfig)}
    cfg = next((edit.cfg for edit in edits if isinstance(edit, SetCfg)), ())

    def change_module() -> None:
        assign(module, {tensor: _laid_out_like(tensor, value) for tensor, value in values.items()})
        for path, own in attributes.items():
            vars(module.get_submodule(path)).update(own)
        for key, value in config.items():
            setattr(module.config, key, value)

    pickled = [
        (copy.state_dict.modules[saved_path].source, attributes[path])
        for copy in model.copies
        for path, saved_path in module_paths(copy).items()
        if path in attributes and saved_path in copy.state_dict.modules
    ]
    shapes = {
        state_dict.prefix + key: replacements[tensor].shape
        for state_dict in (*checkpoint.state_dicts, *checkpoint.unchosen)
        for key, tensor in state_dict.tensors.items()
        if tensor in replacements and replacements[tensor].shape != tensor.shape
    }
    result = revised(checkpoint, Revision(replacements, owned_tensors(model.copies), pickled, cfg), config)
    groups = {path: changed["groups"] for path, changed in attributes.items() if "groups" in changed}
    return Edited(result, shapes, groups, cfg, values, change_module)


def _indices(edits: Sequence[Edit]) -> Indices:
    indices: dict[str, dict[int, torch.Tensor]] = {}
    for name, axis, kept in (edit for edit in edits if isinstance(edit, Keep)):
        indices.setdefault(name, {})[axis] = kept
    return indices


def _shifts(edits: Sequence[Edit], copy: Binding) -> dict[str, torch.Tensor]:
    return {edit.tensor: edit.values for edit in edits if isinstance(edit, Shift) and edit.copy is copy}


def _laid_out_like(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    is_channels_last = old.ndim == 4 and old.stride(1) == 1 and not old.is_contiguous()
    return new.contiguous(memory_format=torch.channels_last) if is_channels_last else new


def _edited(tensor: torch.Tensor, name: str, indices: Indices, shifts: Mapping[str, torch.Tensor]) -> torch.Tensor:
    if name in shifts:
        tensor = (tensor.detach().cpu().double() + shifts[name].cpu()).to(tensor.dtype).to(tensor.device)
    return reindex(tensor, indices.get(name, {}))


def edited_tensors(
    model: Model,
    edits: Sequence[Edit],
    ready: Mapping[str, torch.Tensor],
    store: Callable[[torch.Tensor], Tensor] = from_torch,
) -> dict[Tensor, Tensor]:
    """The checkpoint's tensors, old to new. `ready` has the module's, which serve where they are in the file's form."""
    tensors, indices, new = tensors_of(model.module), _indices(edits), dict[Tensor, Tensor]()
    names = {tensor: key for key, tensor in reversed(tensors.items())}  # an edit names a tied tensor once
    for copy in model.copies:
        shifts, saved = _shifts(edits, copy), copy.state_dict.tensors
        for key, tensor in tensors.items():
            if key not in copy.keys or not ((name := names[tensor]) in indices or name in shifts):
                continue
            old = saved[copy.keys[key]]
            is_alike = (
                copy is model.copies[0] and str(tensor.dtype) == f"torch.{old.dtype.name}" and key not in copy.masks
            )
            if old not in new:
                new[old] = store(
                    ready[name] if is_alike and name in ready else _edited(to_torch(old), name, indices, shifts)
                )
            followers = [saved[other] for other in copy.followers.get(key, ())]
            for follower in (*followers, *copy.state_dict.shadows.get(copy.keys[key], ())):
                if follower not in new:
                    new[follower] = store(_edited(to_torch(follower), name, indices, {}))
    return new
