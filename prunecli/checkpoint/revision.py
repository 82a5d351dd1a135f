"""A checkpoint with some of its tensors replaced, possibly by others of another shape."""

import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from prunecli.checkpoint.formats.folder import is_index
from prunecli.checkpoint.table import Checkpoint, Revision, StateDict
from prunecli.checkpoint.training_state import flat_moments, stale_optimizers

STALE_OPTIMIZER = "optimizer state that no longer matches the weights"


def revised(checkpoint: Checkpoint, revision: Revision, config_changes: Mapping[str, Any]) -> Checkpoint:
    """The checkpoint to write, with what it lost in `left_out`. This uses up the original."""
    everything, home = (*checkpoint.state_dicts, *checkpoint.unchosen), checkpoint.state_dicts[0].folder
    changing = revision.dropped.union(revision.tensors)
    touched = [d for d in everything if not changing.isdisjoint(d.tensors.values())]
    moments = {
        d.prefix + key: d.tensors[key]
        for d in touched
        for key in flat_moments(d.tensors)
        if d.tensors[key] not in revision.owned
    }
    emptied = {file: stale_optimizers(file.optimizers, file.state_dicts, revision) for file in checkpoint.files}
    revision = replace(
        revision,
        emptied=[state for own in emptied.values() for state in own],
        dropped=revision.dropped.union(moments.values()),
    )
    stale_files = _stale_optimizer_files(checkpoint, revision)
    lost = [*moments, *(_name(checkpoint, path) for path in stale_files)]
    for file, states in emptied.items():
        lost += [f"{_name(checkpoint, file.path)}/{state.place}".strip("/") for state in states]
    config = {**checkpoint.state_dicts[0].config, **config_changes}

    def with_new_tensors(state_dict: StateDict) -> StateDict:
        tensors = {k: revision.tensors.get(t, t) for k, t in state_dict.tensors.items() if t not in revision.dropped}
        extra = {key: revision.extra.get(old, old) for key, old in state_dict.extra.items()}
        is_described = config_changes and state_dict.folder == home
        return replace(state_dict, tensors=tensors, extra=extra, config=config if is_described else state_dict.config)

    texts = {d.path: _resized_index(d, revision) for d in touched if d.path and is_index(d.path)}
    if config_changes and home:
        texts[home / "config.json"] = json.dumps(config, indent=2) + "\n"
    # No index lists a shard that has lost all its tensors.
    held = {file: {tensor for d in file.state_dicts for tensor in d.tensors.values()} for file in checkpoint.files}
    revisions = ((file, file.revise(revision)) for file, own in held.items() if not own or own - revision.dropped)
    return replace(
        checkpoint,
        state_dicts=tuple(map(with_new_tensors, checkpoint.state_dicts)),
        files=tuple(replace(file, lay_out=lay_out, revised_size=size) for file, (lay_out, size) in revisions),
        side_files=tuple(path for path in checkpoint.side_files if path not in stale_files),
        side_texts=texts,
        left_out={**checkpoint.left_out, **dict.fromkeys(lost, STALE_OPTIMIZER)},
    )


def without(checkpoint: Checkpoint, paths: Collection[Path], reason: str) -> Checkpoint:
    """A folder less these sets of weights, each given by its file or its index."""
    everything = (*checkpoint.state_dicts, *checkpoint.unchosen)
    media = {t.storage for d in everything if d.path in paths for t in d.tensors.values()}
    gone = {
        file.path
        for file in checkpoint.files
        if file.path in paths or any(t.storage in media for d in file.state_dicts for t in d.tensors.values())
    }.union(paths)
    return replace(
        checkpoint,
        state_dicts=tuple(d for d in checkpoint.state_dicts if d.path not in gone),
        unchosen=tuple(d for d in checkpoint.unchosen if d.path not in gone),
        files=tuple(file for file in checkpoint.files if file.path not in gone),
        side_files=tuple(path for path in checkpoint.side_files if path not in gone),
        left_out={**checkpoint.left_out, **{_name(checkpoint, path): reason for path in sorted(gone)}},
    )


def _name(checkpoint: Checkpoint, path: Path) -> str:
    return path.relative_to(checkpoint.folder).as_posix() if checkpoint.folder else ""


def _stale_optimizer_files(checkpoint: Checkpoint, revision: Revision) -> list[Path]:
    """Each belongs to a network in its own folder."""
    stale = []
    for folder in {path.parent for path in checkpoint.optimizer_files}:
        own = {path: states for path, states in checkpoint.optimizer_files.items() if path.parent == folder}
        networks = [d for d in (*checkpoint.state_dicts, *checkpoint.unchosen) if d.folder == folder]
        found = stale_optimizers([state for states in own.values() for state in states], networks, revision)
        stale += [path for path, states in own.items() if any(state in found for state in states)]
    return sorted(stale)


def _resized_index(state_dict: StateDict, revision: Revision) -> str:
    assert state_dict.path is not None
    index = json.loads(state_dict.path.read_bytes())
    old = set(state_dict.tensors.values())
    new = [revision.tensors.get(tensor, tensor) for tensor in old - revision.dropped]
    totals = index.get("metadata")
    for key, measure in (("total_size", "nbytes"), ("total_parameters", "numel")):
        if isinstance(totals, dict) and type(totals.get(key)) is int:
            totals[key] += sum(getattr(t, measure) for t in new) - sum(getattr(t, measure) for t in old)
    index["weight_map"] = {
        key: shard for key, shard in index["weight_map"].items() if state_dict.tensors.get(key) not in revision.dropped
    }
    return json.dumps(index, indent=2) + "\n"
