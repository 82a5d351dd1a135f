"""Gradient steps on the whole pruned model, towards the dense model's outputs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain, count, islice
from statistics import fmean
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from prunecli.models.huggingface import is_causal
from prunecli.models.inputs import Inputs
from prunecli.recovery.agreement import Prediction
from prunecli.recovery.brief import Brief
from prunecli.recovery.descent import descend, floats_in, squared_error
from prunecli.recovery.energy import Energy
from prunecli.recovery.events import watching
from prunecli.recovery.layers import Errors
from prunecli.recovery.samples import Samples, real_tokens
from prunecli.recovery.twins import Twins

_LANGUAGE_RATE, _RATE = 0.0015, 0.0003  # a batch of text has a target for every token, so its gradient is less noisy


def distil(
    twins: Twins,
    brief: Brief,
    samples: Samples,
    prediction: Prediction,
    hints: Sequence[str],
    steps: int,
    advance: Callable[[], None],
) -> Errors:
    """The outputs of the blocks named in `hints` count beside the model's: they say far more of each sample."""
    tensors = {name: tensor for name, tensor in twins.pruned_tensors.items() if name in brief.trainable}
    is_language = is_causal(twins.model.module)

    def outputs(module: torch.nn.Module, inputs: Inputs) -> list[Any]:
        seen: dict[str, Any] = {}
        with ExitStack() as hooks:
            for path in hints:
                hook = partial(lambda path, block, args, output: seen.update({path: output}), path)
                hooks.enter_context(module.get_submodule(path).register_forward_hook(hook))
            result = twins.runner(module, inputs)
        return [result, *(seen.get(path) for path in hints)]

    def error(inputs: Inputs) -> torch.Tensor:
        real = real_tokens(inputs, twins.runner.device)
        with torch.no_grad():
            targets = outputs(twins.dense, inputs)
        actual = outputs(twins.pruned, inputs)
        errors = [
            squared_error(floats_in(output), floats_in(target, brief.output_indices.get(path, ())), real)
            for path, output, target in zip(hints, actual[1:], targets[1:], strict=True)
        ]
        final, wanted = floats_in(actual[0]), floats_in(targets[0])
        errors += [] if is_language else [squared_error(final, wanted, real)]
        if is_language or (prediction == "class" and len(wanted) == 1 and wanted[0].ndim == 2):
            errors.append(_divergence(final[0], wanted[0], real if is_language else None))
        return sum((error for error in errors if error.isfinite()), torch.zeros(()))

    def held_error() -> float:
        return fmean(float(error(inputs)) for inputs in samples.held)

    def turn(number: int) -> Iterator[Inputs]:
        order = np.random.default_rng([brief.seed, number]).permutation(len(samples.fit))
        own = (samples.fit[index] for index in order)
        if samples.view is None:
            return own
        varied = samples.view(number)
        # A few samples, seen again and again, would be learnt by heart.
        return chain.from_iterable(zip(own, varied, strict=False)) if samples.plenty > 2 else varied

    def losses() -> Iterator[Callable[[], torch.Tensor]]:
        for inputs in islice(chain.from_iterable(map(turn, count(1000))), steps):
            yield partial(error, inputs)
            advance()

    with watching(twins.pruned, energy := Energy(tensors)):
        before = held_error()
    rate = _LANGUAGE_RATE if is_language else _RATE
    after = descend(tensors, energy.amplitudes(), losses(), steps, rate, held_error, before)
    return Errors(before**0.5, after**0.5)


def _divergence(scores: torch.Tensor, wanted: torch.Tensor, real: torch.Tensor | None) -> torch.Tensor:
    """Most classes are unlikely for any one sample, and errors there do not matter."""
    rows = [(t.flatten(0, -2) if real is None else t[real]).float().log_softmax(-1) for t in (scores, wanted)]
    return F.kl_div(rows[0], rows[1], reduction="batchmean", log_target=True)
