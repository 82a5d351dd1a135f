"""An ONNX model's weights as a state dict. The graph says what each one is, and is never changed."""

import importlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from math import prod
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn

import numpy as np
from zlib_ng import zlib_ng

from prunecli.checkpoint import dtypes
from prunecli.checkpoint.formats.fixed_matrices import is_fixed
from prunecli.checkpoint.formats.onnx_graph import stored_tensors, usages, zero_points
from prunecli.checkpoint.storage import File, Handle, Storage, in_memory, new_file
from prunecli.checkpoint.table import Layout, StateDict, WeightsFile, data_path
from prunecli.checkpoint.tensor import Tensor, contiguous
from prunecli.errors import DamagedError, InputError
from prunecli.usercode import require_package

MANIFEST_KEY, _CHECKSUM_KEY = "prunecli", "prunecli_crc32"
_TYPES = {
    1: "float32",
    10: "float16",
    11: "float64",
    16: "bfloat16",
    17: "float8_e4m3fn",
    19: "float8_e5m2",
    2: "uint8",
    3: "int8",
}
_ALIGNMENT = 4096


def read(path: Path, file: File, resources: ExitStack) -> WeightsFile:
    onnx = require_package("onnx", "onnx")
    try:
        model = onnx.load_model_from_string(file.read(0, min(file.size, 2**31 - 4096)))
    except importlib.import_module("google.protobuf.message").DecodeError as error:
        raise DamagedError("it is not a whole ONNX model") from error
    files: dict[str, File] = {}
    stored: list[tuple[Any, Storage]] = []
    tensors: dict[str, Tensor] = {}
    for name, proto in stored_tensors(model):
        dtype = dtypes.BY_NAME.get(_TYPES.get(proto.data_type, ""))
        is_external = proto.data_location == proto.EXTERNAL
        if not (dtype or is_external):
            continue
        storage = _external(proto, path, files, resources) if is_external else _internal(onnx, proto)
        stored.append((proto, storage))
        if dtype and name is not None:
            if min(proto.dims, default=0) < 0 or prod(proto.dims) * dtype.size != storage.size:
                raise DamagedError(f"the size of '{name[:80]}' does not fit its shape")
            while name in tensors:  # the branches of an If may use one name for different weights
                name += "'"
            tensors[name] = contiguous(storage, dtype, tuple(proto.dims))
    known = usages(model, {name: tensor.shape for name, tensor in tensors.items()})
    for name, usage in known.items():
        if not usage.dense_because and not name.endswith(("weight", "_quantized")) and is_fixed(tensors[name]):
            known[name] = usage._replace(dense_because="a fixed transform or filter bank")
    for name, zero in zero_points(model):
        if name in known and (not zero or (zero in tensors and not tensors[zero].read().any())):
            known[name] = known[name]._replace(is_symmetric=tensors[name].dtype.name == "int8")
    aliases = {name: usage.layer for name, usage in known.items() if usage.layer}
    manifest = next((entry.value for entry in model.metadata_props if entry.key == MANIFEST_KEY), None)

    def lay_out(handle: Handle, room: int) -> Layout:
        return _lay_out(model, stored, handle, resources)

    state_dict = StateDict("", tensors, aliases=aliases, usages=known)
    result = WeightsFile(path, "onnx", (state_dict,), {}, (), manifest, lay_out, _refuse)
    return replace(result, data_files=tuple(path.parent / name for name in files))


def _refuse(revision: object) -> NoReturn:
    raise InputError("An ONNX model's shapes cannot be changed. Use the PyTorch checkpoint, then export it.")


def _internal(onnx: Any, proto: Any) -> Storage:
    try:
        return in_memory(proto.raw_data or onnx.numpy_helper.to_array(proto).tobytes())
    except ValueError as error:
        raise DamagedError(f"the data of '{proto.name[:80]}' does not fit its shape") from error


