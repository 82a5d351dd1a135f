"""Distilling the dense model into the whole pruned one (Hinton et al. 2015), with hints as in FitNets."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain, count, islice
from statistics import fmean
from typing import Any

import numpy as np
import torch

from prunecli.calibrate.agreement import Prediction
from prunecli.calibrate.forward.events import Watcher
from prunecli.calibrate.forward.input_rms import InputRms
from prunecli.calibrate.forward.pair import ModelPair
from prunecli.calibrate.gradient.adam import descend
from prunecli.calibrate.gradient.losses import divergence, floats_in, squared_error
from prunecli.calibrate.layerwise.fit import Errors
from prunecli.calibrate.samples import Samples, real_tokens
from prunecli.models.inputs import Inputs

_KEPT_ELEMENTS = 1 << 28
_POOLED = 4  # what the mean of a text's features counts for beside its tokens', since an embedding is that mean
_LINES_RATE = 0.01
_LANGUAGE_RATE, _RATE = 0.0015, 0.0003  # a batch of text has a target for every token, so its gradient is less noisy


def distil(
    pair: ModelPair,
    samples: Samples,
    prediction: Prediction,
    hints: Sequence[str],
    steps: int,
    advance: Callable[[], None],
) -> Errors:
    """The outputs of the blocks named in `hints` count beside the model's: they say far more of each sample."""
    plan, is_language = pair.plan, pair.model.info.task == "language"
    tensors = {name: tensor for name, tensor in pair.pruned_tensors.items() if name in plan.trainable}

    known: dict[int, Any] = dict.fromkeys(map(id, samples.fit))  # the dense model's outputs, where they are small

    def outputs(module: torch.nn.Module, inputs: Inputs) -> list[Any]:
        seen: dict[str, Any] = {}
        with ExitStack() as hooks:
            for path in hints:
                hook = partial(lambda path, block, args, output: seen.update({path: output}), path)
                hooks.enter_context(module.get_submodule(path).register_forward_hook(hook))
            result = pair.runner(module, inputs)
        return [result, *(seen.get(path) for path in hints)]

    def error(inputs: Inputs) -> torch.Tensor:
        real, written = (
            real_tokens(inputs, pair.runner.device, key) for key in ("attention_mask", "decoder_attention_mask")
        )
        if (targets := known.get(id(inputs))) is None:
            with torch.no_grad():
                targets = outputs(pair.dense, inputs)
            if id(inputs) in known and sum(t.numel() for t in floats_in(targets)) * len(known) < _KEPT_ELEMENTS:
                known[id(inputs)] = targets
        actual = outputs(pair.pruned, inputs)
        errors = [
            squared_error(
                floats_in(output),
                floats_in(target, plan.output_indices.get(path, ())),
                real if written is None else written,
            )
            for path, output, target in zip(hints, actual[1:], targets[1:], strict=True)
        ]
        final, wanted = floats_in(actual[0]), floats_in(targets[0])
        errors += [] if is_language or prediction == "sequence" else [squared_error(final, wanted, real)]
        if prediction is None and real is not None and wanted and wanted[0].shape[:-1] == real.shape:
            mean, wanted_mean = (
                (own[0] * real[..., None]).sum(1) / real.sum(1, keepdim=True) for own in (final, wanted)
            )
            errors.append(_POOLED * squared_error([mean], [wanted_mean], None))
        if is_language or (prediction == "class" and len(wanted) == 1 and wanted[0].ndim == 2):
            errors.append(divergence(final[0], wanted[0], real if is_language else None))
        elif prediction == "sequence":
            errors.append(divergence(final[0], wanted[0], written))
        return sum((error for error in errors if error.isfinite()), torch.zeros(()))

    def held_error() -> float:
        return fmean(float(error(inputs)) for inputs in samples.held)

    def turn(number: int) -> Iterator[Inputs]:
        order = np.random.default_rng([plan.seed, number]).permutation(len(samples.fit))
        own = (samples.fit[index] for index in order)
        if samples.augment is None:
            return own
        varied = samples.augment(number)
        # A few samples, seen again and again, would be learnt by heart.
        return chain.from_iterable(zip(own, varied, strict=False)) if samples.surplus > 2 else varied

    def losses() -> Iterator[Callable[[], torch.Tensor]]:
        for inputs in islice(chain.from_iterable(map(turn, count(1000))), steps):
            yield partial(error, inputs)
            advance()

    with Watcher(pair.pruned, meter := InputRms(tensors)):
        before = held_error()
    rate = _LANGUAGE_RATE if is_language else _RATE
    if plan.is_slimming and samples.are_many_lines:  # too many to learn by heart; the deeper the cut, the further to go
        rate = _LINES_RATE * min(before**0.5, 1)
    after = descend(tensors, meter.result(), losses(), steps, rate, held_error, before)
    return Errors(before**0.5, after**0.5)
