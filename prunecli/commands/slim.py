"""`slim`: remove channels, heads, experts and blocks, and write the smaller model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Unpack

from prunecli.calibrate.setup import open_samples, require_samples
from prunecli.checkpoint import output as outputs
from prunecli.checkpoint.reader import Source
from prunecli.config.keywords import PruningKeywords
from prunecli.config.resolve import Config, configure
from prunecli.config.schema import SLIM_TARGETS, SlimSpec
from prunecli.config.values import PathLike
from prunecli.errors import InputError
from prunecli.graph.groups import slimming_graph
from prunecli.job import open_job
from prunecli.models.on_demand import model_of
from prunecli.models.state import require_plain_weights
from prunecli.reporting.pages import check_pages, write_pages
from prunecli.reporting.pictures import pictures_of
from prunecli.results import Report
from prunecli.search.goals import Search
from prunecli.slimming.cut import kinds_to_cut, ranks_by_samples
from prunecli.slimming.summary import describe_dense, describe_slimmed, slim_manifest
from prunecli.training.validation import require_val, with_scores


def slim(
    checkpoint: "Source | None" = None,
    *,
    speedup: float | None = None,
    keep: float | None = None,
    macs: float | None = None,
    params: float | None = None,
    cfg: str | Sequence[int | str] | None = None,
    cut: str | Sequence[str] | None = None,
    importance: str | Callable[..., Any] | None = None,
    scope: str | None = None,
    round_to: int | None = None,
    runtime: str | None = None,
    threads: int | None = None,
    html: PathLike | None = None,
    markdown: PathLike | None = None,
    **keywords: Unpack[PruningKeywords],
) -> Report:
    """Slim a checkpoint into a new one, or a live module in place. The keywords are the command's flags."""
    config = configure(SlimSpec, locals())
    _check_call(config)
    with open_job(config) as job:
        job = job.with_output("slim", job.settings.output)
        # Timing needs the whole model in memory.
        model = model_of(job.checkpoint, job.source, job.model, ranks_by_samples(job) and not job.settings.is_timed)
        require_plain_weights(model.module)
        model, context, comparison = open_samples(job, model, verifies=True)
        graph = slimming_graph(model, follows_heads="heads" in kinds_to_cut(job, model))
        found = Search(job, model, graph, context, comparison).run()
        result, edited, dense = found.slimmed, found.slimmed.edited, describe_dense(job, graph)
        report = describe_slimmed(job, model, graph, result.cut, dense.report, edited, result.notes)
        report = replace(report, calibration=result.calibration, budget=found.budget)
        report = replace(report, latency=found.latency, frontier=tuple(found.frontier))
        manifest = slim_manifest(job, model, edited, dense, report)
        if job.writes_to:
            size = outputs.write(edited.checkpoint, job.writes_to, manifest, job.resources, job.quiet)
            report = report.with_size(size)
        is_scored = comparison is not None and not (job.dry_run and context)
        scores = found.scores or (comparison.under(edited.trial()) if comparison and is_scored else None)
        if html or markdown:
            report = replace(report, pictures=pictures_of(replace(edited.checkpoint, manifest=manifest), report, None))
        if job.checkpoint.path is None and not job.dry_run:
            edited.change_module(manifest)
    report = job.finished(with_scores(report, comparison, scores), edited.checkpoint)
    if html or markdown:
        write_pages([report], html, markdown)
    return report


def _check_call(config: Config[SlimSpec]) -> None:
    settings, data = config.settings, config.data
    if not (settings.layers or settings.is_timed or any(getattr(settings, n) is not None for n in SLIM_TARGETS)):
        raise InputError(
            "Give a target: --speedup 2, --max-drop 1, --keep 0.7, --macs 0.5, --params 0.5 or --cfg 4,A,11,A."
        )
    if config.given & {"runtime", "threads"} and not settings.is_timed:
        raise InputError("--runtime and --threads say how to time the model. Use --speedup, or --max-drop alone.")
    require_samples(config, settings.importance)
    require_val(config, settings.max_drop)
    inputs = [config.source, data.val, data.calibration]
    check_pages([config.html, config.markdown], inputs, config.config, config.no_config)
