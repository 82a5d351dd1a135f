"""`.txt` and `.jsonl` files. Tokens go to a scratch file, so memory does not grow with the text."""

import json
import re
import tempfile
from array import array
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from prunecli.checkpoint.media import File
from prunecli.data.source import Data, Indices
from prunecli.errors import InputError
from prunecli.models import huggingface
from prunecli.models.model import Model
from prunecli.spec import DataSpec

_CHUNK_CHARACTERS = 1 << 17
_LAST_WORD_GAP = re.compile(r".*\w(?= \w)", re.DOTALL)
_WINDOW = 512


def read_text(path: Path, model: Model, settings: DataSpec, resources: ExitStack, is_labelled: bool) -> Data:
    tokenizer = huggingface.load_tokenizer(settings.tokenizer or model.folder)
    limit = getattr(getattr(model.module, "config", None), "max_position_embeddings", None)
    given = model.shapes[0][-1] if model.has_given_shape else None
    length = settings.seq_len or given or min(_WINDOW, limit or _WINDOW)
    if limit and length > limit:
        raise InputError(f"--seq-len {length} is more than the model's {limit} positions. Lower it.")
    scratch = File(resources.enter_context(tempfile.TemporaryFile(buffering=0)))  # noqa: SIM115
    try:
        if huggingface.is_causal(model.module) or not huggingface.is_hugging_face(model.module):
            return _windows(path, tokenizer, length, scratch)
        return _sentences(path, tokenizer, length, model, scratch, is_labelled)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def _windows(path: Path, tokenizer: Any, length: int, scratch: File) -> Data:
    """The whole text as one stream, cut into windows. Documents are kept apart by the end token."""
    is_documents = path.suffix == ".jsonl"
    texts = (row["text"] for _, row in _rows(path)) if is_documents else _chunks(path)
    ending = [tokenizer.eos_token_id] if is_documents and tokenizer.eos_token_id is not None else []
    total = 0
    while some := list(islice(texts, 256 if is_documents else 2)):
        for ids in tokenizer(some, add_special_tokens=False, verbose=False)["input_ids"]:
            if tokens := [*ids, *ending]:
                scratch.write(4 * total, np.array(tokens, np.int32))
                total += len(tokens)
    if total < 2:
        raise InputError(f"{path} holds no text. Give a file with some.")
    length = min(length, total)

    def fetch(indices: Indices, seed: int | None) -> tuple[torch.Tensor, None]:
        batch = np.empty((len(indices), length), np.int32)
        for row, index in zip(batch, indices.tolist(), strict=True):
            scratch.read_into(4 * length * index, row)
        return torch.from_numpy(batch).long(), None

    return Data(str(path), total // length, fetch, batch_size=min(max(2048 // length, 1), 32), is_windows=True)


def _chunks(path: Path) -> Iterator[str]:
    """Cut between two words, where a tokenizer would cut anyway."""
    rest = ""
    with path.open(encoding="utf-8-sig") as file:
        while block := file.read(_CHUNK_CHARACTERS):
            text = rest + block
            gap = _LAST_WORD_GAP.match(text, max(len(text) - 1000, 0)) if len(block) == _CHUNK_CHARACTERS else None
            end = gap.end() if gap else len(text)
            yield text[:end]
            rest = text[end:]
    yield rest


def _rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                row = json.loads(line) if path.suffix == ".jsonl" else {"text": line.strip()}
            except (ValueError, RecursionError):
                row = None
            if not isinstance(row, dict) or not isinstance(row.get("text"), str):
                raise InputError(f'{path}, line {number}: expected an object such as {{"text": "..."}}.')
            yield number, row | {"text": row["text"].encode(errors="replace").decode()}  # half an emoji is no text


def _sentences(path: Path, tokenizer: Any, length: int, model: Model, scratch: File, is_labelled: bool) -> Data:
    """For an encoder, each line is a sample. A classifier's `label` is a number or a name from the model's config."""
    if is_labelled and (path.suffix != ".jsonl" or "SequenceClassification" not in type(model.module).__name__):
        raise InputError(
            f"{type(model.module).__name__} cannot learn from {path}. Plain text suits causal language models, "
            "and .jsonl with text and label suits classifiers; otherwise give a Dataset and --loss."
        )
    names = model.labels
    ends, labels = array("q", [0]), array("q")
    for number, row in _rows(path):
        label = names.get(row["label"]) if isinstance(row.get("label"), str) else row.get("label")
        if is_labelled and (not isinstance(label, int) or abs(label) > 1 << 31):
            raise InputError(f"{path}, line {number}: `label` must be a class number or one of {list(names)[:5]}.")
        text = row["text"].encode()
        scratch.write(ends[-1], text or b" ")
        ends.append(ends[-1] + max(len(text), 1))
        labels.append(label if is_labelled and label else 0)
    if not labels:
        raise InputError(f"{path} holds no lines. Give a file with some.")
    module: Any = model.module

    def fetch(indices: Indices, seed: int | None) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
        texts = [scratch.read(ends[i], ends[i + 1] - ends[i]).decode() for i in indices]
        inputs = dict(tokenizer(texts, padding=True, truncation=True, max_length=length, return_tensors="pt"))
        if not is_labelled and module.config.is_encoder_decoder:  # its decoder reads the same text
            inputs["decoder_input_ids"] = inputs["input_ids"].roll(1, 1)
            inputs["decoder_input_ids"][:, 0] = getattr(module.config, "decoder_start_token_id", None) or 0
        return inputs, torch.tensor([labels[i] for i in indices])

    return Data(str(path), len(labels), fetch, batch_size=16, targets=torch.tensor(labels))
