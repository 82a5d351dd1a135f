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
from prunecli.graph.groups import Graph, Group
from prunecli.graph.reindex import Choice
from prunecli.slimming.cost import Counts, cost_function, widths_of
from prunecli.slimming.importance import Scores


class Unreachable(InputError):
    """The prunable groups are too few for the target. Whoever knows what is pinned adds the remedy."""


@dataclass(frozen=True)
class Target:
    measure: str  # keep, macs or params
    share: float
    per_layer: bool = False
    round_to: int | None = None
    own_shares: Mapping[Group, float] = field(default_factory=dict)
    equal: Sequence[Sequence[Group]] = ()  # sets of groups that must keep the same count


@dataclass(frozen=True)
class _Unit:
    """Groups that keep one count, which must be one of `counts`."""

    members: list[int]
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


def allocate(graph: Graph, scores: Mapping[Group, Scores], target: Target) -> dict[Group, int]:
    groups = list(scores)
    counts = np.zeros(len(groups), np.int64)
    free = []
    for unit in _units(groups, scores, target):
        share = target.own_shares.get(groups[unit.members[0]])
        if share is None and target.measure == "keep" and (target.per_layer or target.share == 1):
            share = target.share
        counts[unit.members] = unit.counts[0] if share is None else unit.nearest(share)
        free += [unit] * (share is None)
    if free:
        steps = _steps(free, target.per_layer)
        counts = (_to_count if target.measure == "keep" else _to_budget)(graph, groups, counts, steps, target)
    return dict(zip(groups, counts.tolist(), strict=True))


def _units(groups: Sequence[Group], scores: Mapping[Group, Scores], target: Target) -> list[_Unit]:
    set_of = {group: id(equal) for equal in target.equal for group in equal if group not in target.own_shares}
    members: dict[int, list[int]] = {}
    for index, group in enumerate(groups):
        members.setdefault(set_of.get(group, id(group)), []).append(index)
    return [
        _Unit(own, _allowed(groups[own[0]], target.round_to), np.mean([-np.sort(-scores[groups[i]]) for i in own], 0))
        for own in members.values()
    ]


def _allowed(group: Group, round_to: int | None) -> list[int]:
    """Odd widths can run slower than the dense layer, and 2:4 needs multiples of 16."""
    full = len(group.channels)
    width = full * group.multiplicity
    multiple = round_to or (16 if width >= 128 else 8 if width >= 32 else 1)
    step = multiple // gcd(multiple, group.multiplicity)
    return [*range(step, full, step), full]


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
        result[unit.members] = count
    return result


def _to_count(graph: Graph, groups: Sequence[Group], counts: Counts, steps: list[_Step], target: Target) -> Counts:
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


def _to_budget(graph: Graph, groups: Sequence[Group], counts: Counts, steps: list[_Step], target: Target) -> Counts:
    cost = cost_function(graph, groups, target.measure)
    dense = cost(widths_of(groups))
    if cost(counts) > target.share * dense:
        raise Unreachable(
            f"--{target.measure} {target.share:g} cannot be reached: with every prunable layer at its narrowest, "
            f"{cost(counts) / dense:.3f} is left."
        )
    # Unrounded, the ranking is exact: no weaker channel may slip in because it is cheaper.
    return _grow(counts, steps, cost, target.share * dense, fill=target.round_to != 1 and not target.per_layer)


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
        if count > counts[unit.members[0]]:
            following.setdefault(id(unit), (unit, count))
    return following
