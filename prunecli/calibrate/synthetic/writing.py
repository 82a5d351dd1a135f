"""A causal language model writes its own text, by plain sampling from a random first word."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch

from prunecli.calibrate.forward.pair import make_pair
from prunecli.calibrate.forward.runner import Runner
from prunecli.models.model import Model

_HELD_BYTES = 4 << 30  # beyond this, the blocks are read from disk again for every token
_AT_ONCE = 64
_COMMON = 0.1  # of the vocabulary, which lists the common tokens first


def written(
    model: Model, runner: Runner, tokenizer: Any, shape: tuple[int, int], seed: int, advance: Callable[[int], None]
) -> torch.Tensor:
    """[windows, tokens]. No special token is drawn, so each text runs on to the end of its window."""
    pair, generator = make_pair(model, runner), torch.Generator().manual_seed(seed)
    is_held = sum(4 * tensor.numel() for tensor in pair.dense_tensors.values()) <= _HELD_BYTES
    vocabulary = pair.dense.get_input_embeddings().num_embeddings  # type: ignore[operator]
    special = [token for token in (tokenizer.all_special_ids if tokenizer else ()) if token < vocabulary]
    opening = [
        token for token in (tokenizer("")["input_ids"][:1] if tokenizer else ()) if token != tokenizer.eos_token_id
    ]
    firsts = np.setdiff1d(np.arange(max(int(_COMMON * vocabulary), min(vocabulary, 1000))), special)

    keyword = "cache" if "cache" in inspect.signature(pair.dense.forward).parameters else "past_key_values"

    def write(count: int) -> torch.Tensor:
        first = torch.from_numpy(firsts)[torch.randint(len(firsts), (count, 1), generator=generator)]
        tokens = torch.cat([torch.tensor(opening, dtype=torch.long).expand(count, -1), first], 1)
        new, cache = tokens, None
        while tokens.shape[1] < shape[1]:
            with runner.casting():
                output = pair.dense(
                    new.to(runner.device), use_cache=True, **({} if cache is None else {keyword: cache})
                )
            scores, cache = output.logits[:, -1].float().cpu(), output.get(keyword, output.get("past_key_values"))
            scores[:, special] = -torch.inf
            shares = scores.softmax(1).cumsum_(1)
            drawn = torch.searchsorted(shares, shares[:, -1:] * torch.rand(count, 1, generator=generator))
            tokens = torch.cat([tokens, drawn.clamp_max(scores.shape[1] - 1)], 1)
            new = tokens if cache is None else tokens[:, -1:]
            advance(count)
        return tokens

    with ExitStack() as hooks:
        pair.load(pair.dense_tensors.keys() - (set() if is_held else model.absent), {})
        hooks.callback(pair.release, pair.dense_tensors)
        for path, names in () if is_held else model.on_disk.items():
            block = pair.dense.get_submodule(path)
            hooks.enter_context(block.register_forward_pre_hook(partial(lambda own, *_: pair.load(own, {}), names)))
            hooks.enter_context(block.register_forward_hook(partial(lambda own, *_: pair.release(own), names)))
        return torch.cat([write(len(part)) for part in torch.arange(shape[0]).split(_AT_ONCE)])
