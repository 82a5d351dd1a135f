"""`report`: measure checkpoints, and check them."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Unpack

from prunecli.checkpoint.reader import Source, open_checkpoint
from prunecli.checkpoint.table import Checkpoint
from prunecli.errors import InputError
from prunecli.jobs.common import choose_source, find_spec
from prunecli.jobs.modelling import borrowed_settings, model_of, open_counterpart, optional_model, with_model
from prunecli.jobs.validation import Flags, compare, settings_from
from prunecli.pattern import MAX_GROUP, Structured, parse_structured, require_structured
from prunecli.reporting import density
from prunecli.reporting.checks import check_density, check_drop, check_pattern
from prunecli.reporting.report import Report
from prunecli.sparsity import sweep
from prunecli.sparsity.plan import plan, require_coverage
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
    include: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    key: str | None = None,
    seed: int | None = None,
    config: PathLike | None = None,
    no_config: bool = False,
    quiet: bool = False,
    **flags: Unpack[Flags],
) -> Report:
    """Measure a checkpoint or a live module. A failed check raises nothing: see `Report.passed`."""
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
        include=include,
        exclude=exclude,
        key=key,
        seed=seed,
    )
    model_settings, data_settings = settings_from(spec, flags)
    source = choose_source(checkpoint, settings, "report")
    if settings.max_drop is not None and (settings.baseline is None or data_settings.val is None):
        raise InputError("--max-drop compares scores. Add --baseline with the dense checkpoint, and --val.")

    def measure(opened: Checkpoint, model: "Model | None", settings: ReportSpec) -> Report:
        opened, macs = with_model(opened, model)
        result, scores = describe(opened, settings, quiet), compare(model, data_settings, resources, quiet)
        return replace(
            result,
            spec=spec_name,
            totals=result.totals and replace(result.totals, macs=macs),
            metrics=scores.before if scores else None,
            notes=(*result.notes, *(scores.evaluator.data.notes if scores else ())),
        )

    with ExitStack() as resources:
        opened = open_checkpoint(source, settings.key, resources, quiet)
        model = optional_model(opened, source, model_settings, is_needed=data_settings.val is not None)
        if settings.baseline is None:
            return measure(opened, model, settings)
        other = open_counterpart(settings.baseline, settings.key, resources)
        other_model = model and model_of(other, settings.baseline, borrowed_settings(other, model_settings, model))
        result, dense = measure(opened, model, settings), measure(other, other_model, ReportSpec())
    result = replace(result, before=dense.totals, metrics_before=dense.metrics)
    if settings.max_drop is None or result.metrics is None or dense.metrics is None:
        return result
    return replace(result, checks=(*result.checks, check_drop(result.metrics, dense.metrics, settings.max_drop)))


def describe(checkpoint: Checkpoint, settings: ReportSpec, quiet: bool) -> Report:
    pattern = require_structured(settings.check) if settings.check else None
    layers = plan(checkpoint, settings, pattern or Structured(2, 4), {})
    if pattern or (settings.max_density is not None and not any(layer.misfit for layer in layers)):
        require_coverage(layers, checkpoint.source)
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
    return Report(
        "report",
        checkpoint.source,
        totals=totals,
        coverage=density.coverage([pair for pair in measured if pair[0].pattern]),
        tensors=density.tensor_reports(measured, checkpoint.manifest),
        checks=tuple(checks),
        notes=density.unread_notes(checkpoint),
    )
