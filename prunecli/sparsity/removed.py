"""The file of removed values: writing its table, and putting the values back.

It is safetensors. For each tensor that changed it holds the old bits XOR the new, which for a
masked tensor is simply what was removed. Weight norm's g is not masked but rescaled, so its new
value is there too. Calibration changes more than it masks, so for its tensors the file holds the dense ones.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from prunecli.checkpoint import dtypes
from prunecli.checkpoint.dtypes import Array
from prunecli.checkpoint.formats import safetensors_file
from prunecli.checkpoint.formats.detect import open_file, reading
from prunecli.checkpoint.ownership import REMOVED_KEY
from prunecli.checkpoint.pieces import piece_work
from prunecli.checkpoint.storage import Handle
from prunecli.checkpoint.table import Checkpoint
from prunecli.checkpoint.tensor import Box, Tensor
from prunecli.errors import InputError
from prunecli.sparsity.effective import in_order
from prunecli.sparsity.layer import Layer
from prunecli.sparsity.weights import APEX_REMOVED_SUFFIX, find_weights
from prunecli.workers import WorkItem, run_work

PRUNED_GAIN_SUFFIX = ":pruned"
_DENSE_SUFFIX = ":dense"
_VERSIONS = ("1", "2")  # the second only for a file with dense tensors
Edit = Callable[[Tensor], list[WorkItem[list[None]]]]  # takes the target of the tensor that it restores


def removed_path(checkpoint_path: Path) -> Path:
    """Beside the checkpoint and with a suffix of its own, so that no loader takes it for weights."""
    path = checkpoint_path if checkpoint_path.name not in ("", "..") else checkpoint_path.resolve()
    return path.with_name(f"{path.name}.removed")


def lay_out_removed(
    layers: Sequence[Layer], handle: Handle, bare_names: bool, dense: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Where to record each tensor that pruning may change, by its name in the input. `dense` ones are written now."""
    tensors, saved_names = {}, {}
    for weight in (layer.weight for layer in layers if layer.pattern):
        for role, key in ((None, weight.key), *weight.companions.items()):
            if (bare_names and key in weight.state_dict.cached) or weight.state_dict.prefix + key in dense:
                continue
            for suffix in ("", PRUNED_GAIN_SUFFIX) if role == "gain" else ("",):
                name = weight.state_dict.prefix + key + suffix
                saved_names[name] = key + suffix if bare_names else name
                tensors[saved_names[name]] = weight.state_dict.tensors[key]
    prefix = layers[0].weight.state_dict.prefix if bare_names else ""
    whole = {name.removeprefix(prefix) + _DENSE_SUFFIX: tensor for name, tensor in dense.items()}
    targets, layout = safetensors_file.lay_out_new(tensors | whole, {REMOVED_KEY: _VERSIONS[bool(dense)]}, handle, 0)
    run_work([item for name, tensor in whole.items() for item in _replacing_work(tensor, targets[name])])
    layout.finish(None)
    return {name: targets[saved] for name, saved in saved_names.items()}


def restoring_edits(checkpoint: Checkpoint, path: Path | None, resources: ExitStack) -> dict[str, Edit]:
    """From the given file, else from the one beside the checkpoint, else from Apex ASP's buffers."""
    if path is None and checkpoint.path and removed_path(checkpoint.path).exists():
        is_stale = checkpoint.manifest is not None and not checkpoint.manifest.removed_kept
        path = None if is_stale else removed_path(checkpoint.path)
    edits = _recorded_edits(checkpoint, path, resources) if path else _apex_edits(checkpoint)
    if not edits:
        raise InputError(
            f"The values removed from {checkpoint.source} were not kept beside it. Name their file with "
            "`restore --removed`, or run sparsify on the dense checkpoint with --keep-removed."
        )
    return edits


