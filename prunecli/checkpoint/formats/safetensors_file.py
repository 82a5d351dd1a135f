"""The safetensors format. The library hides the offsets that streaming needs, so the header is read here."""

import json
from collections.abc import Mapping
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from prunecli.checkpoint import dtypes
from prunecli.checkpoint.formats import packed
from prunecli.checkpoint.storage import File, Handle, Storage
from prunecli.checkpoint.table import LayOut, Layout, Revision, StateDict, WeightsFile
from prunecli.checkpoint.tensor import Shape, Tensor, contiguous
from prunecli.errors import DamagedError, InputError

MANIFEST_KEY = "prunecli"
_MAX_HEADER_BYTES = 24 << 20
_MAX_HEADER_OBJECTS = 1_000_000
_SUB_BYTE_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}


class Record(NamedTuple):
    code: str
    shape: Shape
    storage: Storage


def read_header(file: File) -> tuple[dict[str, Record], dict[str, str]]:
    """The records in the order of their data, and the metadata."""
    header_size = int.from_bytes(file.read(0, 8), "little")
    file.storage(8, header_size)
    text = file.read(8, min(header_size, _MAX_HEADER_BYTES))
    if header_size > _MAX_HEADER_BYTES or text.count(b"[") + text.count(b"{") > _MAX_HEADER_OBJECTS:
        raise InputError(f"its header is over the limit of {_MAX_HEADER_BYTES >> 20} MB. Save it in shards")
    try:
        header = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DamagedError("its safetensors header is not valid JSON") from error
    metadata = header.pop("__metadata__", None) or {}
    if type(metadata) is not dict or any(type(value) is not str for value in metadata.values()):
        raise DamagedError("its safetensors metadata is malformed")
    start = 8 + header_size
    records = [(name, _record(name, entry, file, start)) for name, entry in header.items()]
    records.sort(key=lambda item: (item[1].storage.start, item[1].storage.size))
    for name, record in records:
        if record.storage.start != start:
            raise DamagedError(f"tensor '{name[:80]}' overlaps another or follows a gap")
        start += record.storage.size
    if start != file.size:
        raise DamagedError("it has data that no tensor accounts for")
    return dict(records), metadata


def _record(name: str, entry: Any, file: File, data_start: int) -> Record:
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [int(first), int(last)]}:
            dtype = dtypes.BY_SAFETENSORS_CODE.get(code)
            bits = 8 * dtype.size if dtype else _SUB_BYTE_BITS.get(code)
            is_shape = len(shape) <= 32 and all(type(n) is int and 0 <= n < 1 << 56 for n in shape)
            if bits and is_shape and prod(shape) * bits == 8 * (last - first):
                return Record(code, tuple(shape), file.storage(data_start + first, last - first))
    raise DamagedError(f"tensor '{name[:80]}' has a malformed type, shape or size")


def tensors_of(records: Mapping[str, Record]) -> dict[str, Tensor]:
    return {
        name: contiguous(record.storage, dtypes.BY_SAFETENSORS_CODE[record.code], record.shape)
        for name, record in records.items()
        if record.code not in _SUB_BYTE_BITS
    }


def read(path: Path, file: File) -> WeightsFile:
    records, metadata = read_header(file)
    tensors = tensors_of(records)
    others = {name: "a tensor of 4- or 6-bit floats" for name in records if name not in tensors}
    if (packing := metadata.pop(packed.KEY, None)) is not None:  # from here on it is the file that it was
        tensors = dict(
            sorted(packed.unpacked(tensors, packing, str(path)).items(), key=lambda item: -item[1].dtype.size)
        )
        records = {name: Record(str(t.dtype.safetensors_code), t.shape, t.storage) for name, t in tensors.items()} | {
            name: records[name] for name in others
        }
    saved_manifest = metadata.pop(MANIFEST_KEY, None)
    state_dicts = (StateDict("", tensors, others),) if records else ()

    def revise(revision: Revision) -> tuple[LayOut, int]:
        new = {name: revision.tensors[tensor] for name, tensor in tensors.items() if tensor in revision.tensors}
        kept = {
            name: Record(record.code, new[name].shape, new[name].storage) if name in new else record
            for name, record in records.items()
            if tensors.get(name) not in revision.dropped
        }
        return partial(lay_out, kept, metadata), sum(r.storage.size + len(name) + 64 for name, r in kept.items())

    unchanged = partial(lay_out, records, metadata)
    return WeightsFile(
        path,
        "safetensors",
        state_dicts,
        {},
        (),
        saved_manifest,
        unchanged,
        revise,
        (),
        packing is not None,
        metadata,
    )


def lay_out(records: Mapping[str, Record], metadata: Mapping[str, str], handle: Handle, manifest_room: int) -> Layout:
    entries, position = {}, 0
    for name, record in records.items():
        offsets = [position, position := position + record.storage.size]
        entries[name] = {"dtype": record.code, "shape": record.shape, "data_offsets": offsets}
    table = json.dumps(entries, separators=(",", ":"))
    # Older transformers releases refuse metadata that names no framework.
    metadata = {"format": "pt", **metadata}

    def header(text: str | None) -> bytes:
        extended = {**metadata, MANIFEST_KEY: text} if text is not None else metadata
        return f'{{"__metadata__":{json.dumps(extended)}{"," if entries else ""}{table[1:]}'.encode()

    # The manifest is known last but stored first; the format allows spaces in the room it leaves.
    start = 8 + len(header("")) + manifest_room
    start += -start % 64
    if start > _MAX_HEADER_BYTES:
        raise InputError("There are too many tensors for one safetensors header. Save the model in shards.")
    file = File(handle)
    file.reserve(start + position)

    def finish(text: str | None) -> None:
        padded = header(text).ljust(start - 8)
        assert len(padded) == start - 8, "the manifest outgrew its room"
        file.write(0, len(padded).to_bytes(8, "little") + padded)

    placed, position = {}, start
    for record in records.values():
        placed[record.storage] = Storage(file, position, record.storage.size)
        position += record.storage.size
    return Layout(placed, finish)


def lay_out_new(
    tensors: Mapping[str, Tensor], metadata: Mapping[str, str], handle: Handle, manifest_room: int
) -> tuple[dict[str, Tensor], Layout]:
    """A new file with room for tensors like these, and where each one goes."""
    records = {}
    # Widest first, so that every tensor is aligned to its element size.
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].dtype.size):
        if tensor.dtype.safetensors_code is None:
            raise InputError(f"safetensors cannot hold '{name}' ({tensor.dtype.name}). Write a .pt file.")
        stand_in = Storage(tensor.storage.medium, 0, tensor.nbytes)
        records[name] = Record(tensor.dtype.safetensors_code, tensor.shape, stand_in)
    layout = lay_out(records, metadata, handle, manifest_room)
    placed = {name: record._replace(storage=layout.placed[record.storage]) for name, record in records.items()}
    return tensors_of(placed), Layout({}, layout.finish)
