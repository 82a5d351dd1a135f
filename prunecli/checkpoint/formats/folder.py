"""Hugging Face and timm folders: which files hold weights, and what travels with them."""

import json
import os
import re
import zipfile
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from prunecli.checkpoint.formats.detect import format_of, open_weights, reading
from prunecli.checkpoint.storage import HELD_OPEN
from prunecli.checkpoint.table import Checkpoint, Extra, OptimizerState, StateDict, WeightsFile
from prunecli.checkpoint.tensor import Tensor
from prunecli.checkpoint.training_state import flat_moments, mirrored, names_optimizer
from prunecli.errors import DamagedError, InputError, some_of

FOREIGN = "weights for another runtime, which would contradict the new ones"
_FOREIGN_FOLDER = re.compile(r"onnx|openvino|coreml|.+\.ml(package|modelc)")
_FOREIGN_FILE = re.compile(
    r".+\.(h5|hdf5|keras|msgpack|ot|onnx|onnx[._]data\w*|ort|gguf|ggml|tflite|mlmodel|nemo|pt2|pte|engine|plan|trt|pb"
    r"|pdi?params|rknn|mnn|dlc|data-\d+-of-\d+)(\.index\.json)?|(weights|model|params)\.npz|openvino_\w*model\.(bin|xml)",
    re.IGNORECASE,
)
_LIBRARY_WEIGHTS = re.compile(r".+\.safetensors|\w*(pytorch|adapter)_model([.-][\w.-]+)?\.bin")
_USUAL_WEIGHTS = re.compile(r"(\w*_)?(model|consolidated)([.-][\w.-]+)?\.(bin|pt|pth|ckpt)")
# In the order that transformers and timm prefer them.
PREFERRED = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_INDEX = re.compile(r".+\.(safetensors|bin)\.index(\.\w+)?\.json")
_SHARD = re.compile(r".+-\d+-of-\d+(\.\w+)+")
_MAX_JSON_BYTES = 32 << 20
_MAX_FILES = 20_000


def holds_weights(name: str) -> bool:
    """Whether the name says so. Other files may hold weights too."""
    return any(pattern.fullmatch(name) for pattern in (_LIBRARY_WEIGHTS, _USUAL_WEIGHTS, _INDEX))


def is_foreign(name: str) -> bool:
    """For a file's path in a folder: whether it is part of a model in a format that prunecli does not write."""
    *folders, leaf = name.split("/")
    return bool(_FOREIGN_FILE.fullmatch(leaf) or any(map(_FOREIGN_FOLDER.fullmatch, folders)))


def is_index(path: Path) -> bool:
    return _INDEX.fullmatch(path.name) is not None


def read_folder(source: str, folder: Path, resources: ExitStack) -> Checkpoint:
    """Every set of weights in it is a state dict, so that no loader finds a dense copy in the output."""
    paths, left_out = _list_files(folder)
    sets = {path: _shards(path) for path in paths if is_index(path)}
    indexed = {shard for shards in sets.values() for shard in shards}
    opened: dict[Path, WeightsFile] = {}
    for path in (path for path in paths if path not in sets):
        if _SHARD.fullmatch(path.name) and holds_weights(path.name) and path not in indexed:
            raise InputError(f"No index file lists the shard {path}. Download the whole folder again.")
        try:
            if path in indexed or _may_hold_weights(path):
                opened[path] = open_weights(path, resources, len(opened) < HELD_OPEN)
        except InputError as error:
            if path in indexed or _LIBRARY_WEIGHTS.fullmatch(path.name):
                raise
            left_out[path] = f"weights that cannot be read ({str(error).replace(str(path), 'it').partition('. ')[0]})"
    optimizer_files = _optimizer_files({path: file for path, file in opened.items() if path not in indexed})
    for path, file in opened.items():
        if file.state_dicts and path not in indexed and path not in optimizer_files:
            sets[path] = {path: []}
        elif not file.state_dicts and is_torchscript(path):
            left_out[path] = FOREIGN
    unread = [path for path, reason in left_out.items() if reason.startswith("weights")]
    if not any(holds_weights(path.name) for path in sets):
        if usual := next((path for path in unread if holds_weights(path.name)), None):
            open_weights(usual, resources)  # says what is wrong with it
        hint = f" Name one of its files: {some_of([path.name for path in sets])}." if sets else " Check the path."
        raise InputError(f"{source} has no model.safetensors, pytorch_model.bin or index of shards.{hint}")

    files: dict[Path, WeightsFile] = {}
    state_dicts: list[StateDict] = []
    # The set that loaders prefer comes first, and carries the manifest.
    for path in sorted(sets, key=_preference):
        files |= {shard: opened.get(shard) or open_weights(shard, resources, False) for shard in sets[path]}
        config_path = path.with_name("config.json")
        config = _read_json(config_path) if config_path.is_file() else {}
        place = path.relative_to(folder).as_posix()
        found = files[path].state_dicts if path in files else (_join(sets[path], files),)
        state_dicts += [
            replace(state_dict, place=f"{place}.{state_dict.place}".rstrip("."), config=config, path=path)
            for state_dict in found
        ]
    return Checkpoint(
        source,
        tuple(state_dicts),
        folder,
        tuple(files.values()),
        side_files=tuple(path for path in paths if path not in files and path not in left_out),
        left_out={path.relative_to(folder).as_posix(): reason for path, reason in left_out.items()},
        unread=tuple(path.relative_to(folder).as_posix() for path in unread),
        optimizer_files=optimizer_files,
    )


def _preference(path: Path) -> tuple[bool, int, int, Path]:
    rank = PREFERRED.index(path.name) if path.name in PREFERRED else len(PREFERRED)
    return not holds_weights(path.name), len(path.parts), rank, path


