"""A table's labels as numbers: class numbers, the model's own names, or scores."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from prunecli.data.classes import class_list
from prunecli.data.request import Request
from prunecli.data.tables import as_number, place_in
from prunecli.errors import InputError, some_of


@dataclass(frozen=True)
class LabelReader:
    request: Request
    names: Mapping[str, int]
    folded: Mapping[str, int]  # those that stay distinct in one letter case

    def one(self, cell: Any, place: int, has_decimal_commas: bool = False) -> float:
        if (
            isinstance(cell, str)
            and (known := self.names.get(cell, self.folded.get(cell.strip().casefold()))) is not None
        ):
            return known
        if (number := as_number(cell, has_decimal_commas)) is not None:
            return number
        where = place_in(self.request.path, place)
        if cell is None:
            raise InputError(f"{where} has no label. Fill it in, or remove the row.")
        raise InputError(
            f"{where}: the label {cell!r:.40} is not a number"
            + f" or one of {some_of(list(self.names))}" * bool(self.names)
            + ". Correct it, give the names in output order with --classes, or name another column with --columns."
        )

    def row(self, cell: Any, place: int, has_decimal_commas: bool) -> float | list[float]:
        """A list holds a value for each output, or the names of the classes that apply."""
        if not isinstance(cell, list):
            return self.one(cell, place, has_decimal_commas)
        values = [self.one(item, place) for item in cell]
        if all(isinstance(item, str) for item in cell) and self.names:
            return [float(label in values) for label in range(max(self.names.values()) + 1)]
        return values

    def tensor(self, labels: list[Any], is_score: bool = False) -> torch.Tensor:
        try:
            values = torch.from_numpy(np.array(labels, np.float64))
        except ValueError:
            raise InputError(
                f"The labels of {self.request.path} differ in length. Give class names, or a 0 or 1 for each class."
            ) from None
        info, task = self.request.model.info, self.request.settings.task
        is_real = is_score or "regression" in (task, info.task) or values.ndim > 1 or (values != values.round()).any()
        return values.float() if is_real or (len(info.labels) == 1 and values.max() > 1) else values.long()


def label_reader(request: Request, guessed: Mapping[str, int] | None = None) -> LabelReader:
    lines = class_list(request.settings.classes) if request.settings.classes else []
    names = {line: label for label, line in enumerate(lines)} or request.model.labels or guessed or {}
    folded = {name.strip().casefold(): label for name, label in names.items()}
    return LabelReader(request, names, folded if len(folded) == len(names) else {})
