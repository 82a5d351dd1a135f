"""A checkpoint's weights as a report: measured, and checked as the settings ask."""

from dataclasses import replace

from prunecli.checkpoint.table import Checkpoint
from prunecli.config.schema import ReportSpec
from prunecli.errors import some_of
from prunecli.pattern import MAX_GROUP, NM, parse_nm, require_nm
from prunecli.reporting import density
from prunecli.reporting.checks import check_density, check_pattern
from prunecli.results import Report
from prunecli.sparsity import sweep
from prunecli.sparsity.measurement import USUAL_GROUPS
from prunecli.sparsity.plan import require_coverage, select_layers, unjudged


def describe(checkpoint: Checkpoint, quiet: bool, settings: ReportSpec | None = None) -> Report:
    settings = settings or ReportSpec()
    pattern = require_nm(settings.check) if settings.check else None
    layers = select_layers(checkpoint, settings, pattern or NM(2, 4), {}, only_measures=True)
    if pattern or (settings.max_density is not None and not any(layer.misfit for layer in layers)):
        require_coverage(layers, checkpoint)
    recorded = {entry.pattern for entry in checkpoint.manifest.tensors.values()} if checkpoint.manifest else ()
    claimed = sorted({found.m for found in map(parse_nm, recorded) if found and 1 < found.m <= MAX_GROUP})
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
