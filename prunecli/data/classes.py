"""Which output of a model each class folder stands for."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from prunecli.config.schema import DataSpec
from prunecli.errors import InputError, suggestion
from prunecli.models.model import Model

_SPLIT = re.compile(r"(train(ing)?|val(id(ation)?)?|test(ing)?|dev|eval)([_-]?(set|images|\d+))?", re.IGNORECASE)


class Classes(NamedTuple):
    labels: dict[str, int]
    names: Sequence[str] = ()  # in output order, unless the model knows them already
    is_guessed: bool = False  # from the folders' names alone


def class_folders(folder: Path) -> list[str]:
    entries = (entry for entry in os.scandir(folder) if entry.is_dir())
    return sorted(entry.name for entry in entries if not entry.name.startswith((".", "__")))


def find_classes(folder: Path, folders: Sequence[str], model: Model, settings: DataSpec) -> Classes:
    lines = class_list(settings.classes) if settings.classes else []
    # A line may describe its class after the name, as in "n01440764 tench".
    known = {line.split()[0]: i for i, line in enumerate(lines)} | {line: i for i, line in enumerate(lines)}
    known = known or model.labels
    if all(name in known for name in folders):
        if repeated := [name for name in folders if lines.count(name) > 1]:
            raise InputError(f"--classes lists '{repeated[0]}' more than once. Give each class its own name.")
        return Classes(known, lines)
    splits = [name for name in folders if _SPLIT.fullmatch(name)]
    if len(splits) >= min(len(folders), 2):
        raise InputError(
            f"{folder} holds {' and '.join(splits)}, which are parts of a data set, not classes. "
            f"Name one of them, such as {folder / splits[0]}."
        )
    if lines:
        name = next(name for name in folders if name not in known)
        raise InputError(f"--classes does not list '{name}', a folder of {folder}.{suggestion(name, lines)}")
    # A validation set may lack some of the training set's classes.
    train = Path(settings.train).expanduser() if isinstance(settings.train, str | os.PathLike) else folder
    names = class_folders(train) if train.is_dir() else folders
    names = names if set(folders) <= set(names) else folders
    _require_one_order(folder, names)
    return Classes({name: label for label, name in enumerate(names)}, names, is_guessed=True)


def _require_one_order(folder: Path, names: Sequence[str]) -> None:
    """torchvision sorts the folders as text, and timm by the numbers in them."""
    by_number = sorted(names, key=lambda name: re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name))
    if by_number != list(names):
        first = next(index for index, name in enumerate(names) if name != by_number[index])
        raise InputError(
            f"The class folders of {folder} sort in two ways: output {first} is '{by_number[first]}' by number, and "
            f"'{names[first]}' as text. Add --classes with the names in output order, as a file or as "
            f"{','.join(by_number[:16])}{',...' * (len(names) > 16)}."
        )


def class_list(given: str | Sequence[str]) -> list[str]:
    if isinstance(given, str) and ("," not in given or os.path.isfile(given)):  # noqa: PTH113 (a list may be too long)
        try:
            given = Path(given).read_text(encoding="utf-8-sig").splitlines()
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"Cannot read --classes {given} ({error}). Give a UTF-8 file, a class a line.") from error
    return [name.strip() for name in (given.split(",") if isinstance(given, str) else given) if name.strip()]
