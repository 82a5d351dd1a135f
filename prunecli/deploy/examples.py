"""The inputs that an export is traced and checked on: those that the model gets in use, at several sizes."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch

from prunecli.models.adapters import huggingface
from prunecli.models.inputs import Inputs, map_tensors
from prunecli.models.model import Model

_QUESTIONS = ["How many people live in the city?", "Who wrote it?"]
_ANSWERS = ["About three million people live there, most of them by the river.", "The author is not known."]


def tokenizer_of(model: Model) -> Any:
    """Only where the export takes its inputs from it."""
    is_text = model.examples is None and model.info.input_name == "input_ids"
    return huggingface.load_tokenizer(model.folder) if is_text and huggingface.has_tokenizer(model.folder) else None


def example(model: Model, tokenizer: Any, batch: int, seed: int) -> Inputs:
    """A text encoder also gets a mask for padded batches, and token types for pairs of texts."""
    inputs = model.inputs(batch, seed) if model.examples is None else model.inputs().with_batch(batch)
    if model.examples is not None or "input_ids" not in inputs.kwargs or model.info.task == "language":
        return inputs
    tokens, parameters = inputs.kwargs["input_ids"], inspect.signature(model.module.forward).parameters
    given = {"input_ids": tokens}
    if "attention_mask" in parameters:
        given["attention_mask"] = torch.ones_like(tokens)
        given["attention_mask"][0, max(tokens.shape[1] // 2, 1) :] = 0
    kinds = getattr(model.module.config, "type_vocab_size", 0)
    if "token_type_ids" in parameters and ("token_type_ids" in tokenizer("a", "b") if tokenizer else kinds > 1):
        given["token_type_ids"] = torch.zeros_like(tokens)
        given["token_type_ids"][:, tokens.shape[1] // 3 :] = int(kinds != 1)
    return Inputs((), given | dict(inputs.kwargs))


def is_sequence(model: Model, tensor: torch.Tensor) -> bool:
    """Whether its second axis runs along a text or a waveform."""
    return tensor.ndim == 2 and (model.info.takes_tokens or model.info.library == "transformers")


def has_sides(tensor: torch.Tensor) -> bool:
    return tensor.ndim > 2 and tensor.is_floating_point()


def enlarged(inputs: Inputs) -> Inputs:
    """Each side by its own amount, in steps that a network's strides divide."""

    def larger(tensor: torch.Tensor) -> torch.Tensor:
        for axis in range(2, tensor.ndim) if has_sides(tensor) else ():
            side = tensor.shape[axis]
            step = side if side <= 64 or side % 32 else 32
            tensor = tensor.index_select(axis, torch.arange(side + step * (1 + axis % 2), device=tensor.device) % side)
        return tensor

    return Inputs(*map_tensors(inputs.values, larger))


def shortened(inputs: Inputs) -> Inputs:
    """A decoder's text by more than the encoder's, since the two need not be equally long."""

    def cut(value: Any, more: int) -> Any:
        return map_tensors(value, lambda t: t[:, : -1 - more - t.shape[1] // 8].contiguous() if t.ndim == 2 else t)

    return Inputs(cut(inputs.args, 0), {k: cut(v, k.startswith("decoder")) for k, v in inputs.kwargs.items()})


def real_pairs(tokenizer: Any, traced: Inputs, is_fixed: bool) -> Iterator[Inputs]:
    """As the tokenizer gives them, with whatever it gives."""
    if tokenizer and tokenizer.pad_token is not None and "attention_mask" in traced.kwargs:
        tokens, padding = traced.kwargs["input_ids"], "max_length" if is_fixed else True
        options = {"padding": padding, "truncation": True, "max_length": tokens.shape[1], "return_tensors": "pt"}
        encoded = tokenizer(_QUESTIONS, _ANSWERS, return_attention_mask=True, **options)
        given = {k: encoded[k].to(tokens) if k in encoded else v for k, v in traced.kwargs.items()}
        rows = torch.arange(len(tokens)) % len(_QUESTIONS)
        yield Inputs((), {key: value[rows] if key in encoded else value for key, value in given.items()})
