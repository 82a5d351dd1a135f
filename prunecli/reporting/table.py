"""A report as plain text for a terminal. Nothing here interprets markup, so names stay text."""

import re
from collections.abc import Mapping, Sequence
from math import prod

from prunecli.errors import printable, some_of
from prunecli.reporting.layout import columns, fold, label, mean_density, shape_text, wrap
from prunecli.reporting.sheets import frontier_sheet
from prunecli.reporting.summary import summary_blocks
from prunecli.reporting.verdict import gains, verdict
from prunecli.results import GroupReport, LayerWidth, Report, TensorReport

_MAX_ROWS = 60
_INDEX = re.compile(r"\.[0-9]+")


def render(report: Report, width: int = 80, verbose: bool = False) -> str:
    """`verbose` lists every tensor on its own line."""
    title = " -> ".join(filter(None, [report.input or "(from scratch)", report.output]))
    blocks = [[printable(title) + (" (dry run: nothing was written)" if report.dry_run else "")]]
    blocks.append([line for text in (gains(report), verdict(report)) if text for line in wrap(text, width)])
    if report.layers:  # what a cut came to is read before where it fell
        blocks += [*summary_blocks(report, width, verbose), _frontier(report, width)]
        blocks += [_width_table(report, width, verbose), _pinned("Pinned", report.layers, width, verbose)]
    elif report.tensors and (verbose or not (report.training or report.export)):
        blocks += [_tensor_table(report, width, verbose), _skipped(report.tensors, width, verbose)]
    if report.permutation:
        groups = [LayerWidth(group.layers[0], group.width, group.width, group.pinned) for group in report.groups]
        blocks += [
            _gain_table(report.groups, width) if verbose else [],
            _pinned("Not permuted", groups, width, verbose),
        ]
    blocks += [] if report.layers else summary_blocks(report, width, verbose)
    # A command stays on one line, to be copied.
    blocks += [
        [printable(note)] if note.startswith("prunecli ") and " -" in note else wrap(note, width)
        for note in report.notes
    ]
    blocks.append(check_lines(report, width))
    return "\n\n".join("\n".join(block) for block in blocks if block)


def check_lines(report: Report, width: int = 80) -> list[str]:
    verdicts = [f"{'PASS' if check.passed else 'FAIL'} {check.name}: {check.detail}" for check in report.checks]
    return [line for verdict in verdicts for line in wrap(verdict, width, "     ")]


def _frontier(report: Report, width: int) -> list[str]:
    rows = [list(map(printable, row)) for row in frontier_sheet(report.frontier)]
    return columns(rows, ">" * (len(rows[0]) - 1) + "<", width, True) if rows else []


def _tensor_table(report: Report, width: int, verbose: bool) -> list[str]:
    shown = [tensor for tensor in report.tensors if verbose or not tensor.skipped or tensor.pattern]
    groups = fold(shown, verbose, lambda t: (t.shape, t.pattern, t.axis, t.axis_assumed))
    rows = [("Tensor", "Shape", "Axis", "Density", "Pattern", "Retained", "Error")]
    errors = report.layer_errors
    for group in groups if verbose else groups[:_MAX_ROWS]:
        first, retained = group[0], [tensor.retained for tensor in group if tensor.retained is not None]
        axis = "" if first.axis is None else f"{first.axis}{'?' if first.axis_assumed else ' '}"
        mean_retained = f"{sum(retained) / len(retained):.1%}" if retained else "-"
        rows.append(
            (
                label(group),
                shape_text(first),
                axis,
                mean_density(group),
                first.pattern or "dense",
                mean_retained,
                _error(errors, group, ""),
            )
        )
    if len(rows) == 1:
        return []
    lines = columns(_without_empty_end(rows), "<<>><>>", width, verbose)
    lines += _more(groups, verbose, "tensors")
    if any(tensor.axis_assumed for tensor in shown):
        remedy = "Add --model, or --exclude an embedding and set `axes` in the spec for a transposed layer."
        lines += wrap(f"? The layer's kind is assumed. {remedy}", width)
    return lines


