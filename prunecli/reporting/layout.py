"""Folding repeated rows, and fitting text to a width."""

import re
import textwrap
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from prunecli.errors import printable
from prunecli.results import LayerWidth, TensorReport

PAGE_MARK = "<!-- prunecli report -->"
Row = TypeVar("Row", TensorReport, LayerWidth)
_HEAD = re.compile(r"(fc|head|classifier|lm_head)\.")
_NUMBER = re.compile(r"([0-9]{1,9})")


def fold(tensors: Iterable[Row], verbose: bool, likeness: Callable[[Row], Hashable]) -> list[list[Row]]:
    """Group the tensors that are alike and whose names differ only in their numbers."""
    groups: dict[Hashable, list[Row]] = {}
    for tensor in tensors:
        key = tensor.name if verbose else (tuple(_NUMBER.split(tensor.name)[::2]), likeness(tensor))
        groups.setdefault(key, []).append(tensor)
    return list(groups.values())


def in_reading_order(rows: Sequence[Row]) -> list[Row]:
    """safetensors sorts its names as text, which puts layer 10 before layer 2 and the head among the first."""

    def key(row: Row) -> tuple[bool, list[str]]:
        return bool(_HEAD.match(row.name)), [
            part.zfill(9) if part.isdigit() else part for part in _NUMBER.split(row.name)
        ]

    names = [row.name for row in rows]
    return sorted(rows, key=key) if names == sorted(names) else list(rows)


def label(group: Sequence[TensorReport | LayerWidth]) -> str:
    parts = []
    for variants in zip(*(_NUMBER.split(tensor.name) for tensor in group), strict=True):
        if len(set(variants)) == 1:
            parts.append(variants[0])
        else:
            numbers = sorted(set(map(int, variants)))
            parts.append(f"{{{numbers[0]}{',' if len(numbers) == 2 else '-'}{numbers[-1]}}}")
    return printable("".join(parts)) + (f" x{len(group)}" if len(group) > 1 else "")


def columns(rows: Sequence[Sequence[str]], alignments: str, width: int, verbose: bool) -> list[str]:
    """The first column takes the room that the others leave; a longer name gets a line of its own."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    widths[0] = min(widths[0], max(width - sum(widths[1:]) - len(widths) + 1, 8))
    lines = []
    for name, *cells in rows:
        if len(name) > widths[0]:
            lines.append(name if verbose or len(name) <= width else f"...{name[3 - width :]}")
            name = ""
        padded = (f"{cell:{side}{size}}" for cell, side, size in zip((name, *cells), alignments, widths, strict=False))
        lines.append(" ".join(padded).rstrip())
    return lines


def wrap(text: str, width: int, indent: str = "") -> list[str]:
    return textwrap.wrap(printable(text), width, subsequent_indent=indent, break_on_hyphens=False)


def shape_text(tensor: TensorReport) -> str:
    return "x".join(map(str, tensor.shape)) or "scalar"


def mean_density(group: Sequence[TensorReport]) -> str:
    return f"{sum(tensor.density for tensor in group) / len(group):.1%}"


def size_text(count: float) -> str:
    unit, scale = next(pair for pair in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("kB", 0)) if count >= pair[1])
    return f"{count / (scale or 1e3):.1f} {unit}"
