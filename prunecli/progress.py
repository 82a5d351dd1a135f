"""Progress on stderr: a bar on a terminal, an occasional line in a log, nothing for quick work."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_BAR_DELAY_S = 0.5
_LOG_INTERVAL_S = 10.0


@contextmanager
def progress(label: str, total: int, quiet: bool, status: Callable[[], str] = str) -> Iterator[Callable[[int], None]]:
    """Yield a function that any thread calls with the amount of work it has just finished."""
    if quiet:
        yield lambda amount: None
        return
    done = 0
    lock = threading.Lock()
    finished = threading.Event()

    def advance(amount: int) -> None:
        nonlocal done
        with lock:
            done += amount

    def share() -> float:
        return min(done / max(total, 1), 1.0)

    show = _show_bar if sys.stderr.isatty() else _show_lines
    painter = threading.Thread(target=show, args=(lambda: f"{label} {status()}".strip(), share, finished), daemon=True)
    painter.start()
    try:
        yield advance
    finally:
        finished.set()
        painter.join()


def _show_bar(label: Callable[[], str], share: Callable[[], float], finished: threading.Event) -> None:
    if finished.wait(_BAR_DELAY_S):
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label(), total=1.0, completed=0)
        while not finished.wait(0.1):
            bar.update(task, completed=share(), description=label())


def _show_lines(label: Callable[[], str], share: Callable[[], float], finished: threading.Event) -> None:
    start = time.monotonic()
    while not finished.wait(_LOG_INTERVAL_S):
        done, elapsed = share(), time.monotonic() - start
        left = f", about {elapsed * (1 - done) / done:.0f} s left" if done >= 0.02 else ""
        print(f"{label()}: {done:.0%} after {elapsed:.0f} s{left}", file=sys.stderr)
