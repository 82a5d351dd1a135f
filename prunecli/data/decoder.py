"""What an encoder-decoder's decoder reads: each sample's target, or else what the dense model writes for it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from prunecli.data.padding import IGNORED, padded
from prunecli.data.source import Data, Indices
from prunecli.errors import InputError
from prunecli.models.adapters import huggingface
from prunecli.models.model import Model
from prunecli.usercode import blame

_GENERATED_TOKENS = 63  # after the one that it starts from
_AT_ONCE = 2  # batches


def with_decoder(
    data: Data,
    model: Model,
    tokenizer: Any,
    texts_at: Callable[[Indices], Sequence[str | None]],
    length: int,
    is_labelled: bool,
) -> Data:
    """`data` gives the encoder's inputs. A labelled batch's target has the `tokens` to predict and the `texts`."""
    encode, module = data.fetch, model.module
    assert encode is not None
    known: dict[int, tuple[list[int], list[int]]] = {}  # by sample, the tokens read and the tokens to predict
    is_speech = not model.info.takes_tokens

    def learn(indices: Indices) -> None:
        texts = texts_at(indices)
        if is_labelled and None in texts:
            raise InputError(f"Sample {indices[texts.index(None)] + 1} of {data.name} has no target. Give each one.")
        # Whisper opens with tokens for the language and the task, which only its own `generate` knows.
        steps = min(_GENERATED_TOKENS, length - 4) if None in texts else int(is_speech)
        written = _generated(model, encode(indices, None)[0], steps) if steps else []
        for at, (index, text) in enumerate(zip(indices.tolist(), texts, strict=True)):
            if text is None:
                known[index] = _until_end(module, written[at]), []
            elif is_speech:
                prompt = written[at][: len(written[at]) - steps]
                words = tokenizer(f" {text}", add_special_tokens=False)["input_ids"][: length - len(prompt)]
                known[index] = [*prompt, *words], [*[IGNORED] * (len(prompt) - 1), *words, tokenizer.eos_token_id]
            else:
                tokens = tokenizer(text_target=text, truncation=True, max_length=length)["input_ids"]
                known[index] = _shifted(module, tokens), tokens

    def prefetch(indices: Indices) -> None:
        new = np.array([index for index in indices.tolist() if index not in known], np.int64)
        new = new[np.argsort(data.lengths(new), kind="stable")] if data.lengths and len(new) else new
        has_text = np.array([text is not None for text in texts_at(new)], bool)
        for part in (new[has_text], new[~has_text]):
            for start in range(0, len(part), _AT_ONCE * data.batch_size):
                learn(part[start : start + _AT_ONCE * data.batch_size])

    def fetch(indices: Indices, seed: int | None) -> tuple[Any, Any]:
        prefetch(indices)
        read, predicted = ([torch.tensor(known[index][side]) for index in indices.tolist()] for side in (0, 1))
        inputs = encode(indices, seed)[0] | {
            "decoder_input_ids": padded(read, tokenizer.pad_token_id or 0),
            "decoder_attention_mask": padded(list(map(torch.ones_like, read))),
        }
        return inputs, {"tokens": padded(predicted, IGNORED), "texts": texts_at(indices)} if is_labelled else None

    task = "generation" if is_labelled else None
    return replace(data, fetch=fetch, prefetch=prefetch, task=task, tokenizer=tokenizer)


def _shifted(module: Any, tokens: list[int]) -> list[int]:
    """What a decoder reads while it is taught to write these tokens."""
    if hasattr(module, "prepare_decoder_input_ids_from_labels"):
        return list(module.prepare_decoder_input_ids_from_labels(labels=torch.tensor([tokens]))[0].tolist())
    return [getattr(module.config, "decoder_start_token_id", None) or 0, *tokens[:-1]]


def _generated(model: Model, inputs: Mapping[str, torch.Tensor], steps: int) -> list[list[int]]:
    module: Any = model.module
    if not module.can_generate():
        raise InputError(f"{type(module).__name__} cannot write its decoder's text. Give each sample a `target`.")
    with blame("Generating the decoder's text"):
        return list(huggingface.generate(module, inputs, steps, num_beams=1).tolist())


def _until_end(module: Any, row: list[int]) -> list[int]:
    endings = np.atleast_1d(module.generation_config.eos_token_id).tolist()
    return row[: next((at for at, token in enumerate(row) if at and token in endings), len(row))]
