"""Hugging Face and timm folders: which files hold weights, and what travels with them."""

import json
import os
import re
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from prunecli.checkpoint.formats import open_weights, reading
from prunecli.checkpoint.state_dicts import is_training_state
from prunecli.checkpoint.table import Checkpoint, StateDict, WeightsFile
from prunecli.checkpoint.tensor import Tensor
from prunecli.errors import DamagedError, InputError, some_of

# Dense copies of the weights for other frameworks, which would contradict the pruned ones.
FOREIGN_SUFFIXES = (".h5", ".msgpack", ".ot", ".onnx", ".onnx_data", ".gguf", ".tflite", ".mlmodel", ".nemo")
FOREIGN_FOLDERS = ("onnx", "openvino", "coreml")
_TORCH_WEIGHTS = re.compile(r"(\w*_)?(model|consolidated)([.-][\w.-]+)?\.(bin|pt|pth|ckpt)")
_INDEX = re.compile(r".+\.(safetensors|bin)\.index(\.\w+)?\.json")
_SHARD = re.compile(r".+-\d+-of-\d+(\.\w+)+")
_MAX_JSON_BYTES = 32 << 20
_MAX_FILES = 20_000


def holds_weights(name: str) -> bool:
    is_named_so = name.endswith(".safetensors") or _TORCH_WEIGHTS.fullmatch(name) or _INDEX.fullmatch(name)
    return bool(is_named_so) and not is_training_state(name.partition(".")[0])


def is_index(path: Path) -> bool:
    return _INDEX.fullmatch(path.name) is not None


def read_folder(source: str, folder: Path, resources: ExitStack) -> Checkpoint:
    """Every set of weights in it is a state dict, so that no loader finds a dense copy in the output."""
    paths, left_out = _list_files(folder)
    sets = {path: _shards(path) for path in paths if is_index(path)}
    indexed = {shard for shards in sets.values() for shard in shards}
    for path in paths:
        if holds_weights(path.name) and path not in indexed and path not in sets:
            if _SHARD.fullmatch(path.name):
                raise InputError(f"No index file lists the shard {path}. Download the whole folder again.")
            sets[path] = {path: []}
    if not sets:
        loose = [path.name for path in paths if path.suffix in (".pt", ".pth", ".ckpt", ".bin")]
        hint = f" Name one of its files: {some_of(loose)}." if loose else " Check the path."
        raise InputError(f"{source} has no model.safetensors, pytorch_model.bin or index of shards.{hint}")

    files: dict[Path, WeightsFile] = {}
    state_dicts: list[StateDict] = []
    # The set that loaders prefer comes first, and carries the manifest.
    for path in sorted(sets, key=lambda path: (len(path.parts), not path.name.startswith("model.saf"), path)):
        for shard in sets[path]:
            files[shard] = files.get(shard) or open_weights(shard, resources)
        config_path = path.with_name("config.json")
        config = _read_json(config_path) if config_path.is_file() else {}
        place = path.relative_to(folder).as_posix()
        found = files[path].state_dicts if path in files else (_join(sets[path], files),)
        state_dicts += [
            replace(state_dict, place=f"{place}.{state_dict.place}".rstrip("."), config=config) for state_dict in found
        ]
    return Checkpoint(
        source,
        tuple(state_dicts),
        folder,
        tuple(files.values()),
        side_files=tuple(path for path in paths if path not in files),
        left_out=tuple(left_out),
    )


def _list_files(folder: Path) -> tuple[list[Path], list[Path]]:
    paths: list[Path] = []
    left_out: list[Path] = []
    for parent, folders, names in os.walk(folder):
        # Hidden folders are a tool's own, such as .git with its second copy of the weights.
        visible = [Path(parent, name) for name in sorted(folders) if not name.startswith(".")]
        left_out += [path for path in visible if path.is_symlink() or path.name in FOREIGN_FOLDERS]
        folders[:] = [path.name for path in visible if path.name not in FOREIGN_FOLDERS]
        for path in (Path(parent, name) for name in sorted(names) if not name.startswith("._")):
            is_foreign = path.name.removesuffix(".index.json").endswith(FOREIGN_SUFFIXES)
            (paths if holds_weights(path.name) or (path.is_file() and not is_foreign) else left_out).append(path)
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
    for path, promised in shards.items():
        shard = next(iter(files[path].state_dicts), StateDict("", {}))
        if missing := [key for key in promised if key not in shard.tensors and key not in shard.others]:
            raise InputError(f"{path} lacks {some_of(missing)}, which its index lists. Download it again.")
        if repeated := [key for key in shard.tensors if key in tensors]:
            raise InputError(f"{path} repeats {some_of(repeated)} of another shard. Save the model again.")
        tensors.update(shard.tensors)
        others.update(shard.others)
    return StateDict("", tensors, others)
