"""What the HTML page shows of a checkpoint beyond its report: scales, widths and a corner of a mask."""

from collections.abc import Sequence
from math import isfinite, prod
from typing import Any

import numpy as np

from prunecli.checkpoint import dtypes
from prunecli.checkpoint.dtypes import Array
from prunecli.checkpoint.table import Checkpoint
from prunecli.pattern import parse_nm
from prunecli.results import Candidate, CloseUp, LayerWidth, Pictures, Report, TensorReport, Totals

_BINS, _ROWS, _COLUMNS = 40, 16, 64


def pictures_of(checkpoint: Checkpoint, report: Report, baseline: tuple[Checkpoint, Report] | None) -> Pictures:
    """Without a baseline, what `slim` noted of its input stands in."""
    noted = checkpoint.manifest.origin if checkpoint.manifest else {}
    origin: Any = baseline_figures(*baseline) if baseline else noted
    own = baseline_figures(checkpoint, report)
    earlier = origin.get("widths") if isinstance(origin.get("widths"), dict) else {}
    widths = tuple(
        LayerWidth(
            name,
            max(before, width) if type(before := earlier.get(name)) is int and before < 1 << 31 else width,
            width,
            None,
        )
        for name, width in own["widths"].items()
    )
    top = origin.get("largest_scale")
    has_scales = _are_numbers([top], 1) and top and _are_numbers(origin.get("scales"), _BINS)
    top = top if has_scales else own["largest_scale"]
    threshold = noted.get("threshold")
    totals = origin.get("totals")
    return Pictures(
        Totals(totals[0], totals[1], totals[1] / max(totals[0], 1), totals[2], totals[3] or None)
        if _are_numbers(totals, 4)
        else None,
        widths,
        top,
        _histogram(_scales(checkpoint), top),
        tuple(origin["scales"]) if has_scales else (),
        threshold if _are_numbers([threshold], 1) else None,
        _close_up(checkpoint, report.tensors),
        _frontier(noted.get("frontier")),
    )


def _frontier(noted: Any) -> tuple[Candidate, ...]:
    candidates = []
    for entry in noted[:100] if isinstance(noted, list) else ():
        match entry:
            case {"macs": macs, "parameters": size, "milliseconds": time, "speedup": speedup, "score": score}:
                if _are_numbers([macs or 0, size, time, speedup], 4) and isinstance(score, int | float | None):
                    score = score if score is not None and _are_numbers([abs(score)], 1) else None
                    marks = entry.get("measured") is True, entry.get("chosen") is True
                    candidates.append(
                        Candidate(macs, size, time, speedup, str(entry.get("metric") or ""), score, *marks)
                    )
    return tuple(candidates)


def baseline_figures(checkpoint: Checkpoint, report: Report) -> dict[str, Any]:
    """As a manifest keeps it."""
    scales, totals = _scales(checkpoint), report.totals
    top = float(scales.max(initial=0))
    assert totals is not None
    return {
        "totals": [totals.parameters, totals.nonzero, totals.bytes, totals.macs or 0],
        "widths": {row.name: _outputs(row) for row in report.tensors if row.axis is not None},
        "largest_scale": top,
        "scales": list(_histogram(scales, top)),
    }


def _are_numbers(values: Any, count: int) -> bool:
    """A manifest is untrusted."""
    is_list = isinstance(values, list) and len(values) == count
    return is_list and all(type(value) in (int, float) and 0 <= value < 1e18 and isfinite(value) for value in values)


def _output_axis(row: TensorReport) -> int:
    return 1 if row.axis == 0 else 3 - (row.axis or 0) if row.kind == "Experts" else 0


def _outputs(row: TensorReport) -> int:
    return row.shape[_output_axis(row)]


def _scales(checkpoint: Checkpoint) -> Array:
    """|γ| of every BatchNorm in the first state dict."""
    tensors = checkpoint.state_dicts[0].tensors
    found = (tensors.get(key.removesuffix("running_var") + "weight") for key in tensors if key.endswith("running_var"))
    parts = [dtypes.widen(dtypes.magnitudes(t.read().ravel(), t.dtype), t.dtype) for t in found if t and t.dtype.layout]
    scales: Array = np.concatenate([np.empty(0), *parts])
    return scales[np.isfinite(scales)]


def _histogram(scales: Array, top: float) -> tuple[int, ...]:
    return (
        tuple(np.histogram(np.minimum(scales, top), _BINS, (0, top))[0].tolist()) if top > 1e-30 and scales.size else ()
    )


def _close_up(checkpoint: Checkpoint, rows: Sequence[TensorReport]) -> CloseUp | None:
    row = max(
        (row for row in rows if row.pattern and row.axis is not None), key=lambda row: prod(row.shape), default=None
    )
    if row is None or row.axis is None:
        return None
    tensors = dict(checkpoint.named_tensors())
    tensor = (
        tensors.get(row.name.removesuffix("_orig") + "_mask", tensors[row.name])
        if row.name.endswith("_orig")
        else tensors[row.name]
    )
    limits = {_output_axis(row): _ROWS, row.axis: _COLUMNS}
    corner = tensor.read(tuple((0, min(size, limits.get(axis, 1))) for axis, size in enumerate(tensor.shape)))
    kept = np.moveaxis(dtypes.magnitudes(corner, tensor.dtype) != 0, row.axis, -1).reshape(-1, corner.shape[row.axis])
    pattern = parse_nm(row.pattern or "")
    return CloseUp(row.name, pattern.m if pattern else None, tuple(map(tuple, kept.tolist())))
