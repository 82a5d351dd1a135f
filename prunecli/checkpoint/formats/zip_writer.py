"""A zip whose records are stored, aligned, and filled in any order. `zipfile` can only append."""

import struct
from collections.abc import Callable, Mapping

from prunecli.checkpoint.storage import ChecksummedFile, Handle, Storage

ALIGNMENT = 64  # `torch.load(mmap=True)` uses the records where they lie
_OVERFLOW = 0xFFFFFFFF  # in a 32-bit field: the value is in the zip64 extension
_VERSION, _UTF8_NAMES, _FIRST_DATE = 45, 0x800, 0x21


def lay_out_zip(
    handle: Handle, records: Mapping[str, Storage]
) -> tuple[dict[Storage, Storage], Callable[[Mapping[str, bytes]], None]]:
    """Where each storage goes, and a function that appends last records and completes the archive."""
    file = ChecksummedFile(handle)
    entries: list[tuple[bytes, int, Storage]] = []
    end = 0

    def add(name: str, size: int) -> Storage:
        nonlocal end
        encoded = name.encode()
        start = end + 30 + len(encoded) + len(_zip64([size, size] if size >= _OVERFLOW else [])) + 4
        storage = Storage(file, start + -start % ALIGNMENT, size)
        entries.append((encoded, end, storage))
        end = storage.start + size
        return storage

    def close(last_records: Mapping[str, bytes]) -> None:
        for name, data in last_records.items():
            file.write(add(name, len(data)).start, data)
        crcs = [file.crc(storage) for _, _, storage in entries]
        directory = []
        for (encoded, offset, storage), crc in zip(entries, crcs, strict=True):
            local, central = _headers(encoded, offset, storage, crc)
            file.write(offset, local)
            directory.append(central)
        listing = b"".join(directory)
        file.write(end, listing + _ending(len(entries), end, len(listing)))

    placed = {storage: add(name, storage.size) for name, storage in records.items()}
    file.reserve(end)
    return placed, close


def _zip64(values: list[int]) -> bytes:
    return struct.pack(f"<HH{len(values)}Q", 1, 8 * len(values), *values) if values else b""


def _headers(name: bytes, offset: int, storage: Storage, crc: int) -> tuple[bytes, bytes]:
    size = min(storage.size, _OVERFLOW)
    common = struct.pack("<5H3IH", _VERSION, _UTF8_NAMES, 0, 0, _FIRST_DATE, crc, size, size, len(name))
    large_sizes = [storage.size] * 2 if size == _OVERFLOW else []
    extra = _zip64(large_sizes)
    padding = storage.start - offset - 34 - len(name) - len(extra)
    extra += b"FB" + struct.pack("<H", padding) + bytes(padding)
    local = b"PK\x03\x04" + common + struct.pack("<H", len(extra)) + name + extra
    extra = _zip64(large_sizes + ([offset] if offset >= _OVERFLOW else []))
    place = struct.pack("<4H2I", len(extra), 0, 0, 0, 0, min(offset, _OVERFLOW))
    return local, b"PK\x01\x02" + struct.pack("<H", _VERSION) + common + place + name + extra


def _ending(count: int, start: int, size: int) -> bytes:
    short_count = min(count, 0xFFFF)
    return (
        struct.pack("<4sQ2H2I4Q", b"PK\x06\x06", 44, _VERSION, _VERSION, 0, 0, count, count, size, start)
        + struct.pack("<4sIQI", b"PK\x06\x07", 0, start + size, 1)
        + struct.pack("<4s4H2IH", b"PK\x05\x06", 0, 0, short_count, short_count, size, min(start, _OVERFLOW), 0)
    )
