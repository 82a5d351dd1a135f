"""Keeping freed memory in the process while it trains on a CPU."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's parameters
_USUAL_CEILING = 32 << 20  # to which glibc raises the mmap threshold by itself; it trims at twice that


@contextmanager
def reusing_memory() -> Iterator[None]:
    """glibc hands a step's activations back to the kernel, and the next step faults them all in again."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, 256 << 20)
    libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        libc.mallopt(_MMAP_THRESHOLD, _USUAL_CEILING)
        libc.mallopt(_TRIM_THRESHOLD, 2 * _USUAL_CEILING)
        libc.malloc_trim(0)
