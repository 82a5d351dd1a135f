"""Keeping freed memory in the process while it trains on a CPU."""

import ctypes
import math
import mmap
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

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


def heap_trimmer(slack: int) -> Callable[[], None]:
    """A function that returns the heap's free pages once the process has grown by `slack` bytes since it last did.
    Small objects settle in the holes that large tensors leave, so the heap grows although little is in use."""
    status, lowest = Path("/proc/self/statm"), math.inf
    if platform.libc_ver()[0] != "glibc" or not status.exists():
        return lambda: None
    libc = ctypes.CDLL(None)

    def private() -> int:
        _, resident, shared, *_ = map(int, status.read_bytes().split())
        return (resident - shared) * mmap.PAGESIZE

    def trim() -> None:
        nonlocal lowest
        lowest = min(lowest, size := private())
        if size > lowest + slack:
            libc.malloc_trim(0)
            lowest = private()

    return trim
