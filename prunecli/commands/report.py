"""`report`: measure checkpoints, and check them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Unpack

from prunecli.checkpoint.reader import Source
from prunecli.checkpoint.table import Checkpoint
from prunecli.config.keywords import ReadingKeywords
from prunecli.config.resolve import configure
from prunecli.config.schema import ReportSpec
from prunecli.config.values import PathLike
from prunecli.errors import InputError, some_of
from prunecli.graph.macs import with_model
from prunecli.job import Job, open_job
from prunecli.models.on_demand import borrowed_settings, model_of, open_counterpart, optional_model
from prunecli.reporting.checks import check_drop, check_latency
from prunecli.reporting.describe import describe
from prunecli.reporting.pages import check_pages, write_pages
from prunecli.reporting.pictures import pictures_of
from prunecli.results import Check, Report
from prunecli.training.validation import Comparison, compare

if TYPE_CHECKING:
    from prunecli.models.model import Model


def report(
    checkpoint: "Source | None" = None,
    *,
    check: str | None = None,
    max_density: float | None = None,
    baseline: "Source | None" = None,
    max_drop: float | None = None,
    latency: bool | None = None,
    max_latency: float | None = None,
    runtime: str | None = None,
    threads: int | None = None,
    html: PathLike | None = None,
    markdown: PathLike | None = None,
    pictures: bool = False,
    include: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    **keywords: Unpack[ReadingKeywords],
) -> Report:
    """Measure a checkpoint or a live module. A failed check raises nothing: see `Report.passed`.

    `pictures` gathers what an HTML page shows, for one that is written later.
    """
    config = configure(ReportSpec, locals())
    is_timed = config.settings.latency or config.settings.max_latency is not None
    if config.settings.max_drop is not None and (config.settings.baseline is None or config.data.val is None):
        raise InputError("--max-drop compares scores. Add --baseline with the dense checkpoint, and --val.")
    if (runtime or threads) and not is_timed:
        raise InputError("--runtime and --threads say how to time the model. Add --latency.")
    check_pages([html, markdown], [config.source, baseline, config.data.val], config.config, config.no_config)

    with open_job(config) as job:
        opened, settings = job.checkpoint, job.settings
        if opened.is_onnx and not (settings.check or settings.max_density or include or exclude):
            # The spec's globs name the PyTorch checkpoint's layers.
            settings = replace(settings, include=(), exclude=(), parameters=(), axes={})
        model = optional_model(job, job.data.val is not None or (is_timed and not opened.is_onnx))
        other = _open_baseline(job, model, is_timed)
        first = compare(job, other[1]) if other else None
        result, dense = _measure(job, opened, model, settings, compare(job, model, first or False)), None
        if other:
            dense = other[0], _measure(job, *other, ReportSpec(), first)
            shared = {name: value for name, value in (dense[1].metrics or {}).items() if name in (result.metrics or ())}
            result = replace(result, before=dense[1].totals, metrics_before=shared or dense[1].metrics)
        if is_timed:
            from prunecli.deploy.latency import measure_latency

            subjects = [(opened, model), *filter(None, [other])]
            timed = measure_latency(subjects, settings, job.model, keywords.get("batch_size"))
            result = replace(result, latency=timed).noting(*_speed_notes(result))
        if pictures or html or markdown:
            result = replace(result, pictures=pictures_of(opened, result, dense))
    result = job.finished(replace(result, checks=(*result.checks, *_gates(result, settings))), None)
    if html or markdown:
        write_pages([result], html, markdown)
    return result


def _open_baseline(
    job: Job[ReportSpec], model: "Model | None", is_timed: bool
) -> "tuple[Checkpoint, Model | None] | None":
    if (source := job.settings.baseline) is None:
        return None
    opened = open_counterpart(source, job.settings.key, job.resources)
    if not (model or is_timed) or (opened.is_onnx and job.data.val is None):
        return opened, None
    settings = borrowed_settings(opened, job.model, model) if model else job.model
    return opened, model_of(opened, source, settings, only_runs=True)


def _measure(
    job: Job[ReportSpec], opened: Checkpoint, model: "Model | None", settings: ReportSpec, scores: Comparison | None
) -> Report:
    opened, macs, notes = with_model(opened, model)
    result = describe(opened, job.quiet, settings)
    if opened.unread:
        notes += (f"Not measured, since prunecli cannot read their weights: {some_of(opened.unread)}.",)
    return replace(
        result.noting(*notes, *(scores.evaluator.data.notes if scores else ())),
        model=model.summary if model else None,
        totals=result.totals and replace(result.totals, macs=macs),
        metrics=scores.before if scores else None,
    )


def _gates(result: Report, settings: ReportSpec) -> Iterator[Check]:
    if settings.max_drop is not None and result.metrics and result.metrics_before:
        yield check_drop(result.metrics, result.metrics_before, settings.max_drop)
    if settings.max_latency is not None and result.latency:
        yield check_latency(result.latency, settings.max_latency)


def _speed_notes(result: Report) -> Iterator[str]:
    if any(row.pattern for row in result.tensors):
        yield (
            "Zeros make nothing faster here: these kernels multiply them like any weight. 2:4 needs an NVIDIA GPU from "
            "Ampere on, with TensorRT or `prunecli.load(accelerate=True)`, and large layers. `slim` helps anywhere."
        )
