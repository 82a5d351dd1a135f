"""Calibrating every copy of the model in a checkpoint, each from its own weights."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from prunecli.checkpoint.live import to_torch
from prunecli.checkpoint.table import Checkpoint
from prunecli.checkpoint.tensor import Tensor
from prunecli.errors import some_of
from prunecli.models.binding import Binding
from prunecli.models.model import Model
from prunecli.models.saving import shared_with_copies
from prunecli.recovery.brief import Brief
from prunecli.recovery.calibration import Setting, calibrate, estimate
from prunecli.reporting.report import Calibration


class Repair(NamedTuple):
    tensors: Mapping[Tensor, Tensor]  # old to new
    calibration: Calibration | None  # of the first copy
    notes: tuple[str, ...] = ()


def repair_copies(
    checkpoint: Checkpoint,
    model: Model,
    brief_of: Callable[[Model], Brief],
    setting: Setting,
    output: Path | None,
    origin: object,
    dry_run: bool,
    resources: ExitStack,
) -> Repair:
    """Those that --key chose. A copy that equals the first gets its result."""
    chosen = [copy for copy in model.copies[1:] if copy.state_dict.place in {d.place for d in checkpoint.state_dicts}]
    distinct = [copy for copy in chosen if copy not in model.twins]
    if dry_run:
        report = estimate(model, brief_of(model), setting)
        return Repair({}, replace(report, estimated_seconds=(report.estimated_seconds or 0) * (1 + len(distinct))))

    changes, report = calibrate(model, brief_of(model), setting, output, origin, resources)
    new = shared_with_copies(model, changes, [copy for copy in chosen if copy in model.twins])
    for index, copy in enumerate(distinct, 1):
        whole, borrowed = _completed(copy, model.copies[0])
        alone = replace(model, copies=[whole])
        given = {key: to_torch(new[tensor]) for key, tensor in borrowed.items() if tensor in new}
        journal = output and output.with_name(f"{output.name}.{index}")
        changes, _ = calibrate(alone, replace(brief_of(alone), given=given), setting, journal, origin, resources)
        new = shared_with_copies(alone, changes, []) | new
    names = some_of([copy.label for copy in distinct])
    note = f"{names} was repaired from its own weights too; the figures are those of {model.copies[0].label}."
    return Repair(new, report, (*setting.notes, *[note] * bool(distinct)))


def _completed(copy: Binding, first: Binding) -> tuple[Binding, dict[str, Tensor]]:
    """An average of the parameters alone runs with the first copy's buffers. Also gives what it borrows, by key."""
    own, saved = copy.state_dict.tensors, first.state_dict.tensors
    borrowed = {
        key: saved[name]
        for key, name in first.keys.items()
        if key not in copy.keys or own[copy.keys[key]] == saved[name]
    }
    # Under these names no layer of the plan has them, so they stay as they are given.
    state_dict = replace(copy.state_dict, tensors={**own, **{f"\0{key}": tensor for key, tensor in borrowed.items()}})
    return replace(copy, state_dict=state_dict, keys={**copy.keys, **{key: f"\0{key}" for key in borrowed}}), borrowed
