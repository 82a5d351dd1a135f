"""How much of a drop in score may be luck, so that --max-drop holds on data that a search did not see.

Both models score the same folds of the data. The standard error of their difference is the jackknife's, which
serves any metric: with θ the score of all K folds and θₖ that without fold k, Kθ − (K − 1)θₖ act as K samples.
"""

from collections.abc import Callable, Mapping, Sequence
from math import ceil, hypot, inf, isfinite
from statistics import stdev
from typing import Any, NamedTuple

from prunecli.errors import InputError
from prunecli.reporting.checks import gain
from prunecli.results import Budget

FOLDS = 32
_FEWEST_FOLDS = 10
# Another set of the same size has an error of its own, so this is √2 times the normal distribution's ninth decile.
_DEVIATIONS = 1.81
_UNSEEN = 2.3  # so many changed predictions may be due, nine times in ten, where none was seen
_COUNTED = ("top1", "agreement", "f1", "miou")


class Scored(NamedTuple):
    metrics: Mapping[str, float]
    folds: Sequence[float] = ()  # of the first metric
    predictions: int | None = None  # that were scored, where that is known


def jackknife(score: Callable[[Sequence[Any]], Mapping[str, float]], tallies: Sequence[Any], most: int) -> list[float]:
    folds = min(most, len(tallies))
    if folds < 2:
        return []

    def without(fold: int) -> float:
        return next(iter(score([own for at, own in enumerate(tallies) if at % folds != fold]).values()), inf)

    whole = without(-1)
    return [folds * whole - (folds - 1) * without(fold) for fold in range(folds)]


def require_enough(dense: Scored, limit: float, name: str) -> None:
    """Even if no prediction changed, a small set could not show that few do."""
    if limit <= 0:
        raise InputError("No amount of data can show a drop of 0. Give --max-drop some room, such as 0.5.")
    if len(dense.folds) < _FEWEST_FOLDS:
        raise InputError(
            f"{name} is too small to tell a drop from luck. Give --val at least {_FEWEST_FOLDS} samples, "
            "or a DataLoader that many batches."
        )
    if _floor(dense) >= limit:
        raise InputError(
            f"{name} is too small to tell a drop of {limit:g} from luck: it has {dense.predictions} predictions. "
            f"Give --val well over {ceil(100 * _UNSEEN / limit):,}, or raise --max-drop. It needs no labels."
        )


def budget_of(dense: Scored, pruned: Scored, limit: float) -> Budget:
    differences = [a - b for a, b in zip(dense.folds, pruned.folds, strict=True)]
    drop, folds = -gain(pruned.metrics, dense.metrics) + 0.0, len(differences)
    if not all(map(isfinite, (drop, *differences))):
        return Budget(limit, inf, 0.0)
    # The last factor is Student's correction for few folds.
    spread = _DEVIATIONS * stdev(differences) / folds**0.5 * (1 + 1 / folds)
    return Budget(limit, drop, hypot(spread, _floor(dense)))


def _floor(scored: Scored) -> float:
    return 100 * _UNSEEN / scored.predictions if scored.predictions and next(iter(scored.metrics)) in _COUNTED else 0.0
