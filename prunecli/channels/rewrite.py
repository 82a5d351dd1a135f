"""Applying a cut to every copy of the weights in a checkpoint, and to the user's own module."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from prunecli.channels.cfg import updated_cfg
from prunecli.channels.cut import Cut
from prunecli.channels.fold import fold_constants
from prunecli.channels.groups import Graph
from prunecli.channels.reindex import Indices, reindex
from prunecli.channels.trace import trace
from prunecli.checkpoint.live import from_torch, to_torch
from prunecli.checkpoint.revision import revised
from prunecli.checkpoint.table import Checkpoint, Revision
from prunecli.checkpoint.tensor import Shape, Tensor
from prunecli.errors import some_of
from prunecli.models.binding import Binding, module_paths, tensors_of
from prunecli.models.copies import owned_tensors
from prunecli.models.model import Model, saved_values
from prunecli.models.resize import assign, assigned


@dataclass(frozen=True)
class Rewritten:
    checkpoint: Checkpoint
    shapes: Mapping[str, Shape]  # of the tensors that shrank, by their names in the checkpoint
    groups: Mapping[str, int]  # of the convolutions whose groups changed
    cfg: tuple[int | str, ...]  # the checkpoint's own, if it has one
    notes: tuple[str, ...]
    values: Mapping[torch.Tensor, torch.Tensor]  # the module's new tensors
    apply: Callable[[], None]  # changes the module itself


def rewrite(
    checkpoint: Checkpoint,
    model: Model,
    graph: Graph,
    cut: Cut,
    config_changes: Mapping[str, int],
    repaired: Mapping[Tensor, Tensor],
) -> Rewritten:
    """`repaired` holds what calibration made of the checkpoint's tensors."""
    module, tensors = model.module, graph.trace.tensors
    cfg = updated_cfg(graph, checkpoint.cfg, cut.indices) if checkpoint.cfg else None
    shifts, unfolded = fold_constants(graph, graph.trace, cut.choice)
    own = dict(cut.sliced) | {name: _finished(tensors[name], name, cut.indices, shifts) for name in shifts}
    replacements = reindexed_copy(model, graph, model.copies[0], cut.indices, shifts, own)
    for copy in model.copies[1:]:
        own_shifts = shifts
        if not copy.problems and graph.trace.recorder.hollow:  # its constants are its own
            with assigned(module, saved_values(module, copy)):
                own_shifts, _ = fold_constants(graph, trace(model), cut.choice)
        replacements = reindexed_copy(model, graph, copy, cut.indices, own_shifts, {}) | replacements

    values = {tensors[name]: value for name, value in own.items()}
    if repaired:
        saved = model.copies[0].state_dict.tensors
        replacements |= repaired
        changes = {key: replacements[tensor] for key, tensor in saved.items() if tensor in replacements}
        values |= saved_values(module, model.copies[0].with_tensors(changes))
    extras: dict[str, Any] = {}
    present: Any = vars(module).get("cfg")
    if type(present) in (list, tuple) and all(type(entry) in (int, str) for entry in present):
        extras["cfg"] = type(present)(updated_cfg(graph, present, cut.indices) or present)

    def apply() -> None:
        assign(module, {tensor: _laid_out_like(tensor, value) for tensor, value in values.items()})
        vars(module).update(extras)
        for key, width in config_changes.items():
            setattr(module.config, key, width)

    with assigned(module, values) as attributes:
        pass
    attributes = {**attributes, "": {**attributes.get("", {}), **extras}}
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
    revision = Revision(replacements, owned_tensors(model.copies), pickled, tuple(cfg or ()))
    result, notes = revised(checkpoint, revision, config_changes), tuple[str, ...]()
    if checkpoint.cfg and cfg is None:
        notes += ("The checkpoint's `cfg` cannot describe the new widths and was left as it is. Use `prunecli.load`.",)
    if copies := [copy.label for copy in model.copies[1:] if not (model.folder and copy in model.twins)]:
        notes += (f"{some_of(copies)}, a copy of the weights, was cut to match.",)
    if unfolded and not repaired:
        names = some_of([model.name_on_disk(name) for name in unfolded])
        notes += (f"No bias or BatchNorm follows {names}, so the removed channels' constants could not be folded.",)
    groups = {path: changed["groups"] for path, changed in attributes.items() if "groups" in changed}
    return Rewritten(result, shapes, groups, tuple(cfg or ()), notes, values, apply)


def _laid_out_like(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    is_channels_last = old.ndim == 4 and old.stride(1) == 1 and not old.is_contiguous()
    return new.contiguous(memory_format=torch.channels_last) if is_channels_last else new


def _finished(tensor: torch.Tensor, name: str, indices: Indices, shifts: Mapping[str, torch.Tensor]) -> torch.Tensor:
    if name in shifts:
        tensor = (tensor.detach().cpu().double() + shifts[name].cpu()).to(tensor.dtype).to(tensor.device)
    return reindex(tensor, indices.get(name, {}))


def reindexed_copy(
    model: Model,
    graph: Graph,
    copy: Binding,
    indices: Indices,
    shifts: Mapping[str, torch.Tensor],
    ready: Mapping[str, torch.Tensor],
    keep: Callable[[torch.Tensor], Tensor] = from_torch,
) -> dict[Tensor, Tensor]:
    """Values come from the file wherever the module holds them in another type or form."""
    replacements: dict[Tensor, Tensor] = {}
    for key, tensor in tensors_of(model.module).items():
        name = graph.trace.recorder.names.get(id(tensor), key)
        if key not in copy.keys or not (name in indices or name in shifts):
            continue
        saved = copy.state_dict.tensors[copy.keys[key]]
        is_ready = name in ready and str(tensor.dtype) == f"torch.{saved.dtype.name}" and key not in copy.masks
        if saved not in replacements:
            replacements[saved] = keep(ready[name] if is_ready else _finished(to_torch(saved), name, indices, shifts))
        followers = [copy.state_dict.tensors[other] for other in copy.followers.get(key, ())]
        for follower in (*followers, *copy.state_dict.shadows.get(copy.keys[key], ())):
            if follower not in replacements:
                replacements[follower] = keep(_finished(to_torch(follower), name, indices, {}))
    return replacements
