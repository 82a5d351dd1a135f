"""Knowing prunecli's own outputs, which are all that it ever replaces."""

import filecmp
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from prunecli.checkpoint import manifest
from prunecli.checkpoint.formats.detect import format_of, open_weights
from prunecli.checkpoint.formats.folder import holds_weights
from prunecli.checkpoint.formats.torch_zip import MANIFEST_RECORD
from prunecli.errors import InputError

REMOVED_KEY = "prunecli_removed"
# What the first bytes of an output's companions hold, by the end of their names.
_MARKS = {".removed": REMOVED_KEY.encode(), ".resume": b"identity", ".log.jsonl": b'{"step": '}
_CHECKED_BYTES = 4 << 20


def fingerprint(path: Path) -> list[int]:
    with path.open("rb") as file:
        return [path.stat().st_size, zlib.crc32(file.read(_CHECKED_BYTES))]


def foreign_part(path: Path, source: Path | None) -> Path | None:
    """Something at or under `path` that replacing it would lose. `source` is the input of the present run."""
    if not path.is_dir():
        return None if path.is_file() and _is_our_file(path) else path
    entries = list(_entries(path))
    weights = sorted((entry for entry in entries if entry.is_file()), key=lambda entry: not holds_weights(entry.name))
    records = {entry: record for entry in weights[:1000] if (record := _manifest_of(entry))}
    if not records:
        return next(iter(entries), None)
    carrier = max(records, key=lambda entry: len(records[entry].files))
    others = (entry for entry in entries if entry != carrier or entry.is_symlink())
    return next((entry for entry in others if not _is_listed(entry, path, records[carrier].files, source)), None)


def _entries(folder: Path) -> Iterator[Path]:
    """Files, links and empty folders."""
    for parent, folders, names in os.walk(folder):
        yield from (Path(parent, name) for name in sorted(names))
        inner = (Path(parent, name) for name in sorted(folders))
        yield from (path for path in inner if path.is_symlink() or not os.listdir(path))


def _is_listed(entry: Path, folder: Path, files: Mapping[str, Any], source: Path | None) -> bool:
    name = entry.relative_to(folder).as_posix()
    if entry.is_symlink() or not entry.is_file():
        return False
    if name in files and files[name] in (entry.stat().st_size, None, fingerprint(entry)):
        return True
    # If the input has the same bytes, nothing is lost.
    return bool(source and (source / name).is_file() and filecmp.cmp(entry, source / name, shallow=False))


def _is_our_file(path: Path) -> bool:
    if not path.stat().st_size:  # as `mktemp` leaves it
        return True
    if path.name.endswith(".onnx.data"):
        return path.with_suffix("").is_file() and _manifest_of(path.with_suffix("")) is not None
    with path.open("rb") as file:
        head = file.read(256)
    if any(path.name.endswith(ending) and mark in head for ending, mark in _MARKS.items()):
        return True
    if path.suffix.lower() == ".pt2" and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith(f"/{MANIFEST_RECORD}") for name in archive.namelist())
    return _manifest_of(path) is not None


def _manifest_of(path: Path) -> manifest.Manifest | None:
    with path.open("rb") as file:
        is_onnx = format_of(file.read(64)) is None
    if is_onnx and path.suffix.lower() != ".onnx":
        return None
    try:
        with ExitStack() as resources:
            record = manifest.loads(open_weights(path, resources).manifest, str(path))
        if record and is_onnx:
            from prunecli.checkpoint.formats.onnx_file import is_unedited

            return record if is_unedited(path) else None
        return record
    except InputError:  # prunecli leaves no damaged file
        return None
