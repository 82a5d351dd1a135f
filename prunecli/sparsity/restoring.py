"""Writing a checkpoint with its removed values put back."""

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from prunecli.checkpoint import output as outputs
from prunecli.checkpoint.destination import staging
from prunecli.checkpoint.manifest import Manifest
from prunecli.checkpoint.reader import open_checkpoint
from prunecli.checkpoint.table import Checkpoint
from prunecli.checkpoint.tensor import Tensor
from prunecli.checkpoint.writer import Writer, memory_writer, start_writer
from prunecli.config.schema import Section
from prunecli.job import Job
from prunecli.progress import progress
from prunecli.sparsity.removed import Edit
from prunecli.workers import run_work


def write_restored(job: Job[Section], edits: Mapping[str, Edit]) -> tuple[Checkpoint, Mapping[str, Tensor]]:
    """The output, opened, and its tensors by their names in the input."""
    destination, manifest = job.destination, _unmasked(job.checkpoint)
    result = outputs.begin(job.checkpoint, destination, edits, manifest, job.resources)
    _write(job, edits, result.writer)
    outputs.commit(result, job.source, destination, manifest, job.resources)
    key = None if job.changes_form else job.settings.key
    return open_checkpoint(destination.path if destination else job.source, key, job.resources), result.writer.targets


def restored_copy(job: Job[Section], edits: Mapping[str, Edit]) -> Checkpoint:
    """The checkpoint as it was before pruning, in scratch space that lasts as long as the job."""
    checkpoint = job.checkpoint
    if checkpoint.path is None:
        (state_dict,) = checkpoint.state_dicts
        writer = memory_writer({name: state_dict.tensors[name] for name in edits})
        _write(job, edits, writer)
        return replace(checkpoint, state_dicts=(replace(state_dict, tensors={**state_dict.tensors, **writer.targets}),))
    scratch = staging(job.writes_to.path) if job.writes_to else tempfile.TemporaryDirectory()
    path = Path(job.resources.enter_context(scratch)) / f"dense{checkpoint.path.suffix}"  # type: ignore[arg-type]
    writer = start_writer(checkpoint, path, "same", _unmasked(checkpoint), job.resources)
    _write(job, edits, writer)
    writer.finish(_unmasked(checkpoint))
    copy = open_checkpoint(path, job.settings.key, job.resources)
    return replace(copy, source=checkpoint.source, left_out=checkpoint.left_out)


def _unmasked(checkpoint: Checkpoint) -> Manifest:
    """What the manifest says of slimming still holds."""
    return replace(checkpoint.manifest or Manifest(), tensors={}, removed_kept=False)


def _write(job: Job[Section], edits: Mapping[str, Edit], writer: Writer) -> None:
    edited = {name: target for name, target in writer.targets.items() if name in edits}
    first = writer.copy_work(job.checkpoint, except_for=edited)
    items = [item for name, target in edited.items() for item in edits[name](target)]
    with progress("Restoring", sum(item.size for item in (*first, *items)), job.quiet) as advance:
        run_work(first, advance)
        run_work(items, advance)
