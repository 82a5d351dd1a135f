"""Matching the user's globs against tensor names, module names and layer types."""

import fnmatch
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from prunecli.errors import InputError, suggestion


class Named(NamedTuple):
    names: tuple[str, ...]  # every spelling of one tensor's name
    types: tuple[str, ...]


def matching(glob: str, items: Sequence[Named], setting: str) -> set[int]:
    """The indices of the items that a glob names, itself or through a module above it."""
    if glob.startswith("type:"):
        wanted = glob.removeprefix("type:").removeprefix("torch.").removeprefix("nn.")
        found = {i for i, item in enumerate(items) if any(fnmatch.fnmatchcase(t, wanted) for t in item.types)}
        choices: Iterable[str] = sorted({f"type:{name}" for item in items for name in item.types})
    else:
        pattern = re.compile("|".join(fnmatch.translate(glob + rest) for rest in ("", "[./]*")))
        found = {
            index
            for index, item in enumerate(items)
            if any(pattern.match(name) or f"{name}.".startswith(f"{glob}.") for name in item.names)
        }
        choices = (item.names[0] for item in items)
    if not found:
        hint = suggestion(glob, choices) or " `prunecli report` lists the names."
        raise InputError(f"{setting} '{glob}' matches nothing.{hint}")
    return found


def matching_any(globs: Iterable[str], items: Sequence[Named], setting: str) -> set[int]:
    return {index for glob in globs for index in matching(glob, items, setting)}
