"""Keeping the activations of paused passes in scratch files, so that memory does not grow with the samples.

A tensor stays the same object, but its data becomes a map of a file, and the system pages it in when it is read. So
no other code need know, and no result changes.
"""

import mmap
import tempfile
import threading
import weakref
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from prunecli.checkpoint.storage import File
from prunecli.models.inputs import Inputs, tensors_in
from prunecli.training.allocator import heap_trimmer

BUDGET = 384 << 20  # of activations in memory
_SMALLEST = 32 << 10
_FILE_BYTES = 1 << 30
_OLD = 4  # pauses. What has lived so long is mostly dead, held only by an outer function's variable
_TRIM_SECONDS = 0.01
_HEAP_SLACK = 320 << 20


class Spill:
    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.files: list[tuple[File, mmap.mmap]] = []
        self.free: list[tuple[int, int, int]] = []  # sorted: size, file, start
        self.returned = deque[tuple[int, int, int]]()  # a finalizer may run at any moment, so it only appends
        self.ranges: list[tuple[int, int]] = []  # each map's address and length
        self.resident = 0

    def move(self, aliases: list[torch.Tensor]) -> None:
        """All the tensors that view one storage."""
        data = torch.empty(0, dtype=torch.uint8).set_(aliases[0].untyped_storage()).numpy()
        _, index, start = block = self._allocate(data.size + -data.size % mmap.PAGESIZE)
        self.files[index][0].write(start, data)  # on a full disk this fails cleanly, and a write to the map would not
        array = np.frombuffer(self.files[index][1], np.uint8, data.size, start)
        storage = torch.from_numpy(array).untyped_storage()
        weakref.finalize(array, self.returned.append, block)
        for tensor in aliases:
            tensor.data = tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    def holds(self, address: int) -> bool:
        return any(0 <= address - start < length for start, length in self.ranges)

    def _allocate(self, size: int) -> tuple[int, int, int]:
        while self.returned:
            insort(self.free, self.returned.popleft())
        if (place := bisect_left(self.free, (size, 0, 0))) == len(self.free):
            file = File(tempfile.TemporaryFile(buffering=0, dir=self.folder))  # noqa: SIM115
            file.resize(length := max(size, _FILE_BYTES))
            self.files.append((file, file.map(0, length, writable=True)[0]))
            self.ranges.append((np.frombuffer(self.files[-1][1], np.uint8).ctypes.data, length))
            self.free.append((length, len(self.files) - 1, 0))
        length, index, start = self.free.pop(place)
        if length > size:
            insort(self.free, (length - size, index, start + size))
        return size, index, start

    def trim(self) -> None:
        """Hand the pages that were read back to the system's file cache, which gives way when memory is short."""
        for _, mapped in list(self.files) if hasattr(mmap, "MADV_DONTNEED") else ():
            mapped.madvise(mmap.MADV_DONTNEED)


@contextmanager
def trimming(spill: Spill) -> Iterator[None]:
    done, trim_heap = threading.Event(), heap_trimmer(_HEAP_SLACK)

    def keep_trimming() -> None:
        while not done.wait(_TRIM_SECONDS):
            spill.trim()
            trim_heap()

    (thread := threading.Thread(target=keep_trimming, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@contextmanager
def spilling(folder: Path | None) -> Iterator[Spill]:
    spill = Spill(folder)
    try:
        yield spill
    finally:
        for file, _ in spill.files:  # a map lasts as long as its tensors
            file.handle.close()  # type: ignore[union-attr]


def kept(inputs: Inputs, spill: Spill) -> Inputs:
    """For a batch that is held outside any pass. It counts towards the budget as long as it lives."""
    held = Held(spill)
    held.add(tensors_in(inputs.values))
    held.pauses += _OLD
    held.settle()
    weakref.finalize(inputs, held.release)
    return inputs


class Held:
    """The tensors that one pass, or one list of batches, may still hold."""

    def __init__(self, spill: Spill) -> None:
        self.spill, self.resident, self.pauses = spill, 0, 0
        self.tensors: dict[
            int, tuple[weakref.ref[torch.Tensor], int]
        ] = {}  # by id, with the pause that each was new at

    def add(self, tensors: Iterable[Any]) -> None:
        for tensor in tensors:
            if type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout == torch.strided:
                for own in (tensor, tensor._base) if type(tensor._base) is torch.Tensor else (tensor,):
                    if id(own) not in self.tensors or self.tensors[id(own)][0]() is not own:
                        self.tensors[id(own)] = weakref.ref(own), self.pauses

    def settle(self) -> None:
        """Old tensors go once half the budget is taken, and new ones too once all of it is."""
        spill, storages = self.spill, dict[int, tuple[int, int, list[torch.Tensor]]]()
        self.pauses += 1
        for key, (reference, born) in list(self.tensors.items()):
            storage = None if (tensor := reference()) is None else tensor.untyped_storage()
            if tensor is None or storage is None or storage.nbytes() < _SMALLEST or spill.holds(storage.data_ptr()):
                del self.tensors[key]
            else:
                storages.setdefault(storage.data_ptr(), (storage.nbytes(), born, []))[2].append(tensor)
        self.release()
        wanted = spill.resident + sum(size for size, _, _ in storages.values())
        for size, born, aliases in storages.values():
            if wanted > BUDGET / (2 if self.pauses - born > _OLD else 1):
                spill.move(aliases)
                wanted -= size
            else:
                self.resident += size
        spill.resident += self.resident

    def release(self) -> None:
        self.spill.resident -= self.resident
        self.resident = 0
