"""A table of numbers: each row is one sample's signal or features, with its label beside them."""

from dataclasses import replace
from fnmatch import fnmatchcase
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from prunecli.data.arrays import from_arrays
from prunecli.data.columns import find_roles, is_row_number
from prunecli.data.labels import label_reader
from prunecli.data.request import Request
from prunecli.data.source import Data
from prunecli.data.tables import SUFFIXES, Chunk, as_number, place_in, read_chunks
from prunecli.errors import InputError, some_of


def read_signals(request: Request) -> Data:
    path, model, given = request.path, request.model, request.columns
    blocks, cells, unused = [], list[tuple[Any, int, bool]](), dict[str, None]()
    order = _fitted_order(request)
    for chunk in (chunk for chunk in read_chunks(path) if chunk.places):
        label = find_roles(path, chunk.columns, ["label"], given).get("label")
        rest = [name for name in chunk.columns if name != label]
        inputs = [name for name in rest if fnmatchcase(name.casefold(), given.get("x", "*").casefold())]
        inputs = [name for name in inputs if not is_row_number(name)]
        if not inputs:
            raise InputError(f"{path} has no inputs among {some_of(list(chunk.columns))}. Check --columns x=GLOB.")
        inputs = sorted(inputs, key=order.__getitem__) if order.keys() >= set(inputs) else inputs
        unused |= dict.fromkeys(name for name in set(rest).difference(inputs) if name.strip())
        blocks.append(np.concatenate([_numbers(request, chunk, name) for name in inputs], 1))
        if label and request.wants_labels:
            cells += [
                (*pair, chunk.has_decimal_commas) for pair in zip(chunk.columns[label], chunk.places, strict=True)
            ]
    if len({block.shape[1] for block in blocks}) != 1:
        raise InputError(f"{path} holds no rows, or rows of different lengths. Give a table of numbers.")
    x = torch.from_numpy(np.concatenate(blocks))
    shape = model.shapes[0][1:] if model.shapes else x.shape[1:]
    if prod(shape) != x.shape[1]:
        raise InputError(
            f"{path} has {x.shape[1]} inputs a row, and the model takes {prod(shape)}. Name the label's column, as in "
            f"--columns label={inputs[-1]}, or the inputs, as in --columns 'x=f*'."
        )
    # As with class folders, names that nothing explains count in their sorted order.
    words = sorted(
        {cell.strip() for cell, _, commas in cells if isinstance(cell, str) and as_number(cell, commas) is None}
    )
    is_guessed = bool(words and not (model.labels or request.settings.classes))
    reader = label_reader(request, {word: label for label, word in enumerate(words)})
    if is_guessed and any(as_number(cell, commas) is not None for cell, _, commas in cells):
        reader = label_reader(request)  # a word among numbers is a slip
    y = reader.tensor([reader.row(*cell) for cell in cells]) if cells else None
    data = from_arrays(request, {"x": x.reshape(len(x), *shape)}, y)
    notes = [f"These columns of {path.name} were not read: {some_of(sorted(unused))}."] * bool(unused)
    return replace(data, classes=list(reader.names) * bool(words), guesses_classes=is_guessed, notes=notes + data.notes)


def _fitted_order(request: Request) -> dict[str, int]:
    """A model knows its inputs by position alone, so the validation table's columns follow the training table's."""
    other = request.settings.train or request.settings.calibration
    path = Path(other).expanduser() if request.role == "val" and isinstance(other, str | Path) else Path()
    chunk = next(read_chunks(path), None) if path.is_file() and path.suffix.lower() in SUFFIXES else None
    return {name: index for index, name in enumerate(chunk.columns if chunk else ())}


def _numbers(request: Request, chunk: Chunk, name: str) -> NDArray[np.float32]:
    """[rows, values]: a cell of Parquet or JSON may hold a whole list."""
    cells = chunk.columns[name]
    try:
        values = np.array(cells, np.float32)
    except (ValueError, TypeError):
        values = np.array([as_number(cell, chunk.has_decimal_commas) for cell in cells], np.float32)
    values = values.reshape(len(cells), -1)
    for row in np.flatnonzero(~np.isfinite(values).all(1))[:1]:
        found = "empty" if cells[row] is None else f"{cells[row]!r:.40}"
        raise InputError(
            f"{place_in(request.path, chunk.places[row])}: `{name}` is {found}, not a plain number. "
            "Correct it, or say which columns to read, as in --columns 'x=f*,label=kind'."
        )
    return values
