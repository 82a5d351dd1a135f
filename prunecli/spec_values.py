"""Reading and checking single settings."""

import re
from collections.abc import Callable
from math import inf, prod
from typing import Any

from prunecli.errors import InputError, suggestion
from prunecli.pattern import require_structured
from prunecli.usercode import is_code_reference


class SettingError(InputError):
    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key} {problem}")
        self.key = key


def shapes_of(value: Any) -> list[tuple[int, ...]]:
    """One shape or several, each as `1,3,224,224` or as a list."""
    if value is None:
        return []
    is_several = isinstance(value, list | tuple) and all(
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


def _entries(value: Any, separators: str) -> list[Any]:
    items = value if isinstance(value, list | tuple) else re.findall(f"[^][()'\"{separators}]+", str(value))
    return [int(item) if isinstance(item, str) and re.fullmatch("[0-9]{1,12}", item) else item for item in items]


def as_share(choice: object) -> float | None:
    """A per-layer pattern may be a bare number: that density, unstructured."""
    try:
        return float(choice) if isinstance(choice, str | float | int) else None
    except ValueError:
        return None


def require_share(key: str, value: float | None) -> None:
    if value is not None and not 0 < value <= 1:
        raise SettingError(key, f"is {value:g}. It is the share kept: above 0 and at most 1, such as 0.3.")


def require_range(settings: object, lowest: float, *keys: str, below: float = inf) -> None:
    for key in keys:
        if (value := getattr(settings, key)) is not None and not lowest <= value < below:
            limit = "or more" if below == inf else f"up to, but not including, {below}"
            raise SettingError(key, f"is {value}. Use {lowest} {limit}.")


def require_code(key: str, value: object) -> None:
    if isinstance(value, str) and not is_code_reference(value):
        raise SettingError(key, f"is '{value}'. Name a function, as in file.py:function.")


def require_choice(key: str, value: object, choices: tuple[str, ...]) -> None:
    if value is not None and value not in choices:
        hint = suggestion(str(value), choices)
        raise SettingError(key, f"is '{value}'. Use {', '.join(choices[:-1])} or {choices[-1]}.{hint}")


def require_pattern(key: str, choice: str | float | Callable[..., Any]) -> None:
    if isinstance(choice, str) and choice.strip().lower() != "unstructured" and not is_code_reference(choice):
        try:
            require_structured(choice, ", unstructured, or file.py:function")
        except InputError as error:
            raise SettingError(key, f"is wrong: {error}") from None
