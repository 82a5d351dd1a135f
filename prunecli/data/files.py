"""Listing the files of a data folder."""

import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from prunecli.errors import InputError

T = TypeVar("T")
_THREADS = 8


def names_under(folder: Path, subfolder: str = "") -> Iterator[str]:
    """Sorted, relative to `folder`, and without hidden ones."""

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. Check its owner and mode.") from error

    seen = {os.path.realpath(folder)}  # a link may lead back up
    for parent, folders, names in os.walk(folder / subfolder, onerror=refuse, followlinks=True):
        seen.add(os.path.realpath(parent))
        folders[:] = sorted(n for n in folders if n[0] != "." and os.path.realpath(Path(parent, n)) not in seen)
        inside = "" if Path(parent) == folder else Path(parent).relative_to(folder).as_posix() + "/"
        yield from (inside + name for name in sorted(names) if not name.startswith("."))


def subfolder(folder: Path, names: Sequence[str]) -> Path | None:
    """The first of these names that it has, in any letter case."""
    present = {entry.name.casefold(): entry.name for entry in os.scandir(folder) if entry.is_dir()}
    return next((folder / present[name.casefold()] for name in names if name.casefold() in present), None)


def files_checksum(paths: Iterable[Path], crc: int = 0) -> int:
    for path in paths:
        crc = zlib.crc32(os.fsencode(f"{path.name} {path.stat().st_size}"), crc)
    return crc


def in_threads(load: Callable[[int], T], indices: np.ndarray, is_slow: bool = True) -> list[T]:
    """Decoders release the GIL, which is worth threads only for files that are not tiny."""
    if not is_slow:
        return list(map(load, indices.tolist()))
    with ThreadPoolExecutor(min(torch.get_num_threads(), _THREADS)) as pool:
        return list(pool.map(load, indices.tolist()))
