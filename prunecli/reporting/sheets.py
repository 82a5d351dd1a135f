"""The tables that the HTML and Markdown pages share, as rows of plain text. The first row is the heading."""

from collections.abc import Callable, Sequence

from prunecli.reporting.layout import fold, in_reading_order, label, mean_density, shape_text, size_text
from prunecli.results import Candidate, Report, Totals

Sheet = Sequence[Sequence[str]]


def comparison_sheet(report: Report) -> Sheet:
    after, before = report.totals, report.before or (report.pictures and report.pictures.totals_before)
    assert after is not None
    if before is None and after.density < 0.99:  # masking leaves all else as it was
        before = Totals(after.parameters, after.parameters, 1.0, 0, after.macs)
    count: Callable[[float], str] = "{:,.0f}".format
    figures = [
        (title, (before and getattr(before, name)) or None, getattr(after, name), show)
        for title, name, show in (
            ("Parameters", "parameters", count),
            ("Non-zero", "nonzero", count),
            ("MACs", "macs", count),
            ("Size", "bytes", size_text),
        )
    ]
    figures += [
        (name, (report.metrics_before or {}).get(name), value, "{:.5g}".format)
        for name, value in (report.metrics or {}).items()
    ]
    if timed := report.latency:
        title = f"Latency ({timed.runtime}, batch {timed.batch_size}, {timed.threads} threads)"
        figures.append((title, timed.baseline_milliseconds, timed.milliseconds, "{:.4g} ms".format))
    figures = [figure for figure in figures if figure[2] is not None]
    if before is None:
        return [("", "Value"), *((title, show(new)) for title, _, new, show in figures)]
    rows = [
        (title, "" if old is None else show(old), show(new), f"{new / old:.1%}" if old else "")
        for title, old, new, show in figures
    ]
    return [("", "Before", "After", "Share"), *rows]


def frontier_sheet(frontier: Sequence[Candidate]) -> Sheet:
    """The first is the dense model."""
    if not frontier:
        return []
    dense, rows = frontier[0], [("Speed", "ms", "MACs", "Parameters", frontier[0].metric or "", "Frontier")]
    for own in frontier:
        macs = f"{own.macs / dense.macs:.0%}" if own.macs and dense.macs else ""
        source = "dense" if own is dense else "measured" if own.measured else "predicted"
        figures = f"{own.milliseconds:.4g}", macs, f"{own.parameters / max(dense.parameters, 1):.0%}"
        score = "" if own.score is None else f"{own.score:.4g}"
        rows.append((f"{own.speedup:.2f}x", *figures, score, source + ", chosen" * own.chosen))
    return _without_empty_columns(rows)


def _without_empty_columns(rows: Sheet) -> Sheet:
    return list(zip(*(column for column in zip(*rows, strict=True) if any(column[1:])), strict=True))


def overview_sheet(reports: Sequence[Report]) -> Sheet:
    metric = next((name for report in reports for name in report.metrics or ()), None)
    rows = [("Checkpoint", "Result", "Parameters", "Density", "Size", metric or "", "Latency")]
    for report in reports:
        result = "ERROR" if report.error else "" if not report.checks else "PASS" if report.passed else "FAIL"
        totals, score = report.totals, (report.metrics or {}).get(metric or "")
        figures = (
            (f"{totals.parameters:,}", f"{totals.density:.1%}", size_text(totals.bytes)) if totals else ("", "", "")
        )
        latency = f"{report.latency.milliseconds:.4g} ms" if report.latency else ""
        rows.append((str(report.input), result, *figures, "" if score is None else f"{score:.5g}", latency))
    return _without_empty_columns(rows)


def tensor_sheet(report: Report, folds: bool) -> Sheet:
    weights = in_reading_order([row for row in report.tensors if len(row.shape) > 1])
    groups = fold(weights, not folds, lambda row: (row.shape, row.pattern, row.skipped))
    rows = [(label(g), shape_text(g[0]), mean_density(g), g[0].pattern or "dense", g[0].skipped or "") for g in groups]
    return [("Tensor", "Shape", "Density", "Pattern", "Skipped"), *rows]
