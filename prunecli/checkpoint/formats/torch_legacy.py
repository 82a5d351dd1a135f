"""The format of `torch.save` before torch 1.6: five pickles in a row, then each storage after its length."""

from functools import partial
from itertools import accumulate
from pathlib import Path

from prunecli.checkpoint import manifest
from prunecli.checkpoint.formats import pickle_writer, pickles, torch_edit
from prunecli.checkpoint.formats.torch_pickle import StorageId
from prunecli.checkpoint.state_dicts import find_contents, storage_ids
from prunecli.checkpoint.storage import File, Handle, Storage, in_memory
from prunecli.checkpoint.table import LayOut, Layout, Revision, WeightsFile
from prunecli.errors import DamagedError, InputError

MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_MANIFEST_MARK = b"\nprunecli.json\n"  # after the last storage, where torch has stopped reading


def read(path: Path, file: File) -> WeightsFile:
    data = file.map(0, file.size)[0]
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

    def revise(revision: Revision) -> tuple[LayOut, int]:
        kept = torch_edit.revise(root, revision, find_storage, is_legacy=True)
        parts = [in_memory(preamble + pickle_writer.dumps(root) + pickle_writer.dumps(list(kept)))]
        for key, reference in storage_ids(root).items():
            parts += [in_memory((reference.size // reference.dtype.size).to_bytes(8, "little")), kept[key]]
        parts += rest
        return partial(_lay_out, parts), sum(part.size for part in parts)

    contents = find_contents(root, find_storage)
    saved_manifest, mark = None, data.rfind(_MANIFEST_MARK, max(position, file.size - manifest.MAX_BYTES))
    if mark >= 0:
        saved_manifest = data[mark + len(_MANIFEST_MARK) :].decode(errors="replace")
    rest = [Storage(file, position, (file.size if mark < 0 else mark) - position)]  # a second `torch.save` to the file
    return WeightsFile(
        path,
        "torch",
        tuple(contents.state_dicts),
        contents.loose,
        (*contents.entries, *["what was saved after it"] * bool(rest[0].size)),
        saved_manifest,
        partial(_lay_out, runs + rest),
        revise,
        torch_edit.saved_cfg(root),
        optimizers=tuple(contents.optimizers),
        classes=torch_edit.saved_classes(root),
    )


def _lay_out(runs: list[Storage], handle: Handle, manifest_room: int) -> Layout:
    file, (*starts, end) = File(handle), accumulate((run.size for run in runs), initial=0)
    file.reserve(end)

    def finish(text: str | None) -> None:
        if text:
            file.write(end, _MANIFEST_MARK + text.encode())

    return Layout({run: Storage(file, start, run.size) for run, start in zip(runs, starts, strict=True)}, finish)