def _recorded_edits(checkpoint: Checkpoint, path: Path, resources: ExitStack) -> dict[str, Edit]:
    with reading(path):
        records, metadata = safetensors_file.read_header(open_file(path, resources))
        if metadata.get(REMOVED_KEY) not in _VERSIONS:
            raise InputError("it is not a file of removed values that this prunecli reads. Check the path")
    tensors = dict(checkpoint.named_tensors())
    saved = safetensors_file.tensors_of(records)
    if checkpoint.folder and not any("/" in name for name in saved):  # its model was alone in the folder then
        saved = {checkpoint.state_dicts[0].prefix + name: record for name, record in saved.items()}
    mismatch = f"{path} does not belong to {checkpoint.source}"
    edits: dict[str, Edit] = {}
    for name, record in saved.items():
        tensor = tensors.get(name.removesuffix(PRUNED_GAIN_SUFFIX).removesuffix(_DENSE_SUFFIX))
        if tensor is None and checkpoint.unchosen:
            continue
        if tensor is None or (record.shape, record.dtype) != (tensor.shape, tensor.dtype):
            raise InputError(f"{mismatch}: {name} is missing or differs in shape or type. Check both paths.")
        if name.endswith(PRUNED_GAIN_SUFFIX):
            continue
        if name.endswith(_DENSE_SUFFIX):
            if not (checkpoint.manifest and checkpoint.manifest.removed_kept):
                raise InputError(
                    f"{path} undoes a run with --calibration, which would also undo any training of "
                    f"{checkpoint.source} since. Restore the checkpoint that the run wrote."
                )
            edits[name.removesuffix(_DENSE_SUFFIX)] = partial(_replacing_work, record)
        elif name + PRUNED_GAIN_SUFFIX in saved:
            edits[name] = partial(_gain_work, tensor, record, saved[name + PRUNED_GAIN_SUFFIX])
        elif name.endswith(APEX_REMOVED_SUFFIX):
            edits[name] = partial(_edit_work, np.bitwise_xor, tensor, record)
        else:
            clash = f"{mismatch}: {name} has weights where the removed ones go. Were its masks held in training?"
            edits[name] = partial(_edit_work, partial(_put_back, tensor.dtype, clash), tensor, record)
    return edits


def _apex_edits(checkpoint: Checkpoint) -> dict[str, Edit]:
    edits: dict[str, Edit] = {}
    for weight in (weight for state_dict in checkpoint.state_dicts for weight in find_weights(state_dict)):
        if {"apex_mask", "apex_removed"} <= weight.companions.keys():
            values, mask, removed = (weight.values, weight.companion("apex_mask"), weight.companion("apex_removed"))
            one = dtypes.from_float64(np.ones(1), mask.dtype)[0] if mask.dtype.layout else 1
            edits[weight.name] = partial(_edit_work, partial(_fill_zeros, values.dtype), values, removed)
            edits[weight.companion_name("apex_mask")] = partial(_edit_work, partial(_constant, one), mask, mask)
            edits[weight.companion_name("apex_removed")] = partial(_edit_work, partial(_constant, 0), removed, removed)
    return edits


def _edit_work(
    combine: Callable[[Array, Array], Array], current: Tensor, record: Tensor, target: Tensor
) -> list[WorkItem[list[None]]]:
    order = current.geometry.order
    current, record, target = (in_order(tensor, order) for tensor in (current, record, target))

    def edit(box: Box) -> None:
        target.write(combine(current.read(box), record.read(box)), box)

    return piece_work(current, edit)


def _replacing_work(new: Tensor, target: Tensor) -> list[WorkItem[list[None]]]:
    return _edit_work(lambda bits, same: bits, new, new, target)


def _put_back(dtype: dtypes.DType, clash: str, current: Array, removed: Array) -> Array:
    was_removed = removed != 0
    if (dtypes.magnitudes(current, dtype) * was_removed).any():
        raise InputError(clash)
    restored: Array = current * ~was_removed | removed
    return restored


def _fill_zeros(dtype: dtypes.DType, current: Array, removed: Array) -> Array:
    return np.where(dtypes.magnitudes(current, dtype) == 0, removed, current)


def _constant(value: int, current: Array, record: Array) -> Array:
    return np.full_like(current, value)


def _gain_work(current: Tensor, record: Tensor, as_pruned: Tensor, target: Tensor) -> list[WorkItem[list[None]]]:
    def edit() -> list[None]:
        now, change, pruned = (tensor.read().reshape(-1) for tensor in (current, record, as_pruned))
        old = pruned ^ change
        # If training has moved g since, it keeps that gain and only the shortening is undone.
        factor, dense, shortened = (dtypes.to_float64(bits, current.dtype) for bits in (now, old, pruned))
        scaled = np.divide(factor * dense, shortened, out=dense.copy(), where=shortened != 0)
        target.write(np.where(now == pruned, old, dtypes.from_float64(scaled, current.dtype)).reshape(current.shape))
        return []

    return [WorkItem(0, edit)]
