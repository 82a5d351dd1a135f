"""A report as plain text for a terminal. Nothing here interprets markup, so names stay text."""

import json
import re
import textwrap
from collections.abc import Callable, Hashable, Iterable, Sequence
from math import prod
from typing import TypeVar

from prunecli.errors import printable, some_of
from prunecli.reporting.report import LayerWidth, Report, Scales, TensorReport, Training

_MAX_ROWS = 60
_INDEX = re.compile(r"\.[0-9]+")
Row = TypeVar("Row", TensorReport, LayerWidth)
_NUMBER = re.compile(r"([0-9]{1,9})")


def render(report: Report, width: int = 80, verbose: bool = False) -> str:
    """`verbose` lists every tensor on its own line."""
    title = " -> ".join(filter(None, [report.input or "(from scratch)", report.output]))
    blocks = [[printable(title) + (" (dry run: nothing was written)" if report.dry_run else "")]]
    if report.layers:
        blocks += [_width_table(report.layers, width, verbose), _pinned(report.layers, width, verbose)]
    elif report.tensors and (verbose or not report.training):
        blocks += [_tensor_table(report, width, verbose), _skipped(report.tensors, width, verbose)]
    blocks.append(
        [*_training(report.training), *_ranking(report, width, verbose), *_summary(report), *_metrics(report)]
    )
    blocks.append(_scales(report.scales) if report.scales and (report.scales.bn_l1 or verbose) else [])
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
    lines += _more(groups, verbose, "tensors")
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


def _width_table(layers: Sequence[LayerWidth], width: int, verbose: bool) -> list[str]:
    groups = _fold(layers, verbose, lambda layer: (layer.before, layer.after, bool(layer.pinned)))
    rows = [("Layer", "Before", "After", "Kept")]
    for group in groups if verbose else groups[:_MAX_ROWS]:
        first = group[0]
        kept = "pinned" if first.pinned else f"{first.after / first.before:.0%}"
        rows.append((_label(group), str(first.before), str(first.after), kept))
    return columns(rows, "<>>>", width, verbose) + _more(groups, verbose, "layers")


def _more(groups: Sequence[Sequence[object]], verbose: bool, what: str) -> list[str]:
    hidden = 0 if verbose else sum(map(len, groups[_MAX_ROWS:]))
    return [f"... and {hidden:,} more {what}; -v or --json lists them all"] if hidden else []


def _pinned(layers: Sequence[LayerWidth], width: int, verbose: bool) -> list[str]:
    by_reason: dict[str, list[LayerWidth]] = {}
    for layer in layers:
        if layer.pinned:
            by_reason.setdefault(layer.pinned if verbose else _INDEX.sub(".*", layer.pinned), []).append(
                layer
            )
    lines = []
    for reason, pinned in list(by_reason.items())[: None if verbose else 12]:
        names = [_label(group) for group in _fold(pinned, verbose, lambda layer: None)]
        lines += _wrap(f"  {some_of(names, len(names) if verbose else 3)}: {reason}", width, "    ")
    return ["Pinned", *lines] if lines else []


def _ranking(report: Report, width: int, verbose: bool) -> list[str]:
    if report.channels is None:
        return []
    channels, cfg = report.channels, json.dumps(report.cfg)
    threshold = "" if report.threshold is None else f", threshold {report.threshold:.4g}"
    cfg_lines = _wrap(f"{'cfg':<12}{cfg}", width, " " * 12)
    return [
        f"{'Importance':<12}{report.importance}{threshold}",
        f"{'Channels':<12}{channels.prunable:,} -> {channels.kept:,} ({channels.kept / channels.prunable:.1%})",
        *(cfg_lines if verbose or len(cfg_lines) <= 5 else [f"{'cfg':<12}-v or --json shows it"]),
    ]


def _summary(report: Report) -> list[str]:
    lines = []
    if covered := report.coverage:
        verb = "Pruned" if report.command == "sparsify" else "Eligible"
        retained = f", {covered.retained:.1%} of the magnitude left" if covered.retained is not None else ""
        tensors = f"{covered.tensors:,} tensor{'s' * (covered.tensors != 1)}"
        lines.append(f"{verb:<12}{tensors} at {covered.density:.1%} density{retained}")
    before, after = report.before or report.totals, report.totals
    if before is None or after is None:
        return lines
    lines.append(_change("Parameters", before.parameters, after.parameters, "{:,}".format))
    if report.coverage or (report.training and report.training.masked_tensors):
        counts = dict.fromkeys(f"{totals.nonzero:,} ({totals.density:.1%})" for totals in (before, after))
        lines.append(f"{'Non-zero':<12}{' -> '.join(counts)}")
    if before.macs and after.macs:
        lines.append(_change("MACs", before.macs, after.macs, "{:,}".format))
    return [*lines, _change("Size", before.bytes, after.bytes, _size)]


def _metrics(report: Report) -> list[str]:
    before, after = report.metrics_before or {}, report.metrics or {}
    return [
        printable(f"{name:<11} ")
        + " -> ".join(f"{scores[name]:.5g}" for scores in (before, after) if name in scores)
        for name in {**before, **after}
    ]


def _training(training: Training | None) -> list[str]:
    if training is None:
        return []
    processes = f" in {training.processes} processes" if training.processes > 1 else ""
    lines = [
        f"{'Training':<12}{training.steps:,} steps of {training.batch_size} samples ({training.epochs:.3g} epochs)",
        f"{'Optimizer':<12}{training.optimizer}, peak rate {training.lr:.3g}",
        f"{'Device':<12}{training.device}{processes}, {training.precision}",
    ]
    if training.masked_tensors:
        lines.append(f"{'Masks':<12}held on {training.masked_tensors} tensors")
    if training.kept_step is not None:
        best = f"; step {training.kept_step:,} scored best and was kept" * (
            training.kept_step < training.steps
        )
        lines.append(f"{'Took':<12}{training.seconds:.1f} s{best}")
    if training.log:
        lines.append(f"{'Log':<12}{training.log}")
    return list(map(printable, lines))


def _scales(scales: Scales) -> list[str]:
    labels = [*(f"< {edge:g}" for edge in scales.edges), f">= {scales.edges[-1]:g}"]
    total = sum(scales.counts)
    bars = [
        f"  {label:>8} {count:>6,} {'#' * round(50 * count / total)}".rstrip()
        for label, count in zip(labels, scales.counts, strict=True)
    ]
    verdict = f"{scales.free:.0%} of the channels are under 1% of their layer's largest: free to cut."
    return [f"BatchNorm scales, after a penalty of {scales.bn_l1:.3g}", *bars, verdict]


def _change(label: str, before: int, after: int, show: Callable[[int], str]) -> str:
    change = "" if show(before) == show(after) else f" -> {show(after)} ({after / max(before, 1):.1%})"
    return f"{label:<12}{show(before)}{change}"


def _fold(tensors: Iterable[Row], verbose: bool, likeness: Callable[[Row], Hashable]) -> list[list[Row]]:
    """Group the tensors that are alike and whose names differ only in their numbers."""
    groups: dict[Hashable, list[Row]] = {}
    for tensor in tensors:
        key = tensor.name if verbose else (tuple(_NUMBER.split(tensor.name)[::2]), likeness(tensor))
        groups.setdefault(key, []).append(tensor)
    return list(groups.values())


def _label(group: Sequence[TensorReport | LayerWidth]) -> str:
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
