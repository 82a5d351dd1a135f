"""Which column of a table holds what: as `--columns` says, else by the usual names."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from prunecli.data.request import Request
from prunecli.data.tables import place_in, read_chunks
from prunecli.errors import InputError, some_of, suggestion

# In order: a column that could serve two roles takes the first of those that the reader wants.
_NAMES = {
    "messages": "messages conversations conversation chat",
    "tokens": "tokens words",
    "tags": "tags nertags postags upos labels",
    "audio": "audio filename file path filepath audiopath audiofilepath wav wavfilename",
    "text": "text sentence sentences content document article review tweet comment commenttext message body dialogue "
    "source src sourcetext input inputs inputtext prompt instruction question query transcription transcript",
    "text_pair": "textpair",
    "target": "target tgt targettext output response completion answer summary highlights translation reference",
    "label": "label labels y target class category sentiment polarity goldlabel isduplicate quality "
    "score similarity similarityscore relatednessscore rating",
}
_PAIRS = (
    "sentence1 sentence2, sentencea sentenceb, text1 text2, texta textb, text textpair, question1 question2, "
    "premise hypothesis, question sentence, question context, question passage, query passage, query document, "
    "anchor positive, 1string 2string, instruction input"
)
_ROW_NUMBER = re.compile(r"|id|idx|index|unnamed0|indexlevel0")


class Record(NamedTuple):
    place: int
    values: Mapping[str, Any]  # by role
    has_decimal_commas: bool


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def is_row_number(name: str) -> bool:
    return _ROW_NUMBER.fullmatch(plain_name(name)) is not None


def named(path: Path, header: Collection[str], name: str) -> str:
    """The column that `--columns` means."""
    alike = [name] if name in header else [own for own in header if plain_name(own) == plain_name(name)]
    if len(alike) != 1:
        raise InputError(
            f"--columns names '{name}', but {path} has {some_of(list(header), 8)}.{suggestion(name, header)}"
        )
    return alike[0]


def find_roles(path: Path, header: Collection[str], roles: Sequence[str], given: Mapping[str, str]) -> dict[str, str]:
    found = {role: named(path, header, given[role]) for role in roles if role in given}
    plain = {plain_name(name): name for name in header}
    usual = [*_PAIRS.split(", "), *["question answer"] * ("target" not in roles)]
    pairs = (own for pair in usual if set(own := pair.split()) <= plain.keys())
    if "text_pair" in roles and (pair := next(pairs, None)) and found.get("text", plain[pair[0]]) == plain[pair[0]]:
        names = dict(zip(("text", "text_pair"), map(plain.__getitem__, pair), strict=True))
        found = {role: name for role, name in names.items() if name not in found.values()} | found
    for role in (role for role in _NAMES if role in roles and role not in found):
        free = [name for name in header if name not in found.values() and plain_name(name) in _NAMES[role].split()]
        free = [name for name in free if plain_name(name) == plain_name(role)] or free
        if len(free) > 1:
            raise InputError(
                f"{path} has {' and '.join(free[:3])}, and either could be the {role}. "
                f"Choose with --columns {role}={free[0]}."
            )
        found |= dict.fromkeys([role] * len(free), *free[:1])
    return found


def read_records(request: Request, roles: Sequence[str], notes: list[str]) -> Iterator[Record]:
    """The first role is the one that a row cannot lack, unless it has `messages` or `tokens` instead."""
    path, unused = request.path, dict[str, None]()
    given = {} if path.suffix.lower() == ".txt" else request.columns
    for role in given.keys() - _NAMES.keys() - {"x"}:
        raise InputError(f"--columns has '{role}', which is no role. Use {', '.join(_NAMES)}.")
    for chunk in read_chunks(path):
        found = find_roles(path, chunk.columns, roles, given)
        mains = [role for role in (roles[0], "messages", "tokens") if role in found]
        if not mains:
            raise InputError(
                f"{path} has no {roles[0]} column among {some_of([name[:30] for name in chunk.columns], 6)}. "
                f"Name the columns in its first row, or add --columns {roles[0]}=NAME."
            )
        expected = (*found.values(), *_NAMES["label"].split()[:2] * (not request.wants_labels))
        unused |= {name: None for name in chunk.columns if name not in expected and not is_row_number(name)}
        for place, *cells in zip(chunk.places, *(chunk.columns[name] for name in found.values()), strict=True):
            values = dict(zip(found, cells, strict=True))
            if all(values[role] is None for role in mains):
                raise InputError(f"{place_in(path, place)} has no `{found[mains[0]]}`. Fill it in, or remove the row.")
            for role in values.keys() & ("text", "text_pair", "target"):
                values[role] = _as_text(values[role], path, place, found[role])
            yield Record(place, values, chunk.has_decimal_commas)
    notes += [f"These columns of {path.name} were not read: {some_of(list(unused))}."] * bool(unused)


def _as_text(cell: Any, path: Path, place: int, name: str) -> str | None:
    if not isinstance(cell, str | int | float | None):
        raise InputError(f"{place_in(path, place)}: `{name}` must be text. Check --columns.")
    if cell is not None and path.suffix.lower() in (".csv", ".tsv"):
        cell = str(cell).strip().replace("\r\n", "\n")
    return None if cell is None else str(cell).encode(errors="replace").decode()  # half an emoji is no text
