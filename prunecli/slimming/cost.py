"""Parameters and MACs as a function of how many channels each group keeps."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import nn

from prunecli.graph.groups import Graph, Group

Counts = NDArray[np.int64]


def widths_of(groups: Sequence[Group]) -> Counts:
    return np.array([len(group.channels) for group in groups], np.int64)


def removable(graph: Graph, groups: Sequence[Group], measure: str) -> float:
    """What would go if these groups went entirely."""
    cost, full = cost_function(graph, groups, measure), widths_of(groups)
    return cost(full) - cost(0 * full)


def cost_function(graph: Graph, groups: Sequence[Group], measure: str) -> Callable[[Counts], float]:
    """Both are sums over the weights of their element counts, each times a number that slimming leaves alone."""
    trace = graph.trace
    rates: dict[str, float] = {}
    if measure == "params":
        rates = {name: 1.0 for name, tensor in trace.tensors.items() if isinstance(tensor, nn.Parameter)}
    for call in trace.calls if measure == "macs" else ():
        if call.tensor:
            rates[call.tensor] = rates.get(call.tensor, 0) + call.macs / trace.tensors[call.tensor].numel()
    return _weighted_size(graph, groups, rates, trace.macs if measure == "macs" else None)


def _weighted_size(
    graph: Graph, groups: Sequence[Group], rates: Mapping[str, float], total: int | None
) -> Callable[[Counts], float]:
    tensors = graph.trace.tensors
    row_of = {name: row for row, name in enumerate(rates)}
    rank = max((tensors[name].ndim for name in rates), default=1)
    shapes = np.array([[*tensors[n].shape, *[1] * (rank - tensors[n].ndim)] for n in rates], float).reshape(-1, rank)
    entries = [
        (row_of[axis.tensor] * rank + axis.dim, index, multiplicity)
        for index, group in enumerate(groups)
        for axis, multiplicity in group.axes.items()
        if axis.tensor in rates
    ]
    cells, owners, multiplicities = np.array(entries, np.int64).reshape(-1, 3).T
    full, weights = widths_of(groups), np.array(list(rates.values()))
    fixed = 0.0 if total is None else total - (shapes.prod(1) * weights).sum()

    def cost(counts: Counts) -> float:
        removed = np.bincount(cells, (full - counts)[owners] * multiplicities, shapes.size).reshape(shapes.shape)
        return float(fixed + ((shapes - removed).prod(1) * weights).sum())

    return cost
