"""Text for a causal model: running text, documents or conversations, as one stream of tokens cut into windows.

The tokens go to a scratch file, so memory does not grow with the text.
"""

import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from zlib_ng import zlib_ng

from prunecli.checkpoint.storage import File
from prunecli.data.columns import read_records
from prunecli.data.request import Request
from prunecli.data.source import Data, Indices
from prunecli.data.tables import not_utf8, place_in
from prunecli.errors import InputError
from prunecli.usercode import blame

_CHUNK_CHARACTERS = 1 << 17
_LAST_WORD_GAP = re.compile(r".*\w(?= \w)", re.DOTALL)
_WINDOW = 512
_SPEAKERS = {"human": "user", "gpt": "assistant"}  # as ShareGPT has them


def text_length(request: Request) -> int:
    model, info = request.model, request.model.info
    given = model.shapes[0][-1] if model.has_given_shape and info.takes_tokens else None
    usual = (info.pooling and info.pooling.longest) or _WINDOW
    length = request.settings.seq_len or given or min(usual, info.positions or usual)
    if info.positions and length > info.positions:
        raise InputError(f"--seq-len {length} is more than the model's {info.positions} positions. Lower it.")
    return length


def scratch_file(request: Request) -> File:
    return File(request.resources.enter_context(tempfile.TemporaryFile(buffering=0)))


def file_checksum(scratch: File, crc: int = 0) -> int:
    for start in range(0, scratch.size, 1 << 24):
        crc = zlib_ng.crc32(scratch.read(start, min(1 << 24, scratch.size - start)), crc)
    return crc


def read_windows(request: Request, tokenizer: Any) -> Data:
    """Documents are kept apart by the end token. A chat template writes its own."""
    path, length, scratch, notes = request.path, text_length(request), scratch_file(request), list[str]()
    is_running = path.suffix.lower() == ".txt"
    texts = ((chunk, False) for chunk in _chunks(path)) if is_running else _documents(request, tokenizer, notes)
    ending = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    opening, total = _opening(tokenizer), 0
    while some := list(islice(texts, 2 if is_running else 256)):
        encoded = tokenizer([text for text, _ in some], add_special_tokens=False, verbose=False)["input_ids"]
        for ids, (_, is_bare) in zip(encoded, some, strict=True):
            tokens = [*opening, *ids, *ending] if is_bare else ids
            if tokens := tokens[len(opening) :] if not total and tokens[: len(opening)] == opening else tokens:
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
    notes += [rest] * (100 * (total % step) > total)
    checksum = partial(file_checksum, scratch)
    return Data(str(path), total // step, fetch, batch_size=batch_size, is_windows=True, checksum=checksum, notes=notes)


def _documents(request: Request, tokenizer: Any, notes: list[str]) -> Iterator[tuple[str, bool]]:
    """Each text, and whether it still lacks the tokens that start and end one."""
    for place, row, _ in read_records(request, ["text", "text_pair", "target", "messages"], notes):
        messages, prompt = row.get("messages"), "\n\n".join(filter(None, map(row.get, ("text", "text_pair"))))
        if messages is None and row.get("target") and tokenizer.chat_template:
            messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": row["target"]}]
        if messages is None:
            yield "\n".join(filter(None, [prompt, row.get("target")])), True
            continue
        if not tokenizer.chat_template:
            raise InputError(
                f"{request.path} holds conversations, but the model's tokenizer has no chat template. "
                "Give plain `text`, or set data.tokenizer in the spec to one that has."
            )
        where = place_in(request.path, place)
        with blame(f"The chat template, on {where},"):
            text = tokenizer.apply_chat_template(_turns(messages, where), tokenize=False)
        yield text.encode(errors="replace").decode(), False


def _turns(messages: Any, where: str) -> list[Mapping[str, Any]]:
    with suppress(ValueError, RecursionError):  # a cell of a CSV file holds them as JSON
        messages = json.loads(messages) if isinstance(messages, str) else messages
    if not (messages and isinstance(messages, list) and all(isinstance(turn, dict) for turn in messages)):
        raise InputError(f'{where}: `messages` must be a list such as [{{"role": "user", "content": "..."}}].')
    return [
        {"role": _SPEAKERS.get(turn["from"], turn["from"]), "content": turn.get("value")} if "from" in turn else turn
        for turn in messages
    ]


def _opening(tokenizer: Any) -> list[int]:
    """The tokens that the tokenizer puts before every text, such as BOS."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    added = [*encoded["special_tokens_mask"], 0].index(0)
    return list(encoded["input_ids"][:added])


def _chunks(path: Path) -> Iterator[str]:
    """Cut between two words, where a tokenizer would cut anyway."""
    rest = ""
    try:
        with path.open(encoding="utf-8-sig") as file:
            while block := file.read(_CHUNK_CHARACTERS):
                text = rest + block
                gap = _LAST_WORD_GAP.match(text, max(len(text) - 1000, 0)) if len(block) == _CHUNK_CHARACTERS else None
                end = gap.end() if gap else len(text)
                yield text[:end]
                rest = text[end:]
    except UnicodeDecodeError as error:
        raise not_utf8(path) from error
    yield rest
