"""Block fine-tuning (as in BRECQ, Li et al. 2021): minimise |block(pruned model's input) − dense block's output|²."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, count, islice
from math import inf
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from prunecli.calibrate.forward.events import Watcher
from prunecli.calibrate.forward.input_rms import InputRms
from prunecli.calibrate.forward.pair import ModelPair
from prunecli.calibrate.gradient.adam import descend
from prunecli.calibrate.gradient.losses import floats_in, squared_error
from prunecli.calibrate.layerwise.fit import Errors
from prunecli.errors import trying
from prunecli.models.inputs import Inputs, map_tensors, tensors_in

_RATE = 0.012
_POSITIONS, _MOST_PARTS = 640, 4
_TOKENS_PER_CHANNEL = 4


class Example(NamedTuple):
    inputs: Inputs
    output: Any  # as the closed forms left it
    target: Any
    real: torch.Tensor | None


@dataclass(frozen=True)
class Block:
    pair: ModelPair
    module: nn.Module
    tensors: Mapping[str, torch.Tensor]  # that may change
    output_indices: Sequence[Mapping[int, torch.Tensor]]
    changes_input: bool

    def run(self, inputs: Inputs) -> Any:
        with self.pair.runner.casting():
            return Inputs(*map_tensors(inputs.values, torch.clone if self.changes_input else torch.detach)).run(
                self.module
            )

    def error(self, example: Example, output: Any = None) -> torch.Tensor:
        output = self.run(example.inputs) if output is None else output
        return squared_error(floats_in(output), floats_in(example.target, self.output_indices), example.real)


def finetune_block(
    block: Block, fit: Sequence[Example], held: Sequence[Example], steps: int, seed: int, advance: Callable[[], None]
) -> Errors | None:
    """None if the block cannot be run on its own."""
    before = fmean(float(block.error(example, example.output)) for example in held)

    def held_error() -> float:
        return fmean(float(block.error(example)) for example in held)

    again = inf
    with trying(), Watcher(block.pair.pruned, meter := InputRms(block.tensors)):
        again = held_error()
    if not abs(again - before) < 0.05 * before:  # it needs its surroundings, or is exact already
        return None

    parts = _parts(fit[0])

    def losses() -> Iterator[Callable[[], torch.Tensor]]:
        turns = (np.random.default_rng([seed, turn]).permutation(len(fit) * parts) for turn in count())
        for step, index in enumerate(islice(chain.from_iterable(turns), steps * parts)):
            yield partial(block.error, _part(fit[index // parts], index % parts, parts))
            if step % parts == 0:
                advance()

    # With many positions there is no fear of fitting the samples alone.
    rate = _RATE * (2 if parts > 1 or _has_many_tokens(fit[0]) else 1)
    after = descend(block.tensors, meter.result(), losses(), steps * parts, rate, held_error, before)
    return Errors(before**0.5, after**0.5)


def _has_many_tokens(example: Example) -> bool:
    shapes = [tensor.shape for tensor in floats_in(example.target)[:1] if tensor.ndim == 3]
    return any(shape[0] * shape[1] >= max(2 * _POSITIONS, _TOKENS_PER_CHANNEL * shape[2]) for shape in shapes)


def _parts(example: Example) -> int:
    """A few large feature maps give as good a gradient as a batch of them, so the same work makes more steps."""
    tensors = list(tensors_in((example.inputs.values, example.target)))
    if not all(tensor.ndim == 4 and len(tensor) == len(tensors[0]) for tensor in tensors):
        return 1
    return max(min(min(tensor[:, 0].numel() for tensor in tensors) // _POSITIONS, len(tensors[0]), _MOST_PARTS), 1)


def _part(example: Example, index: int, parts: int) -> Example:
    def some(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.tensor_split(min(parts, len(tensor)))[index % len(tensor)]

    return (
        Example(Inputs(*map_tensors(example.inputs.values, some)), None, map_tensors(example.target, some), None)
        if parts > 1
        else example
    )
