"""`restore`: put back the values that `sparsify --keep-removed` or Apex ASP set aside."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from prunecli.checkpoint.reader import Source
from prunecli.checkpoint.tensor import Tensor
from prunecli.config.keywords import Keywords
from prunecli.config.resolve import configure
from prunecli.config.schema import RestoreSpec
from prunecli.config.values import PathLike
from prunecli.job import open_job
from prunecli.models.on_demand import optional_model
from prunecli.reporting.describe import describe
from prunecli.results import Report
from prunecli.sparsity.removed import restoring_edits
from prunecli.sparsity.restoring import restored_copy, write_restored
from prunecli.training.validation import compare, with_scores


def restore(
    checkpoint: "Source | None" = None, *, removed: PathLike | None = None, **keywords: Unpack[Keywords]
) -> Report:
    """Undo a `sparsify` into a new checkpoint, or in a live module. The keywords are the command's flags."""
    with open_job(configure(RestoreSpec, locals())) as job:
        job, path = job.with_output("restored", job.settings.output), job.settings.removed
        edits = restoring_edits(job.checkpoint, Path(path) if path else None, job.resources)
        before = describe(job.checkpoint, job.quiet)
        comparison = compare(job, optional_model(job, is_needed=job.data.val is not None))
        if job.dry_run:
            restored = restored_copy(job, edits)
            targets: Mapping[str, Tensor] = dict(restored.named_tensors())
        else:
            restored, targets = write_restored(job, edits)
        report = replace(describe(restored, job.quiet), before=before.totals)
        scores = comparison.after_writing(targets) if comparison else None
        return job.finished(with_scores(report, comparison, scores), job.checkpoint)
