"""A data set as the rest of prunecli sees it, and the order in which its batches come."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset
from zlib_ng import zlib_ng

from prunecli.checkpoint.live import from_torch
from prunecli.models.devices import own_generators, seed_torch
from prunecli.models.info import ModelInfo
from prunecli.models.inputs import tensors_in

Indices = NDArray[np.int64]
_FINGERPRINTED_ELEMENTS, _FINGERPRINTED_SAMPLES = 1 << 23, 4096


@dataclass(frozen=True)
class Data:
    """Either `fetch` gathers any samples into a batch, or the user's `loader` makes its own batches."""

    name: str
    count: int  # of samples; of batches for a loader
    fetch: Callable[[Indices, int | None], Any] | None = None  # given a seed, it augments
    loader: Iterable[Any] | None = None
    batch_size: int = 32  # what suits samples of this size
    targets: torch.Tensor | None = None  # all of them, where that is cheap, so that they can be checked at once
    model: ModelInfo = field(default_factory=ModelInfo)  # that it was prepared for
    scoring_batch: int | None = None  # if a larger one would change the scores
    task: str | None = None  # as the spec names it, or the reader: detection, similarity, generation or ctc
    tokenizer: Any = None  # that reads what the model writes
    is_scored_pairs: bool = False  # of texts, so that a real-valued label is a rank
    output: str | None = None  # the key or position of the model's output that the targets are for
    classes: Sequence[str] = ()  # in output order
    guesses_classes: bool = False  # they are folder names, which are the classes only if they are all there
    guesses_scale: bool = False  # nothing says how the model wants these bytes scaled
    is_users: bool = False  # `fetch` runs the user's code, which needs processes to run in parallel
    augments: bool = False  # whether a seed changes what `fetch` gives
    is_windows: bool = False  # of one long text
    lengths: Callable[[Indices], Indices] | None = None  # in tokens, of lines that a batch pads to one length
    prefetch: Callable[[Indices], None] | None = None  # does for many samples at once what is slow for a few
    checksum: Callable[[], int] | None = None  # of all the samples
    notes: list[str] = field(default_factory=list)


class Part(NamedTuple):
    """One process's batch, and its weight in the step's mean loss."""

    batch: Any
    weight: float


