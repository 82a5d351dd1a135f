"""Text with a sample in each row: sentences, pairs, tagged words, or a source and its target."""

import json
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from prunecli.checkpoint.storage import File
from prunecli.data.array_files import parameters_of
from prunecli.data.columns import Record, read_records
from prunecli.data.decoder import with_decoder
from prunecli.data.labels import LabelReader, label_reader
from prunecli.data.padding import IGNORED
from prunecli.data.request import Request
from prunecli.data.source import Data, Indices, checksum_of
from prunecli.data.tables import place_in
from prunecli.data.text import file_checksum, scratch_file, text_length
from prunecli.errors import InputError


@dataclass(frozen=True)
class _Rows:
    """In a scratch file, so that memory does not grow with the text."""

    file: File
    ends: "array[int]" = field(default_factory=lambda: array("q", [0]))

    def add(self, row: Mapping[str, Any]) -> None:
        self.file.write(self.ends[-1], text := json.dumps(row).encode())
        self.ends.append(self.ends[-1] + len(text))

    def at(self, indices: Indices) -> list[Any]:
        return [json.loads(self.file.read(self.ends[i], self.ends[i + 1] - self.ends[i])) for i in indices.tolist()]


def read_sentences(request: Request, tokenizer: Any) -> Data:
    path, model, info, length = request.path, request.model, request.model.info, text_length(request)
    # A classifier on an encoder-decoder makes its decoder's input itself.
    decodes = info.has_decoder and info.task in ("generation", "features")
    tags = "TokenClassification" in type(model.module).__name__
    roles = ["text", *["tokens"] * tags, *["text_pair"] * (not tags), *["target"] * decodes]
    roles += ["tags" if tags else "label"] * (request.wants_labels and not decodes)
    rows, reader, labels, notes, seen = _Rows(scratch_file(request)), label_reader(request), [], list[str](), set[str]()
    for record in read_records(request, roles, notes):
        row = _tagged(record, reader) if tags else {k: v for k, v in record.values.items() if k != "label"}
        seen.update(role for role, value in record.values.items() if value is not None)
        if "label" in record.values and (info.task != "features" or "text_pair" in row):
            labels.append(reader.row(record.values["label"], record.place, record.has_decimal_commas))
        rows.add(row)
    if not (count := len(rows.ends) - 1) or len(labels) not in (0, count):
        raise InputError(f"{path} holds no rows, or only some have a label. Give each one, or none.")
    # An embedder reads the two texts of a pair apart: a batch is all the first ones and then all the second ones.
    apart = info.task == "features" and not decodes and "text_pair" in seen and bool(labels or info.pooling)
    targets = reader.tensor(labels, is_score=apart) if labels else None
    if tokenizer.pad_token is None:  # as a decoder's has it
        tokenizer.pad_token = tokenizer.eos_token

    def encode(own: Sequence[Mapping[str, Any]], **options: Any) -> Any:
        if tags and "tokens" in seen:
            texts, options = [row["tokens"] for row in own], options | {"is_split_into_words": True}
        elif apart:
            texts = [info.pooling.prepared(t) if info.pooling else t for t in _both(own)]
        else:
            texts = [(row["text"], row["text_pair"]) if row.get("text_pair") else row["text"] for row in own]
            texts = list(map(info.pooling.prepared, texts)) if info.pooling else texts
        return tokenizer(texts, truncation=True, max_length=length, **options)

    def fetch(indices: Indices, seed: int | None) -> tuple[Any, torch.Tensor | None]:
        encoded = encode(own := rows.at(indices), padding=True, return_tensors="pt")
        if "tags" in seen:
            return dict(encoded), _first_pieces(encoded, own)
        return _as_taken(request, encoded), None if targets is None else targets[torch.from_numpy(indices.copy())]

    def lengths(indices: Indices) -> Indices:
        counts = np.array(list(map(len, encode(rows.at(indices))["input_ids"])), np.int64)
        return counts.reshape(-1, len(indices)).sum(0)  # type: ignore[no-any-return]

    data = Data(
        str(path),
        count,
        fetch,
        batch_size=16,
        targets=targets,
        task="similarity" if apart and labels else None,
        is_scored_pairs="text_pair" in seen,
        lengths=lengths,
        checksum=lambda: file_checksum(rows.file, checksum_of(targets)),
        notes=notes,
    )
    if not decodes:
        return data
    is_labelled = "target" in seen and request.wants_labels
    return with_decoder(
        data, model, tokenizer, lambda at: [row.get("target") for row in rows.at(at)], length, is_labelled
    )


def _both(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    return [row.get(role) or "" for role in ("text", "text_pair") for row in rows]


def _as_taken(request: Request, encoded: Mapping[str, torch.Tensor]) -> Any:
    """The user's own model gets what its forward names, or else the token ids alone."""
    if request.model.info.library == "transformers":
        return dict(encoded)
    taken = parameters_of(request.model.module)[0]
    return (
        {key: value for key, value in encoded.items() if key in taken} if "input_ids" in taken else encoded["input_ids"]
    )


def _tagged(record: Record, reader: LabelReader) -> Mapping[str, Any]:
    """Words and tags come as lists, or in a cell as JSON, as pandas prints a list, or with spaces between them."""

    def listed(cell: Any) -> list[Any]:
        if isinstance(cell, str) and cell.startswith("[") and cell.endswith("]"):
            import ast

            try:
                return list(ast.literal_eval(cell))
            except (ValueError, SyntaxError, RecursionError, MemoryError):
                pass
        return cell.split() if isinstance(cell, str) else cell if isinstance(cell, list) else []

    row = record.values
    words = list(map(str, listed(row.get("tokens") or row.get("text"))))
    tags = [reader.one(tag, record.place) for tag in listed(row.get("tags"))]
    if "tags" in row and len(tags) != len(words):
        where = place_in(reader.request.path, record.place)
        raise InputError(f"{where} has {len(words)} words but {len(tags)} tags. Give each word one.")
    return {"text": row.get("text"), "tokens": words, "tags": tags}


def _first_pieces(encoded: Any, rows: Sequence[Mapping[str, Any]]) -> torch.Tensor:
    """A word's tag goes to its first token, as in BERT."""
    labels = torch.full(encoded["input_ids"].shape, IGNORED)
    for index, row in enumerate(rows):
        firsts = {word: position for position, word in reversed(list(enumerate(encoded.word_ids(index))))}
        for word, position in firsts.items():
            labels[index, position] = IGNORED if word is None else int(row["tags"][word])
    return labels
