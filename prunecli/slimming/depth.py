"""Which blocks and branches go. Each is all or nothing, so they are tried in turn around the allocation of widths."""

from collections.abc import Mapping
from math import inf
from typing import NamedTuple

import numpy as np

from prunecli.graph.groups import Group
from prunecli.models.structure import is_inside
from prunecli.slimming.allocation import Target, Unreachable, allocate
from prunecli.slimming.cost import Cost, Counts
from prunecli.slimming.importance import Scores
from prunecli.slimming.removable import is_within
from prunecli.slimming.scoring import Ranking

_TRIED = 3  # of the most promising, before the search stops


class Allocation(NamedTuple):
    counts: Mapping[Group, int]
    removed: list[str]
    error: float  # as the ranking predicts it; 0 without samples

    def cost(self, cost: Cost) -> float:
        """`cost` must be of these groups."""
        return cost.without(self.removed)(np.array(list(self.counts.values()), np.int64))


def allocate_with_depth(
    cost: Cost, scores: Mapping[Group, Scores], ranking: Ranking, modules: Mapping[str, float], target: Target
) -> Allocation:
    """Greedy. A module goes if that lowers the predicted error, or if the target is out of reach without."""
    groups, terms = list(scores), {path: cost.within([path]) for path in modules}
    owned = {path: np.array([is_within(group, [path]) for group in groups], bool) for path in modules}
    # curves[i][n] is the error of group i with n channels left.
    curves = [np.append(np.sort((ranking.errors or {}).get(g, 0 * scores[g])).cumsum()[::-1], 0) for g in groups]
    narrowest = np.array([target.counts[group][0] for group in groups], np.int64)

    def errors(counts: Counts, removed: list[str]) -> Scores:
        is_gone = np.any([np.zeros(len(groups), bool), *(owned[path] for path in removed)], 0)
        return np.where(is_gone, 0, [curve[count] for curve, count in zip(curves, counts, strict=True)])

    def attempt(removed: list[str]) -> tuple[float, Counts]:
        try:
            counts = allocate(cost.without(removed), scores, target)
        except Unreachable:
            return inf, narrowest
        return errors(counts, removed).sum() + sum(modules[path] for path in removed), counts

    def promising(removed: list[str], counts: Counts) -> list[str]:
        """By the error that each would add, for what it still costs."""
        left, lost = cost.without(removed).terms(counts), errors(counts, removed)
        added = {
            path: modules[path] - lost[owned[path]].sum() - sum(modules[p] for p in removed if is_inside(p, [path]))
            for path in modules
            if left[terms[path]].any() and _leaves_a_block(path, removed, cost)
        }
        return sorted(added, key=lambda path: added[path] / left[terms[path]].sum())

    removed: list[str] = []
    error, counts = attempt(removed)
    while options := promising(removed, counts):
        for path in options[:_TRIED]:
            trial = [*(other for other in removed if not is_inside(other, [path])), path]
            new_error, new_counts = attempt(trial)
            # Without samples nothing compares a block with a channel, so blocks take half of the saving.
            is_due = cost.without(trial)(cost.full) >= (1 + target.share) / 2 * cost.dense
            if error == inf or (new_error < error if ranking.errors is not None else is_due):
                removed, error, counts = trial, new_error, new_counts
                break
        else:
            break
    counts = allocate(cost.without(removed), scores, target) if error == inf else counts  # it says why not
    return Allocation(dict(zip(groups, counts.tolist(), strict=True)), removed, 0 if ranking.errors is None else error)


def _leaves_a_block(path: str, removed: list[str], cost: Cost) -> bool:
    """Code that loops over a list of blocks seldom expects it to be empty."""
    stack = path.rpartition(".")[0]
    if not path.rpartition(".")[2].isdigit():
        return True
    return bool((cost.within([stack] if stack else cost.names) & ~cost.within([*removed, path])).any())
