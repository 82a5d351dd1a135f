"""Keeping exactly the top share of any number of weights, holding only a piece of them at a time."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from prunecli.checkpoint.dtypes import Array
from prunecli.checkpoint.pieces import piece_work
from prunecli.checkpoint.tensor import Box, Tensor
from prunecli.workers import run_work

T = TypeVar("T")
_DIGIT_BITS = 16


class Scored(NamedTuple):
    """A tensor whose pieces give unsigned scores, the same each time they are read."""

    tensor: Tensor
    piece_bytes: int
    read_scores: Callable[[Box], Array]


def keep_share(scores: Array, density: float) -> Array:
    """For a layer that fits in one piece."""
    count = round(density * scores.size)
    if count == 0:
        return np.zeros(scores.shape, bool)
    threshold = int(np.partition(scores, scores.size - count, axis=None)[scores.size - count])
    return _keep_above(scores, threshold, count - int(np.count_nonzero(scores > threshold)))


def pooled_masks(
    pool: Sequence[Scored], score_bits: int, density: float, advance: Callable[[int], None]
) -> list[Callable[[Array, Box], Array]]:
    """For each tensor, a function from a piece's scores to its mask; together they keep the top share.

    The threshold is found a digit at a time, from a histogram of that digit (radix selection).
    """
    wanted = round(density * sum(member.tensor.numel for member in pool))
    threshold = ties = 0
    digit_bits = min(score_bits, _DIGIT_BITS)
    for shift in range(score_bits - digit_bits, -1, -digit_bits):
        prefix = None if shift + digit_bits == score_bits else threshold
        histogram = _histogram(pool, prefix, shift, digit_bits, advance)
        at_least = np.cumsum(histogram[::-1])
        rank = int(np.searchsorted(at_least, wanted))
        digit = histogram.size - 1 - rank
        ties = int(histogram[digit])
        wanted -= int(at_least[rank]) - ties
        threshold = threshold << digit_bits | digit
        if wanted == ties:  # the cut falls between two digits: the lower ones do not matter
            return [partial(_keep_from, max(threshold << shift, 1))] * len(pool)

    # Low-precision weights tie in great numbers. Each piece keeps its part, lest early layers win.
    quotas: list[dict[Box, int]] = [{} for _ in pool]
    seen = 0
    for index, box, count in _each_piece(pool, lambda scores: np.count_nonzero(scores == threshold), advance):
        quotas[index][box] = (seen + int(count)) * wanted // ties - seen * wanted // ties
        seen += int(count)
    return [partial(_keep_quota, threshold, own) for own in quotas]


def _histogram(
    pool: Sequence[Scored], prefix: int | None, shift: int, digit_bits: int, advance: Callable[[int], None]
) -> Array:
    histogram = np.zeros(1 << digit_bits, np.int64)
    lock = threading.Lock()

    def add(scores: Array) -> None:
        digits = scores.reshape(-1) >> shift if shift else scores.reshape(-1)
        if prefix is not None:
            digits = digits[digits >> digit_bits == prefix] & (histogram.size - 1)
        if digits.size:
            lowest = digits.min()  # a small tensor should not pay for 65,536 bins
            counts = np.bincount((digits - lowest).astype(np.intp))
            with lock:
                histogram[int(lowest) : int(lowest) + counts.size] += counts

    _each_piece(pool, add, advance)
    return histogram


def _each_piece(
    pool: Sequence[Scored], work: Callable[[Array], T], advance: Callable[[int], None]
) -> list[tuple[int, Box, T]]:
    def visit(index: int, box: Box) -> tuple[int, Box, T]:
        return index, box, work(pool[index].read_scores(box))

    items = [
        item
        for index, member in enumerate(pool)
        for item in piece_work(member.tensor, partial(visit, index), piece_bytes=member.piece_bytes)
    ]
    return [result for results in run_work(items, advance) for result in results]


def _keep_from(lowest: int, scores: Array, box: Box) -> Array:
    return scores >= lowest


def _keep_quota(threshold: int, quotas: dict[Box, int], scores: Array, box: Box) -> Array:
    return _keep_above(scores, threshold, quotas[box])


def _keep_above(scores: Array, threshold: int, quota: int) -> Array:
    """Keep what beats the threshold, and `quota` evenly spaced elements of those that equal it."""
    keep = scores > threshold
    if quota and threshold:
        tied = np.flatnonzero(scores == threshold)
        keep.reshape(-1)[tied[np.arange(quota) * tied.size // quota]] = True
    return keep
