"""From a channel group and the layers that read it to the one matrix whose columns are searched."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from prunecli.graph.groups import Graph, Group
from prunecli.graph.labels import Axis, Labels
from prunecli.graph.reindex import places_of, reordered
from prunecli.pattern import NM
from prunecli.permutation.search import quantised, search
from prunecli.sparsity.masks import keep_n_of_m

Scores = Callable[[str], torch.Tensor]  # by a weight's name, how much each of its elements matters
_MOST_ELEMENTS = 1 << 26  # of the matrix that is searched; beyond it, its rows are a sample
_MOST_ROWS = 1 << 16


class Reader(NamedTuple):
    axis: Axis
    pattern: NM


class Found(NamedTuple):
    order: Labels  # the group's channels
    before: float  # what the readers' masks keep
    after: float


@dataclass(frozen=True)
class Problem:
    """A stripe is M channels that lie side by side in a reader, and so compete in its mask."""

    graph: Graph
    group: Group
    readers: Sequence[Reader]
    pattern: NM
    slots: NDArray[np.int64]  # of the group's channels, stripe after stripe
    places: Sequence[tuple[Axis, NDArray[np.int64]]]  # wherever a reader has those stripes, their indices in it

    @property
    def size(self) -> int:
        tensors = self.graph.trace.tensors
        return sum(
            tensors[axis.tensor].numel() // tensors[axis.tensor].shape[axis.dim] for axis, _ in self.places
        ) * len(self.slots)


def problem_for(graph: Graph, group: Group, patterns: Mapping[Axis, NM]) -> Problem | str:
    """Or the reason that there is none. The largest reader sets the stripes, and those that share them join in."""
    readers = [Reader(axis, patterns[axis]) for axis in group.axes if axis in patterns]
    if not readers:
        return "no layer that reads them gets a 1-D N:M mask"
    readers.sort(key=lambda reader: -graph.trace.tensors[reader.axis.tensor].numel())
    occurrences = [(reader, places) for reader in readers for places in places_of(graph, group, reader.axis).T]
    for leader, places in occurrences:
        m, by_place = leader.pattern.m, np.argsort(places)
        stripes = places[by_place] // m
        slots = by_place[np.bincount(stripes)[stripes] == m]
        if len(slots) > m:
            shared = [
                (reader.axis, own[slots])
                for reader, own in occurrences
                if reader.pattern == leader.pattern and not np.ptp((own[slots] // m).reshape(-1, m), axis=1).any()
            ]
            return Problem(graph, group, readers, leader.pattern, slots, shared)
    return "they do not fill two groups of any mask"


def solve(problem: Problem, scores: Scores, effort: str, seed: int) -> Found:
    graph, group, slots = problem.graph, problem.group, problem.slots
    found = search(quantised(_matrix(problem, scores)), problem.pattern.n, problem.pattern.m, effort, seed)
    order = group.channels.copy()
    order[slots] = order[slots[found]]
    before = after = 0.0
    for axis, pattern in problem.readers:  # exactly, and over every reader
        stripes = np.unique(places_of(graph, group, axis) // pattern.m)
        touched = (stripes[:, None] * pattern.m + np.arange(pattern.m)).ravel()
        columns = _columns(scores(axis.tensor), axis)
        before += _kept(columns, touched, pattern)
        after += _kept(columns, reordered(graph, {group: order}, axis)[touched], pattern)
    return Found(order, before, after)


def _columns(scores: torch.Tensor, axis: Axis) -> NDArray[np.float32]:
    return scores.movedim(axis.dim, 0).reshape(scores.shape[axis.dim], -1).contiguous().numpy()


def _matrix(problem: Problem, scores: Scores) -> NDArray[np.float32]:
    step = ceil(problem.size / min(_MOST_ELEMENTS, _MOST_ROWS * len(problem.slots)))

    def parts() -> Iterator[NDArray[np.float32]]:
        for axis in dict.fromkeys(axis for axis, _ in problem.places):
            columns = _columns(scores(axis.tensor), axis)[:, ::step]
            yield from (columns[places] for own, places in problem.places if own == axis)

    return np.concatenate(list(parts()), axis=1)


def _kept(columns: NDArray[np.float32], order: NDArray[np.int64], pattern: NM) -> float:
    total = 0.0
    for start in range(0, len(order), 64 * pattern.m):
        stripes = columns[order[start : start + 64 * pattern.m]].reshape(-1, pattern.m, columns.shape[1])
        total += float((stripes * keep_n_of_m(stripes.view(np.uint32), 1, pattern.n, pattern.m)).sum(dtype=np.float64))
    return total
