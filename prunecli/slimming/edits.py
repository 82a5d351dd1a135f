"""Step 3, edit: a cut as plain values that say what changes. `apply.py` carries them out."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from prunecli.checkpoint.table import Checkpoint
from prunecli.errors import some_of
from prunecli.graph.groups import Graph
from prunecli.graph.reindex import Indices, shape_after
from prunecli.graph.trace import trace
from prunecli.models.adapters.huggingface_config import rebuilt, shapes_in, without_alignment_heads
from prunecli.models.binding import Binding
from prunecli.models.model import Model, saved_values
from prunecli.models.resize import assigned
from prunecli.models.structure import Removal, Structure, is_inside, renumbered
from prunecli.slimming.cfg import updated_cfg
from prunecli.slimming.cut import Cut
from prunecli.slimming.fold import fold_constants


class Keep(NamedTuple):
    """Keep these indices of a tensor's axis, in this order."""

    tensor: str
    axis: int
    indices: torch.Tensor


class Shift(NamedTuple):
    """Add to a bias or a running mean, at its full size, in one copy of the weights."""

    copy: Binding
    tensor: str
    values: torch.Tensor


class SetAttribute(NamedTuple):
    """Of the module at a path. A layer's own sizes, such as `out_channels`, follow its weight without one."""

    path: str
    name: str
    value: Any


class SetConfig(NamedTuple):
    """In a Hugging Face config. The key of a nested one is dotted."""

    key: str
    value: Any


class SetFile(NamedTuple):
    """Beside the weights."""

    path: Path
    text: str


class Remove(NamedTuple):
    """A block or a branch, with its tensors. With `closes_up`, the later blocks of its list take its place."""

    path: str
    removal: Removal
    closes_up: bool


class SetCfg(NamedTuple):
    """The list in a `{cfg, state_dict}` checkpoint."""

    cfg: tuple[int | str, ...]


Edit = Keep | Shift | SetAttribute | SetConfig | SetFile | Remove | SetCfg


def keeping(indices: Indices) -> list[Edit]:
    return [Keep(name, axis, kept) for name, own in indices.items() for axis, kept in own.items()]


def edits_for(
    checkpoint: Checkpoint, model: Model, graph: Graph, cut: Cut, is_repaired: bool
) -> tuple[list[Edit], list[str]]:
    """With notes on what cannot follow the cut."""
    shifts, unfolded = fold_constants(graph, graph.trace, cut.choice)
    edits, notes = [*keeping(cut.indices), *_structure_edits(cut.structure)], []
    for copy in model.copies:
        own = shifts
        if copy is not model.copies[0] and not copy.problems and graph.trace.recorder.is_shape_only:
            with assigned(model.module, saved_values(model.module, copy)):  # its constants are its own
                own, _ = fold_constants(graph, trace(model, hints=graph.trace.recorder.hints), cut.choice)
        edits += [Shift(copy, name, values) for name, values in own.items()]
    present: Any = vars(model.module).get("cfg")
    if type(present) in (list, tuple) and all(type(entry) in (int, str) for entry in present):
        edits.append(SetAttribute("", "cfg", type(present)(updated_cfg(graph, present, cut.indices) or present)))
    if checkpoint.folder and cut and not _is_described(model, graph, cut):
        notes.append("config.json cannot describe the new widths, so load the output with `prunecli.load`.")
    moves_heads = cut.structure.deleted or any(group.kind == "heads" for group in cut.choice)
    if moves_heads and model.folder and (rewritten := without_alignment_heads(model.folder)):
        edits.append(SetFile(*rewritten))
        notes.append("generation_config.json lost its `alignment_heads`, so token timestamps need new ones.")
    if checkpoint.cfg and (cfg := updated_cfg(graph, checkpoint.cfg, cut.indices)):
        edits.append(SetCfg(tuple(cfg)))
    elif checkpoint.cfg:
        notes.append(
            "The checkpoint's `cfg` cannot describe the new widths and was left as it is. Use `prunecli.load`."
        )
    if copies := [copy.label for copy in model.copies[1:] if not (model.folder and copy in model.duplicates)]:
        notes.append(f"{some_of(copies)}, a copy of the weights, was cut to match.")
    if unfolded and not is_repaired:
        names = some_of([model.name_on_disk(name) for name in unfolded])
        notes.append(f"No bias or BatchNorm follows {names}, so the removed channels' constants could not be folded.")
    return edits, notes


def _structure_edits(structure: Structure) -> Iterator[Edit]:
    yield from (SetAttribute(path, *item) for path, own in structure.attributes.items() for item in own.items())
    yield from (SetConfig(*item) for item in structure.config.items())
    yield from (Remove(path, removal, path in structure.deleted) for path, removal in structure.removed.items())


def _is_described(model: Model, graph: Graph, cut: Cut) -> bool:
    """Whether the changed config alone gives the slimmed model's shapes."""
    structure = cut.structure
    built = (
        structure.config and structure.deleted >= structure.removed.keys() and rebuilt(model.module, structure.config)
    )
    shapes = shapes_in(built) if isinstance(built, torch.nn.Module) else {}
    return all(
        shapes.get(renumbered(name, structure.deleted)) == shape_after(tensor.shape, cut.indices.get(name, {}))
        for name, tensor in graph.trace.tensors.items()
        if not is_inside(name, structure.deleted)
    )
