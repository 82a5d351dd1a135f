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
# Smaller tasks are mostly Python: two threads would only pass the GIL back and forth.
_SMALL_TASK_BYTES = 96 << 10


class Task(NamedTuple, Generic[T]):
    size: int
    run: Callable[[], T]


def run_tasks(
    tasks: Sequence[Task[T]], advance: Callable[[int], None] = lambda size: None, serial: bool = False
) -> list[T]:
    """The tasks' results in order. The first failure stops the rest and is raised."""
    # Freeing one large block raises glibc's mmap threshold, after which NumPy's temporaries
    # are recycled instead of being mapped and faulted in for every piece.
    np.empty(8 << 20, np.uint8)
    results: list[Any] = [None] * len(tasks)
    small = deque(i for i, task in enumerate(tasks) if serial or task.size < _SMALL_TASK_BYTES)
    large = deque(i for i, task in enumerate(tasks) if not serial and task.size >= _SMALL_TASK_BYTES)
    stop = threading.Event()

    def drain(queue: deque[int]) -> None:
        while not stop.is_set():
            try:
                index = queue.popleft()
            except IndexError:
                return
            try:
                results[index] = tasks[index].run()
            except BaseException:
                stop.set()
                raise
            advance(tasks[index].size)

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
