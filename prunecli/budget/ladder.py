"""Finding the highest rung that keeps to a budget, in few trials.

Rung 0 is the model as it was, and each further one saves more and has a larger predicted error e. A trial gives a
bound on the drop. That is taken to follow a · eᵝ, through the trials nearest the limit.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from math import isfinite, log
from typing import NamedTuple, TypeVar

from prunecli.results import Budget

T = TypeVar("T")
_AIM, _ENOUGH = 0.9, 0.8  # of the limit: a trial just over it is wasted, and one this near it ends the search
_USUAL_POWER, _POWERS = 0.6, (0.3, 2.5)
_RETREATS = 3  # trials beyond the plan, while none has kept to the budget


class Trial(NamedTuple):
    rung: int
    is_quick: bool  # repaired with less care than the result will be
    budget: Budget

    @property
    def passed(self) -> bool:
        return self.budget.bound <= self.budget.limit


def plan_for(passes: int | None, is_dry_run: bool) -> list[bool]:
    """Which trials are quick ones, by the effort's passes of gradient steps; None where nothing is repaired.
    With the ranking, they come to under three runs that have a target."""
    if passes is None:
        return [False] * 7
    return [True] * 2 if is_dry_run else [True, False, False, False] if passes else [False] * 3


def climb(
    error_at: Callable[[int], float],
    top: int,
    first: int,
    attempt: Callable[[int, bool], tuple[Budget, T]],
    plan: Sequence[bool],
) -> tuple[T | None, list[Trial]]:
    """The result of the highest trial that passed. `plan` says of each trial whether it is a quick one."""
    trials, best, rung = list[Trial](), None, first
    for index, is_quick in enumerate([*plan, *[plan[-1]] * _RETREATS]):
        low = max((trial.rung for trial in trials if trial.passed), default=0)
        if index >= len(plan) and low:
            break
        if trials:
            alike = [trial for trial in trials if trial.is_quick == is_quick]
            high = min((trial.rung for trial in alike if not trial.passed), default=top + 1)
            lowest = max(low + any(trial.rung == low for trial in alike), 1)
            if lowest >= high:
                continue
            aim = _AIM / 2 ** max(index + 1 - len(plan), 0)
            high = lowest + 1 if index + 1 == len(plan) + _RETREATS else high  # the last chance is the safest
            rung = lowest if lowest == high - 1 else min(max(_predicted(trials, error_at, top, aim), lowest), high - 1)
        budget, result = attempt(rung, is_quick)
        trials.append(Trial(rung, is_quick, budget))
        best = result if trials[-1].passed else best
        del result
        if trials[-1].passed and not is_quick and budget.bound >= _ENOUGH * budget.limit:
            break
    return best, trials


def _predicted(trials: Sequence[Trial], error_at: Callable[[int], float], top: int, aim: float) -> int:
    if not isfinite(trials[-1].budget.bound):
        return trials[-1].rung // 2

    def point(trial: Trial) -> tuple[float, float]:
        return log(max(error_at(trial.rung), 1e-30)), log(max(trial.budget.bound / trial.budget.limit / aim, 1e-9))

    def nearest(is_quick: bool) -> list[tuple[float, float]]:
        """One from each side of the aim, if both have any."""
        own = [point(t) for t in trials if t.is_quick == is_quick and isfinite(t.budget.bound)]
        first, *rest = sorted(own, key=lambda p: abs(p[1])) or [(0.0, 0.0)]
        return [first, *sorted(rest, key=lambda p: (p[1] > 0) == (first[1] > 0))[:1]]

    points, power = nearest(trials[-1].is_quick), _USUAL_POWER
    pair = points if len(points) > 1 else nearest(not trials[-1].is_quick)
    if len(pair) > 1 and pair[0][0] != pair[1][0]:
        power = min(max((pair[0][1] - pair[1][1]) / (pair[0][0] - pair[1][0]), _POWERS[0]), _POWERS[1])
    wanted = points[0][0] - points[0][1] / power
    return bisect_left(range(1, top + 1), True, key=lambda rung: log(max(error_at(rung), 1e-30)) > wanted)
