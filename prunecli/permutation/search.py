"""The order of a matrix's columns under which N:M pruning keeps the most, by simulated annealing."""

from functools import partial
from math import ceil

import numpy as np
from numpy.typing import NDArray

from prunecli.permutation.kernels import anneal
from prunecli.workers import WorkItem, run_work

Columns = NDArray[np.uint8]  # (columns, rows)
Order = NDArray[np.int64]

# For one matrix: a floor of bytes compared, more for each element, and the most sweeps that are worth making.
_WORK = {
    "fast": (1 << 28, 1 << 11, 1 << 10),
    "light": (1 << 31, 1 << 14, 1 << 13),
    "default": (1 << 33, 1 << 14, 6000),
    "best": (1 << 34, 1 << 17, 1 << 16),
}
_MOST_WORK = 1 << 9  # times the floor
_PAIR_OVERHEAD = 64  # what trying a swap costs beside its bytes
_TILE_BYTES = 1 << 19  # of columns that are annealed together; with their thresholds they stay in cache
_NARROWEST_TILE = 256
_LANES = 64
_NOISE = 4096


def quantised(scores: NDArray[np.float32]) -> Columns:
    """Bytes are fine enough to rank swaps. The few largest scores are clipped: they survive wherever they stand."""
    flat = scores.reshape(-1)
    sample = flat[:: len(flat) // (1 << 20) | 1]
    top = float(np.quantile(sample, 0.9995, method="higher")) or float(sample.max()) or 1.0
    columns = np.zeros((len(scores), ceil(scores.shape[1] / _LANES) * _LANES), np.uint8)
    for start in range(0, len(scores), 256):
        part = slice(start, start + 256)
        columns[part, : scores.shape[1]] = np.minimum(scores[part] * np.float32(255 / top) + np.float32(0.5), 255)
    return columns


def search(columns: Columns, n: int, m: int, effort: str, seed: int) -> Order:
    """For each place, the column that goes there. A wide matrix is annealed in tiles, dealt anew each round."""
    count, rows = columns.shape
    generator, order = np.random.default_rng(seed), np.arange(count)
    tiles = ceil(count / max(_TILE_BYTES // rows, _NARROWEST_TILE, 2 * m))
    floor, per_element, most_sweeps = _WORK[effort]
    work = min(floor + per_element * columns.size, floor * _MOST_WORK)
    sweeps = max(min(work * 2 * tiles // (count**2 * (rows + _PAIR_OVERHEAD)), most_sweeps), 2)
    # The longer the search, the hotter it can afford to start. The last sweeps only climb.
    hottest = 0.05 * min(sweeps / tiles, 4000) ** 0.28
    cooling = np.linspace(hottest, hottest / 4, sweeps) * (np.arange(sweeps, 0, -1) > max(sweeps // 30, 1))
    temperatures = (cooling * _typical_gain(columns)).astype(np.int64)
    noise = (-1024 * np.log((generator.permutation(_NOISE) + 0.5) / _NOISE)).astype(np.int64) + 1

    def anneal_tile(places: Order, temperatures: Order) -> None:
        own = order[places]
        best = anneal(columns[own], own, n, m, temperatures, noise)
        order[places] = best if tiles == 1 else own  # a tile's round is only a part of the cooling

    for part in np.array_split(temperatures, 1 if tiles == 1 else min(sweeps, 16 * tiles)):
        stripes = np.array_split(generator.permutation(count // m), tiles)
        places = [(tile[:, None] * m + np.arange(m)).ravel() for tile in stripes]
        run_work([WorkItem(_TILE_BYTES, partial(anneal_tile, tile, part)) for tile in places])
    return order


def _typical_gain(columns: Columns) -> float:
    """The spread of random swaps' gains, up to a constant. A whole row or column being large adds nothing to it."""
    sample = columns[:: ceil(len(columns) / 256)].astype(np.int64)
    contrasts = np.diff(np.diff(sample, axis=0), axis=1)
    return float(np.sqrt(np.square(contrasts).sum() / max(4 * len(contrasts), 1)))
