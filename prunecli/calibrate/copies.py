"""Calibrating every copy of the model in a checkpoint, each from its own weights."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from prunecli.calibrate.calibration import Context, calibrate, estimate
from prunecli.calibrate.plan import Plan
from prunecli.checkpoint.live import to_torch
from prunecli.checkpoint.tensor import Tensor
from prunecli.config.schema import PruningSpec
from prunecli.errors import some_of
from prunecli.job import Job
from prunecli.models.binding import Binding
from prunecli.models.model import Model
from prunecli.models.saving import shared_with_copies
from prunecli.results import Calibration


class Repair(NamedTuple):
    tensors: Mapping[Tensor, Tensor]  # old to new
    calibration: Calibration | None  # of the first copy
    notes: tuple[str, ...] = ()


def repair_copies(job: Job[PruningSpec], model: Model, plan_of: Callable[[Model], Plan], context: Context) -> Repair:
    """Those that --key chose. A copy that equals the first gets its result."""
    checkpoint, output = job.checkpoint, job.writes_to.path if job.writes_to and job.checkpoint.path else None
    chosen = [copy for copy in model.copies[1:] if copy.state_dict.place in {d.place for d in checkpoint.state_dicts}]
    distinct = [copy for copy in chosen if copy not in model.duplicates]
    if job.dry_run:
        spent, report = time.perf_counter() - context.started, estimate(model, plan_of(model), context)
        seconds = spent + (report.estimated_seconds or 0) * (1 + len(distinct))
        return Repair({}, replace(report, estimated_seconds=round(seconds, 1)), context.notes)

    changes, report = calibrate(job, model, plan_of(model), context, output)
    new = shared_with_copies(model, changes, [copy for copy in chosen if copy in model.duplicates])
    for index, copy in enumerate(distinct, 1):
        whole, borrowed = _completed(copy, model.copies[0])
        alone = replace(model, copies=[whole])
        given = {key: to_torch(new[tensor]) for key, tensor in borrowed.items() if tensor in new}
        own_output = output and output.with_name(f"{output.name}.{index}")
        changes, _ = calibrate(job, alone, replace(plan_of(alone), given=given), context, own_output)
        new = shared_with_copies(alone, changes, []) | new
    names = some_of([copy.label for copy in distinct])
    note = f"{names} was repaired from its own weights too; the figures are those of {model.copies[0].label}."
    report = replace(report, seconds=round(time.perf_counter() - context.started, 3))
    return Repair(new, report, (*context.notes, *[note] * bool(distinct)))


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
