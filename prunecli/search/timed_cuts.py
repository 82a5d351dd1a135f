"""Cuts to a share of the dense model's time: predicted by the table, and measured in turns with that model."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from prunecli.config.schema import SlimSpec
from prunecli.deploy.latency import Stopwatch, Timed
from prunecli.graph.groups import Graph, Group
from prunecli.job import Job
from prunecli.models.loader import copy_of
from prunecli.models.model import Model
from prunecli.models.resize import assigned
from prunecli.models.structure import restructured
from prunecli.progress import progress
from prunecli.results import Latency
from prunecli.search.layer_times import layer_times
from prunecli.search.time_cost import TimeModel
from prunecli.slimming.allocation import Unreachable
from prunecli.slimming.cost import Cost
from prunecli.slimming.cut import Cut, Quota, allocated, verified_cut
from prunecli.slimming.depth import Allocation
from prunecli.slimming.scoring import Ranking, priorities

_SECONDS, _PATIENCE = 0.7, 8.0
_HALVINGS = 5


class Measured(NamedTuple):
    """Shares of the dense model's time."""

    predicted: float
    actual: float


@dataclass(eq=False)
class TimedCuts:
    job: Job[SlimSpec]
    model: Model
    graph: Graph
    ranking: Ranking  # less what has been found to break the model
    stopwatch: Stopwatch
    dense: Timed
    measured: list[Measured] = field(default_factory=list)

    def __post_init__(self) -> None:
        """The narrowest model shows how much of the time lies outside the layers, and how much of that can go."""
        job, widths = self.job, replace(self.ranking, modules={})
        times = TimeModel(
            self.graph, layer_times(self.model, self.graph, widths.limits.counts, self.stopwatch, job.quiet)
        )
        settings, quota = replace(job.settings, speedup=None), Quota("time", 0, times)
        narrowest = verified_cut(self.model, self.graph, widths, settings, quota, job.quiet) if widths.scores else None
        latency = self._latency(narrowest) if narrowest else self.stopwatch.latency([self.dense] * 2, 0)
        counts = narrowest.allocation.counts if narrowest else {}
        times = times.fitted(latency.baseline_milliseconds or 0, counts, 1 / (latency.speedup or 1))
        self._cost: Callable[[tuple[Group, ...]], Cost] = cache(times)
        self.allocation_at = cache(self._allocation_at)

    def cost_of(self, groups: Sequence[Group]) -> Cost:
        return self._cost(tuple(groups))

    def predicted(self, allocation: Allocation) -> float:
        return allocation.cost(self.cost_of(list(allocation.counts)))

    @cached_property
    def _scores(self) -> dict[Group, np.ndarray]:
        return priorities(self.ranking, self.cost_of)

    def _allocation_at(self, share: float) -> Allocation:
        return allocated(self.ranking, self._scores, self.job.settings, Quota("time", share, self.cost_of))

    @cached_property
    def floor(self) -> float:
        """The least share that can be reached."""
        widths = replace(self.ranking, modules={})
        least = allocated(widths, self._scores, self.job.settings, Quota("time", 0, self.cost_of))
        high, low = self.predicted(least), self.predicted(least._replace(removed=list(self.ranking.modules)))
        for _ in range(_HALVINGS if self.ranking.modules else 0):
            middle = (low + high) / 2
            with suppress(Unreachable):
                high = self.predicted(self.allocation_at(middle))
                continue
            low = middle
        return high + 1e-9

    def cut_at(self, share: float) -> Cut:
        """Or as near as can be. If verification pins something on the way, that may be less near than it seemed."""
        while True:
            quota = Quota("time", max(share, self.floor), self.cost_of)
            try:
                cut = verified_cut(self.model, self.graph, self.ranking, self.job.settings, quota, self.job.quiet)
            except Unreachable:
                self.floor = quota.share + max((1 - quota.share) / 4, 0.01)
                continue
            if (left := cut.ranking_left).scores.keys() != self._scores.keys() or cut.kept_modules:
                self.ranking, self._scores = left, dict(cut.scores)
                self.allocation_at.cache_clear()
            return cut

    def time(self, cut: Cut, is_goal: bool) -> Latency:
        """Repair changes no shape, so this is the result's time too."""
        latency = self._latency(cut, _PATIENCE * is_goal)
        self.measured.append(Measured(self.predicted(cut.allocation), 1 / (latency.speedup or 1)))
        return latency

    def _latency(self, cut: Cut, patience: float = 0) -> Latency:
        module, tensors = self.model.module, self.graph.trace.tensors
        with assigned(module, {tensors[name]: own for name, own in cut.sliced.items()}):  # noqa: SIM117
            with restructured(module, cut.structure):
                narrow = replace(self.model, module=copy_of(module))
        with ExitStack() as resources, progress("Timing the model", 1, self.job.quiet):
            return self.stopwatch.latency([self.stopwatch.ready(narrow, resources), self.dense], _SECONDS, patience)

    def realised(self, near: float) -> float:
        """How much of a predicted saving is a real one, by the cuts that measured near this share."""
        predicted, actual = np.array(self.measured or [Measured(0, 0)]).T
        weights = 1 / (abs(actual - near) + 0.02) ** 2
        return float(np.clip(weights @ (1 - actual) / max(weights @ (1 - predicted), 1e-9), 0.1, 10))
