"""N:M masks. Scores are contiguous unsigned integers; among equal scores the earlier element wins."""

from functools import lru_cache
from itertools import combinations, combinations_with_replacement, product
from math import prod

import numpy as np

from prunecli.checkpoint.dtypes import Array

_MAX_COMPARED_GROUP = 32  # beyond this, sorting each group is cheaper than comparing all its pairs
_SAME_GROUP = np.array([[0x010101], [0x0101], [0x01]], np.uint32)
# Multiplying by these adds a comparison to its own byte and takes it from the byte 1, 2 or 3 further on.
_WIN_AND_LOSS = np.array([[(1 - 256**distance) % 2**32] for distance in (1, 2, 3)], np.uint32)
# The six ways to keep two of a row; way 5 - i keeps what way i drops.
_PAIRS = np.array(list(combinations(range(4), 2)))
_ROW_MASKS = np.array([[column in pair for column in range(4)] for pair in _PAIRS])
# The 21 ways for two rows, regardless of order. The first three load every column once, so they are one class.
_HALVES = np.array(sorted(combinations_with_replacement(range(6), 2), key=lambda ways: sum(ways) != 5)).T
_CHOICE_SHIFTS = np.array([9, 6, 3, 0])  # three bits a row name its way


def keep_n_of_m(scores: Array, axis: int, n: int, m: int) -> Array:
    """Count for each element how many of its group it beats, by comparing the array with itself shifted.

    Every step runs over contiguous memory, whatever the axis, which is what makes NumPy fast here.
    """
    stride = prod(scores.shape[axis + 1 :])
    if m > _MAX_COMPARED_GROUP:
        groups = scores.reshape(-1, m, stride)
        keep = np.zeros(groups.shape, bool)
        np.put_along_axis(keep, np.argsort(~groups, axis=1, kind="stable")[:, :n], True, axis=1)
        return keep.reshape(scores.shape)
    flat = scores.reshape(-1)
    if m == 4 and stride == 1:
        return (_wins_in_adjacent_fours(flat) >= m - n).reshape(scores.shape)
    position = positions(flat.size, stride, m)
    wins = position.copy()  # as if it beat all before it; each comparison corrects that
    for distance in range(1, m):
        shift = distance * stride
        beats = (flat[:-shift] >= flat[shift:]).view(np.uint8)
        beats &= (position[:-shift] < m - distance).view(np.uint8)
        wins[:-shift] += beats
        wins[shift:] -= beats
    return (wins >= m - n).reshape(scores.shape)


def _wins_in_adjacent_fours(flat: Array) -> Array:
    """The same count in half the time for the commonest layout, where a group's four bytes are one word."""
    beats = np.empty((3, flat.size), bool)
    for distance in (1, 2, 3):
        np.greater_equal(flat[:-distance], flat[distance:], out=beats[distance - 1, :-distance])
    words = beats.view("<u4")
    words &= _SAME_GROUP
    words *= _WIN_AND_LOSS
    wins: Array = words[0]
    wins += words[1]
    wins += words[2]
    wins += 0x03020100
    return wins.view(np.uint8)


def positions(size: int, stride: int, m: int) -> Array:
    """Each element's place in its group of `m`, the members of which lie `stride` apart."""
    return _positions(size, stride, m) if size <= 1 << 20 else _positions.__wrapped__(size, stride, m)


@lru_cache(maxsize=16)
def _positions(size: int, stride: int, m: int) -> Array:
    return np.tile(np.repeat(np.arange(m, dtype=np.uint8), stride), size // (m * stride))


def keep_best_2d(magnitudes: Array, axes: tuple[int, int]) -> Array:
    """The heaviest of the 90 masks of each 4x4 block that keep two in every row and column.

    Takes real numbers. Each half of a block has 19 ways to load the columns, and the halves must
    complement each other, so the best of each way is all that needs comparing.
    """
    blocks = _to_blocks(magnitudes, axes)
    # Integers leave room to carry the choice in the low bits. Rounding up keeps a tiny weight above zero.
    _, exponent = np.frexp(blocks.max(axis=(0, 1)))
    weights = np.ceil(np.ldexp(blocks.astype(np.float64), 47 - exponent)).astype(np.int64)
    weights[(weights == 0) & (blocks != 0)] = 1
    weights <<= 12
    rows = weights[:, _PAIRS[:, 0]] + weights[:, _PAIRS[:, 1]]
    rows += ((5 - np.arange(6)) << _CHOICE_SHIFTS[:, None])[..., None]
    totals = _best_by_load(rows[0], rows[1], _HALVES) + _best_by_load(rows[2], rows[3], 5 - _HALVES)
    ways = 5 - (totals.max(axis=0) >> _CHOICE_SHIFTS[:, None] & 7)
    return _from_blocks(_ROW_MASKS.T.take(ways, axis=1).swapaxes(0, 1), magnitudes.shape, axes)


def _best_by_load(upper: Array, lower: Array, halves: Array) -> Array:
    first, second = halves
    best: Array = np.maximum(upper[first] + lower[second], upper[second] + lower[first])
    best[2] = best[:3].max(axis=0)
    return best[2:]


def keep_greedy_2d(scores: Array, axes: tuple[int, int]) -> Array:
    """In each 4x4 block, take weights from the largest down while their row and column have room."""
    cells = _to_blocks(scores, axes).reshape(16, -1)
    rank = np.repeat(np.arange(16, dtype=np.uint8)[:, None], cells.shape[1], axis=1)
    for distance in range(1, 16):
        is_overtaken = (cells[:-distance] < cells[distance:]).view(np.uint8)
        rank[:-distance] += is_overtaken
        rank[distance:] -= is_overtaken
    rank = rank.reshape(4, 4, -1)
    keep = np.zeros(rank.shape, np.uint8)
    for turn in range(16):
        row_has_room = keep.sum(axis=1, dtype=np.uint8, keepdims=True) < 2
        column_has_room = keep.sum(axis=0, dtype=np.uint8, keepdims=True) < 2
        keep |= ((rank == turn) & row_has_room & column_has_room).view(np.uint8)
    return _from_blocks(keep.view(bool), scores.shape, axes)


def _block_view(array: Array, axes: tuple[int, int]) -> Array:
    """A view whose first two axes run within a block: outputs, then inputs."""
    shape = [part for axis, n in enumerate(array.shape) for part in ((n // 4, 4) if axis in axes else (n,))]
    within = [axis + 1 + (axis > other) for axis, other in (axes, axes[::-1])]
    return np.moveaxis(array.reshape(shape), within, (0, 1))


def _to_blocks(array: Array, axes: tuple[int, int]) -> Array:
    return np.ascontiguousarray(_block_view(array, axes)).reshape(4, 4, -1)


def _from_blocks(blocks: Array, shape: tuple[int, ...], axes: tuple[int, int]) -> Array:
    result = np.empty(shape, bool)
    view = _block_view(result, axes)
    for row, column in product(range(4), repeat=2):
        view[row, column] = blocks[row, column].reshape(view.shape[2:])
    return result
