"""Where a job's result goes: nowhere in a dry run, into a live module, or through a stage to its name."""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from prunecli.checkpoint.destination import Destination, publish_with_data, staging
from prunecli.checkpoint.manifest import Manifest
from prunecli.checkpoint.reader import Source, open_checkpoint
from prunecli.checkpoint.table import Checkpoint, data_path
from prunecli.checkpoint.writer import Writer, memory_writer, start_writer
from prunecli.progress import progress
from prunecli.workers import run_work


@dataclass(frozen=True)
class Output:
    writer: Writer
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
        return Output(memory_writer({n: t for n, t in checkpoint.named_tensors() if n in changing}), staged)
    assert destination is not None and staged is not None
    return Output(start_writer(checkpoint, staged, destination.form, largest_manifest, resources), staged)


def commit(
    output: Output, source: Source, destination: Destination | None, manifest: Manifest | None, resources: ExitStack
) -> int | None:
    """Make the result real, and return the size of the weight files if any were written."""
    if output.writer.files:
        assert destination is not None and output.staged is not None
        return finish(output.writer, output.staged, destination, manifest)
    from torch import nn

    from prunecli.checkpoint.live import mark_pruned, write_module

    assert isinstance(source, nn.Module)
    write_module(source, output.writer.targets)
    mark_pruned(source, manifest.tensors if manifest else ())
    if destination is None:
        return None
    return write(open_checkpoint(source, None, resources), destination, manifest, resources, quiet=True)


def write(
    checkpoint: Checkpoint, destination: Destination, manifest: Manifest | None, resources: ExitStack, quiet: bool
) -> int:
    """Write a checkpoint as it stands. Returns the size of its weight files."""
    staged = stage_for(destination, resources)
    writer = start_writer(checkpoint, staged, destination.form, manifest or Manifest(), resources)
    items = writer.copy_work(checkpoint)
    with progress("Writing", sum(item.size for item in items), quiet) as advance:
        run_work(items, advance)
    return finish(writer, staged, destination, manifest)


def stage_for(destination: Destination, resources: ExitStack) -> Path:
    """Under its own name, which an ONNX model records for its external data."""
    folder = resources.enter_context(staging(destination.path)) / "new"
    folder.mkdir()
    return folder / destination.path.absolute().name


def finish(writer: Writer, staged: Path, destination: Destination, manifest: Manifest | None) -> int:
    writer.finish(manifest)
    size = sum(path.stat().st_size for path in (*writer.files, data_path(staged)) if path.exists())
    publish_with_data(staged, destination)
    return size
