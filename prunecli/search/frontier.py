"""The frontier of speed against score: the cuts that were tried, and predictions between and beyond them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from prunecli.reporting.checks import gain
from prunecli.reporting.verdict import IN_POINTS
from prunecli.results import Candidate, Latency
from prunecli.search.timed_cuts import TimedCuts
from prunecli.slimming.cost import cost_function
from prunecli.slimming.depth import Allocation

OUTPUT_ERROR = "output_error"
_PREDICTED = 6


class Tried(NamedTuple):
    allocation: Allocation
    latency: Latency
    score: float | None


def predicted_error(cuts: TimedCuts, allocation: Allocation) -> float:
    """Without samples, only the size of a cut says anything of its harm."""
    return allocation.error if cuts.ranking.errors is not None else (1 - cuts.predicted(allocation)) ** 2


def frontier(cuts: TimedCuts, tried: Sequence[Tried], chosen: Tried, dense: Mapping[str, float]) -> list[Candidate]:
    """`dense` holds the dense model's scores, if there is any measure. A `chosen` that was not tried is predicted."""
    metric, whole = next(iter(dense), None), chosen.latency.baseline_milliseconds or 0
    trace = cuts.graph.trace

    def candidate(allocation: Allocation, speedup: float, score: float | None, is_measured: bool) -> Candidate:
        macs, parameters = (
            round(allocation.cost(cost_function(cuts.graph, list(allocation.counts), measure)))
            for measure in ("macs", "params")
        )
        figures = None if trace.uncounted else macs, parameters, round(whole / speedup, 5), round(speedup, 4)
        return Candidate(*figures, metric, score, is_measured, allocation is chosen.allocation)

    def expected(allocation: Allocation) -> float | None:
        known = [(predicted_error(cuts, own.allocation), own.score) for own in tried if own.score is not None]
        return _score_at(predicted_error(cuts, allocation), known, metric, dense[metric]) if metric and known else None

    points = [candidate(Allocation({}, [], 0), 1, dense.get(metric or ""), True)]
    points += [candidate(own.allocation, own.latency.speedup or 1, own.score, True) for own in tried]
    if chosen not in tried:
        points.append(candidate(chosen.allocation, chosen.latency.speedup or 1, expected(chosen.allocation), False))
    least = min(cuts.predicted(own.allocation) for own in (*tried, chosen))
    for share in np.geomspace(1, min(max(least / 2, cuts.floor), 1), _PREDICTED + 1)[1:]:
        allocation = cuts.allocation_at(max(float(share), cuts.floor))
        predicted = cuts.predicted(allocation)
        speedup = 1 / max(1 - (1 - predicted) * cuts.realised(predicted), predicted / 2)
        if all(abs(speedup / point.speedup - 1) > 0.04 for point in points):
            points.append(candidate(allocation, speedup, expected(allocation), False))
    return [points[0], *sorted(points[1:], key=lambda point: point.speedup)]


def _score_at(error: float, known: Sequence[tuple[float, float]], metric: str, dense: float) -> float | None:
    """What is lost grows about as the predicted error, which is a squared one. So does the square of a disagreement."""
    sign, power = gain({metric: 1}, {metric: 0}), 2 if metric in (OUTPUT_ERROR, "agreement") else 1
    errors, scores = np.array([(0, dense), *sorted(known)]).T
    losses = np.maximum.accumulate(np.nan_to_num(sign * (dense - scores)).clip(0) ** power)
    if error > errors[-1] and not losses[-1]:  # nothing says where the loss begins
        return None
    lost = np.interp(error, errors, losses) * max(error / max(errors[-1], 1e-30), 1)
    score = float(dense - sign * lost ** (1 / power))
    return round(max(score, 0) if metric in IN_POINTS else score, 4)
