"""`sparsify`: mask a checkpoint's weights."""

from dataclasses import replace
from typing import Unpack

from prunecli.calibrate.setup import open_samples, require_samples
from prunecli.checkpoint.destination import check_replaceable
from prunecli.checkpoint.reader import Source
from prunecli.config.keywords import PruningKeywords
from prunecli.config.resolve import configure
from prunecli.config.schema import SparsifySpec
from prunecli.errors import InputError
from prunecli.graph.macs import with_model
from prunecli.job import Job, open_job
from prunecli.models.on_demand import optional_model
from prunecli.pattern import NM, MaskFunction
from prunecli.reporting import density as densities
from prunecli.reporting.advice import recovery_advice
from prunecli.results import Report
from prunecli.sparsity.masking import Masked, Masking, rehearse_masks, write_masks
from prunecli.sparsity.plan import patterns_of, require_coverage, select_layers
from prunecli.sparsity.removed import removed_path, restoring_edits
from prunecli.sparsity.restoring import restored_copy
from prunecli.training.validation import Scores, require_val, with_scores


def sparsify(
    checkpoint: "Source | None" = None,
    *,
    pattern: str | MaskFunction | None = None,
    density: float | None = None,
    scope: str | None = None,
    importance: str | None = None,
    permute: bool | None = None,
    keep_removed: bool | None = None,
    remask: bool | None = None,
    **keywords: Unpack[PruningKeywords],
) -> Report:
    """Prune a checkpoint into a new one, or a live module in place. The keywords are the command's flags."""
    config = configure(SparsifySpec, locals())
    settings, patterns = config.settings, patterns_of(config.settings)
    require_samples(config, settings.importance, uses_effort=settings.permute)

    require_val(config, settings.max_drop)
    with open_job(config) as job:
        job = _checked(job.with_output("sparse", settings.output))
        if settings.remask:
            job = replace(job, checkpoint=restored_copy(job, restoring_edits(job.checkpoint, None, job.resources)))
        streams = job.data.calibration is not None or settings.permute
        model = optional_model(job, streams or job.data.val is not None, streams)
        described, macs, notes = with_model(job.checkpoint, model)
        masking = Masking(described, select_layers(described, settings, *patterns), Report("", None, notes=notes))
        require_coverage(masking.layers, described)

        model, context, comparison = open_samples(job, model, verifies=settings.permute) if model else (None,) * 3
        if model and settings.permute:
            from prunecli.permutation.permute import permuted

            masking, model = permuted(job, masking, model, context)
            masking = replace(masking, layers=select_layers(masking.checkpoint, settings, *patterns))
        scores: Scores | None = None
        if model and comparison and settings.max_drop is not None:
            from prunecli.search.dense_layers import DenseLayers

            kept = DenseLayers(job, masking, model, context, comparison).search()
            job, masking, scores = kept.job, kept.masking, kept.metrics
        elif model and context:
            from prunecli.calibrate.repair import repair_masked

            masking = repair_masked(job, masking, model, context)

        size_before = job.checkpoint.size
        is_scored = comparison is not None and not (scores or (job.dry_run and context))  # a dry run repairs nothing
        masked = rehearse_masks(job, masking, is_scored) if job.dry_run else write_masks(job, masking)
        scores = comparison.after_writing(masked.targets) if comparison and is_scored else scores

    report = replace(_report(job, masking, masked, size_before, macs), model=model.summary if model else None)
    return job.finished(with_scores(report, comparison, scores), masking.checkpoint)


def _checked(job: Job[SparsifySpec]) -> Job[SparsifySpec]:
    if job.settings.keep_removed:
        if job.destination is None:
            raise InputError("keep_removed writes a file beside the output. Give an output too.")
        check_replaceable(removed_path(job.destination.path), job.checkpoint, job.force or job.dry_run)
    return job


def _report(job: Job[SparsifySpec], masking: Masking, masked: Masked, size_before: int, macs: int | None) -> Report:
    measured = list(zip(masking.layers, masked.outcomes, strict=True))
    notes = [*densities.unread_notes(job.checkpoint), *masking.report.notes, *masked.notes]
    changed = any(tally and tally.nonzero < tally.nonzero_before for *_, tally in masked.outcomes)
    has_stripes = any(isinstance(layer.pattern, NM) and not layer.pattern.two_way for layer in masking.layers)
    if changed and has_stripes and masking.report.calibration and not job.settings.permute:
        notes.append(
            "--permute usually keeps more accuracy, if nothing outside the model depends on its channel order."
        )
    advice = recovery_advice(job, masked.manifest.model)
    return replace(
        masking.report,
        totals=replace(densities.totals(measured, masked.size), macs=macs),
        before=replace(densities.totals(measured, size_before, before=True), macs=macs),
        coverage=densities.coverage([pair for pair in measured if pair[0].pattern]),
        tensors=densities.tensor_reports(measured, masked.manifest),
        notes=(*notes, *(advice if changed else ["The weights already held the pattern; none changed."])),
    )
