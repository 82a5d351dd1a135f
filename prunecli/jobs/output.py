"""Where a job's result goes: nowhere in a dry run, into a live module, or through a stage to its name."""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from prunecli.checkpoint.destination import Destination, publish_with_data, staging
from prunecli.checkpoint.draft import Draft, memory_draft, start_draft
from prunecli.checkpoint.manifest import Manifest
from prunecli.checkpoint.onnx_file import data_path
from prunecli.checkpoint.reader import Source, open_checkpoint
from prunecli.checkpoint.table import Checkpoint
from prunecli.progress import progress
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
    return write(open_checkpoint(source, None, resources), destination, manifest, resources, quiet=True)[0]


def write(
    checkpoint: Checkpoint, destination: Destination, manifest: Manifest | None, resources: ExitStack, quiet: bool
) -> tuple[int, tuple[str, ...]]:
    """Write a checkpoint as it stands. Returns the size of its weight files, and notes on what was left out."""
    staged = stage_for(destination, resources)
    draft = start_draft(checkpoint, staged, destination.form, manifest or Manifest(), resources)
    tasks = draft.copy_tasks(checkpoint)
    with progress("Writing", sum(task.size for task in tasks), quiet) as advance:
        run_tasks(tasks, advance)
    return finish(draft, staged, destination, manifest), draft.notes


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