def _skipped(tensors: Sequence[TensorReport], width: int, verbose: bool) -> list[str]:
    by_reason: dict[str, list[TensorReport]] = {}
    for tensor in tensors:
        if tensor.skipped:
            by_reason.setdefault(tensor.skipped, []).append(tensor)
    lines = []
    reasons = sorted(by_reason.items(), key=lambda item: -sum(prod(tensor.shape) for tensor in item[1]))
    for reason, skipped in reasons if verbose else reasons[:12]:
        groups = fold(skipped, verbose, lambda tensor: tensor.shape)
        if verbose or all(len(tensor.shape) >= 2 for tensor in skipped):
            listed = [f"{label(group)} [{shape_text(group[0])}]" for group in (groups if verbose else groups[:3])]
            rest = sum(map(len, groups[len(listed) :]))
            names = ", ".join(listed) + (f" and {rest} more" if rest else "")
        else:
            names = f"{len(skipped):,} tensor{'s' * (len(skipped) != 1)}"
        lines += wrap(f"  {reason}: {names}", width, "    ")
    if len(reasons) > 12 and not verbose:
        lines.append(f"  ... and {len(reasons) - 12} more reasons; -v or --json lists them all")
    return ["Skipped", *lines] if lines else []


def _width_table(report: Report, width: int, verbose: bool) -> list[str]:
    errors = report.layer_errors
    shown = [layer for layer in report.layers if verbose or not layer.pinned]
    groups = fold(shown, verbose, lambda layer: (layer.before, layer.after, bool(layer.pinned)))
    rows = [("Layer", "Before", "After", "Kept", "Error")]
    for group in groups if verbose else groups[:_MAX_ROWS]:
        first = group[0]
        kept = "pinned" if first.pinned else f"{first.after / first.before:.0%}"
        rows.append((label(group), str(first.before), str(first.after), kept, _error(errors, group, ".weight")))
    return columns(_without_empty_end(rows), "<>>>>", width, verbose) * bool(groups) + _more(groups, verbose, "layers")


def _gain_table(groups: Sequence[GroupReport], width: int) -> list[str]:
    rows = [(printable(g.layers[0]), str(g.width), str(len(g.consumers)), f"{g.gain:+.2%}") for g in groups if g.gain]
    return columns([("Channels of", "Width", "Readers", "Gain"), *rows], "<>>>", width, True) if rows else []


def _error(errors: Mapping[str, float], group: Sequence[TensorReport | LayerWidth], ending: str) -> str:
    known = [errors[name] for row in group if (name := row.name.rpartition("/")[2] + ending) in errors]
    return f"{sum(known) / len(known):.1%}" if known else "-"


def _without_empty_end(rows: Sequence[Sequence[str]]) -> Sequence[Sequence[str]]:
    return (
        _without_empty_end([row[:-1] for row in rows]) if rows[1:] and all(row[-1] == "-" for row in rows[1:]) else rows
    )


def _more(groups: Sequence[Sequence[object]], verbose: bool, what: str) -> list[str]:
    hidden = 0 if verbose else sum(map(len, groups[_MAX_ROWS:]))
    return [f"... and {hidden:,} more {what}; -v or --json lists them all"] if hidden else []


def _pinned(title: str, layers: Sequence[LayerWidth], width: int, verbose: bool) -> list[str]:
    by_reason: dict[str, list[LayerWidth]] = {}
    for layer in layers:
        if layer.pinned:
            by_reason.setdefault(layer.pinned if verbose else _INDEX.sub(".*", layer.pinned), []).append(layer)
    lines = []
    for reason, pinned in list(by_reason.items())[: None if verbose else 12]:
        names = [label(group) for group in fold(pinned, verbose, lambda layer: None)]
        lines += wrap(f"  {some_of(names, len(names) if verbose else 3)}: {reason}", width, "    ")
    return [title, *lines] if lines else []
