"""`.txt` and `.jsonl` files. Tokens go to a scratch file, so memory does not grow with the text."""

import json
import re
import tempfile
from array import array
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from zlib_ng import zlib_ng

from prunecli.checkpoint.storage import File
from prunecli.config.schema import DataSpec
from prunecli.data.source import Data, Indices, checksum_of
from prunecli.errors import InputError, some_of
from prunecli.models.adapters import huggingface
from prunecli.models.model import Model
from prunecli.usercode import blame

_CHUNK_CHARACTERS = 1 << 17
_LAST_WORD_GAP = re.compile(r".*\w(?= \w)", re.DOTALL)
_WINDOW = 512
_TEXTS = ("text", "text_pair", "target")
_GENERATED_TOKENS, _GENERATED_AT_ONCE = 64, 32


def read_text(path: Path, model: Model, settings: DataSpec, resources: ExitStack, is_labelled: bool) -> Data:
    tokenizer = huggingface.load_tokenizer(settings.tokenizer or model.folder)
    limit, given = model.info.positions, model.shapes[0][-1] if model.has_given_shape else None
    length = settings.seq_len or given or min(_WINDOW, limit or _WINDOW)
    if limit and length > limit:
        raise InputError(f"--seq-len {length} is more than the model's {limit} positions. Lower it.")
    scratch = File(resources.enter_context(tempfile.TemporaryFile(buffering=0)))  # noqa: SIM115
    unused: dict[str, None] = {}
    try:
        if model.info.task == "language" or model.info.library != "transformers":
            data = _windows(path, tokenizer, length, scratch, unused)
        else:
            data = _sentences(path, tokenizer, length, model, scratch, is_labelled, unused)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    notes = [f"These fields of {path.name} were not read: {some_of(list(unused))}."] * bool(unused)
    return replace(data, checksum=partial(_checksum, scratch, data.targets), notes=notes + data.notes)


def _checksum(scratch: File, labels: torch.Tensor | None) -> int:
    crc = checksum_of(labels)
    for start in range(0, scratch.size, 1 << 24):
        crc = zlib_ng.crc32(scratch.read(start, min(1 << 24, scratch.size - start)), crc)
    return crc


