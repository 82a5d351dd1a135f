"""CSV, TSV, Parquet and JSONL, read some thousand rows at a time."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from prunecli.errors import InputError, some_of
from prunecli.usercode import require_package

SUFFIXES = (".csv", ".tsv", ".parquet", ".jsonl", ".ndjson")
_ROWS = 4096
_HEAD_CHARACTERS, _HEAD_ROWS = 1 << 20, 50  # in which the delimiter and the header are looked for
_BLOCK_BYTES = 16 << 20  # and so the longest row
_NUMBER = re.compile(r"\s*[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\s*")


class Chunk(NamedTuple):
    places: Sequence[int]  # each row's number, as an editor or a spreadsheet shows it
    columns: Mapping[str, Sequence[Any]]  # a cell of a CSV file is text, and an empty one is None
    has_decimal_commas: bool = False


def read_chunks(path: Path) -> Iterator[Chunk]:
    readers = {".csv": _delimited, ".tsv": _delimited, ".parquet": _parquet}
    try:
        yield from readers.get(path.suffix.lower(), _lines)(path)
    except UnicodeDecodeError as error:
        raise not_utf8(path) from error


def not_utf8(path: Path) -> InputError:
    return InputError(f'{path} is not UTF-8 text. Save it as UTF-8; a spreadsheet calls that "CSV UTF-8".')


def place_in(path: Path, number: int) -> str:
    return f"{path}, {'row' if path.suffix.lower() in ('.csv', '.tsv', '.parquet') else 'line'} {number}"


def _lines(path: Path) -> Iterator[Chunk]:
    """JSONL, or a text with a sample on each line."""
    is_plain = path.suffix.lower() == ".txt"

    def parsed(number: int, line: str) -> Mapping[str, Any]:
        try:
            row = {"text": line.strip()} if is_plain else json.loads(line)
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict):
            raise InputError(f'{path}, line {number}: expected one JSON object a line, such as {{"text": "..."}}.')
        return row

    with path.open(encoding="utf-8-sig") as file:
        rows = ((number, parsed(number, line)) for number, line in enumerate(file, 1) if line.strip())
        while some := dict(islice(rows, _ROWS)):
            keys = list(islice({key: None for row in some.values() for key in row}, 10_000))
            yield Chunk(list(some), {key: [row.get(key) for row in some.values()] for key in keys})


def _parquet(path: Path) -> Iterator[Chunk]:
    arrow, parquet, start = require_package("pyarrow", "data"), require_package("pyarrow.parquet", "data"), 1
    try:
        with parquet.ParquetFile(path) as file:
            for batch in file.iter_batches(_ROWS):
                yield Chunk(range(start, start := start + len(batch)), batch.to_pydict())
    except (arrow.ArrowException, OSError) as error:
        raise InputError(f"Cannot read {path} as Parquet ({str(error)[:200]}). Save it again.") from error


def _delimited(path: Path) -> Iterator[Chunk]:
    arrow, reader = require_package("pyarrow", "data"), require_package("pyarrow.csv", "data")
    limit = csv.field_size_limit(_BLOCK_BYTES)
    try:
        delimiter, is_quoted, names, skipped = _layout(path)
    finally:
        csv.field_size_limit(limit)
    ragged: list[Any] = []

    def judge(row: Any) -> str:
        ragged.extend([row] * bool(row.text.strip(f"{delimiter} \t\x1a")))
        return "error" if ragged else "skip"

    keys, start = list(map(str, range(len(names)))), skipped + 1
    options = (
        reader.ReadOptions(skip_rows=skipped, column_names=keys, use_threads=False, block_size=_BLOCK_BYTES),
        reader.ParseOptions(
            delimiter=delimiter,
            quote_char=is_quoted and '"',
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=judge,
        ),
        reader.ConvertOptions(
            column_types=dict.fromkeys(keys, arrow.string()), strings_can_be_null=True, null_values=["", " "]
        ),
    )
    try:
        with reader.open_csv(path, *options) as blocks:
            for batch in (block.slice(at, _ROWS) for block in blocks for at in range(0, len(block), _ROWS)):
                is_filled = np.logical_or.reduce([column.is_valid().to_numpy(False) for column in batch.columns])
                places, start = (is_filled.nonzero()[0] + start).tolist(), start + len(batch)
                named = zip(names, batch.filter(is_filled).columns, strict=True)
                yield Chunk(places, {name: cells.to_pylist() for name, cells in named if name}, delimiter == ";")
    except arrow.ArrowException as error:
        if ragged:
            raise InputError(
                f"{place_in(path, ragged[0].number)} has {ragged[0].actual_columns} cells, not {len(names)}. "
                f"Put quotes around a text that holds {delimiter!r}, and remove any rows below the table."
            ) from error
        if "Empty CSV" not in str(error):
            raise InputError(f"Cannot read {path} as a table ({str(error)[:200]}). Save it again.") from error


def _layout(path: Path) -> tuple[str, bool, list[str], int]:
    """The delimiter, whether cells are quoted, the columns' names, and the lines before the first row of data."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        head = file.read(_HEAD_CHARACTERS)
    if "\0" in head:
        raise not_utf8(path)

    def rows_by(delimiter: str, is_quoted: bool = True) -> list[tuple[int, list[str]]]:
        quoting: Any = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
        rows = csv.reader(io.StringIO(head, newline=""), delimiter=delimiter, quoting=quoting)
        return list(islice(((rows.line_num, row) for row in rows if "".join(row).strip()), _HEAD_ROWS))

    def regularity(delimiter: str) -> int:
        counts = Counter(len(row) for _, row in rows_by(delimiter))
        return max((count for width, count in counts.items() if width > 1 and 2 * count >= counts.total()), default=0)

    # Numbers and sentences hold commas, so those lose a tie.
    delimiter = max("\t;,", key=regularity)
    delimiter = delimiter if regularity(delimiter) else "\t" if path.suffix.lower() == ".tsv" else ","
    is_quoted = _is_quoted(path, delimiter)
    rows = rows_by(delimiter, is_quoted)
    if not rows:
        raise InputError(f"{path} holds no rows. Give a file with some.")

    def reach(row: Sequence[str]) -> int:
        return max(index for index, cell in enumerate(row) if cell.strip()) + 1

    # A title above the table fills fewer cells than its rows do.
    usual = Counter(reach(row) for _, row in reversed(rows)).most_common(1)[0][0]
    line, header = next((line, row) for line, row in rows if reach(row) >= min(usual, 2 + usual // 2))
    names = [cell.strip() for cell in header]
    filled = [name for name in names if name]
    is_counting = len(filled) > 2 and filled[:-1] == list(map(str, range(len(filled) - 1)))  # as pandas names them
    if not is_counting and 2 * sum(bool(_NUMBER.fullmatch(name)) for name in names) > len(filled):
        return delimiter, is_quoted, [str(index + 1) * bool(name) for index, name in enumerate(names)], line - 1
    if repeated := [name for name, count in Counter(filled).items() if count > 1]:
        raise InputError(f"{path} has several columns called {some_of(repeated)}. Give each its own name.")
    return delimiter, is_quoted, names, line


def _is_quoted(path: Path, delimiter: str) -> bool:
    """A spreadsheet quotes cells, and GLUE's files have bare quotes. pyarrow would let those swallow later rows."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        if not any('"' in block for block in iter(lambda: file.read(1 << 20), "")):
            return False
        file.seek(0)
        rows, line = csv.reader(file, delimiter=delimiter, strict=True), 0
        try:
            for _ in rows:
                line = rows.line_num
        except csv.Error as error:
            if delimiter == "\t":
                return False
            raise InputError(
                f"{path}, line {line + 1}: a cell's quotes do not pair up. Write a quote inside a cell twice."
            ) from error
    return True


def as_number(cell: Any, has_decimal_commas: bool) -> float | None:
    """Only a file with semicolons has decimal commas. Elsewhere 1,234 could mean either."""
    if not isinstance(cell, str):
        return float(cell) if isinstance(cell, int | float) and abs(cell) < 1e38 else None
    is_number = _NUMBER.fullmatch(cell) and (has_decimal_commas or "," not in cell)
    return float(cell.replace(",", ".")) if is_number else {"true": 1.0, "false": 0.0}.get(cell.strip().lower())
