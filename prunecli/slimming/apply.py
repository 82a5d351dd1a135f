"""Applying edits to every copy of the weights in a checkpoint, to its config, and to the user's own module."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from prunecli.checkpoint.destination import staging
from prunecli.checkpoint.live import from_torch, mark_structure, to_torch
from prunecli.checkpoint.manifest import Manifest
from prunecli.checkpoint.revision import revised
from prunecli.checkpoint.storage import File, Storage
from prunecli.checkpoint.table import Checkpoint, Revision
from prunecli.checkpoint.tensor import Shape, Tensor
from prunecli.config.schema import Section
from prunecli.graph.reindex import Indices, reindex, shape_after
from prunecli.job import Job
from prunecli.models.adapters.huggingface import saved_config
from prunecli.models.adapters.huggingface_config import with_changes
from prunecli.models.binding import Binding, first_names, module_paths, pieces_of, tensors_of
from prunecli.models.copies import owned_tensors
from prunecli.models.model import Model, read_weight, saved_values, stand_in
from prunecli.models.resize import assign, assigned
from prunecli.models.streaming import streaming
from prunecli.models.structure import Structure, restructure, restructured
from prunecli.slimming.edits import Edit, Keep, Remove, SetAttribute, SetCfg, SetConfig, SetFile, Shift
from prunecli.slimming.moves import moved_tensors


@dataclass(frozen=True)
class Edited:
    revise: Callable[[], Checkpoint]
    shapes: Mapping[str, Shape]  # of the tensors that shrank, by their names in the checkpoint
    moves: Mapping[str, str | None]  # by the same names, where those of later blocks went; None for a removed one
    groups: Mapping[str, int]  # of the convolutions whose groups changed
    structure: Structure
    cfg: tuple[int | str, ...]  # the checkpoint's own, if it has one
    trial: Callable[[], AbstractContextManager[None]]  # in which the module is the slimmed model
    change_module: Callable[[Manifest], None]  # until this is called, the module is as it was

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """This uses up the original, so of several edits only one may be asked for it."""
        return self.revise()


def apply_edits(
    checkpoint: Checkpoint,
    model: Model,
    edits: Sequence[Edit],
    sliced: Mapping[str, torch.Tensor],
    repaired: Mapping[Tensor, Tensor],
    store: Callable[[torch.Tensor], Tensor],
) -> Edited:
    """`sliced` holds the module's tensors after the Keep edits, and `repaired` the saved ones, calibrated."""
    module, tensors, first, structure = model.module, first_names(model.module), model.copies[0], _structure(edits)
    indices, shifts = _indices(edits), _shifts(edits, first)
    ready = dict(sliced) | {name: _edited(tensors[name], name, indices, shifts) for name in shifts}
    replacements = edited_tensors(model, edits, ready, store, repaired)
    changes = {key: replacements[tensor] for key, tensor in first.state_dict.tensors.items() if tensor in replacements}
    values = {tensors[name]: value for name, value in ready.items()}
    for name in model.absent.intersection(indices):
        values[tensors[name]] = stand_in(shape_after(tensors[name].shape, indices[name]), tensors[name])
    with assigned(module, values) as resized:
        attributes = {path: dict(own) for path, own in resized.items()}
        values |= saved_values(module, first.with_tensors(changes), absent=model.absent) if repaired else {}
    for path, own in structure.attributes.items():
        attributes.setdefault(path, {}).update(own)

    @contextmanager
    def trial() -> Iterator[None]:
        with assigned(module, values), streaming(model, changes), restructured(module, structure):
            yield

    def change_module(manifest: Manifest) -> None:
        assign(module, {tensor: _laid_out_like(tensor, value) for tensor, value in values.items()})
        restructure(module, structure)
        mark_structure(module, manifest)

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
    cfg = next((edit.cfg for edit in edits if isinstance(edit, SetCfg)), ())
    moved = moved_tensors(model, structure, indices, replacements)
    revision = Revision(
        moved.tensors, owned_tensors(model.copies), pickled, cfg, bool(moved.dropped), dropped=moved.dropped
    )
    saved = model.config if checkpoint.path else saved_config(module)
    config = with_changes(module.config, saved, structure.config) if structure.config else {}
    groups = {path: changed["groups"] for path, changed in attributes.items() if "groups" in changed}
    texts = {edit.path: edit.text for edit in edits if isinstance(edit, SetFile)}

    def revise() -> Checkpoint:
        result = revised(checkpoint, revision, config)
        return replace(result, side_texts={**result.side_texts, **texts})

    return Edited(revise, shapes, moved.names, groups, structure, cfg, trial, change_module)


def _structure(edits: Sequence[Edit]) -> Structure:
    attributes: dict[str, dict[str, Any]] = {}
    for path, name, value in (edit for edit in edits if isinstance(edit, SetAttribute)):
        attributes.setdefault(path, {})[name] = value
    removals = [edit for edit in edits if isinstance(edit, Remove)]
    return Structure(
        attributes,
        {edit.key: edit.value for edit in edits if isinstance(edit, SetConfig)},
        {edit.path: edit.removal for edit in removals},
        frozenset(edit.path for edit in removals if edit.closes_up),
    )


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
    store: Callable[[torch.Tensor], Tensor],
    settled: Mapping[Tensor, Tensor] | None = None,
) -> dict[Tensor, Tensor]:
    """The checkpoint's tensors, old to new. `ready` has the module's, which serve where they are in the file's form."""
    tensors, indices, new = tensors_of(model.module), _indices(edits), dict(settled or {})
    names = {tensor: key for key, tensor in reversed(tensors.items())}  # an edit names a tied tensor once
    for copy in model.copies:
        shifts, saved = _shifts(edits, copy), copy.state_dict.tensors
        for key in copy.pieces.keys() & indices.keys():
            if saved[copy.pieces[key][0]] not in new:
                stack = reindex(read_weight(model.module, copy, key, tensors[key]), indices[key])
                new |= {saved[name]: store(piece) for name, piece in pieces_of(model.module, copy, key, stack).items()}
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


def store_for(job: Job[Section], model: Model) -> Callable[[torch.Tensor], Tensor]:
    """Where new tensors wait to be written: in a nameless file, if the model must not be held in memory."""
    if not model.on_disk:
        return from_torch
    folder = job.resources.enter_context(staging(job.writes_to.path)) if job.writes_to else None
    file = File(job.resources.enter_context(tempfile.TemporaryFile(buffering=0, dir=folder)))  # noqa: SIM115

    def keep(value: torch.Tensor) -> Tensor:
        tensor, start = from_torch(value), file.size
        file.write(start, tensor.read())
        return tensor._replace(storage=Storage(file, start, tensor.nbytes))

    return keep
