"""Parameters and MACs as a function of how many channels each group keeps.

Both are sums of terms, one for each weight or attention product: its element count, times a rate that no cut changes.
Time is the same sum, with a measured curve in place of each size.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from torch import nn

from prunecli.graph.groups import Graph, Group
from prunecli.models.structure import is_inside

Counts = NDArray[np.int64]


@dataclass(frozen=True)
class Cost:
    names: Sequence[str]  # of each term's weight, or its product's module
    rates: NDArray[np.float64]
    shapes: NDArray[np.float64]  # [terms, axes]
    entries: Counts  # [3, n]: a cell of `shapes`, a group that has channels there, and how many indices each takes
    full: Counts
    fixed: float
    dense: float
    # Points (2 · cell + the share of its size that is left, the share of the term that is), for all cells in turn.
    curves: NDArray[np.float64] | None = None

    def __call__(self, counts: Counts) -> float:
        return float(self.fixed + self.terms(counts).sum())

    def sizes(self, counts: Counts) -> NDArray[np.float64]:
        """[terms, axes]."""
        cells, owners, multiplicities = self.entries
        lost = np.bincount(cells, (self.full - counts)[owners] * multiplicities, self.shapes.size)
        return self.shapes - lost.reshape(self.shapes.shape)

    def terms(self, counts: Counts) -> NDArray[np.float64]:
        sizes = self.sizes(counts)
        if self.curves is not None:
            sizes = np.interp(2 * np.arange(sizes.size).reshape(sizes.shape) + sizes / self.shapes, *self.curves)
        terms: NDArray[np.float64] = sizes.prod(1) * self.rates
        return terms

    def within(self, paths: Collection[str]) -> NDArray[np.bool_]:
        return np.array([is_inside(name, paths) for name in self.names], bool)

    def without(self, paths: Collection[str]) -> "Cost":
        """Once these modules are gone."""
        return replace(self, rates=self.rates * ~self.within(paths)) if paths else self

    def savings(self) -> NDArray[np.float64]:
        """What one channel of each group takes off. A measured curve may be flat at first, so there it is the mean."""
        whole, groups = self(self.full), np.arange(len(self.full))
        lost = np.ones_like(self.full) if self.curves is None else self.full
        return np.array([(whole - self(self.full - lost * (groups == index))) / lost[index] for index in groups])


def widths_of(groups: Sequence[Group]) -> Counts:
    return np.array([len(group.channels) for group in groups], np.int64)


def removable(graph: Graph, groups: Sequence[Group], measure: str) -> float:
    """What would go if these groups went entirely."""
    cost = cost_function(graph, groups, measure)
    return cost.dense - cost(0 * cost.full)


def cost_function(graph: Graph, groups: Sequence[Group], measure: str) -> Cost:
    trace, is_macs = graph.trace, measure == "macs"
    tensors = trace.tensors
    rates = {name: 1.0 for name, tensor in tensors.items() if isinstance(tensor, nn.Parameter) and not is_macs}
    for call in trace.calls if is_macs else ():
        if call.tensor:
            rates[call.tensor] = rates.get(call.tensor, 0) + call.macs / tensors[call.tensor].numel()
    products = trace.products if is_macs else ()
    sizes = [tensors[name].shape for name in rates] + [(1 if p.heads is None else len(p.heads),) for p in products]
    rank, row_of = max(map(len, sizes), default=1), {name: row for row, name in enumerate(rates)}
    shapes = np.array([[*size, *[1] * (rank - len(size))] for size in sizes], float).reshape(-1, rank)
    entries = [
        (row_of[axis.tensor] * rank + axis.dim, index, multiplicity)
        for index, group in enumerate(groups)
        for axis, multiplicity in group.axes.items()
        # A token takes as many experts as before, however few there are.
        if axis.tensor in rates and not (is_macs and group.kind == "experts" and axis.tensor in trace.recorder.stacks)
    ]
    leaders = {int(group.channels[0]): index for index, group in enumerate(groups)}
    for row, product in enumerate(products, len(rates)):
        channels = [] if product.heads is None else graph.channel_of[product.heads].tolist()
        entries += [(row * rank, leaders[channel], 1) for channel in channels if channel in leaders]
    weights = np.array(
        [*rates.values(), *(p.macs / size[0] for p, size in zip(products, sizes[len(rates) :], strict=True))]
    )
    total = float((shapes.prod(1) * weights).sum())
    dense, names = trace.macs if is_macs else total, [*rates, *(product.module for product in products)]
    table = np.array(entries, np.int64).reshape(-1, 3).T
    return Cost(names, weights, shapes, table, widths_of(groups), dense - total, dense)
