"""A report as plain text for a terminal. Nothing here interprets markup, so names stay text."""

import re
import textwrap
from collections.abc import Callable, Hashable, Iterable, Sequence
from math import prod

from prunecli.errors import printable
from prunecli.reporting.report import Report, TensorReport, Totals

_MAX_ROWS = 60
_NUMBER = re.compile(r"([0-9]{1,9})")


def render(report: Report, width: int = 80, verbose: bool = False) -> str:
    """`verbose` lists every tensor on its own line."""
    title = f"{report.input} -> {report.output}" if report.output else str(report.input)
    blocks = [[printable(title) + (" (dry run: nothing was written)" if report.dry_run else "")]]
    if report.tensors:
        blocks += [_tensor_table(report, width, verbose), _skipped(report.tensors, width, verbose)]
    blocks.append(_summary(report))
    blocks += [_wrap(note, width) for note in report.notes]
    blocks.append(check_lines(report, width))
    return "\n\n".join("\n".join(block) for block in blocks if block)


def check_lines(report: Report, width: int = 80) -> list[str]:
    verdicts = [
        f"{'PASS' if check.passed else 'FAIL'} {check.name}: {check.detail}" for check in report.checks
    ]
    return [line for verdict in verdicts for line in _wrap(verdict, width, "     ")]


def _tensor_table(report: Report, width: int, verbose: bool) -> list[str]:
    shown = [tensor for tensor in report.tensors if verbose or not tensor.skipped or tensor.pattern]
    groups = _fold(shown, verbose, lambda t: (t.shape, t.pattern, t.axis, t.axis_assumed))
    rows = [("Tensor", "Shape", "Axis", "Density", "Pattern", "Retained")]
    for group in groups if verbose else groups[:_MAX_ROWS]:
        first, retained = group[0], [tensor.retained for tensor in group if tensor.retained is not None]
        axis = "" if first.axis is None else f"{first.axis}{'?' if first.axis_assumed else ' '}"
        mean_retained = f"{sum(retained) / len(retained):.1%}" if retained else "-"
        rows.append(
            (_label(group), _shape(first), axis, _density(group), first.pattern or "dense", mean_retained)
        )
    if len(rows) == 1:
        return []
    if all(row[-1] == "-" for row in rows[1:]):
        rows = [row[:-1] for row in rows]  # type: ignore[misc]
    lines = columns(rows, "<<>><>", width, verbose)
    if len(groups) > _MAX_ROWS and not verbose:
        lines.append(
            f"... and {sum(map(len, groups[_MAX_ROWS:])):,} more tensors; -v or --json lists them all"
        )
    if any(tensor.axis_assumed for tensor in shown):
        lines += _wrap("? The axis is assumed. For a transposed layer, set `axes` in the spec.", width)
    return lines


def _skipped(tensors: Sequence[TensorReport], width: int, verbose: bool) -> list[str]:
    by_reason: dict[str, list[TensorReport]] = {}
    for tensor in tensors:
        if tensor.skipped:
            by_reason.setdefault(tensor.skipped, []).append(tensor)
    lines = []
    reasons = sorted(by_reason.items(), key=lambda item: -sum(prod(tensor.shape) for tensor in item[1]))
    for reason, skipped in reasons if verbose else reasons[:12]:
        groups = _fold(skipped, verbose, lambda tensor: tensor.shape)
        if verbose or all(len(tensor.shape) >= 2 for tensor in skipped):
            listed = [
                f"{_label(group)} [{_shape(group[0])}]" for group in (groups if verbose else groups[:3])
            ]
            rest = sum(map(len, groups[len(listed) :]))
            names = ", ".join(listed) + (f" and {rest} more" if rest else "")
        else:
            names = f"{len(skipped):,} tensor{'s' * (len(skipped) != 1)}"
        lines += _wrap(f"  {reason}: {names}", width, "    ")
    if len(reasons) > 12 and not verbose:
        lines.append(f"  ... and {len(reasons) - 12} more reasons; -v or --json lists them all")
    return ["Skipped", *lines] if lines else []


def _summary(report: Report) -> list[str]:
    lines = []
    if covered := report.coverage:
        verb = "Pruned" if report.command == "sparsify" else "Eligible"
        retained = f", {covered.retained:.1%} of the magnitude left" if covered.retained is not None else ""
        tensors = f"{covered.tensors:,} tensor{'s' * (covered.tensors != 1)}"
        lines.append(f"{verb:<12}{tensors} at {covered.density:.1%} density{retained}")
    measures: tuple[tuple[str, Callable[[Totals], str]], ...] = (
        ("Parameters", lambda totals: f"{totals.parameters:,}"),
        ("Non-zero", lambda totals: f"{totals.nonzero:,} ({totals.density:.1%})"),
        ("Size", lambda totals: _size(totals.bytes)),
    )
    for label, show in measures if report.totals else ():
        values = [show(totals) for totals in (report.before, report.totals) if totals]
        lines.append(f"{label:<12}{' -> '.join(dict.fromkeys(values))}")
    return lines


def _fold(
    tensors: Iterable[TensorReport], verbose: bool, likeness: Callable[[TensorReport], Hashable]
) -> list[list[TensorReport]]:
    """Group the tensors that are alike and whose names differ only in their numbers."""
    groups: dict[Hashable, list[TensorReport]] = {}
    for tensor in tensors:
        key = tensor.name if verbose else (tuple(_NUMBER.split(tensor.name)[::2]), likeness(tensor))
        groups.setdefault(key, []).append(tensor)
    return list(groups.values())


def _label(group: Sequence[TensorReport]) -> str:
    parts = []
    for variants in zip(*(_NUMBER.split(tensor.name) for tensor in group), strict=True):
        if len(set(variants)) == 1:
            parts.append(variants[0])
        else:
            numbers = sorted(set(map(int, variants)))
            parts.append(f"{{{numbers[0]}{',' if len(numbers) == 2 else '-'}{numbers[-1]}}}")
    return printable("".join(parts)) + (f" x{len(group)}" if len(group) > 1 else "")


def _shape(tensor: TensorReport) -> str:
    return "x".join(map(str, tensor.shape)) or "scalar"


def _density(group: Sequence[TensorReport]) -> str:
    return f"{sum(tensor.density for tensor in group) / len(group):.1%}"


def _size(count: int) -> str:
    unit, scale = next(
        pair for pair in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("kB", 0)) if count >= pair[1]
    )
    return f"{count / (scale or 1e3):.1f} {unit}"


def columns(rows: Sequence[Sequence[str]], alignments: str, width: int, verbose: bool) -> list[str]:
    """The first column takes the room that the others leave; a longer name gets a line of its own."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    widths[0] = min(widths[0], max(width - sum(widths[1:]) - len(widths) + 1, 8))
    lines = []
    for name, *cells in rows:
        if len(name) > widths[0]:
            lines.append(name if verbose or len(name) <= width else f"...{name[3 - width :]}")
            name = ""
        padded = (
            f"{cell:{side}{size}}"
            for cell, side, size in zip((name, *cells), alignments, widths, strict=False)
        )
        lines.append(" ".join(padded).rstrip())
    return lines


def _wrap(text: str, width: int, indent: str = "") -> list[str]:
    return textwrap.wrap(printable(text), width, subsequent_indent=indent, break_on_hyphens=False)
