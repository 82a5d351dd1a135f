"""Timing functions in turns, so that a change in the machine's load falls on all alike."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

_WARM_UP_RUNS, _WARM_UP_S = 2, 0.1
_FEWEST_TURNS, _MOST_TURNS = 7, 1000
_STEADY = 0.01  # the standard error of a ratio of times


class Timing(NamedTuple):
    median: float  # all in milliseconds
    low: float  # a tenth of the runs were faster
    high: float  # and a tenth slower
    runs: int


def time_in_turns(
    functions: Sequence[Callable[[], object]], seconds: float, fewest: int = _FEWEST_TURNS, patience: float = 0
) -> list[Timing]:
    """Each gets about `seconds`, unless its runs are so slow that a few take longer. On a noisy machine they go on for
    up to `patience` seconds more, until the ratio of the first to the last is steady."""
    for function in functions:
        start, runs = time.perf_counter(), 0
        while runs < _WARM_UP_RUNS or time.perf_counter() - start < min(_WARM_UP_S, seconds):
            function()
            runs += 1
    turns: list[list[float]] = []
    end = time.perf_counter() + seconds * len(functions)
    while len(turns) < fewest or (len(turns) < _MOST_TURNS and time.perf_counter() < end):
        turns.append(list(map(_milliseconds, functions)))
    end = time.perf_counter() + patience
    while len(turns) < _MOST_TURNS and time.perf_counter() < end and _ratio_error(turns) > _STEADY:
        turns.append(list(map(_milliseconds, functions)))
    quantiles = np.quantile(turns, (0.5, 0.1, 0.9), axis=0).round(5).T.tolist()
    return [Timing(median, low, high, len(turns)) for median, low, high in quantiles]


def _ratio_error(turns: Sequence[Sequence[float]]) -> float:
    """Of a median, which is 0.93 times the interquartile range over √n for normal noise."""
    low, high = np.quantile(np.log([turn[0] / turn[-1] for turn in turns]), (0.25, 0.75))
    return float(0.93 * (high - low) / len(turns) ** 0.5)


def _milliseconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return 1000 * (time.perf_counter() - start)
