"""`slim`: remove channels, heads, experts and blocks, and write the smaller model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Unpack

from prunecli.calibrate.repair import repair_slimmed
from prunecli.calibrate.setup import open_samples, require_samples
from prunecli.checkpoint import output as outputs
from prunecli.checkpoint.reader import Source
from prunecli.config.keywords import PruningKeywords
from prunecli.config.resolve import configure
from prunecli.config.schema import SLIM_TARGETS, SlimSpec
from prunecli.errors import InputError
from prunecli.graph.groups import slimming_graph
from prunecli.job import open_job
from prunecli.models.on_demand import model_of, without_strays
from prunecli.models.state import require_plain_weights
from prunecli.results import Report
from prunecli.slimming.apply import apply_edits, store_for
from prunecli.slimming.cut import choose_cut, kinds_to_cut, ranks_by_samples
from prunecli.slimming.edits import edits_for
from prunecli.slimming.summary import describe_dense, describe_slimmed, slim_manifest
from prunecli.training.validation import with_scores


def slim(
    checkpoint: "Source | None" = None,
    *,
    keep: float | None = None,
    macs: float | None = None,
    params: float | None = None,
    cfg: str | Sequence[int | str] | None = None,
    cut: str | Sequence[str] | None = None,
    importance: str | Callable[..., Any] | None = None,
    scope: str | None = None,
    round_to: int | None = None,
    **keywords: Unpack[PruningKeywords],
) -> Report:
    """Slim a checkpoint into a new one, or a live module in place. The keywords are the command's flags."""
    config = configure(SlimSpec, locals())
    if not config.settings.layers and all(getattr(config.settings, name) is None for name in SLIM_TARGETS):
        raise InputError("Give a target: --keep 0.7, --macs 0.5, --params 0.5 or --cfg 4,A,11,A.")
    require_samples(config, config.settings.importance)

    with open_job(config) as job:
        job = job.with_output("slim", job.settings.output)
        model = model_of(job.checkpoint, job.source, job.model, streams=ranks_by_samples(job))
        require_plain_weights(model.module)
        model, context, comparison = open_samples(job, model, verifies=True)

        graph = slimming_graph(model, follows_heads="heads" in kinds_to_cut(job, model))
        chosen = choose_cut(job, model, graph, context)
        repair = repair_slimmed(job, model, graph, chosen.choice, chosen.structure, context)
        edits, notes = edits_for(job.checkpoint, model, graph, chosen, is_repaired=context is not None)

        dense = describe_dense(job, graph)
        kept = without_strays(job.checkpoint, model, rivals_too=True) if chosen else job.checkpoint
        edited = apply_edits(kept, model, edits, chosen.sliced, repair.tensors, store_for(job, model))
        report = describe_slimmed(job, model, graph, chosen, dense.report, edited, (*notes, *repair.notes))
        manifest = slim_manifest(job, model, edited, dense, report)
        if job.writes_to:
            size = outputs.write(edited.checkpoint, job.writes_to, manifest, job.resources, job.quiet)
            report = report.with_size(size)
        scores = comparison.under(edited.trial()) if comparison and not (job.dry_run and context) else None
        if job.checkpoint.path is None and not job.dry_run:
            edited.change_module(manifest)
    report = replace(report, calibration=repair.calibration)
    return job.finished(with_scores(report, comparison, scores), edited.checkpoint)
