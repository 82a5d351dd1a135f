"""`report`: measure checkpoints, and check them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Unpack

from prunecli.checkpoint.reader import Source, open_checkpoint
from prunecli.checkpoint.table import Checkpoint
from prunecli.errors import InputError, some_of
from prunecli.jobs.common import choose_source, find_spec
from prunecli.jobs.modelling import borrowed_settings, model_of, open_counterpart, optional_model, with_model
from prunecli.jobs.pages import check_pages, write_pages
from prunecli.jobs.validation import Flags, compare, scorable, settings_from
from prunecli.pattern import MAX_GROUP, Structured, parse_structured, require_structured
from prunecli.reporting import density
from prunecli.reporting.checks import check_density, check_drop, check_latency, check_pattern
from prunecli.reporting.pictures import pictures_of
from prunecli.reporting.report import Check, Report
from prunecli.sparsity import sweep
from prunecli.sparsity.plan import plan, require_coverage, unjudged
from prunecli.sparsity.survey import USUAL_GROUPS
from prunecli.spec import PathLike, ReportSpec, Section, Selection, inherit, override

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
    key: str | None = None,
    seed: int | None = None,
    config: PathLike | None = None,
    no_config: bool = False,
    quiet: bool = False,
    **flags: Unpack[Flags],
) -> Report:
    """Measure a checkpoint or a live module. A failed check raises nothing: see `Report.passed`.

    `pictures` gathers what an HTML page shows, for one that is written later.
    """
    spec, spec_name = find_spec(config, no_config, quiet)
    # What the spec leaves out of pruning is left out of the checks too.
    chosen_for_pruning = replace(spec.sparsify, checkpoint=None, key=None)
    settings = inherit(inherit(spec.report, spec, Section), chosen_for_pruning, Selection)
    settings = override(
        settings,
        check=check,
        max_density=max_density,
        baseline=baseline,
        max_drop=max_drop,
        latency=latency,
        max_latency=max_latency,
        runtime=runtime,
        threads=threads,
        include=include,
        exclude=exclude,
        key=key,
        seed=seed,
    )
    model_settings, data_settings = settings_from(spec, flags)
    source = choose_source(checkpoint, settings, "report")
    if settings.max_drop is not None and (settings.baseline is None or data_settings.val is None):
        raise InputError("--max-drop compares scores. Add --baseline with the dense checkpoint, and --val.")

    is_timed = settings.latency or settings.max_latency is not None
    if (runtime or threads) and not is_timed:
        raise InputError("--runtime and --threads say how to time the model. Add --latency.")
    check_pages([html, markdown], [source, baseline, flags.get("val")], config, no_config)

    def measure(opened: Checkpoint, model: "Model | None", settings: ReportSpec) -> Report:
        opened, macs, notes = with_model(opened, model)
        result, scores = describe(opened, settings, quiet), compare(model, data_settings, resources, quiet)
        if opened.unread:
            notes += (f"Not measured, since prunecli cannot read their weights: {some_of(opened.unread)}.",)
        return replace(
            result,
            spec=spec_name,
            totals=result.totals and replace(result.totals, macs=macs),
            metrics=scores.before if scores else None,
            notes=(*result.notes, *notes, *(scores.evaluator.data.notes if scores else ())),
        )

    with ExitStack() as resources:
        opened = open_checkpoint(source, settings.key, resources, quiet)
        if opened.is_onnx and not (settings.check or settings.max_density or include or exclude):
            settings = replace(
                settings, include=(), exclude=(), parameters=(), axes={}
            )  # they name the checkpoint's layers
        if settings.max_drop is None:
            data_settings = scorable(opened, data_settings, flags)
        needs_model = data_settings.val is not None or (is_timed and not opened.is_onnx)
        subjects = [(opened, model := optional_model(opened, source, model_settings, needs_model))]
        if settings.baseline is not None:
            other, other_model = open_counterpart(settings.baseline, settings.key, resources), None
            if (model or is_timed) and (data_settings.val is not None or not other.is_onnx):
                borrowed = borrowed_settings(other, model_settings, model) if model else model_settings
                other_model = model_of(other, settings.baseline, borrowed)
            subjects.append((other, other_model))
        result, baseline_pair = measure(*subjects[0], settings), None
        if settings.baseline is not None:
            dense = measure(*subjects[1], ReportSpec())
            result, baseline_pair = replace(result, before=dense.totals, metrics_before=dense.metrics), (other, dense)
        if is_timed:
            from prunecli.jobs.latency import measure_latency

            timed = measure_latency(subjects, settings, model_settings, flags.get("batch_size"))
            result = replace(result, latency=timed, notes=(*result.notes, *_speed_notes(result)))
        if pictures or html or markdown:
            result = replace(result, pictures=pictures_of(opened, result, baseline_pair))
    result = replace(result, checks=(*result.checks, *_gates(result, settings)))
    if html or markdown:
        write_pages([result], html, markdown)
    return result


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


def describe(checkpoint: Checkpoint, settings: ReportSpec, quiet: bool) -> Report:
    pattern = require_structured(settings.check) if settings.check else None
    layers = plan(checkpoint, settings, pattern or Structured(2, 4), {})
    if pattern or (settings.max_density is not None and not any(layer.misfit for layer in layers)):
        require_coverage(layers, checkpoint)
    recorded = {entry.pattern for entry in checkpoint.manifest.tensors.values()} if checkpoint.manifest else ()
    claimed = sorted({found.m for found in map(parse_structured, recorded) if found and 1 < found.m <= MAX_GROUP})
    sizes = (*USUAL_GROUPS, *claimed[:2], *([pattern.m] if pattern else []))
    measured = list(zip(layers, sweep.measure(layers, sizes, quiet), strict=True))

    totals = density.totals(measured, checkpoint.size)
    checks = []
    if pattern:
        checks.append(check_pattern(measured, pattern, totals.parameters))
    if settings.max_density is not None:
        checks.append(check_density(measured, settings.max_density, totals.parameters))
    unseen = [*density.unmeasured(checkpoint, settings.key is not None), *unjudged(layers)] if checks else []
    if unseen and not settings.include:
        detail = f"; it cannot judge {some_of(unseen, 3)}. Choose what to check with --include"
        checks = [replace(check, passed=False, detail=check.detail + detail) for check in checks]
    return Report(
        "report",
        checkpoint.source,
        totals=totals,
        coverage=density.coverage([pair for pair in measured if pair[0].pattern]),
        tensors=density.tensor_reports(measured, checkpoint.manifest),
        checks=tuple(checks),
        notes=density.unread_notes(checkpoint),
    )
