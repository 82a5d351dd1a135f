"""Reports as Markdown, for a pull request or a job summary."""

import re
from collections.abc import Iterator, Sequence

from prunecli.errors import printable
from prunecli.reporting.layout import PAGE_MARK
from prunecli.reporting.sheets import Sheet, comparison_sheet, frontier_sheet, overview_sheet, tensor_sheet
from prunecli.results import Report

_MAX_ROWS = 100  # a comment may hold 65,536 characters
_ENTITIES = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}
# Beside markup, what a forge would turn into a link, a mention or an emoji. An underscore inside a word is safe.
_MARKUP = re.compile(r"[\\`*\[\]|~$<>&]|(?<![^\W_])_|_(?![^\W_])")
_LINKING = re.compile(r"(?<=[@#])(?=\w)|(?<=:)(?=//|\w+:)|(?<=www)(?=\.)", re.IGNORECASE)


def render(reports: Sequence[Report]) -> str:
    blocks = _single(reports[0]) if len(reports) == 1 else _several(reports)
    return "\n\n".join([PAGE_MARK, *filter(None, blocks)]) + "\n"


def _single(report: Report) -> Iterator[str]:
    yield f"### {_text(str(report.input))}"
    yield "\n".join(_verdicts(report, only_failures=False))
    if report.error:
        return
    yield _table(comparison_sheet(report))
    if frontier := report.pictures and report.pictures.frontier:
        yield _table(frontier_sheet(frontier))
    yield from (f"Note: {_text(note)}" for note in report.notes)
    sheet = tensor_sheet(report, folds=True)
    yield from ("<details><summary>Weight tensors</summary>", _table(sheet[: _MAX_ROWS + 1]))
    yield f"{len(sheet) - 1 - _MAX_ROWS:,} more rows are in the JSON." * (len(sheet) > _MAX_ROWS + 1)
    yield "</details>"


def _several(reports: Sequence[Report]) -> Iterator[str]:
    failed = [report for report in reports if not report.passed]
    yield f"### {len(reports)} checkpoints" + f", {len(failed)} failed" * bool(failed)
    yield _table(overview_sheet(reports))
    for report in failed:
        yield from (f"#### {_text(str(report.input))}", "\n".join(_verdicts(report, only_failures=True)))


def _verdicts(report: Report, only_failures: bool) -> Iterator[str]:
    if report.error:
        yield f"- **ERROR** {_text(' '.join(report.error.split()))}"
    for check in report.checks:
        if not (check.passed and only_failures):
            yield f"- **{'PASS' if check.passed else 'FAIL'}** {_text(check.name)}: {_text(check.detail)}"


def _table(sheet: Sheet) -> str:
    rows = ["| " + " | ".join(map(_text, cells)) + " |" for cells in sheet]
    return "\n".join([rows[0], "|---" + "|--:" * (len(sheet[0]) - 1) + "|", *rows[1:]])


def _text(value: str) -> str:
    escaped = _MARKUP.sub(lambda match: _ENTITIES.get(match[0], f"\\{match[0]}"), printable(value))
    return _LINKING.sub("<!---->", escaped)
