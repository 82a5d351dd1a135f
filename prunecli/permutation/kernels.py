"""The inner loop of the permutation search, compiled by Numba. It computes in integers, so every machine agrees.

The N largest of a stripe's M values sum to a part that one column x does not affect, plus max(t, x), where t
is the N-th largest of the others. As max(t, x) = (t + x + |t − x|) / 2, a swap's gain is a difference of L1
distances, which a processor takes 64 bytes at a time.
"""

from typing import Any

import numpy as np
from numba import njit

Array = Any


def _compiled(function: Any) -> Any:
    try:
        return njit(nogil=True, cache=True)(function)
    except RuntimeError:  # no folder can hold the cache, as in a read-only container
        return njit(nogil=True)(function)


@njit(inline="always")
def _distance(first: Array, i: int, second: Array, j: int) -> int:
    total = np.int32(0)
    for row in range(first.shape[1]):
        # Spelt so, it compiles to the instruction that sums absolute differences.
        total = np.int32(total + abs(np.int32(np.int32(first[i, row]) - np.int32(second[j, row]))))
    return total  # type: ignore[return-value]


@_compiled
def _update(columns: Array, start: int, n: int, m: int, top: Array, thresholds: Array, own: Array) -> None:
    """Work out each slot's t in the stripe that begins at `start`. `top` gets the N + 1 largest of each row."""
    rows, carry = columns.shape[1], top[n + 1]
    top[:] = 0
    for slot in range(start, start + m):
        for row in range(rows):
            carry[row] = columns[slot, row]
        for rank in range(min(n, slot - start) + 1):
            level = top[rank]
            for row in range(rows):
                a, b = level[row], carry[row]
                level[row], carry[row] = max(a, b), min(a, b)
    last, next_ = top[n - 1], top[n]
    for slot in range(start, start + m):
        column, threshold = columns[slot], thresholds[slot]
        for row in range(rows):
            a, b = last[row], next_[row]
            threshold[row] = b if column[row] >= a else a
        own[slot] = _distance(thresholds, slot, columns, slot)


@_compiled
def anneal(columns: Array, order: Array, n: int, m: int, temperatures: Array, noise: Array) -> Array:
    """Try every pair of slots once for each temperature, swapping `columns` and `order` in place. Returns the best
    order that a sweep ended on.

    `noise` holds exponentially distributed numbers, times 1024; its length is a power of two.
    """
    count, rows = columns.shape
    thresholds, own, top = np.empty_like(columns), np.empty(count, np.int64), np.empty((n + 2, rows), np.uint8)
    for start in range(0, count, m):
        _update(columns, start, n, m, top, thresholds, own)
    draw, wrap = 0, len(noise) - 1
    lead, best = 0, order.copy()
    for temperature in temperatures:
        for i in range(count):
            draw += noise[draw & wrap]
            for j in range(i - i % m + m, count):
                gain = _distance(thresholds, i, columns, j) + _distance(thresholds, j, columns, i) - own[i] - own[j]
                if gain * 1024 + temperature * noise[(draw + j) & wrap] > 0:
                    for row in range(rows):
                        columns[i, row], columns[j, row] = columns[j, row], columns[i, row]
                    order[i], order[j] = order[j], order[i]
                    lead += gain
                    _update(columns, i - i % m, n, m, top, thresholds, own)
                    _update(columns, j - j % m, n, m, top, thresholds, own)
            draw += count
        if lead > 0:
            lead, best = 0, order.copy()
    return best
