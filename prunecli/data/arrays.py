"""Arrays in memory as a model's inputs: their checks, layout and scale."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from prunecli.checkpoint.tensor import Shape
from prunecli.data.array_files import Array, load_arrays
from prunecli.data.padding import IGNORED, padded
from prunecli.data.preprocessing import preprocessing_for
from prunecli.data.request import Request
from prunecli.data.source import Data, Indices, batch_size_for, checksum_of
from prunecli.errors import InputError
from prunecli.models.info import first_layer, trained_statistics

Convert = Callable[[torch.Tensor], torch.Tensor]


def read_arrays(request: Request) -> Data:
    inputs, labels, notes = load_arrays(request)
    data = from_arrays(request, inputs, labels)
    return replace(data, notes=data.notes + notes)


def from_arrays(request: Request, inputs: Mapping[str, Array], y: Array | None) -> Data:
    path, model = request.path, request.model
    count = _checked_count(request, {**inputs, **({} if y is None else {"y": y})})
    arrays, converters, guesses = {}, dict[str, Convert](), []
    for index, (name, x) in enumerate(inputs.items()):
        is_main = not index or x[0].ndim == next(iter(inputs.values()))[0].ndim > 1  # as the second of two images is
        expected = model.shapes[index][1:] if index < len(model.shapes) and is_main else None
        arrays[name] = _laid_out(x, expected, first_layer(model.module)) if is_main and torch.is_tensor(x) else x
        if not x[0].is_floating_point() and (model.info.takes_tokens or not is_main):
            converters[name] = torch.Tensor.long if x[0].dtype != torch.bool else torch.Tensor.bool
        else:
            converters[name], guess = _conversion(request, arrays[name]) if is_main else (torch.Tensor.float, None)
            guesses += [guess] if guess else []
    first = next(iter(arrays.values()))
    is_tokens = converters[next(iter(arrays))] is torch.Tensor.long
    y = y.long() if torch.is_tensor(y) and not y.is_floating_point() else y

    def fetch(indices: Indices, seed: int | None) -> tuple[Any, torch.Tensor | None]:
        batch = {name: converters[name](_rows(x, indices)) for name, x in arrays.items()}
        if "input_ids" in batch and "attention_mask" not in batch and not torch.is_tensor(first):
            batch["attention_mask"] = padded([torch.ones_like(first[index]).long() for index in indices.tolist()])
        targets = None if y is None else _rows(y, indices, 0 if y[0].is_floating_point() else IGNORED)
        return batch if len(batch) > 1 else next(iter(batch.values())), targets

    return Data(
        str(path),
        count,
        fetch,
        batch_size=16 if is_tokens else batch_size_for(first[0].numel()),
        targets=y if torch.is_tensor(y) else None,
        guesses_scale=bool(guesses),
        checksum=partial(checksum_of, [*inputs.values(), y]),
        notes=[f"The bytes in {path.name} were {guess}; --divide-by changes that." for guess in guesses[:1]],
    )


def _rows(array: Array, indices: Indices, filler: int = 0) -> torch.Tensor:
    if torch.is_tensor(array):
        return array[torch.from_numpy(np.ascontiguousarray(indices))]
    return padded([array[index] for index in indices.tolist()], filler)


def _checked_count(request: Request, arrays: Mapping[str, Array]) -> int:
    path, counts = request.path, {n: len(a) if getattr(a, "ndim", 1) else 0 for n, a in arrays.items()}
    first, count = next(iter(counts.items()))
    if not count:
        raise InputError(f"{path} has no samples. Save `x` with one row for each.")
    for name, array in arrays.items():
        if counts[name] != count:
            raise InputError(
                f"{path} has {count} rows of {first} but {counts[name]} of {name}. Give each sample a {name}."
            )
        parts: Sequence[torch.Tensor] = [array] if torch.is_tensor(array) else array
        if any(p.is_floating_point() and p.numel() and not torch.stack(p.aminmax()).isfinite().all() for p in parts):
            row = next(index for index in range(count) if not array[index].isfinite().all())
            raise InputError(f"{path} has NaN or infinity in {name}, first in sample {row}. Clean the data.")
    return count


def _laid_out(x: torch.Tensor, expected: Shape | None, first: Any) -> torch.Tensor:
    """With the channels first, and an axis for them even if there is only one."""
    if expected is not None and [n for n in expected if n != 1] == [n for n in x.shape[1:] if n != 1]:
        return x.reshape(len(x), *expected)
    rank = len(expected) if expected else len(getattr(first, "kernel_size", ())) + 1
    channels = expected[0] if expected else getattr(first, "in_channels", None)
    if x.ndim == rank + 1 > 2 and x.shape[-1] == channels != x.shape[1]:
        return x.movedim(-1, 1)
    return x[:, None] if x.ndim == rank > 1 and channels == 1 else x


def _conversion(request: Request, x: Array) -> tuple[Convert, str | None]:
    """From rows of `x` to the model's input, and what that does if it is only a guess."""
    model, settings = request.model, request.settings
    is_bytes = torch.is_tensor(x) and x.dtype == torch.uint8 and (settings.divide_by is not None or x.max() > 1)
    if is_bytes and x[0].ndim == 3 and len(x[0]) in (1, 3):
        steps = preprocessing_for(replace(model, shapes=[(1, *x[0].shape)]), settings)
        guess = None if steps.is_recorded else "scaled to between 0 and 1"
        return lambda rows: steps.normalise(rows.permute(0, 2, 3, 1).numpy()), guess
    if settings.divide_by is not None or not is_bytes:
        return lambda rows: rows.float().contiguous().div_(settings.divide_by or 1), None
    if not trained_statistics(model.module, model.copies[0].keys):  # which would show a wrong scale
        raise InputError(
            f"{request.path} holds bytes that are not images, so their scale is unknown. "
            "Add --divide-by 1 if the model takes them as they are, or --divide-by 255."
        )
    return torch.Tensor.float, "taken as they are"
