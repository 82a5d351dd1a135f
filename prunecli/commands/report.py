"""`report`: measure checkpoints, and check them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, Unpack

from prunecli.checkpoint.reader import Source
from prunecli.checkpoint.table import Checkpoint
from prunecli.checkpoint.tensor import Shape
from prunecli.config.keywords import ReadingKeywords
from prunecli.config.resolve import Config, configure
from prunecli.config.schema import ReportSpec
from prunecli.config.values import PathLike
from prunecli.deploy.latency import measure_latency, stopwatch_for
from prunecli.deploy.onnx_macs import macs_of, usual_shapes
from prunecli.errors import InputError, some_of
from prunecli.graph.macs import with_model
from prunecli.job import Job, open_job
from prunecli.models.on_demand import borrowed_settings, model_of, open_counterpart, optional_model
from prunecli.reporting.checks import check_drop, check_latency, check_macs, check_speedup
from prunecli.reporting.describe import describe
from prunecli.reporting.pages import check_pages, write_pages
from prunecli.reporting.pictures import pictures_of
from prunecli.results import Check, Report
from prunecli.training.validation import Comparison, compare

if TYPE_CHECKING:
    from prunecli.models.model import Model


class _Subject(NamedTuple):
    checkpoint: Checkpoint
    model: "Model | None"  # None for an ONNX file


def report(
    checkpoint: "Source | None" = None,
    *,
    check: str | None = None,
    max_density: float | None = None,
    baseline: "Source | None" = None,
    max_drop: float | None = None,
    latency: bool | None = None,
    max_latency: float | None = None,
    min_speedup: float | None = None,
    max_macs: float | None = None,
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
    _check_call(config)
    with open_job(config) as job:
        opened, settings = job.checkpoint, job.settings
        if opened.is_onnx and not (settings.check or settings.max_density or include or exclude):
            # The spec's globs name the PyTorch checkpoint's layers.
            settings = replace(settings, include=(), exclude=(), parameters=(), axes={})
        is_run = job.data.val is not None or settings.is_timed or settings.max_macs is not None
        own = _Subject(opened, None if opened.is_onnx else optional_model(job, is_run))
        other = _open_baseline(job, own, is_run)
        subjects = [own, *filter(None, [other])]
        shapes = usual_shapes(job.model, subjects)
        first = _scores(job, other, own, True) if other else None
        result, dense = _measure(job, own, settings, shapes, _scores(job, own, other, first or False)), None
        if other:
            dense = other.checkpoint, _measure(job, other, ReportSpec(), shapes, first)
            shared = {name: value for name, value in (dense[1].metrics or {}).items() if name in (result.metrics or ())}
            result = replace(result, before=dense[1].totals, metrics_before=shared or dense[1].metrics)
        if settings.is_timed:
            stopwatch = stopwatch_for(settings, job.model.device, any(own.checkpoint.is_onnx for own in subjects))
            timed = measure_latency(subjects, replace(stopwatch, shapes=shapes, batch=keywords.get("batch_size")))
            result = replace(result, latency=timed).noting(*_speed_notes(result))
        if pictures or html or markdown:
            result = replace(result, pictures=pictures_of(opened, result, dense))
    result = job.finished(replace(result, checks=(*result.checks, *_gates(result, settings))), None)
    if html or markdown:
        write_pages([result], html, markdown)
    return result


def _check_call(config: Config[ReportSpec]) -> None:
    settings = config.settings
    if settings.max_drop is not None and (settings.baseline is None or config.data.val is None):
        raise InputError("--max-drop compares scores. Add --baseline with the dense checkpoint, and --val.")
    for name in ("min_speedup", "max_macs"):
        if getattr(settings, name) is not None and settings.baseline is None:
            raise InputError(f"--{name.replace('_', '-')} compares two models. Add --baseline with the dense one.")
    if config.given & {"runtime", "threads"} and not settings.is_timed:
        raise InputError("--runtime and --threads say how to time the model. Add --latency.")
    inputs = [config.source, settings.baseline, config.data.val]
    check_pages([config.html, config.markdown], inputs, config.config, config.no_config)


def _open_baseline(job: Job[ReportSpec], own: _Subject, is_run: bool) -> _Subject | None:
    if (source := job.settings.baseline) is None:
        return None
    opened = open_counterpart(source, job.settings.key, job.resources)
    if opened.is_onnx or not (own.model or is_run):
        return _Subject(opened, None)
    settings = borrowed_settings(opened, job.model, own.model) if own.model else job.model
    model = model_of(opened, source, settings, only_runs=True)
    if not own.model and (shapes := usual_shapes(job.model, [own])):  # it takes what the ONNX file was exported with
        is_other = [shape[1:] for shape in model.shapes[:1]] != [shapes[0][1:]]
        model = replace(model, shapes=shapes, has_given_shape=model.has_given_shape or is_other)
    return _Subject(opened, model)


def _scores(job: Job[ReportSpec], own: _Subject, other: _Subject | None, dense: Comparison | bool) -> Comparison | None:
    if job.data.val is None or not own.checkpoint.is_onnx:
        return compare(job, own.model, dense)
    from prunecli.deploy.onnx_record import compare_onnx

    return compare_onnx(job, own.checkpoint, other.model if other else None, dense)


def _measure(
    job: Job[ReportSpec], subject: _Subject, settings: ReportSpec, shapes: Sequence[Shape], scores: Comparison | None
) -> Report:
    opened, macs, notes = with_model(*subject)
    result = describe(opened, job.quiet, settings)
    if opened.is_onnx:
        macs, notes = macs_of(opened, shapes, is_needed=job.settings.max_macs is not None)
    if opened.unread:
        notes += (f"Not measured, since prunecli cannot read their weights: {some_of(opened.unread)}.",)
    return replace(
        result.noting(*notes, *(scores.evaluator.data.notes if scores else ())),
        model=subject.model.summary if subject.model else None,
        totals=result.totals and replace(result.totals, macs=macs),
        metrics=scores.before if scores else None,
    )


def _gates(result: Report, settings: ReportSpec) -> Iterator[Check]:
    if settings.max_drop is not None and result.metrics and result.metrics_before:
        yield check_drop(result.metrics, result.metrics_before, settings.max_drop)
    if settings.max_latency is not None and result.latency:
        yield check_latency(result.latency, settings.max_latency)
    if settings.min_speedup is not None and result.latency:
        yield check_speedup(result.latency, settings.min_speedup)
    if settings.max_macs is not None and result.totals and result.before:
        yield check_macs(result.totals.macs, result.before.macs, settings.max_macs)


def _speed_notes(result: Report) -> Iterator[str]:
    if any(row.pattern for row in result.tensors):
        yield (
            "Zeros make nothing faster here: these kernels multiply them like any weight. 2:4 needs an NVIDIA GPU from "
            "Ampere on, with TensorRT or `prunecli.load(accelerate=True)`, and large layers. `slim` helps anywhere."
        )
