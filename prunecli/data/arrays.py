"""`.npz` and `.safetensors` files with `x` and optionally `y`."""

import inspect
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from prunecli.config.schema import DataSpec
from prunecli.data.preprocessing import preprocessing_for
from prunecli.data.source import Data, Indices, batch_size_for, checksum_of
from prunecli.errors import InputError, some_of
from prunecli.models.info import trained_statistics
from prunecli.models.model import Model


def read_arrays(path: Path, model: Model, settings: DataSpec) -> Data:
    arrays, unused = _load(path)
    x, y = arrays["x"], arrays.get("y")
    if inputs := [
        name
        for name in list(inspect.signature(model.module.forward).parameters)[1:]
        if name in unused and name != "labels"
    ]:
        raise InputError(
            f"{path} has {some_of(inputs)}, which the model takes, but only `x` can be read from such a file. "
            "Give a Dataset of dicts as file.py:function."
        )
    if not x.ndim or not len(x):
        raise InputError(f"{path} has no samples. Save `x` with one row for each.")
    if y is not None and y.shape[:1] != x.shape[:1]:
        raise InputError(f"{path} has x of shape {list(x.shape)} but y of {list(y.shape)}. Give each sample a y.")
    for name, array in arrays.items():
        if array.is_floating_point() and array.numel() and not torch.stack(array.aminmax()).isfinite().all():
            row = int((~array.isfinite()).reshape(len(array), -1).any(1).nonzero()[0])
            raise InputError(f"{path} has NaN or infinity in {name}, first in sample {row}. Clean the data.")

    expected = model.shapes[0][1:] if model.shapes else x.shape[1:]
    if [n for n in expected if n != 1] == [n for n in x.shape[1:] if n != 1]:
        x = x.reshape(len(x), *expected)  # a single channel is often left out
    is_tokens = not x.is_floating_point() and model.info.takes_tokens
    convert, guess = (torch.Tensor.long, None) if is_tokens else _conversion(path, x, model, settings)
    y = y if y is None or y.is_floating_point() else y.long()

    def fetch(indices: Indices, seed: int | None) -> tuple[torch.Tensor, torch.Tensor | None]:
        rows = torch.from_numpy(np.ascontiguousarray(indices))
        return convert(x[rows]), None if y is None else y[rows]

    notes = [f"The bytes in {path.name} were {guess}; --divide-by changes that."] * bool(guess)
    notes += [f"Only x and y of {path.name} were read, not {some_of(unused)}."] * bool(unused)
    return Data(
        str(path),
        len(x),
        fetch,
        batch_size=16 if is_tokens else batch_size_for(x[0].numel()),
        targets=y,
        guesses_scale=bool(guess),
        checksum=partial(checksum_of, arrays),
        notes=notes,
    )


def _conversion(
    path: Path, x: torch.Tensor, model: Model, settings: DataSpec
) -> tuple[Callable[[torch.Tensor], torch.Tensor], str | None]:
    """From rows of `x` to the model's input, and what that does if it is only a guess."""
    is_bytes = x.dtype == torch.uint8 and (settings.divide_by is not None or x.max() > 1)
    if is_bytes and x.ndim == 4 and x.shape[1] in (1, 3):
        steps = preprocessing_for(replace(model, shapes=[tuple(x.shape)]), settings)
        guess = None if steps.is_recorded else "scaled to between 0 and 1"
        return lambda rows: steps.normalise(rows.permute(0, 2, 3, 1).numpy()), guess
    if settings.divide_by is not None or not is_bytes:
        return lambda rows: rows.float().div_(settings.divide_by or 1), None
    if not trained_statistics(model.module, model.copies[0].keys):  # which would show a wrong scale
        raise InputError(
            f"{path} holds bytes that are not images, so their scale is unknown. "
            "Add --divide-by 1 if the model takes them as they are, or --divide-by 255."
        )
    return torch.Tensor.float, "taken as they are"


def _load(path: Path) -> tuple[dict[str, torch.Tensor], list[str]]:
    """`x` and `y`, and the names of the rest."""
    try:
        if path.suffix == ".npz":
            with np.load(path, allow_pickle=False) as archive:
                names = list(archive)
                arrays = {name: torch.from_numpy(archive[name]) for name in ("x", "y") if name in names}
        else:
            names = list(arrays := load_file(path))
    except (ValueError, TypeError, EOFError, OSError, zipfile.BadZipFile, zlib.error, SafetensorError) as error:
        raise InputError(f"Cannot read {path} as arrays of numbers ({error}). Save it again.") from error
    if "x" not in names:
        raise InputError(f"{path} has {some_of(names) or 'nothing'} but no `x`. Name the inputs x and the labels y.")
    return {name: arrays[name] for name in ("x", "y") if name in arrays}, [n for n in names if n not in ("x", "y")]
