"""Where tensors' bytes lie: files and memory, addressed by position so that threads can share them."""

import mmap
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Protocol, TypeVar

import numpy as np
from zlib_ng import zlib_ng

from prunecli.checkpoint.dtypes import Array
from prunecli.errors import DamagedError, InputError

T = TypeVar("T")
_CRC_PIECE = 1 << 20
_LARGEST_CALL = 1 << 30  # macOS refuses to read or write 2 GiB at once
_IS_POSIX = hasattr(os, "preadv")
# Files of one checkpoint. macOS lets a process have 256, and Windows cannot rename or delete one that is open.
HELD_OPEN = 32 if _IS_POSIX else 0
STAGE_PREFIX = ".prunecli-partial-"  # an output X is written as STAGE/new/X, with STAGE in X's own folder


class Medium(Protocol):
    def read_into(self, start: int, array: Array) -> None: ...

    def write(self, start: int, data: Array | bytes) -> None: ...

    def window(self, start: int, size: int, writable: bool) -> Array:
        """The bytes themselves, for strided access."""
        ...


@dataclass(frozen=True, eq=False, slots=True)
class Storage:
    """A run of bytes that one or more tensors view."""

    medium: Medium
    start: int
    size: int


@dataclass(frozen=True)
class Reopened:
    """A file that is opened for each access, so that any number of shards stays under `ulimit -n`."""

    name: Path
    inode: int
    published: Path | None = None  # for an output: where it will be once it is finished

    def open(self) -> int:
        path = self.name if self.published is None or self.name.exists() else self.published
        descriptor = os.open(path, (os.O_RDWR if self.published else os.O_RDONLY) | getattr(os, "O_BINARY", 0))
        if os.fstat(descriptor).st_ino != self.inode:
            os.close(descriptor)
            raise InputError(f"{self.name} was replaced while it was in use. Wait until it is written.")
        return descriptor


Handle = BinaryIO | Reopened


def new_file(path: Path, resources: ExitStack, stays_open: bool = True) -> Handle:
    if stays_open and HELD_OPEN:
        return resources.enter_context(path.open("x+b", buffering=0))
    (path := path.absolute()).touch(exist_ok=False)
    stage = next((parent for parent in path.parents[1:] if parent.name.startswith(STAGE_PREFIX)), None)
    published = Path(stage.parent, *path.relative_to(stage).parts[1:]) if stage else path
    return Reopened(path, path.stat().st_ino, published)


class File:
    def __init__(self, handle: Handle) -> None:
        self.handle = handle
        self._fd = -1 if isinstance(handle, Reopened) else handle.fileno()
        self._seeking = threading.Lock()

    def _read_at(self, descriptor: int, view: memoryview, start: int) -> int:
        if _IS_POSIX:
            return os.preadv(descriptor, [view], start)
        with self._seeking, open(descriptor, "rb", buffering=0, closefd=False) as file:
            file.seek(start)
            return file.readinto(view) or 0

    def _write_at(self, descriptor: int, view: memoryview, start: int) -> int:
        if _IS_POSIX:
            return os.pwrite(descriptor, view, start)
        with self._seeking:
            os.lseek(descriptor, start, os.SEEK_SET)
            return os.write(descriptor, view)

    def _call(self, function: Callable[..., T], *arguments: Any, **options: Any) -> T:
        if not isinstance(self.handle, Reopened):
            return function(self._fd, *arguments, **options)
        descriptor = self.handle.open()
        try:
            return function(descriptor, *arguments, **options)
        finally:
            os.close(descriptor)

    @property
    def size(self) -> int:
        return self._call(os.fstat).st_size

    def map(self, start: int, size: int, writable: bool = False) -> tuple[mmap.mmap, int]:
        """A map that covers these bytes, and where in it they start."""
        lead, access = start % mmap.ALLOCATIONGRANULARITY, mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
        return self._call(mmap.mmap, lead + size, access=access, offset=start - lead), lead

    def storage(self, start: int, size: int) -> Storage:
        if start < 0 or size < 0 or start + size > self.size:
            raise DamagedError("it is truncated: data lies past the end of the file")
        return Storage(self, start, size)

    def read(self, start: int, size: int) -> bytes:
        self.storage(start, size)
        self.read_into(start, data := np.empty(size, np.uint8))
        return data.tobytes()

    def read_into(self, start: int, array: Array) -> None:
        rest = array.data.cast("B") if array.size else memoryview(b"")
        while rest:
            if not (count := self._call(self._read_at, rest[:_LARGEST_CALL], start)):
                raise InputError(f"{self.handle.name} shrank while it was read. Wait until it is written.")
            start, rest = start + count, rest[count:]

    def write(self, start: int, data: Array | bytes) -> None:
        rest = memoryview(data if isinstance(data, bytes) else data.data).cast("B")
        while rest:
            count = self._call(self._write_at, rest[:_LARGEST_CALL], start)
            start, rest = start + count, rest[count:]

    def window(self, start: int, size: int, writable: bool) -> Array:
        mapped, lead = self.map(start, size, writable)
        return np.frombuffer(mapped, np.uint8)[lead:]

    def reserve(self, size: int) -> None:
        """Claim the space now: a full disk fails early, and threads write faster into it."""
        if hasattr(os, "posix_fallocate") and size:
            self._call(os.posix_fallocate, 0, size)
        self.resize(size)

    def resize(self, size: int) -> None:
        self._call(os.ftruncate, size)


