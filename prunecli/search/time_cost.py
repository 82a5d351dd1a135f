"""A model's time as a cost for the allocation, in shares of the dense model's.

Each weight and each attention product has three terms: its kernel, from the table; the norms, activations and copies
around it, which follow the size of its output; and the cost of calling it, which only its removal saves.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from prunecli.graph.groups import Graph, Group
from prunecli.search.layer_times import LayerTimes
from prunecli.slimming.cost import Cost, Counts, cost_function

_LINEAR, _FLAT = ((0.0, 1.0), (0.0, 1.0)), ((0.0, 1.0), (1.0, 1.0))
_MOST_IN_KERNELS = 0.95


@dataclass(frozen=True)
class TimeModel:
    graph: Graph
    table: Mapping[str, LayerTimes]
    shares: tuple[float, float, float] = (1, 1, 1)  # of the three kinds of term, in the dense model

    def __call__(self, groups: Sequence[Group]) -> Cost:
        macs = cost_function(self.graph, groups, "macs")
        rank, cells = macs.shapes.shape[1], macs.shapes.size
        layers = [self.table.get(name) for name in macs.names]
        kernels = [own.curves.get(axis, _FLAT) if own else _LINEAR for own in layers for axis in range(rank)]
        outputs = [
            _LINEAR if axis == (own.output_axis if own else 0) else _FLAT for own in layers for axis in range(rank)
        ]
        points = [
            (2 * cell + np.array([0, *shares]), [values[0], *values])
            for cell, (shares, values) in enumerate([*kernels, *outputs, *[_FLAT] * cells])
        ]
        parts = self._milliseconds(macs), self._elements(macs), np.ones(len(layers))
        rates = np.concatenate([s * own / max(own.sum(), 1e-30) for s, own in zip(self.shares, parts, strict=True)])
        entries = np.concatenate([macs.entries + np.array([[part * cells], [0], [0]]) for part in range(2)], 1)
        curves = np.concatenate([np.empty((2, 0)), *map(np.array, points)], 1)
        shapes = np.tile(macs.shapes, (3, 1))
        return Cost([*macs.names] * 3, rates, shapes, entries, macs.full, 1 - rates.sum(), 1.0, curves)

    def _milliseconds(self, macs: Cost) -> np.ndarray:
        """What the table lacks, such as attention and experts, runs at the other layers' rate."""
        work = macs.terms(macs.full)
        times = np.array([self.table[name].milliseconds if name in self.table else np.nan for name in macs.names])
        rate = np.nansum(times) / max(work[~np.isnan(times)].sum(), 1) or 1e-7
        return np.where(np.isnan(times), rate * work, times)

    def _elements(self, macs: Cost) -> np.ndarray:
        sizes = {product.module: product.head_size for product in self.graph.trace.products}
        others = zip(macs.names, macs.terms(macs.full), macs.shapes.max(1, initial=1), strict=True)
        return np.array(
            [self.table[n].elements if n in self.table else work / (sizes.get(n) or side) for n, work, side in others]
        )

    def fitted(self, dense_milliseconds: float, counts: Mapping[Group, int], measured: float) -> "TimeModel":
        """From the time of the dense model, and the share of it that a narrow one measured."""
        in_kernels = self._milliseconds(cost_function(self.graph, [], "macs")).sum() / dense_milliseconds
        in_kernels = min(float(in_kernels), _MOST_IN_KERNELS)
        narrow: Counts = np.array(list(counts.values()), np.int64)
        kernels, outputs, _ = replace(self, shares=(1, 1, 1))(list(counts)).terms(narrow).reshape(3, -1).sum(1)
        # measured = in_kernels · kernels + around · outputs + calls, and the three shares sum to 1
        around = (1 - measured - in_kernels * (1 - kernels)) / (1 - outputs) if outputs < 0.99 else (1 - in_kernels) / 2
        if around < 0:  # a layer is slower alone than in the model
            in_kernels, around = max((1 - measured) / max(1 - kernels, 1e-9), 0.01), 0
        around = min(around, 1 - in_kernels)
        return replace(self, shares=(in_kernels, around, max(1 - in_kernels - around, 0)))
