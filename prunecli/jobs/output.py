"""Where a job's result goes: nowhere in a dry run, into a live module, or through a stage to its name."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from prunecli.checkpoint.destination import Destination, publish_with_data, staging
from prunecli.checkpoint.draft import Draft, left_out_of, memory_draft, start_draft
from prunecli.checkpoint.manifest import Manifest
from prunecli.checkpoint.reader import Source, open_checkpoint
from prunecli.checkpoint.revision import STALE_OPTIMIZER
from prunecli.checkpoint.table import Checkpoint, data_path
from prunecli.errors import some_of
from prunecli.progress import progress
from prunecli.reporting.report import LeftOut, Report
from prunecli.workers import run_tasks


@dataclass(frozen=True)
class Output:
    draft: Draft
    staged: Path | None  # where the output is written before it gets its name


def begin(
    checkpoint: Checkpoint,
    destination: Destination | None,
    changing: Collection[str],
    largest_manifest: Manifest,
    resources: ExitStack,
) -> Output:
    """A live module gets fresh memory for the `changing` tensors, so that a failure leaves it as it was."""
    staged = stage_for(destination, resources) if destination else None
    if checkpoint.path is None:
        return Output(memory_draft({n: t for n, t in checkpoint.named_tensors() if n in changing}), staged)
    assert destination is not None and staged is not None
    return Output(start_draft(checkpoint, staged, destination.form, largest_manifest, resources), staged)


def commit(
    output: Output, source: Source, destination: Destination | None, manifest: Manifest | None, resources: ExitStack
) -> int | None:
    """Make the result real, and return the size of the weight files if any were written."""
    if output.draft.files:
        assert destination is not None and output.staged is not None
        return finish(output.draft, output.staged, destination, manifest)
    from torch import nn

    from prunecli.checkpoint.live import mark_pruned, write_module

    assert isinstance(source, nn.Module)
    write_module(source, output.draft.targets)
    mark_pruned(source, manifest.tensors if manifest else ())
    if destination is None:
        return None
    return write(open_checkpoint(source, None, resources), destination, manifest, resources, quiet=True)


def write(
    checkpoint: Checkpoint, destination: Destination, manifest: Manifest | None, resources: ExitStack, quiet: bool
) -> int:
    """Write a checkpoint as it stands. Returns the size of its weight files."""
    staged = stage_for(destination, resources)
    draft = start_draft(checkpoint, staged, destination.form, manifest or Manifest(), resources)
    tasks = draft.copy_tasks(checkpoint)
    with progress("Writing", sum(task.size for task in tasks), quiet) as advance:
        run_tasks(tasks, advance)
    return finish(draft, staged, destination, manifest)


def with_left_out(report: Report, checkpoint: Checkpoint, destination: Destination | None) -> Report:
    """The report, naming all that the output lacks of the checkpoint."""
    return naming(report, left_out_of(checkpoint, destination.form) if destination else {})


def naming(report: Report, left_out: Mapping[str, str]) -> Report:
    by_reason: dict[str, list[str]] = {}
    for name, reason in left_out.items():
        by_reason.setdefault(reason, []).append(name)
    notes = ["Optimizer state was dropped: it no longer matches the weights."] * (STALE_OPTIMIZER in by_reason)
    notes += [f"Left out ({reason}): {some_of(names, 12)}." for reason, names in by_reason.items()]
    return replace(report, left_out=tuple(LeftOut(*entry) for entry in left_out.items()), notes=(*notes, *report.notes))


def stage_for(destination: Destination, resources: ExitStack) -> Path:
    """Under its own name, which an ONNX model records for its external data."""
    folder = resources.enter_context(staging(destination.path)) / "new"
    folder.mkdir()
    return folder / (destination.path.name or "output")


def finish(draft: Draft, staged: Path, destination: Destination, manifest: Manifest | None) -> int:
    draft.finish(manifest)
    size = sum(path.stat().st_size for path in (*draft.files, data_path(staged)) if path.exists())
    publish_with_data(staged, destination)
    return size