class ChecksummedFile(File):
    """Takes the CRC of each piece while it is in cache, whatever order the pieces come in."""

    def __init__(self, handle: Handle) -> None:
        super().__init__(handle)
        self._runs: dict[int, tuple[int, int]] = {}  # end -> start and CRC
        self._scattered = False
        self._lock = threading.Lock()

    def write(self, start: int, data: Array | bytes) -> None:
        super().write(start, data)
        view = memoryview(data if isinstance(data, bytes) else data.data)
        crc, end = zlib_ng.crc32(view), start + view.nbytes
        with self._lock:
            if before := self._runs.pop(start, None):
                start, crc = before[0], zlib_ng.crc32_combine(before[1], crc, view.nbytes)
            self._runs[end] = start, crc

    def window(self, start: int, size: int, writable: bool) -> Array:
        self._scattered |= writable
        return super().window(start, size, writable)

    def crc(self, storage: Storage) -> int:
        crc, end = 0, storage.start + storage.size
        position = end
        while not self._scattered and position > storage.start and position in self._runs:
            start, run_crc = self._runs[position]
            crc, position = zlib_ng.crc32_combine(run_crc, crc, end - position), start
        if position == storage.start:
            return crc
        crc = 0
        for start in range(storage.start, end, _CRC_PIECE):
            crc = zlib_ng.crc32(self.read(start, min(_CRC_PIECE, end - start)), crc)
        return crc


@dataclass(frozen=True, eq=False)
class Memory:
    data: Array

    def read_into(self, start: int, array: Array) -> None:
        array.reshape(-1).view(np.uint8)[:] = self.data[start : start + array.nbytes]

    def write(self, start: int, data: Array | bytes) -> None:
        raw = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else data.reshape(-1).view(np.uint8)
        self.data[start : start + raw.size] = raw

    def window(self, start: int, size: int, writable: bool) -> Array:
        return self.data[start : start + size]


@dataclass(frozen=True, eq=False)
class Computed:
    """Bytes that are made as they are read. `compute` takes a range that starts and stops on multiples of `unit`."""

    compute: Callable[[int, int], Array]
    unit: int

    def read_into(self, start: int, array: Array) -> None:
        array.reshape(-1).view(np.uint8)[:] = self.window(start, array.nbytes, False)

    def write(self, start: int, data: Array | bytes) -> None:
        raise TypeError("computed bytes cannot be written")

    def window(self, start: int, size: int, writable: bool) -> Array:
        lead, stop = start % self.unit, start + size
        return self.compute(start - lead, stop + -stop % self.unit).view(np.uint8)[lead : lead + size]


def in_memory(data: Array | bytes) -> Storage:
    raw = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else data
    return Storage(Memory(raw), 0, raw.size)
