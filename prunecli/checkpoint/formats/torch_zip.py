"""The zip format of `torch.save`."""

import io
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import BinaryIO

from prunecli.checkpoint import manifest
from prunecli.checkpoint.formats import pickle_writer, pickles, torch_edit
from prunecli.checkpoint.formats.torch_pickle import StorageId
from prunecli.checkpoint.formats.zip_writer import ALIGNMENT, lay_out_zip
from prunecli.checkpoint.state_dicts import find_contents
from prunecli.checkpoint.storage import File, Handle, Storage, in_memory
from prunecli.checkpoint.table import LayOut, Layout, Revision, WeightsFile
from prunecli.checkpoint.tensor import byte_view
from prunecli.errors import DamagedError, InputError

MANIFEST_RECORD = "prunecli.json"
_RECORD_OVERHEAD = 160  # its two headers and its padding
_MAX_DIRECTORY_BYTES = 24 << 20


class _BoundedReader(io.FileIO):
    """`zipfile` reads the directory in one call, at whatever size the file claims."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > _MAX_DIRECTORY_BYTES:
            raise DamagedError(f"its zip directory is over the limit of {_MAX_DIRECTORY_BYTES >> 20} MB")
        return super().read(size)


def read(path: Path, file: File, resources: ExitStack) -> WeightsFile:
    root, records = _read_records(path, file, resources)
    if (order := records.get("byteorder")) and _read_small(order, 16) != b"little":
        raise InputError("it is big-endian. Load and save it with torch on this machine first")

    def find_storage(reference: StorageId) -> Storage:
        storage = records.get(f"data/{reference.key}")
        if storage is None or storage.size < reference.size:
            raise DamagedError(f"the data of storage {reference.key[:40]} is missing or cut short")
        return storage

    def revise(revision: Revision) -> tuple[LayOut, int]:
        others = {name: storage for name, storage in records.items() if not name.startswith("data/")}
        new = others | _records(graph, torch_edit.revise(graph, revision, find_storage))
        return partial(_lay_out, root, new), sum(storage.size + _RECORD_OVERHEAD for storage in new.values())

    graph = _read_pickle(records["data.pkl"])
    contents = find_contents(graph, find_storage)
    saved_manifest = records.pop(MANIFEST_RECORD, None)
    return WeightsFile(
        path,
        "torch",
        tuple(contents.state_dicts),
        contents.loose,
        tuple(contents.entries),
        _read_small(saved_manifest, manifest.MAX_BYTES).decode(errors="replace") if saved_manifest else None,
        partial(_lay_out, root, records),
        revise,
        torch_edit.saved_cfg(graph),
        optimizers=tuple(contents.optimizers),
        classes=torch_edit.saved_classes(graph),
        arguments=torch_edit.saved_arguments(graph),
    )


def lay_out_new(graph: object, storages: Mapping[str, Storage], handle: Handle) -> Layout:
    """A new archive of an inert object graph and the storages that it refers to by key."""
    records = _records(graph, storages) | {"byteorder": in_memory(b"little"), "version": in_memory(b"3\n")}
    return _lay_out("archive", records, handle, 0)


def _records(graph: object, storages: Mapping[str, Storage]) -> dict[str, Storage]:
    return {"data.pkl": in_memory(pickle_writer.dumps(graph))} | {f"data/{k}": s for k, s in storages.items()}


def _lay_out(root: str, records: Mapping[str, Storage], handle: Handle, manifest_room: int) -> Layout:
    # `.format_version` promises torch's own spacing of the records, from which torch would compute offsets.
    kept = {name: storage for name, storage in records.items() if name != ".format_version"}
    if ".storage_alignment" in kept:
        kept[".storage_alignment"] = in_memory(str(ALIGNMENT).encode())
    placed, close = lay_out_zip(handle, {f"{root}/{name}": storage for name, storage in kept.items()})
    return Layout(placed, lambda text: close({f"{root}/{MANIFEST_RECORD}": text.encode()} if text else {}))


def _read_records(path: Path, file: File, resources: ExitStack) -> tuple[str, dict[str, Storage]]:
    try:
        with _BoundedReader(path) as handle, zipfile.ZipFile(handle) as archive:
            entries = [entry for entry in archive.infolist() if not entry.filename.endswith("/")]
            roots = [entry.filename[:-9] for entry in entries if entry.filename.endswith("/data.pkl")]
            if not roots:
                raise InputError("it is a zip archive, but not one from torch.save. Unpack the checkpoint")
            if sum(entry.compress_size for entry in entries) > file.size:
                raise DamagedError("its zip records overlap or are cut short")
            root = min(roots, key=len)
            records, inflated = {}, None
            for entry in entries:
                if not entry.filename.startswith(f"{root}/"):
                    continue
                if entry.compress_type == zipfile.ZIP_STORED:
                    storage = _locate(file, entry)
                else:
                    inflated = inflated or resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
                    storage = _inflate(archive, entry, inflated)
                records[entry.filename[len(root) + 1 :]] = storage
            return root, records
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, struct.error) as error:
        raise DamagedError("it is truncated, or its zip structure is broken") from error


def _locate(file: File, entry: zipfile.ZipInfo) -> Storage:
    signature, name_size, extra_size = struct.unpack("<4s22xHH", file.read(entry.header_offset, 30))
    if signature != b"PK\x03\x04" or entry.file_size != entry.compress_size:
        raise zipfile.BadZipFile("a record has no header")
    return file.storage(entry.header_offset + 30 + name_size + extra_size, entry.file_size)


def _inflate(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, scratch: BinaryIO) -> Storage:
    """torch reads deflated records too, as a zip tool leaves them; tensors need plain offsets."""
    if entry.compress_type != zipfile.ZIP_DEFLATED or not 0 <= entry.header_offset < 1 << 62:
        raise zipfile.BadZipFile("torch cannot read this record either")
    start = scratch.tell()
    with archive.open(entry) as source:
        shutil.copyfileobj(source, scratch)
    scratch.flush()
    return File(scratch).storage(start, scratch.tell() - start)


def _read_small(storage: Storage, limit: int) -> bytes:
    return byte_view(storage, 0, min(storage.size, limit)).read().tobytes()


def _read_pickle(record: Storage) -> object:
    # Mapped rather than read, since a pickle can hold large NumPy arrays that are never looked at.
    assert isinstance(record.medium, File)
    if not record.size:
        raise DamagedError("its pickle is empty")
    data, lead = record.medium.map(record.start, record.size)
    return pickles.parse(data, lead, lead + record.size)[0]
