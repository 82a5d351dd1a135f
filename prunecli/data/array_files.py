"""Opening `.npz`, `.npy`, `.safetensors` and `.pt` files, and telling the inputs in them from the labels."""

import inspect
import pickle
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from prunecli.data.columns import named, plain_name
from prunecli.data.padding import LABEL_KEYS
from prunecli.data.request import Request
from prunecli.errors import InputError, raise_if_exhausted, some_of

SUFFIXES = (".npz", ".npy", ".safetensors", ".pt", ".pth")
_INPUTS = "x inputs input images image imgs data features samples signals inputids pixelvalues".split()
_LABELS = "y labels label targets target masks mask".split()
_SPLITS = {"train": ("train",), "val": ("val", "valid", "validation", "dev", "test"), "calibration": ("train",)}
Array = torch.Tensor | Sequence[torch.Tensor]  # a row for each sample, or samples of different lengths


class Arrays(NamedTuple):
    inputs: Mapping[str, Array]  # by the parameter of the model's forward; a lone one goes by position
    labels: Array | None
    notes: list[str]


def parameters_of(module: Any) -> tuple[list[str], list[str]]:
    """The names that its forward takes, and those of them that it needs."""
    is_script = isinstance(module, torch.jit.ScriptModule)
    known = [] if is_script else list(inspect.signature(module.forward).parameters.values())
    own = [p for p in known if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    own = [
        p for p in own if p.default is p.empty or p.name not in (*LABEL_KEYS, "targets")
    ]  # it computes a loss from those
    return [p.name for p in own], [p.name for p in own if p.default is p.empty]


def load_arrays(request: Request) -> Arrays:
    path, (taken, needed) = request.path, parameters_of(request.model.module)
    with _reading(path):
        stored, notes = _open(request, max(len(needed), 1))
        given = {role: named(path, stored, name) for role, name in request.columns.items() if role in ("x", *taken)}
        if "label" in request.columns and request.wants_labels:
            given["label"] = named(path, stored, request.columns["label"])
        keys = _keys_by_name(request, [key for key in stored if key not in given.values()])
        first = request.model.info.input_name or next(iter(taken), "x")
        positions = needed if len(needed) > 1 else [first]
        inputs = {name: key for name in taken if (key := given.get(name) or keys.get(plain_name(name)))}
        inputs |= {first: given["x"]} if "x" in given else {}
        for numbered in ([f"{stem}{start + at}" for at in range(len(positions))] for stem, start in _NUMBERED):
            if all(name in keys for name in numbered):
                inputs = dict(zip(positions, map(keys.__getitem__, numbered), strict=True)) | inputs
        label = given.get("label") or _first(keys, [*_LABELS, f"arr{len(positions)}"], inputs.values())
        rest = [key for key in dict.fromkeys(keys.values()) if key != label and key not in inputs.values()]
        if main := _first(keys, _INPUTS, inputs.values()) or (rest[0] if len(rest) == 1 == len(stored) else None):
            inputs = {first: main} | inputs
        if missing := [name for name in positions if name not in inputs]:
            wanted = "x" if len(positions) == 1 else missing[0]
            raise InputError(
                f"{path} has {some_of(list(stored)) or 'nothing'} but no `{wanted}`. "
                f"Name the inputs {wanted} and the labels y, or add --columns {wanted}=NAME,label=NAME."
            )
        read = [*inputs.values(), *filter(None, [label])]
        if unused := [key for key in stored if key not in read]:
            notes.append(f"Only {some_of(read)} of {path.name} were read, not {some_of(unused)}.")
        arrays = {name: _as_array(stored[key]()) for name, key in inputs.items()}
        return Arrays(arrays, _as_array(stored[label]()) if label else None, notes)


_NUMBERED = (("arr", 0), ("x", 0), ("x", 1))


def _first(keys: Mapping[str, str], names: Sequence[str], taken: Any) -> str | None:
    return next((keys[name] for name in names if name in keys and keys[name] not in taken), None)


def _keys_by_name(request: Request, keys: Sequence[str]) -> dict[str, str]:
    """By their plain names, less the part of the data set: for training, `X_train` and `train_x` are `x`."""
    parts: dict[str, dict[str, str]] = {}
    for key in keys:
        words = re.split(r"[\W_]+", key.casefold())
        split = next((word for word in words if word in ("train", *_SPLITS["val"]) and len(words) > 1), "")
        parts.setdefault(split, {})[plain_name("".join(word for word in words if word != split))] = key
    shared = parts.pop("", {})
    return (
        next((parts[split] for split in _SPLITS[request.role] if split in parts), next(iter(parts.values()), {}))
        | shared
    )


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} holds more than tensors. Save the tensors alone, as torch.save((x, y), ...)."
        ) from error
    except (
        ValueError,
        TypeError,
        EOFError,
        OSError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
        SafetensorError,
    ) as error:
        raise_if_exhausted(error)
        raise InputError(f"Cannot read {path} as arrays of numbers ({str(error)[:200]}). Save it again.") from error


def _open(request: Request, input_count: int) -> tuple[Mapping[str, Callable[[], Any]], list[str]]:
    """By key, a function that reads that array."""
    path, suffix, notes = request.path, request.path.suffix.lower(), []
    found: Any
    if suffix == ".npz":
        found = request.resources.enter_context(np.load(path, allow_pickle=False))
    elif suffix == ".npy":
        found = {"x": np.load(path, mmap_mode="c", allow_pickle=False)}
        if request.wants_labels and (beside := _labels_beside(path)):
            found["y"] = np.load(beside, allow_pickle=False)
            notes.append(f"The labels of {path.name} are those in {beside.name}.")
    else:
        found = load_file(path) if suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    if not isinstance(found, Mapping):
        found = _by_position(found, input_count)
    return {str(key): lambda key=key: found[key] for key in found}, notes


def _labels_beside(path: Path) -> Path | None:
    """`y_train.npy` for `X_train.npy`, and `val_labels.npy` for `val_images.npy`."""
    word = rf"(?<![a-z])({'|'.join(_INPUTS)})(?![a-z])"
    names = {re.sub(word, label, path.stem.casefold(), count=1) for label in _LABELS} - {path.stem.casefold()}
    beside = [own for own in path.parent.iterdir() if own.stem.casefold() in names and own.suffix.lower() == ".npy"]
    return beside[0] if len(beside) == 1 else None


def _by_position(found: Any, input_count: int) -> Mapping[str, Any]:
    """A tensor, `(x, y)`, a list of samples, or a list of `(x, y)` pairs or of dicts."""
    if not isinstance(found, list | tuple) or not found:
        return {"arr_0": found}
    if isinstance(found[0], Mapping):
        return {key: [sample[key] for sample in found] for key in found[0]}
    if len(found) <= input_count + 1 and len(set(map(len, found))) == 1:
        parts = found
    else:
        parts = list(zip(*found, strict=True)) if isinstance(found[0], tuple | list) else [found]
    return {f"arr_{index}": part for index, part in enumerate(parts)}


def _as_array(value: Any) -> Array:
    if (
        isinstance(value, np.ndarray) and value.dtype.kind == "u" and value.itemsize > 1
    ):  # torch cannot compute on these
        value = value.astype(np.int64)
    if not isinstance(value, list | tuple):
        return torch.as_tensor(value).detach()
    samples = [torch.as_tensor(sample).detach() for sample in value]
    return torch.stack(samples) if len({sample.shape for sample in samples}) == 1 else samples
