"""Reading and checking single settings."""

import os
import re
from collections.abc import Callable, Mapping
from math import inf, prod
from typing import Any

from prunecli.errors import InputError, suggestion
from prunecli.pattern import require_nm
from prunecli.usercode import is_code_reference

PathLike = str | os.PathLike[str]
Validator = Callable[[str, Any], None]  # takes a setting's key and its value
# Marks: a path or code is relative to its spec file, a list may be one value, and no file gives what is derived.
PATH, CODE, LIST, DERIVED = "path", "code", "list", "derived"
SYNTHETIC = "synthetic"  # in place of calibration data


class SettingError(InputError):
    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key} {problem}")
        self.key = key


def shapes_of(value: Any) -> list[tuple[int, ...]]:
    """One shape or several, each as `1,3,224,224` or as a list."""
    if value is None:
        return []
    is_several = isinstance(value, list | tuple) and any(
        isinstance(item, list | tuple) or re.search(r"\d\D+\d", str(item)) for item in value
    )
    shapes = []
    for shape in value if is_several else [value]:
        sizes = _entries(shape, separators=",x ")
        if not sizes or not all(type(size) is int and size > 0 for size in sizes) or prod(sizes) > 1 << 31:
            raise SettingError("input_shape", f"is {shape!r:.60}. Give the sizes with the batch, as in 1,3,224,224.")
        shapes.append(tuple(sizes))
    return shapes


def cfg_list(value: Any) -> list[int | str]:
    entries = _entries(value, separators=", ")
    if not entries or not all(entry in ("A", "M") or (type(entry) is int and entry > 0) for entry in entries):
        raise SettingError("cfg", f"is {value!r:.60}. Give widths, with A or M for pools, as in 4,A,11,A.")
    return entries


def cut_kinds(value: Any) -> list[str]:
    kinds, known = _entries(value, separators=", "), ("channels", "heads", "experts", "blocks", "hidden")
    for kind in (kind for kind in kinds or [""] if kind not in known):
        raise SettingError("cut", f"has {kind!r:.40}.{suggestion(str(kind), known)} Choose from {','.join(known)}.")
    return kinds


def name_list(value: Any) -> list[str]:
    """`a,b`, or a list."""
    return [str(name).strip() for name in (value.split(",") if isinstance(value, str) else value or ())]


def names(key: str, value: Any) -> None:
    given = name_list(value) if isinstance(value, str | list | tuple) else [""]
    if not all(given) or len(set(given)) < len(given):
        raise SettingError(key, f"is {value!r:.60}. Give each tensor a name of its own, as in image,mask.")


def column_map(value: Any) -> dict[str, str]:
    """`text=sentence,label=y`, or a mapping."""
    pairs = (
        value.items()
        if isinstance(value, Mapping)
        else (p.partition("=")[::2] for p in str(value or "").split(",") if p)
    )
    columns = {str(role).strip(): str(name).strip() for role, name in pairs}
    if not all((*columns, *columns.values())):
        raise SettingError("columns", f"is {value!r:.60}. Give each role its column, as in text=sentence,label=y.")
    return columns


def columns(key: str, value: Any) -> None:
    column_map(value)


def cut(key: str, value: Any) -> None:
    cut_kinds(value)


def _entries(value: Any, separators: str) -> list[Any]:
    items = value if isinstance(value, list | tuple) else re.findall(f"[^][()'\"{separators}]+", str(value))
    return [int(item) if isinstance(item, str) and re.fullmatch("[0-9]{1,12}", item) else item for item in items]


def as_share(choice: object) -> float | None:
    """A per-layer pattern may be a bare number: that density, unstructured."""
    try:
        return float(choice) if isinstance(choice, str | float | int) else None
    except ValueError:
        return None


def share(key: str, value: float) -> None:
    if not 0 < value <= 1:
        raise SettingError(key, f"is {value:g}. It is the share kept: above 0 and at most 1, such as 0.3.")


def at_least(lowest: float, below: float = inf) -> Validator:
    def validate(key: str, value: float) -> None:
        if not lowest <= value < below:
            limit = "or more" if below == inf else f"up to, but not including, {below}"
            raise SettingError(key, f"is {value}. Use {lowest} {limit}.")

    return validate


def one_of(*choices: str) -> Validator:
    """A last choice such as `file.py:function` stands for any code."""

    def validate(key: str, value: Any) -> None:
        is_code = is_code_reference(choices[-1]) and (callable(value) or is_code_reference(str(value)))
        if value not in choices and not is_code:
            hint = suggestion(str(value), choices)
            raise SettingError(key, f"is '{value}'. Use {', '.join(choices[:-1])} or {choices[-1]}.{hint}")

    return validate


def code(key: str, value: object) -> None:
    if isinstance(value, str) and not is_code_reference(value):
        raise SettingError(key, f"is '{value}'. Name a function, as in file.py:function.")


def seed(key: str, value: int) -> None:
    if not 0 <= value < 1 << 63:
        raise SettingError(key, f"is {value}. Use a whole number from 0 up.")


def strength(key: str, value: float | str) -> None:
    number = as_share(value)
    if value != "auto" and not (number is not None and 0 <= number < inf):
        raise SettingError(key, f"is '{value}'. Give a strength such as 1e-4, or auto.")


def divisors(key: str, value: tuple[float, ...]) -> None:
    if 0 in value:
        raise SettingError(key, "has a 0. Images are divided by it.")


def check(key: str, value: str, other_choices: str = "; --max-density checks unstructured sparsity") -> None:
    try:
        require_nm(value, other_choices)
    except InputError as error:
        raise SettingError(key, f"is wrong: {error}") from None


def pattern(key: str, value: object) -> None:
    if isinstance(value, str) and value.strip().lower() != "unstructured" and not is_code_reference(value):
        check(key, value, ", unstructured, or file.py:function")


def layer_patterns(key: str, value: Mapping[str, Any]) -> None:
    for choice in value.values():
        density = as_share(choice)
        pattern(key, choice) if density is None else share(key, density)


def layer_shares(key: str, value: Mapping[str, float]) -> None:
    for own in value.values():
        share(key, own)


def shapes(key: str, value: Any) -> None:
    shapes_of(value)


def cfg(key: str, value: Any) -> None:
    cfg_list(value)