def _may_hold_weights(path: Path) -> bool:
    """By its name or, whatever that is, by its first bytes."""
    is_runtime_pair = path.suffix == ".bin" and any(path.with_suffix(end).exists() for end in (".xml", ".param"))
    if holds_weights(path.name) or is_runtime_pair:
        return True
    is_suspect = path.suffix in (".pt", ".pth", ".ckpt")
    with reading(path), path.open("rb") as file:
        head = file.read(1 << 16 if is_suspect else 256)
    if is_suspect and not format_of(head):  # a plain pickle names the library of its arrays
        return not head.startswith(b"\x80") or b"torch" in head or b"numpy" in head
    return is_suspect or bool(format_of(head) and (format_of(head) != "zip" or re.search(rb"/data(\.pkl|/\d)", head)))


def is_data(state_dict: StateDict) -> bool:
    """Whether these tensors in a folder, such as saved logits, belong to no layer."""
    is_side_file = state_dict.path is not None and not holds_weights(state_dict.path.name)
    return is_side_file and not any("." in key or key.endswith("weight") for key in state_dict.tensors)


def is_torchscript(path: Path) -> bool:
    """Frozen TorchScript has its weights as constants of its code."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def _optimizer_files(files: dict[Path, WeightsFile]) -> dict[Path, tuple[OptimizerState, ...]]:
    """The files that hold optimizer state and no network."""
    suspects = {path for path in files if names_optimizer(path.name.partition(".")[0])}
    networks = [found for path, file in files.items() if path not in suspects for found in file.state_dicts][:16]

    def is_network(state_dict: StateDict) -> bool:
        keys = state_dict.tensors.keys() - flat_moments(state_dict.tensors)
        has_weights = any(key.endswith("weight") and not any(map(names_optimizer, key.split("."))) for key in keys)
        return has_weights and not mirrored(state_dict, networks)

    found: dict[Path, tuple[OptimizerState, ...]] = {}
    for path, file in files.items():
        if path in suspects and file.state_dicts and not any(map(is_network, file.state_dicts)):
            shapes = {tensor.shape for own in file.state_dicts for tensor in own.tensors.values() if tensor.shape}
            found[path] = (OptimizerState(path.name, Counter(shapes), None),)
        elif file.optimizers and not file.state_dicts:
            found[path] = tuple(replace(own, place=f"{path.name}.{own.place}") for own in file.optimizers)
    return found


def _list_files(folder: Path) -> tuple[list[Path], dict[Path, str]]:
    paths: list[Path] = []
    left_out: dict[Path, str] = {}

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. Check its owner and mode.") from error

    for parent, folders, names in os.walk(folder, onerror=refuse):
        for path in (Path(parent, name) for name in sorted(folders)):
            if path.name.startswith("."):  # a tool's own, such as .git with its second copy of the weights
                left_out[path] = "a hidden folder"
            elif _FOREIGN_FOLDER.fullmatch(path.name) or path.is_symlink():
                left_out[path] = FOREIGN if _FOREIGN_FOLDER.fullmatch(path.name) else "a link to a folder"
        folders[:] = [name for name in sorted(folders) if Path(parent, name) not in left_out]
        for path in (Path(parent, name) for name in sorted(names)):
            if path.name.startswith("._"):
                left_out[path] = "macOS's record of another file"
            elif is_foreign(path.name):
                left_out[path] = FOREIGN
            elif path.is_file() or holds_weights(path.name):
                paths.append(path)
            else:
                left_out[path] = "not a regular file"
        if len(paths) + len(left_out) > _MAX_FILES:
            raise InputError(f"{folder} holds more than {_MAX_FILES:,} files. Name the model's own folder.")
    return paths, left_out


def _read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        if not path.is_file() or path.stat().st_size > _MAX_JSON_BYTES:
            raise InputError(f"it is not a file of at most {_MAX_JSON_BYTES >> 20} MB. Download it again")
        try:
            document = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise DamagedError("it is not valid JSON") from error
        if not isinstance(document, dict):
            raise DamagedError("it is not a JSON object")
        return document


def _shards(index: Path) -> dict[Path, list[str]]:
    """Each shard's path, with the keys that the index promises in it."""
    weight_map = _read_json(index).get("weight_map")
    if not weight_map or type(weight_map) is not dict or any(type(n) is not str for n in weight_map.values()):
        raise InputError(f"{index} has no valid weight_map. Download the folder again.")
    keys: dict[str, list[str]] = {}
    for key, name in weight_map.items():
        keys.setdefault(name, []).append(key)
    for name in keys:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise InputError(f"{index} names the shard '{name}', outside its folder. Correct the index.")
        if not os.path.isfile(index.parent / name):  # noqa: PTH113 (Path.is_file raises on a long name)
            raise InputError(f"The shard {index.parent / name} is missing. Download the whole folder again.")
    return {index.parent / name: keys[name] for name in sorted(keys)}


def _join(shards: dict[Path, list[str]], files: dict[Path, WeightsFile]) -> StateDict:
    tensors: dict[str, Tensor] = {}
    others: dict[str, str] = {}
    extra: dict[str, Extra] = {}
    for path, promised in shards.items():
        shard = next(iter(files[path].state_dicts), StateDict("", {}))
        if missing := [
            key for key in promised if not any(key in own for own in (shard.tensors, shard.others, shard.extra))
        ]:
            raise InputError(f"{path} lacks {some_of(missing)}, which its index lists. Download it again.")
        if repeated := [key for key in shard.tensors if key in tensors]:
            raise InputError(f"{path} repeats {some_of(repeated)} of another shard. Save the model again.")
        tensors.update(shard.tensors)
        others.update(shard.others)
        extra.update(shard.extra)
    return StateDict("", tensors, others, extra=extra)
