"""`.npz` and `.safetensors` files with `x` and optionally `y`."""

import zipfile
import zlib
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from prunecli.data.source import Data, Indices, batch_size_for
from prunecli.errors import InputError, some_of
from prunecli.models.inputs import takes_tokens
from prunecli.models.model import Model


def read_arrays(path: Path, model: Model) -> Data:
    arrays = _load(path)
    x, y = arrays["x"], arrays.get("y")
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
    is_tokens = not x.is_floating_point() and takes_tokens(model.module)
    is_bytes = x.dtype == torch.uint8 and not is_tokens
    y = y if y is None or y.is_floating_point() else y.long()

    def fetch(indices: Indices, seed: int | None) -> tuple[torch.Tensor, torch.Tensor | None]:
        rows = torch.from_numpy(np.ascontiguousarray(indices))
        batch = x[rows].long() if is_tokens else x[rows].float()
        return batch.div_(255) if is_bytes else batch, None if y is None else y[rows]

    notes = [f"The bytes in {path.name} were scaled to between 0 and 1."] * is_bytes
    batch_size = 16 if is_tokens else batch_size_for(x[0].numel())
    return Data(str(path), len(x), fetch, batch_size=batch_size, targets=y, notes=notes)


def _load(path: Path) -> dict[str, torch.Tensor]:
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
    return {name: arrays[name] for name in ("x", "y") if name in arrays}
