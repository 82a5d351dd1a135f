"""Running NumPy and file work on all cores."""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

T = TypeVar("T")

# Each thread holds a few pieces in memory, and the GIL leaves little to gain beyond this.
_MAX_THREADS = 4
# Smaller items are mostly Python: two threads would only pass the GIL back and forth.
_SMALL_ITEM_BYTES = 96 << 10


class WorkItem(NamedTuple, Generic[T]):
    size: int
    run: Callable[[], T]


def run_work(
    items: Sequence[WorkItem[T]], advance: Callable[[int], None] = lambda size: None, serial: bool = False
) -> list[T]:
    """The items' results in order. The first failure stops the rest and is raised."""
    # Freeing one large block raises glibc's mmap threshold, after which NumPy's temporaries
    # are recycled instead of being mapped and faulted in for every piece.
    np.empty(8 << 20, np.uint8)
    results: list[Any] = [None] * len(items)
    small = deque(i for i, item in enumerate(items) if serial or item.size < _SMALL_ITEM_BYTES)
    large = deque(i for i, item in enumerate(items) if not serial and item.size >= _SMALL_ITEM_BYTES)
    stop = threading.Event()

    def drain(queue: deque[int]) -> None:
        while not stop.is_set():
            try:
                index = queue.popleft()
            except IndexError:
                return
            try:
                results[index] = items[index].run()
            except BaseException:
                stop.set()
                raise
            advance(items[index].size)

    helper_count = min(cores(), _MAX_THREADS, len(large)) - 1
    with ThreadPoolExecutor(_MAX_THREADS) as pool:
        try:
            helpers = [pool.submit(drain, large) for _ in range(helper_count)]
            drain(large)
            for helper in helpers:
                helper.result()
            drain(small)
        finally:
            stop.set()
    return results


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
