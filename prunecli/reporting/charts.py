"""The HTML page's charts. They are plain markup: no script, and nothing to fetch."""

from collections.abc import Sequence
from html import escape
from typing import NamedTuple

from prunecli.errors import printable
from prunecli.results import Candidate, CloseUp, Pictures

_WIDTH, _HEIGHT, _LEFT, _TOP = 880, 150, 52, 18
_CELL = 12


class Column(NamedTuple):
    before: float
    after: float
    tip: str


def text(value: object) -> str:
    return escape(printable(str(value)))


def columns(data: Sequence[Column], top: str, ends: tuple[str, str], extra: str = "") -> str:
    """Grey for before and colour for after, scaled to the tallest. `top` is that one's label."""
    tallest, step = max(max(column.before, column.after) for column in data) or 1, (_WIDTH - _LEFT) / len(data)
    width, floor = min(step * (0.8 if step > 4 else 1), 60), _TOP + _HEIGHT

    def bar(index: int, value: float, style: str) -> str:
        height = _HEIGHT * value / tallest
        place = f'x="{_LEFT + step * index + (step - width) / 2:.2f}" y="{floor - height:.1f}"'
        return f'<rect class="{style}" {place} width="{width:.2f}" height="{height:.1f}"/>'

    bars = (
        f"<g><title>{text(c.tip)}</title>{bar(i, c.before, 'before')}{bar(i, c.after, 'after')}</g>"
        for i, c in enumerate(data)
    )
    return _framed("".join(bars) + extra, ("0", top), ends)


def _framed(marks: str, heights: tuple[str, str], ends: tuple[str, str]) -> str:
    """With the labels of each axis's two ends."""
    floor = _TOP + _HEIGHT
    return (
        f'<svg viewBox="0 0 {_WIDTH} {floor + 22}" role="img">{marks}'
        f'<path class="axis" d="M{_LEFT} {_TOP}V{floor}H{_WIDTH}"/>'
        f'<text x="{_LEFT - 6}" y="{_TOP + 8}" text-anchor="end">{text(heights[1])}</text>'
        f'<text x="{_LEFT - 6}" y="{floor}" text-anchor="end">{text(heights[0])}</text>'
        f'<text x="{_LEFT}" y="{floor + 16}">{text(ends[0][-55:])}</text>'
        f'<text x="{_WIDTH}" y="{floor + 16}" text-anchor="end">{text(ends[1][-55:])}</text></svg>'
    )


def frontier(candidates: Sequence[Candidate]) -> str:
    points = [(own, own.speedup, own.score) for own in candidates if own.score is not None]
    if len(points) < 2:
        return ""
    (slowest, fastest), (low, high) = ((min(own), max(own)) for own in ([p[1] for p in points], [p[2] for p in points]))
    floor, marks = _TOP + _HEIGHT, []
    for own, speedup, score in points:
        x = _LEFT + 12 + (_WIDTH - _LEFT - 24) * (speedup - slowest) / (fastest - slowest or 1)
        y = floor - 10 - (_HEIGHT - 14) * (score - low) / (high - low or 1)
        style = ("after" if own.measured else "predicted") + " chosen" * own.chosen
        tip = text(f"{speedup:.2f} times as fast, {own.metric} {score:.4g}")
        marks.append(f'<circle class="{style}" cx="{x:.1f}" cy="{y:.1f}" r="6"><title>{tip}</title></circle>')
    return _framed("".join(marks), (f"{low:.4g}", f"{high:.4g}"), (f"{slowest:.2f}x", f"{fastest:.2f}x"))


def histogram(pictures: Pictures) -> str:
    top, after = pictures.largest_scale, pictures.scales
    step = top / len(after)
    data = [
        Column(
            before,
            count,
            f"{step * i:.3g} to {step * (i + 1):.3g}: {count:,} channels" + f", {before:,} before" * bool(before),
        )
        for i, (before, count) in enumerate(zip(pictures.scales_before or [0] * len(after), after, strict=True))
    ]
    line = ""
    if pictures.threshold is not None:
        share = min(pictures.threshold / top, 1)
        x, side = _LEFT + (_WIDTH - _LEFT) * share, "start" if share < 0.7 else "end"
        line = (
            f'<path class="threshold" d="M{x:.1f} {_TOP - 4}V{_TOP + _HEIGHT}"/>'
            f'<text x="{x:.1f}" y="{_TOP - 7}" text-anchor="{side}">threshold {pictures.threshold:.3g}</text>'
        )
    return columns(data, f"{max(max(column[:2]) for column in data):,}", ("|γ| = 0", f"{top:.3g}"), line)


def mask(close_up: CloseUp) -> str:
    def x_of(column: int) -> int:
        return column * _CELL + (column // close_up.group * 6 if close_up.group and close_up.group > 2 else 0)

    def cell(row: int, column: int, is_kept: bool) -> str:
        place = f'x="{x_of(column)}" y="{row * _CELL}" width="{_CELL - 1}" height="{_CELL - 1}"'
        return f'<rect class="{"after" if is_kept else "before"}" {place}/>'

    cells = (cell(row, *entry) for row, kept in enumerate(close_up.kept) for entry in enumerate(kept))
    return f'<svg viewBox="0 0 {_WIDTH} {len(close_up.kept) * _CELL}" role="img">{"".join(cells)}</svg>'
