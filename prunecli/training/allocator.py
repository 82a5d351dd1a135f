"""glibc's heap: keeping freed memory while a model trains on a CPU, and setting it aside while one is timed."""

import ctypes
import math
import mmap
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's parameters
_USUAL_CEILING = 32 << 20  # to which glibc raises the mmap threshold by itself; it trims at twice that
_PLUG = 1 << 20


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


@contextmanager
def fresh_heap() -> Iterator[None]:
    """A process that only runs a model faults its large activations in on every pass, which can be half of the time.
    Here they would settle in the holes that earlier work left. So blocks that nothing touches take those up."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
    end, plugs = libc.sbrk(0), [libc.malloc(_PLUG)]
    while plugs[-1] and plugs[-1] + _PLUG < end:
        plugs.append(libc.malloc(_PLUG))
    try:
        yield
    finally:
        for plug in plugs:
            libc.free(ctypes.c_void_p(plug))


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
