"""Step 1, score: what each channel, head, expert and block that may go is worth. It serves any target."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from prunecli.calibrate.calibration import Context
from prunecli.calibrate.ranking import removal_errors
from prunecli.graph.groups import Graph, Group
from prunecli.models.model import Model
from prunecli.slimming.constraints import Limits
from prunecli.slimming.cost import Cost
from prunecli.slimming.importance import Scores, score
from prunecli.slimming.removable import influence, is_within


@dataclass(frozen=True)
class Ranking:
    limits: Limits
    scores: Mapping[Group, Scores]  # by their weights. They rank the channels, unless there are `errors`
    errors: Mapping[Group, Scores] | None  # with samples: the output error from removing each channel, in its turn
    modules: Mapping[str, float]  # the same for each block or branch; without samples, its influence

    @property
    def name(self) -> str:
        by_weights = self.limits.eligible_by if isinstance(self.limits.eligible_by, str) else "custom"
        return by_weights if self.errors is None else "reconstruction"


def rank_units(model: Model, graph: Graph, limits: Limits, context: Context | None, seed: int) -> Ranking:
    """Given a `context`, all that the limits leave free is ranked by measurement."""
    groups, importance = list(limits.counts), limits.eligible_by
    if context:
        errors, modules = removal_errors(model, graph, context, groups, limits.removable, seed)
        # To first order a norm hides much of so large a change, so a module costs at least what its channels do.
        modules = {
            path: max(error, sum(float(own.sum()) for group, own in errors.items() if is_within(group, [path])))
            for path, error in modules.items()
        }
        unreached = score(graph, "l2", seed, [group for group in groups if group not in errors])
        return Ranking(
            limits, {group: errors.get(group, unreached.get(group, _NONE)) for group in groups}, errors, modules
        )
    scores = score(graph, importance, seed, [group for group in groups if group.kind == "channels"])
    pooled = np.concatenate(list(scores.values())) if scores else np.linspace(0, 1, 2)
    # Weights do not say how a head compares with a channel, so each kind loses the same share.
    for kind in ("heads", "experts", "hidden"):
        own = score(
            graph, "l2" if importance in ("bn", "ln") else importance, seed, [g for g in groups if g.kind == kind]
        )
        ranked = np.sort(np.concatenate([_NONE, *own.values()]))
        scores |= {group: np.quantile(pooled, (ranked.searchsorted(s) + 0.5) / len(ranked)) for group, s in own.items()}
    return Ranking(limits, {group: scores[group] for group in groups}, None, influence(model, limits.removable))


_NONE = np.empty(0)


def priorities(ranking: Ranking, cost_of: Callable[[Sequence[Group]], Cost] | None) -> dict[Group, Scores]:
    """Higher ones stay. A measured error counts for each unit of cost that it saves, or without one as it is."""
    if ranking.errors is None:
        return dict(ranking.scores)
    measured, cost = dict(ranking.errors), cost_of(list(ranking.errors)) if cost_of else None
    if cost and cost.curves is not None:
        measured = {
            group: _per_step(errors, ranking.limits.counts[group], cost, index)
            for index, (group, errors) in enumerate(measured.items())
        }
    elif cost:
        pairs = zip(measured.items(), cost.savings(), strict=True)
        measured = {group: errors / max(saving, 1e-9) for (group, errors), saving in pairs}
    # Channels that no sample reached cannot be repaired, so they are the last to go.
    top = max((own.max() for own in measured.values()), default=1.0)
    return {group: measured[group] if group in measured else top * (1 + own) for group, own in ranking.scores.items()}


def _per_step(errors: Scores, counts: Sequence[int], cost: Cost, index: int) -> Scores:
    """Time rises in steps, so a channel's worth is the slope of the lower convex hull of error against time.
    A step that costs more for its gain than a later one is pooled with it, since that one needs it first."""
    order, is_own = np.argsort(-errors, kind="stable"), np.arange(len(cost.full)) == index
    gains, ends = np.append(0, errors[order].cumsum()), [0, *counts]
    times = {count: cost(np.where(is_own, count, cost.full)) + 1e-9 * count for count in ends}

    def slope(low: int, high: int) -> float:
        return float((gains[high] - gains[low]) / max(times[high] - times[low], 1e-12))

    hull = [0]
    for count in counts:
        while len(hull) > 1 and slope(hull[-2], hull[-1]) <= slope(hull[-1], count):
            hull.pop()
        hull.append(count)
    slopes = np.repeat(list(map(slope, hull, hull[1:])), np.diff(hull)) + 1e-30
    worth = np.empty(len(errors))
    worth[order] = slopes * (1 - 1e-9 * np.arange(len(errors)))  # which keeps their order
    return worth
