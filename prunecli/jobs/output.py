"""Where a job's result goes: nowhere in a dry run, into a live module, or through a stage to its name."""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from prunecli.checkpoint.destination import Destination, publish, staging
from prunecli.checkpoint.draft import Draft, memory_draft, start_draft
from prunecli.checkpoint.manifest import Manifest
from prunecli.checkpoint.reader import Source, open_checkpoint
from prunecli.checkpoint.table import Checkpoint
from prunecli.workers import run_tasks


@dataclass(frozen=True)
class Output:
    draft: Draft
    stage: Path | None  # for anything else that is written before it gets its name


def begin(
    checkpoint: Checkpoint,
    destination: Destination | None,
    changing: Collection[str],
    largest_manifest: Manifest,
    resources: ExitStack,
) -> Output:
    """A live module gets fresh memory for the `changing` tensors, so that a failure leaves it as it was."""
    stage = resources.enter_context(staging(destination.path)) if destination else None
    if checkpoint.path is None:
        return Output(memory_draft({n: t for n, t in checkpoint.named_tensors() if n in changing}), stage)
    assert destination is not None and stage is not None
    return Output(
        start_draft(checkpoint, stage / "output", destination.form, largest_manifest, resources), stage
    )


def commit(
    output: Output,
    source: Source,
    destination: Destination | None,
    manifest: Manifest | None,
    resources: ExitStack,
) -> int | None:
    """Make the result real, and return the size of the weight files if any were written."""
    draft = output.draft
    if not draft.files:
        from torch import nn

        from prunecli.checkpoint.live import write_module

        assert isinstance(source, nn.Module)
        write_module(source, draft.targets)
        if destination and output.stage:
            changed = open_checkpoint(source, None, resources)
            draft = start_draft(
                changed, output.stage / "output", destination.form, manifest or Manifest(), resources
            )
            run_tasks(draft.copy_tasks(changed))
    if destination is None or output.stage is None:
        return None
    draft.finish(manifest)
    size = sum(path.stat().st_size for path in draft.files)
    publish(output.stage / "output", destination.path, destination.force)
    return size