def _windows(path: Path, tokenizer: Any, length: int, scratch: File, unused: dict[str, None]) -> Data:
    """The whole text as one stream, cut into windows. Documents are kept apart by the end token."""
    is_documents = path.suffix == ".jsonl"
    texts = (row["text"] for _, row in _rows(path, ["text"], unused)) if is_documents else _chunks(path)
    ending = [tokenizer.eos_token_id] if is_documents and tokenizer.eos_token_id is not None else []
    opening, total = _opening(tokenizer), 0
    while some := list(islice(texts, 256 if is_documents else 2)):
        for ids in tokenizer(some, add_special_tokens=False, verbose=False)["input_ids"]:
            if tokens := [*(opening if is_documents and total else ()), *ids, *ending]:
                scratch.write(4 * total, np.array(tokens, np.int32))
                total += len(tokens)
    if total < 2:
        raise InputError(f"{path} holds no text. Give a file with some.")
    step = min(max(length - len(opening), 1), total)

    def fetch(indices: Indices, seed: int | None) -> tuple[torch.Tensor, None]:
        batch = np.empty((len(indices), len(opening) + step), np.int32)
        batch[:, : len(opening)] = opening
        for row, index in zip(batch, indices.tolist(), strict=True):
            scratch.read_into(4 * step * index, row[len(opening) :])
        return torch.from_numpy(batch).long(), None

    batch_size = min(max(2048 // (len(opening) + step), 1), 32)
    rest = f"The last {total % step} of the {total:,} tokens of {path.name} fill no window and were not used."
    notes = [rest] * (100 * (total % step) > total)
    return Data(str(path), total // step, fetch, batch_size=batch_size, is_windows=True, notes=notes)


def _opening(tokenizer: Any) -> list[int]:
    """The tokens that the tokenizer puts before every text, such as BOS."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    added = [*encoded["special_tokens_mask"], 0].index(0)
    return list(encoded["input_ids"][:added])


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


def _rows(path: Path, used: Sequence[str], unused: dict[str, None]) -> Iterator[tuple[int, dict[str, Any]]]:
    """The names of the fields other than those `used` go to `unused`."""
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
            for key in row.keys() - {*used, "label"}:
                if key in _TEXTS and isinstance(row[key], str):
                    raise InputError(
                        f"{path}, line {number}: this model has no use for `{key}`. Remove it, or join it to `text`."
                    )
                if len(unused) < 100:
                    unused[key] = None
            texts = {key: row[key] for key in _TEXTS if key in used and row.get(key) is not None}
            if wrong := [key for key, text in texts.items() if not isinstance(text, str)]:
                raise InputError(f"{path}, line {number}: `{wrong[0]}` must be text.")
            # Half an emoji is no text.
            yield number, row | {key: text.encode(errors="replace").decode() for key, text in texts.items()}


def _sentences(
    path: Path, tokenizer: Any, length: int, model: Model, scratch: File, is_labelled: bool, unused: dict[str, None]
) -> Data:
    """For an encoder, each line is a sample. A classifier's `label` is a number or a name from the model's config."""
    if is_labelled and (path.suffix != ".jsonl" or "SequenceClassification" not in type(model.module).__name__):
        raise InputError(
            f"{type(model.module).__name__} cannot learn from {path}. Plain text suits causal language models, "
            "and .jsonl with text and label suits classifiers; otherwise give a Dataset and --loss."
        )
    # A classifier on an encoder-decoder makes its decoder's input itself.
    decodes = model.info.has_decoder and model.info.task in ("generation", "features")
    names, used = model.labels, _TEXTS if decodes else _TEXTS[:2]
    ends, labels = array("q", [0]), array("q")
    for number, row in _rows(path, used, unused):
        label = names.get(row["label"]) if isinstance(row.get("label"), str) else row.get("label")
        if is_labelled and (not isinstance(label, int) or abs(label) > 1 << 31):
            raise InputError(f"{path}, line {number}: `label` must be a class number or one of {list(names)[:5]}.")
        text = json.dumps([row.get(key) if key in used else None for key in _TEXTS]).encode()
        scratch.write(ends[-1], text)
        ends.append(ends[-1] + len(text))
        labels.append(label if is_labelled and label else 0)
    if not labels:
        raise InputError(f"{path} holds no lines. Give a file with some.")
    decoded: dict[int, list[int]] = {}  # what the decoder reads for each sample

    def texts_of(index: int) -> Any:
        return json.loads(scratch.read(ends[index], ends[index + 1] - ends[index]))

    def encode(indices: Sequence[int]) -> dict[str, torch.Tensor]:
        texts = [text if pair is None else (text, pair) for text, pair, _ in map(texts_of, indices)]
        return dict(tokenizer(texts, padding=True, truncation=True, max_length=length, return_tensors="pt"))

    def prefetch(indices: Indices) -> None:
        targets = {index: texts_of(index)[2] for index in indices.tolist() if index not in decoded}
        for index, target in targets.items():
            if target is not None:
                tokens = tokenizer(text_target=target, truncation=True, max_length=length)["input_ids"]
                decoded[index] = _shifted(model.module, tokens)
        rest = sorted(targets.keys() - decoded.keys(), key=lambda index: (ends[index + 1] - ends[index], index))
        for start in range(0, len(rest), _GENERATED_AT_ONCE):
            some = rest[start : start + _GENERATED_AT_ONCE]
            decoded.update(zip(some, _generated(model, encode(some)), strict=True))

    def fetch(indices: Indices, seed: int | None) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
        inputs = encode(indices.tolist())
        if decodes:
            prefetch(indices)
            rows = [torch.tensor(decoded[index]) for index in indices.tolist()]
            inputs["decoder_input_ids"] = pad_sequence(rows, True, tokenizer.pad_token_id or 0)
            inputs["decoder_attention_mask"] = pad_sequence(list(map(torch.ones_like, rows)), True)
        return inputs, torch.tensor([labels[i] for i in indices])

    def lengths(indices: Indices) -> Indices:
        texts = [text if pair is None else (text, pair) for text, pair, _ in map(texts_of, indices.tolist())]
        return np.array(list(map(len, tokenizer(texts, truncation=True, max_length=length)["input_ids"])), np.int64)

    data = Data(str(path), len(labels), fetch, batch_size=16, targets=torch.tensor(labels), lengths=lengths)
    return replace(data, prefetch=prefetch if decodes else None)


def _shifted(module: Any, tokens: list[int]) -> list[int]:
    """What a decoder reads while it is taught to write these tokens."""
    if hasattr(module, "prepare_decoder_input_ids_from_labels"):
        return list(module.prepare_decoder_input_ids_from_labels(labels=torch.tensor([tokens]))[0].tolist())
    return [getattr(module.config, "decoder_start_token_id", None) or 0, *tokens[:-1]]


def _generated(model: Model, inputs: dict[str, torch.Tensor]) -> list[list[int]]:
    """What the dense model's decoder reads as it writes its own output for each text."""
    module: Any = model.module
    if not module.can_generate():
        raise InputError(f'{type(module).__name__} cannot write its decoder\'s text. Give .jsonl with "target".')
    longest = min(_GENERATED_TOKENS, model.info.positions or _GENERATED_TOKENS)
    with blame("Generating the decoder's text"), torch.no_grad(), huggingface.quietly():
        given = {key: value.to(model.device) for key, value in inputs.items()}
        rows = module.generate(**given, max_length=longest, do_sample=False, num_beams=1, num_return_sequences=1)
    endings = np.atleast_1d(module.generation_config.eos_token_id).tolist()
    return [row[: next((i for i, t in enumerate(row) if i and t in endings), len(row))] for row in rows.tolist()]
