"""Measuring weights: how many are non-zero, and which N:M patterns they hold."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from math import lcm, prod
from typing import NamedTuple

import numpy as np

from prunecli.checkpoint import dtypes
from prunecli.checkpoint.dtypes import Array
from prunecli.checkpoint.pieces import piece_work
from prunecli.checkpoint.tensor import Box, Tensor
from prunecli.pattern import NM
from prunecli.sparsity.effective import EffectiveWeight
from prunecli.sparsity.masks import positions
from prunecli.workers import WorkItem

USUAL_GROUPS = (4, 8, 16)
_ACROSS = 0  # stands among the group sizes for groups of four along the output axis


class Measurement(NamedTuple):
    nonzero: int
    fullest: Mapping[int, int]  # by group size, the most non-zeros in any group

    def holds(self, pattern: NM) -> bool:
        sizes = (pattern.m, _ACROSS) if pattern.two_way else (pattern.m,)
        return all(self.fullest.get(size, pattern.m) <= pattern.n for size in sizes)

    def pattern(self, count: int) -> str | None:
        """The tightest pattern that explains the zeros, rather than holding by chance."""
        density = self.nonzero / max(count, 1)
        held = [NM(n, m) for m, n in self.fullest.items() if m != _ACROSS and 0 < n < m]
        explaining = [pattern for pattern in held if density >= 0.9 * pattern.n / pattern.m]
        likely = [pattern for pattern in explaining if pattern.n + 1 < pattern.m or density <= 0.76]
        best = min(likely, key=lambda pattern: (pattern.n / pattern.m, pattern.m), default=NM(2, 4))
        if self.nonzero and self.holds(best):
            two_way = NM(2, 4, "2d")
            return two_way.name if best == NM(2, 4) and self.holds(two_way) else best.name
        return "unstructured" if density < 0.95 and count else None


def merge(measurements: Iterable[Measurement]) -> Measurement:
    nonzero = 0
    fullest: dict[int, int] = {}
    for measurement in measurements:
        nonzero += measurement.nonzero
        for size, count in measurement.fullest.items():
            fullest[size] = max(count, fullest.get(size, 0))
    return Measurement(nonzero, fullest)


def measuring_work(
    weight: EffectiveWeight, group_sizes: Sequence[int], target: Tensor | None = None
) -> list[WorkItem[list[Measurement]]]:
    """With a target, each piece is also copied there while it is at hand."""
    values = weight.values
    sizes, steps = [], None
    if weight.axis is not None and (values.dtype.layout or values.dtype.name == "int8"):
        sizes = sorted({size for size in group_sizes if values.shape[weight.axis] % size == 0})
        steps = [1] * len(values.shape)
        steps[weight.output_axis] = 4
        steps[weight.axis] = lcm(*sizes)
    return piece_work(values, partial(_measure_piece, weight, sizes, target), steps, weight.piece_bytes)


def count_nonzero(bits: Array, dtype: dtypes.DType) -> int:
    return int(np.count_nonzero(dtypes.magnitudes(bits, dtype)))


def _measure_piece(weight: EffectiveWeight, sizes: Sequence[int], target: Tensor | None, box: Box) -> Measurement:
    bits = weight.values.read(box)
    if target is not None:
        target.write(bits, box)
    if weight.values.dtype.layout is None and not sizes:
        return Measurement(int(np.count_nonzero(bits)), {})
    present = weight.magnitudes(dtypes.magnitudes(bits, weight.values.dtype), box) != 0
    nonzero = int(np.count_nonzero(present))
    if weight.axis is None or not sizes:
        return Measurement(nonzero, {})
    if nonzero == present.size:
        return Measurement(nonzero, {size: size for size in sizes} | {_ACROSS: 4})
    fullest = _fullest(present, weight.axis, sizes)
    fullest[_ACROSS] = 4
    if fullest.get(4, 4) <= 2 and present.shape[weight.output_axis] % 4 == 0:
        # The first few outputs nearly always settle it.
        first = np.ascontiguousarray(present[(slice(None),) * weight.output_axis + (slice(4),)])
        if _fullest(first, weight.output_axis, [4])[4] <= 2:
            fullest[_ACROSS] = _fullest(present, weight.output_axis, [4])[4]
    return Measurement(nonzero, fullest)


def _fullest(present: Array, axis: int, sizes: Sequence[int]) -> dict[int, int]:
    """Sums over windows of 2, 4, 8... come from the previous ones, all on contiguous memory."""
    stride = prod(present.shape[axis + 1 :])
    sums, width = present.reshape(-1).view(np.uint8), 1
    fullest = {}
    for size in sizes:
        if size & (size - 1) or size > 128:
            fullest[size] = int(present.reshape(-1, size, stride).sum(axis=1).max())
            continue
        while width < size:
            sums, width = sums[: -width * stride] + sums[width * stride :], 2 * width
        starts_group = positions(present.size, stride, size)[: sums.size] == 0
        fullest[size] = int((sums * starts_group.view(np.uint8)).max())
    return fullest
