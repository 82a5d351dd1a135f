"""Reports as one self-contained HTML page. Every name goes through `text`, so it stays text."""

from collections.abc import Iterator, Sequence

from prunecli.reporting import charts
from prunecli.reporting.charts import Column, text
from prunecli.reporting.layout import PAGE_MARK, in_reading_order
from prunecli.reporting.sheets import Sheet, comparison_sheet, frontier_sheet, overview_sheet, tensor_sheet
from prunecli.results import Pictures, Report

_STYLE = """
:root{color-scheme:light dark;--ink:light-dark(#1c2128,#e3e7ec);--soft:light-dark(#59636e,#9aa4b0);
--line:light-dark(#d5dae0,#39414b);--accent:light-dark(#1f6feb,#58a6ff);--bad:light-dark(#c4232f,#ff7b72)}
body{font:15px/1.5 system-ui,sans-serif;color:var(--ink);max-width:880px;margin:2rem auto;padding:0 1rem}
h1{font-size:1.4rem;overflow-wrap:anywhere;margin-top:2.5rem}h2{font-size:1.05rem;margin:2rem 0 0}
p{overflow-wrap:anywhere}h2+p{margin:0 0 .5rem;color:var(--soft)}
summary{cursor:pointer;margin:2rem 0 .5rem;font-weight:600}
table{border-collapse:collapse;width:100%;font-variant-numeric:tabular-nums}
th,td{padding:.25rem .6rem;border-bottom:1px solid var(--line);text-align:right}th{color:var(--soft)}
th:first-child,td:first-child{text-align:left;padding-left:0;overflow-wrap:anywhere}
.PASS{color:light-dark(#1a7f37,#56d364)}.FAIL{color:var(--bad)}
svg{width:100%;display:block}svg text{font-size:12px;fill:var(--soft)}
.before{fill:var(--line)}.after{fill:var(--accent)}g:hover .after{fill:var(--ink)}
.predicted{fill:none;stroke:var(--soft);stroke-width:2}.chosen{stroke:var(--ink);stroke-width:3}
.axis{fill:none;stroke:var(--soft)}.threshold{stroke:var(--bad);stroke-width:2;stroke-dasharray:5 3}
"""


def render(reports: Sequence[Report]) -> str:
    parts = [f"<h1>{len(reports)} checkpoints</h1>", _table(overview_sheet(reports))] if len(reports) > 1 else []
    parts += [part for report in reports for part in _section(report)]
    return (
        f'<!doctype html>\n{PAGE_MARK}\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        f"<title>prunecli report</title><style>{_STYLE}</style></head><body>\n"
        + "\n".join(parts)
        + "\n</body></html>\n"
    )


def _section(report: Report) -> Iterator[str]:
    yield f"<h1>{text(report.input)}</h1>"
    if report.error:
        yield f'<p><b class="FAIL">ERROR</b> {text(" ".join(report.error.split()))}</p>'
        return
    for check in report.checks:
        verdict = "PASS" if check.passed else "FAIL"
        yield f'<p><b class="{verdict}">{verdict}</b> {text(check.name)}: {text(check.detail)}</p>'
    yield _table(comparison_sheet(report))
    yield from (f"<p>{text(note)}</p>" for note in report.notes)
    if frontier := report.pictures and report.pictures.frontier:
        yield "<h2>Frontier</h2><p>Score against speed, where it was slimmed. Hollow points are predicted.</p>"
        yield charts.frontier(frontier) + _table(frontier_sheet(frontier))
    if layers := in_reading_order([row for row in report.tensors if row.axis is not None]):
        yield "<h2>Density</h2><p>The share of non-zero weights in each layer. Point at a bar for its name.</p>"
        data = [Column(1, row.density, f"{row.name}: {row.density:.1%}, {row.pattern or 'dense'}") for row in layers]
        yield charts.columns(data, "100%", (layers[0].name, layers[-1].name))
    if report.pictures:
        yield from _pictures(report.pictures)
    sheet = tensor_sheet(report, folds=False)
    yield f"<details{' open' * (len(sheet) < 40)}><summary>{len(sheet) - 1:,} weight tensors</summary>"
    yield f"{_table(sheet)}</details>"


def _pictures(pictures: Pictures) -> Iterator[str]:
    if widths := in_reading_order(pictures.widths):
        is_slimmed = any(layer.after < layer.before for layer in widths)
        # An output layer the size of a vocabulary would flatten all the others.
        top = max(layer.before for layer in widths[:-1] or widths)
        yield f"<h2>Width</h2><p>Each layer's outputs.{' Grey is what was removed.' * is_slimmed}</p>"
        data = [Column(min(w.before, top), min(w.after, top), f"{w.name}: {w.after:,} of {w.before:,}") for w in widths]
        yield charts.columns(data, f"{top:,}" + "+" * (widths[-1].before > top), (widths[0].name, widths[-1].name))
    if pictures.scales:
        legend = " Grey is before pruning." * bool(pictures.scales_before)
        yield f"<h2>BatchNorm scales</h2><p>Channels by |γ|.{legend}</p>"
        yield charts.histogram(pictures)
    if close_up := pictures.close_up:
        groups = f", in groups of {close_up.group}" if close_up.group else ""
        yield "<h2>Mask</h2>"
        yield f"<p>A corner of {text(close_up.name)}: outputs down, inputs across{groups}. Grey is zero.</p>"
        yield charts.mask(close_up)


def _table(sheet: Sheet) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{text(cell)}</{tag}>" for cell in cells) + "</tr>"

    return f"<table>{row(sheet[0], 'th')}{''.join(row(cells, 'td') for cells in sheet[1:])}</table>"
