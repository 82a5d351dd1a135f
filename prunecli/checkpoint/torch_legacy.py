"""The format of `torch.save` before torch 1.6: five pickles in a row, then each storage after its length."""

import mmap
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

from prunecli.checkpoint import manifest, pickle_writer, pickles, torch_edit
from prunecli.checkpoint.media import File, Storage, in_memory
from prunecli.checkpoint.state_dicts import find_contents, storage_ids
from prunecli.checkpoint.table import LayOut, Layout, Revision, WeightsFile
from prunecli.checkpoint.torch_pickle import StorageId
from prunecli.errors import DamagedError, InputError

MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_MANIFEST_MARK = b"\nprunecli.json\n"  # after the last storage, where torch has stopped reading


def read(path: Path, file: File) -> WeightsFile:
    data = mmap.mmap(file.handle.fileno(), 0, access=mmap.ACCESS_READ)
    position = 0
    for _ in range(3):  # the magic number, a version, and a description of the machine
        machine, position = pickles.parse(data, position, min(4096, file.size))
    if any(type(key) is str and key == "little_endian" and not flag for key, flag in pickles.pairs_of(machine)):
        raise InputError("it is big-endian. Load and save it with torch on this machine first")
    preamble = data[:position]
    root, position = pickles.parse(data, position, file.size)
    keys, position = pickles.parse(data, position, file.size)
    references = storage_ids(root)
    if type(keys) is not list or any(type(key) is not str or key not in references for key in keys):
        raise DamagedError("its list of storages does not match its tensors")

    runs = [file.storage(0, position)]
    storages: dict[str, Storage] = {}
    for key in keys:
        size = int.from_bytes(file.read(position, 8), "little") * references[key].dtype.size
        storages[key] = file.storage(position + 8, size)
        runs += [Storage(file, position, 8), storages[key]]
        position += 8 + size

    def find_storage(reference: StorageId) -> Storage:
        if reference.key not in storages or storages[reference.key].size != reference.size:
            raise DamagedError(f"the data of storage {reference.key[:40]} is missing or cut short")
        return storages[reference.key]

    def revise(revision: Revision) -> tuple[LayOut, bool]:
        kept, dropped = torch_edit.revise(root, revision, find_storage)
        parts = [in_memory(preamble + pickle_writer.dumps(root) + pickle_writer.dumps(list(kept)))]
        for key, reference in storage_ids(root).items():
            parts += [in_memory((reference.size // reference.dtype.size).to_bytes(8, "little")), kept[key]]
        return partial(_lay_out, parts), dropped

    contents = find_contents(root, find_storage)
    saved_manifest = None
    if data[position : position + len(_MANIFEST_MARK)] == _MANIFEST_MARK:
        start = position + len(_MANIFEST_MARK)
        saved_manifest = data[start : start + manifest.MAX_BYTES].decode(errors="replace")
    else:
        runs.append(Storage(file, position, file.size - position))  # a second `torch.save` to the same file
    return WeightsFile(
        path,
        "torch",
        tuple(contents.state_dicts),
        tuple(contents.loose),
        contents.has_extras,
        saved_manifest,
        partial(_lay_out, runs),
        revise,
        torch_edit.saved_cfg(root),
    )


def _lay_out(runs: list[Storage], handle: BinaryIO, manifest_room: int) -> Layout:
    file, (*starts, end) = File(handle), accumulate((run.size for run in runs), initial=0)
    file.reserve(end)

    def finish(text: str | None) -> None:
        if text:
            file.write(end, _MANIFEST_MARK + text.encode())

    return Layout({run: Storage(file, start, run.size) for run, start in zip(runs, starts, strict=True)}, finish)
