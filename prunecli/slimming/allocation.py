"""Step 2, allocate: how many channels each group keeps, to meet a target at widths that run well.

Every group starts at its narrowest and grows in steps of its width's multiple, best step first, while the cost fits.
No model runs here, so a search can call it many times.
"""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import floor, gcd

import numpy as np

from prunecli.errors import InputError
from prunecli.graph.groups import Group
from prunecli.graph.reindex import Choice
from prunecli.slimming.cost import Cost, Counts
from prunecli.slimming.importance import Scores


class Unreachable(InputError):
    """The prunable groups are too few for the target. Whoever knows what is pinned adds the remedy."""


@dataclass(frozen=True)
class Target:
    measure: str  # keep, macs, params or time
    share: float
    counts: Mapping[Group, Sequence[int]]  # that each group may keep
    per_layer: bool = False
    is_exact: bool = False  # no weaker channel may slip in because it is cheaper
    own_shares: Mapping[Group, float] = field(default_factory=dict)
    equal: Sequence[Sequence[Group]] = ()  # sets of groups that must keep the same share


@dataclass(frozen=True)
class _Unit:
    """Groups that keep one count, which must be one of `counts`, each times its `scales`."""

    members: list[int]
    scales: Counts  # 1, unless a hidden size goes with its heads
    counts: list[int]
    scores: Scores  # descending

    def nearest(self, share: float) -> int:
        return min(self.counts, key=lambda count: (abs(count - share * self.counts[-1]), -count))


def choice_of(scores: Mapping[Group, Scores], counts: Mapping[Group, int]) -> Choice:
    """For each group that loses any, its best channels in their original order."""
    return {
        group: group.channels[np.sort(np.argsort(-scores[group], kind="stable")[:count])]
        for group, count in counts.items()
        if count < len(group.channels)
    }


def allocate(cost: Cost, scores: Mapping[Group, Scores], target: Target) -> Counts:
    """In the order of `scores`, as `cost` must be."""
    groups = list(scores)
    counts = np.zeros(len(groups), np.int64)
    free = []
    for unit in _units(groups, scores, cost, target):
        share = target.own_shares.get(groups[unit.members[0]])
        if share is None and target.measure == "keep" and (target.per_layer or target.share == 1):
            share = target.share
        counts[unit.members] = unit.scales * (unit.counts[0] if share is None else unit.nearest(share))
        free += [unit] * (share is None)
    if not free and (groups or target.measure == "keep"):
        return counts
    steps = _steps(free, target.per_layer)
    return (
        _to_count(groups, counts, steps, target)
        if target.measure == "keep"
        else _to_budget(cost, counts, steps, target)
    )


def _units(groups: Sequence[Group], scores: Mapping[Group, Scores], cost: Cost, target: Target) -> list[_Unit]:
    index_of = {group: index for index, group in enumerate(groups)}
    sets = {index: {index} for index in index_of.values()}
    for equal in target.equal:
        joined = set[int]().union(*(sets[index_of[g]] for g in equal if g in index_of and g not in target.own_shares))
        sets |= dict.fromkeys(joined, joined)
    # A member counts by what it saves, which is nothing if its block is gone.
    weights = cost.savings() * cost.full + 1e-9 if target.equal else np.ones(len(groups))
    units = []
    for members in (sorted(own) for first, own in sets.items() if first == min(own)):
        own = [groups[index] for index in members]
        size = gcd(*(len(group.channels) for group in own))
        scales = cost.full[members] // size
        allowed = [
            {n // scale for n in target.counts[g] if n % scale == 0}
            for g, scale in zip(own, scales.tolist(), strict=True)
        ]
        ranked = [-np.sort(-scores[group]).reshape(size, -1).mean(1) for group in own]
        mean = np.average(ranked, 0, weights[members]) if len(own) > 1 else ranked[0]
        units.append(_Unit(members, scales, sorted(set.intersection(*allowed)), mean))
    return units


_Step = tuple[_Unit, int]  # grow this unit to this count


def _steps(units: Sequence[_Unit], per_layer: bool) -> list[_Step]:
    """Best first. A step ranks by its middle channel, so widths round to the nearest; among equal scores
    the layer that has kept the smallest share goes first, which spreads ties evenly."""
    keyed = []
    for order, unit in enumerate(units):
        for low, high in zip(unit.counts, unit.counts[1:], strict=False):
            score = 0.0 if per_layer else -unit.scores[(low + high - 1) // 2]
            keyed.append((score, (low + high) / 2 / unit.counts[-1], order, high))
    return [(units[order], count) for _, _, order, count in sorted(keyed)]


def _after(counts: Counts, steps: Sequence[_Step]) -> Counts:
    result = counts.copy()
    for unit, count in {id(step[0]): step for step in steps}.values():
        result[unit.members] = count * unit.scales
    return result


def _to_count(groups: Sequence[Group], counts: Counts, steps: list[_Step], target: Target) -> Counts:
    free = [index for index, group in enumerate(groups) if group not in target.own_shares]
    total = sum(len(groups[index].channels) for index in free)
    wanted = floor(target.share * total + 0.5)
    if wanted < len(free):
        raise InputError(
            f"--keep {target.share:g} leaves {wanted} of {total} channels, fewer than one for each of the "
            f"{len(free)} groups of layers. Keep at least {len(free) / total:.3f}."
        )

    def kept(counts: Counts) -> float:
        return float(counts[free].sum())

    counts = _grow(counts, steps, kept, wanted, fill=True)
    # What is left over is smaller than any step, but overshooting may still come closer.
    larger = (_after(counts, [step]) for step in _next_steps(counts, steps).values())
    return min([counts, *larger], key=lambda candidate: abs(kept(candidate) - wanted))


def _to_budget(cost: Cost, counts: Counts, steps: list[_Step], target: Target) -> Counts:
    if not target.share:  # as narrow as can be
        return counts
    if cost(counts) > target.share * cost.dense:
        raise Unreachable(
            f"--{target.measure} {target.share:g} cannot be reached: with every prunable layer at its narrowest, "
            f"{cost(counts) / cost.dense:.3f} is left."
        )
    return _grow(counts, steps, cost, target.share * cost.dense, fill=not (target.is_exact or target.per_layer))


def _grow(counts: Counts, steps: list[_Step], cost: Callable[[Counts], float], budget: float, fill: bool) -> Counts:
    """Take the best steps while they fit; then, to use up the budget, any later ones that still do."""
    taken = bisect_right(range(1, len(steps) + 1), budget, key=lambda n: cost(_after(counts, steps[:n])))
    counts = _after(counts, steps[:taken])
    blocked: set[int] = set()
    for unit, count in steps[taken:] if fill else ():
        if id(unit) not in blocked:
            grown = _after(counts, [(unit, count)])
            if cost(grown) <= budget:
                counts = grown
            else:
                blocked.add(id(unit))
    return counts


def _next_steps(counts: Counts, steps: Sequence[_Step]) -> dict[int, _Step]:
    following: dict[int, _Step] = {}
    for unit, count in steps:
        if count * unit.scales[0] > counts[unit.members[0]]:
            following.setdefault(id(unit), (unit, count))
    return following
