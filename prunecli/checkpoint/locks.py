"""Exclusive locks on files, which end with the process that holds them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


class Busy(Exception):
    """Another process holds the lock."""


@contextmanager
def locked(path: Path) -> Iterator[bool]:
    """Yields whether it is held: some network file systems have no locks. The file is gone afterwards."""
    try:
        import fcntl
    except ImportError:  # filelock knows the other systems, but importing it takes a fifth of a small job's time
        yield from _with_filelock(path)
        return
    with path.open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_held = True
        except BlockingIOError:
            raise Busy from None
        except OSError:
            is_held = False
        if not path.exists() or not os.path.samestat(os.fstat(lock.fileno()), path.stat()):
            raise Busy  # its holder has only just ended
        try:
            yield is_held
        finally:
            path.unlink(missing_ok=True)


def _with_filelock(path: Path) -> Iterator[bool]:
    import filelock

    try:
        held = filelock.FileLock(path).acquire(timeout=0)
    except filelock.Timeout:
        raise Busy from None
    try:
        with held:
            yield True
    finally:
        with suppress(OSError):
            path.unlink()
