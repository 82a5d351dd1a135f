"""Sparsity patterns and their spellings."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from prunecli.errors import InputError
from prunecli.usercode import is_code_reference, load_code

MAX_GROUP = 256
MaskFunction = Callable[[Any], Any]


@dataclass(frozen=True)
class NM:
    """Keep `n` of each `m` along the input axis; the 2-D layouts hold along the output axis too."""

    n: int
    m: int
    layout: Literal["1d", "2d", "2d_best", "2d_greedy"] = "1d"

    @property
    def name(self) -> str:
        return f"m{self.m}n{self.n}_{self.layout}"

    @property
    def two_way(self) -> bool:
        return self.layout != "1d"


@dataclass(frozen=True)
class Unstructured:
    """Keep a share of the weights, wherever they lie. `pooled` layers share one threshold."""

    density: float
    pooled: bool = False
    name = "unstructured"


@dataclass(frozen=True)
class Custom:
    """The user's function from a weight tensor to its mask."""

    function: MaskFunction
    name = "custom"

    def __repr__(self) -> str:
        """The same in every process, and another once the function is edited: a resumed run compares it."""
        code = getattr(self.function, "__code__", None)
        constants = [value for value in getattr(code, "co_consts", ()) if isinstance(value, int | float | str)]
        name = getattr(self.function, "__qualname__", None) or repr(self.function)
        return f"Custom({name}, {getattr(code, 'co_code', b'').hex()}, {constants})"


Pattern = NM | Unstructured | Custom


def parse_nm(text: str) -> NM | None:
    """`2:4`, `m4n2_1d` and their kin; None for any other spelling."""
    text = text.strip().lower()
    if text in ("m4n2_2d", "m4n2_2d_best"):
        return NM(2, 4, "2d" if text == "m4n2_2d" else "2d_best")
    if text == "m4n2_2d_greedy":
        return NM(2, 4, "2d_greedy")
    match = re.fullmatch(r"(?P<n>\d{1,9}):(?P<m>\d{1,9})", text) or re.fullmatch(
        r"m(?P<m>\d{1,9})n(?P<n>\d{1,9})(_1d)?", text
    )
    return NM(int(match["n"]), int(match["m"])) if match else None


def require_nm(text: str, other_choices: str = "") -> NM:
    pattern = parse_nm(text)
    if pattern is None:
        raise InputError(
            f"'{text}' is not a pattern. Use N:M (such as 2:4), m4n2_1d, m4n2_2d_best, m4n2_2d_greedy{other_choices}."
        )
    if not 0 < pattern.n < pattern.m <= MAX_GROUP:
        raise InputError(
            f"Pattern '{text}' would keep {pattern.n} of every {pattern.m}. "
            f"N:M needs 0 < N < M <= {MAX_GROUP}, as in 2:4."
        )
    return pattern


def parse_pattern(choice: str | MaskFunction, density: float | None = None, pooled: bool = False) -> Pattern:
    if callable(choice):
        return Custom(choice)
    if choice.strip().lower() == Unstructured.name:
        if density is None:
            raise InputError("The unstructured pattern needs the share to keep. Add --density, such as 0.3.")
        return Unstructured(density, pooled)
    if is_code_reference(choice):
        return Custom(load_code(choice))
    pattern = require_nm(choice, ", unstructured, or file.py:function")
    return NM(2, 4, "2d_best") if pattern.layout == "2d" else pattern
