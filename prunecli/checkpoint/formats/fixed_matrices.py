"""Telling a matrix that a formula made from a trained one, where a graph multiplies by both alike."""

import numpy as np

from prunecli.checkpoint import dtypes
from prunecli.checkpoint.dtypes import Array
from prunecli.checkpoint.tensor import Tensor

_CORNER = 32


def is_fixed(tensor: Tensor) -> bool:
    """For cosine and Fourier bases, and for filter banks such as the mel scale's. A corner is enough to tell."""
    if len(tensor.shape) != 2 or min(tensor.shape) < 4 or not tensor.dtype.layout or tensor.dtype.size < 2:
        return False
    corner = dtypes.to_float64(tensor.read(tuple((0, min(n, _CORNER)) for n in tensor.shape)), tensor.dtype)
    return bool(np.isfinite(corner).all()) and any(_are_waves(rows) or _are_bands(rows) for rows in (corner, corner.T))


def _are_waves(rows: Array) -> bool:
    """A sinusoid of frequency ω has x[i − 1] + x[i + 1] = 2 cos(ω) x[i]."""
    middle, around = rows[:, 1:-1], rows[:, :-2] + rows[:, 2:]
    factors = (middle * around).sum(1, keepdims=True) / np.maximum(np.square(middle).sum(1, keepdims=True), 1e-300)
    is_exact = np.linalg.norm(around - factors * middle) < 0.01 * np.linalg.norm(middle)
    return bool(is_exact and np.ptp(factors) > 1e-3)


def _are_bands(rows: Array) -> bool:
    """Each row is one run of positive numbers among zeros."""
    runs = (np.diff(rows > 0, prepend=False, axis=1) & (rows > 0)).sum(1)
    return bool(rows.min() >= 0 and runs.max() == 1 and runs.sum() >= 4 and (rows > 0).mean() < 0.5)