def _external(proto: Any, model_path: Path, files: dict[str, File], resources: ExitStack) -> Storage:
    entries: Mapping[str, str] = {entry.key: entry.value for entry in proto.external_data}
    location = entries.get("location", "")
    if location not in files:
        path = model_path.parent / location
        # A download cache links both files into another folder.
        homes = (model_path.parent.resolve(), model_path.resolve().parent)
        if (
            "\0" in location
            or ".." in PurePosixPath(location).parts
            or not any(map(path.resolve().is_relative_to, homes))
        ):
            raise InputError(f"it names the data file '{location[:80]}', outside its folder. Keep the two together")
        if not path.is_file():
            raise InputError(f"its data file {path} is missing. Keep the two together")
        files[location] = File(resources.enter_context(path.open("rb", buffering=0)))
    offset, length = entries.get("offset", "0"), entries.get("length", "0")
    if not (offset.isdecimal() and length.isdecimal() and len(offset + length) < 40):
        raise DamagedError(f"the place of '{proto.name[:80]}' in its data file is malformed")
    dtype = dtypes.BY_NAME.get(_TYPES.get(proto.data_type, ""))
    implied = prod(proto.dims) * dtype.size if dtype else files[location].size - int(offset)
    return files[location].storage(int(offset), int(length) or implied)


def _lay_out(model: Any, stored: list[tuple[Any, Storage]], handle: Handle, resources: ExitStack) -> Layout:
    """What was external stays so, in one file beside the output. The rest is filled in memory."""
    external = [(proto, storage) for proto, storage in stored if proto.data_location == proto.EXTERNAL]
    placed = {
        storage: in_memory(np.empty(storage.size, np.uint8))
        for proto, storage in stored
        if proto.data_location != proto.EXTERNAL
    }
    location = data_path(Path(handle.name))
    if external:
        data = File(new_file(location, resources))
        placed |= _placed_in(data, [storage for _, storage in external])
        data.reserve(max(placed[storage].start + storage.size for _, storage in external))

    def finish(manifest: str | None) -> None:
        for proto, storage in stored:
            if proto.data_location == proto.EXTERNAL:
                del proto.external_data[:]
                for key, value in (
                    ("location", location.name),
                    ("offset", placed[storage].start),
                    ("length", storage.size),
                ):
                    proto.external_data.add(key=key, value=str(value))
            elif not np.array_equal(new := _bytes(placed[storage]), _bytes(storage)):
                for typed in ("float_data", "double_data", "int32_data"):
                    proto.ClearField(typed)
                proto.raw_data = new.tobytes()
        set_manifest(model, manifest)
        File(handle).write(0, model.SerializeToString())

    return Layout(placed, finish)


def set_manifest(model: Any, manifest: str | None) -> None:
    others = {e.key: e.value for e in model.metadata_props if e.key not in (MANIFEST_KEY, _CHECKSUM_KEY)}
    del model.metadata_props[:]
    for key, value in (
        others | ({MANIFEST_KEY: manifest, _CHECKSUM_KEY: _checksum(model)} if manifest else {})
    ).items():
        model.metadata_props.add(key=key, value=value)


def is_unedited(path: Path) -> bool:
    """ONNX tools keep a model's metadata, so the manifest alone does not show that."""
    model = require_package("onnx", "onnx").load(path, load_external_data=False)
    return any((entry.key, entry.value) == (_CHECKSUM_KEY, _checksum(model)) for entry in model.metadata_props[-1:])


def _checksum(model: Any) -> str:
    graph, crc = model.graph, 0
    for part in (*graph.node, *graph.input, *graph.output):
        crc = zlib_ng.crc32(part.SerializeToString(), crc)
    for tensor in graph.initializer:
        crc = zlib_ng.crc32(tensor.raw_data, crc)
    return str(crc)


def _placed_in(file: File, storages: list[Storage]) -> Iterator[tuple[Storage, Storage]]:
    position = 0
    for storage in storages:
        position += -position % (_ALIGNMENT if storage.size > _ALIGNMENT else 16)
        yield storage, Storage(file, position, storage.size)
        position += storage.size


def _bytes(storage: Storage) -> dtypes.Array:
    return storage.medium.window(storage.start, storage.size, False)
