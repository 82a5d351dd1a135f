"""A checkpoint with some of its tensors replaced, possibly by others of another shape."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from prunecli.checkpoint.folder import is_index
from prunecli.checkpoint.state_dicts import is_training_state
from prunecli.checkpoint.table import Checkpoint, Revision, StateDict


def revised(
    checkpoint: Checkpoint, revision: Revision, config_changes: Mapping[str, Any]
) -> tuple[Checkpoint, tuple[str, ...]]:
    """The checkpoint to write, and notes on what it lost. This uses up the original."""
    results = [file.revise(revision) for file in checkpoint.files]
    optimizers = [path for path in checkpoint.side_files if is_training_state(path.name.partition(".")[0])]

    def with_new_tensors(state_dict: StateDict) -> StateDict:
        tensors = {
            key: revision.tensors.get(tensor, tensor)
            for key, tensor in state_dict.tensors.items()
            if not any(map(is_training_state, key.split(".")))
        }
        return replace(state_dict, tensors=tensors, config=config if config_changes else state_dict.config)

    texts = {path: _resized_index(path, checkpoint, revision) for path in checkpoint.side_files if is_index(path)}
    config = {**checkpoint.state_dicts[0].config, **config_changes}
    if config_changes and checkpoint.folder:
        texts[checkpoint.folder / "config.json"] = json.dumps(config, indent=2) + "\n"
    result = replace(
        checkpoint,
        state_dicts=tuple(map(with_new_tensors, checkpoint.state_dicts)),
        files=tuple(replace(file, lay_out=new) for file, (new, _) in zip(checkpoint.files, results, strict=True)),
        side_files=tuple(path for path in checkpoint.side_files if path not in optimizers),
        side_texts=texts,
    )
    has_dropped = optimizers or any(dropped for _, dropped in results)
    return result, ("Optimizer state was dropped: it no longer matches the weights.",) if has_dropped else ()


def _resized_index(path: Path, checkpoint: Checkpoint, revision: Revision) -> str:
    index = json.loads(path.read_bytes())
    shards = {path.parent / name for name in index["weight_map"].values()}
    own = {t for file in checkpoint.files if file.path in shards for d in file.state_dicts for t in d.tensors.values()}
    changes = [(old, new) for old, new in revision.tensors.items() if old in own]
    totals = index.get("metadata")
    for key, measure in (("total_size", "nbytes"), ("total_parameters", "numel")):
        if isinstance(totals, dict) and type(totals.get(key)) is int:
            totals[key] += sum(getattr(new, measure) - getattr(old, measure) for old, new in changes)
    return json.dumps(index, indent=2) + "\n"