@dataclass(frozen=True)
class Order:
    """Every batch depends on the seed and its place alone, so a run can resume anywhere, on any
    number of processes."""

    batch_size: int  # over all processes
    accumulate: int
    seed: int
    rank: int = 0
    processes: int = 1
    workers: int = 0

    def steps_per_epoch(self, data: Data) -> int:
        """A last, smaller step is left out: BatchNorm cannot train on a single sample."""
        if data.loader is None:
            return max(data.count // (self.batch_size * self.accumulate), 1)
        loader: Any = data.loader
        is_sampled = isinstance(loader.sampler, Sized) and loader.batch_size and not loader.drop_last
        has_straggler = bool(is_sampled and len(loader.sampler) % loader.batch_size == 1)
        return max((data.count - has_straggler) // (self.accumulate * self._loader_stride(data)), 1)

    def steps(self, data: Data, epoch: int, first: int) -> Iterator[list[Part]]:
        return (self._fetched if data.loader is None else self._loaded)(data, epoch, first)

    def _fetched(self, data: Data, epoch: int, first: int) -> Iterator[list[Part]]:
        assert data.fetch is not None
        shuffled = np.random.default_rng([self.seed, epoch]).permutation(data.count)
        size = min(self.batch_size * self.accumulate, data.count)
        chunks = min(self.accumulate, max(size // self.batch_size, 1))

        def requests() -> Iterator[tuple[Indices, int]]:
            for step in range(first, self.steps_per_epoch(data)):
                for chunk in np.array_split(shuffled[step * size : (step + 1) * size], chunks):
                    yield chunk[self.rank :: self.processes], derive_seed(self.seed, epoch)

        fetcher = _Fetcher(data.fetch)
        parts: Iterator[tuple[Any, int]] = map(fetcher.__getitem__, requests())
        if self.workers and not data.is_users:
            parts = _one_ahead(parts)
        elif self.workers:
            parts = iter(DataLoader(fetcher, None, sampler=requests(), num_workers=self.workers, collate_fn=_as_is))
        while step := list(islice(parts, chunks)):
            yield [Part(batch, count * self.processes / size) for batch, count in step]

    def _loader_stride(self, data: Data) -> int:
        return 1 if isinstance(getattr(data.loader, "sampler", None), DistributedSampler) else self.processes

    def _loaded(self, data: Data, epoch: int, first: int) -> Iterator[list[Part]]:
        loader: Any = data.loader
        stride = self._loader_stride(data)
        if hasattr(getattr(loader, "sampler", None), "set_epoch"):
            loader.sampler.set_epoch(epoch)
        if getattr(loader, "generator", None) is not None:
            loader.generator.manual_seed(derive_seed(self.seed, epoch))

        def batches() -> Iterator[Any]:
            seed_everything(derive_seed(self.seed, epoch))
            for index, batch in enumerate(loader):
                yield batch
                seed_everything(derive_seed(self.seed, epoch, index))  # the step in between drew numbers too

        own = islice(batches(), self.rank % stride + first * self.accumulate * stride, None, stride)
        for _ in range(first, self.steps_per_epoch(data)):
            step = list(islice(own, self.accumulate))
            yield [Part(batch, 1 / len(step)) for batch in step]


@dataclass(frozen=True)
class _Fetcher(Dataset[Any]):
    fetch: Callable[[Indices, int | None], Any]

    def __getitem__(self, request: tuple[Indices, int]) -> tuple[Any, int]:
        return self.fetch(*request), len(request[0])


def _one_ahead(items: Iterator[Any]) -> Iterator[Any]:
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item


def _as_is(value: Any) -> Any:
    return value


def in_order(data: Data, batch_size: int | None, rank: int = 0, processes: int = 1) -> Iterator[Any]:
    """Every sample once, without augmentation; each process gets its share of the batches."""
    if data.loader is not None:
        yield from islice(data.loader, rank, None, processes)
        return
    assert data.fetch is not None
    size = batch_size or data.batch_size
    for start in range(rank * size, data.count, size * processes):
        yield data.fetch(np.arange(start, min(start + size, data.count)), None)


def shuffled(data: Data) -> Data:
    """Data is often sorted by class or source. In this order, any batch is a fair sample."""
    if (fetch := data.fetch) is None:
        return data
    order = np.random.default_rng(0).permutation(data.count)
    return replace(data, fetch=lambda indices, seed: fetch(order[indices], seed))


def fingerprint(data: Data) -> list[int]:
    """Changes with the data. Of the user's own data set it reads evenly spaced samples, and all of a small one."""
    dataset = getattr(data.loader, "dataset", None)

    def sample(index: int) -> Any:
        return dataset[index] if dataset is not None else data.fetch and data.fetch(np.array([index]), None)

    with own_randomness():
        seed_everything(0)
        if data.loader is not None and isinstance(dataset, IterableDataset):
            return [data.count, checksum_of(list(islice(data.loader, 8)))]
        count = len(dataset) if isinstance(dataset, Sized) else data.count
        elements = sum(tensor.numel() for tensor in tensors_in(sample(0)))
        taken = min(_FINGERPRINTED_ELEMENTS // max(elements, 1) + 1, 16 if data.checksum else _FINGERPRINTED_SAMPLES)
        indices = np.unique(np.linspace(0, count - 1, taken).astype(int)).tolist()
        return [count, checksum_of(list(map(sample, indices))), data.checksum() if data.checksum else 0]


def checksum_of(value: Any, crc: int = 0) -> int:
    """Of the tensors, arrays, numbers and texts in it."""
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            crc = checksum_of(item, crc)
        return crc
    if isinstance(value, torch.Tensor):
        stored = from_torch(value).storage
        return zlib_ng.crc32(stored.medium.window(0, stored.size, False).data, crc)
    is_plain = isinstance(value, int | float | str)
    return zlib_ng.crc32(ascii(value).encode() if is_plain else getattr(value, "tobytes", bytes)(), crc)


def derive_seed(*parts: int) -> int:
    return int(np.random.SeedSequence([len(parts), *parts]).generate_state(1)[0])


def seed_everything(seed: int) -> None:
    """The user's transforms may draw from any of the three global generators."""
    random.seed(seed)
    np.random.seed(seed)
    seed_torch(seed)


@contextmanager
def own_randomness() -> Iterator[None]:
    """Leave the caller's random numbers as they were."""
    states = random.getstate(), np.random.get_state()
    try:
        with own_generators():
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def batch_size_for(elements: int) -> int:
    """From the elements of one sample."""
    return 128 if elements <= 3 * 64 * 64 else 32 if elements <= 3 * 384 * 384 else 8
