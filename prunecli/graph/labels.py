"""Channel identities. Every index of every weight axis gets a label, and operations tie labels together."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Labels = NDArray[np.int64]


class Factor(NamedTuple):
    size: int
    labels: Labels | None  # None for a size that slimming leaves alone, such as a height
    origin: tuple[int, int] | None = None  # if a reshape split it from channels: their first label, and its stride


# A dimension is the product of its factors, as (channels, height, width) is after `flatten`.
# FIXED has no channels in it; FREE was broadcast from one element, so it fits any width.
Dim = tuple[Factor, ...] | None
FIXED: Dim = ()
FREE: Dim = None


class Axis(NamedTuple):
    tensor: str
    dim: int


def dim_of(labels: Labels | None) -> Dim:
    return FIXED if labels is None else (Factor(len(labels), labels),)


def labels_in(*dims: Dim) -> list[Labels]:
    return [factor.labels for dim in dims for factor in dim or () if factor.labels is not None]


def has_origin(dim: Dim) -> bool:
    return any(factor.origin for factor in dim or ())


class Ledger:
    """What a trace has learnt. Ties are only listed here; `classes` resolves them at the end."""

    def __init__(self, explain: Callable[[], str], place: Callable[[], str]) -> None:
        self.explain = explain  # names the operation being traced
        self.place = place  # gives the path of the module that is running
        self.count = 0
        self.axes: dict[Axis, Labels] = {}
        self.pins: list[tuple[Labels, str]] = []
        self.sliced: list[tuple[Labels, str]] = []  # pins that only a width spelt out in the code makes
        self.mixed: list[tuple[Labels, str]] = []  # channels that a norm or a sum mixes, and in which module
        self._ties: list[tuple[Labels, Labels]] = []
        self._starts: list[int] = []
        self._owners: list[Axis | None] = []

    def fresh(self, size: int, owner: Axis | None = None) -> Labels:
        labels = np.arange(self.count, self.count + size)
        self._starts.append(self.count)
        self._owners.append(owner)
        self.count += size
        if owner:
            self.axes[owner] = labels
        return labels

    def owner(self, dim: Dim) -> Axis | None:
        """The weight axis that a dimension's labels came from."""
        labels = labels_in(dim)
        return self._owners[bisect_right(self._starts, int(labels[0][0])) - 1] if labels else None

    def tie(self, first: Labels, second: Labels) -> None:
        if first is not second:
            self._ties.append((first.ravel(), second.ravel()))

    def tie_rows(self, grid: Labels) -> Labels:
        """Tie each column of a grid together, and return the first row."""
        self.tie(grid, np.broadcast_to(grid[0], grid.shape))
        first: Labels = grid[0]
        return first

    def pin(self, *dims: Dim, reason: str | None = None) -> None:
        for labels in labels_in(*dims):
            self.pins.append((labels, reason or self.explain()))

    def mix(self, *dims: Dim) -> None:
        self.mixed += [(labels, self.place()) for labels in labels_in(*dims)]

    def flat(self, dim: Dim) -> Labels | None:
        """One label for each index. Only one factor can shrink, so any other is pinned."""
        factors = dim or ()
        labelled = [index for index, factor in enumerate(factors) if factor.labels is not None]
        if len(factors) == 1 or not labelled:
            return factors[0].labels if labelled else None
        self.pin(tuple(factors[index] for index in labelled[1:]))
        sizes, labels = [factor.size for factor in factors], labels_in(dim)[0]
        return np.tile(np.repeat(labels, prod(sizes[labelled[0] + 1 :])), prod(sizes[: labelled[0]]))

    def unify(self, first: Dim, second: Dim) -> Dim:
        """Two dimensions of one size that meet index by index."""
        if first is FREE or second is FREE or first is second:
            return second if first is FREE else first
        assert first is not None and second is not None
        if len(first) > 1 and [f.size for f in first] == [f.size for f in second]:
            pairs = zip(first, second, strict=True)
            return tuple(Factor(a.size, self._meet(a.labels, b.labels), a.origin or b.origin) for a, b in pairs)
        labels, split = self._meet(self.flat(first), self.flat(second)), first if has_origin(first) else second
        if labels is None:
            return split
        return (Factor(len(labels), labels, split[0].origin if len(split) == 1 else None),)

    def unify_all(self, dims: Iterable[Dim]) -> Dim:
        result = FREE
        for dim in dims:
            result = self.unify(result, dim)
        return result

    def _meet(self, first: Labels | None, second: Labels | None) -> Labels | None:
        if first is None or second is None:
            self.pin(dim_of(first), dim_of(second))
            return second if first is None else first
        self.tie(first, second)
        return first

    def classes(self) -> Labels:
        """For each label, the lowest label that it is tied to: a union-find, all edges at a time."""
        root = np.arange(self.count)
        left, right = (joined([tie[side] for tie in self._ties]) for side in (0, 1))
        while left.size:
            np.minimum.at(root, np.maximum(left, right), np.minimum(left, right))
            while not np.array_equal(jumped := root[root], root):
                root = jumped
            left, right = root[left], root[right]
            left, right = left[left != right], right[left != right]
        return root


def joined(parts: Sequence[Labels]) -> Labels:
    return np.concatenate(parts) if parts else np.empty(0, np.int64)
