"""Gradient steps on one block, from the pruned model's inputs towards the dense model's outputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, count, islice
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from prunecli.models.inputs import Inputs, map_tensors
from prunecli.recovery.descent import descend, floats_in, squared_error
from prunecli.recovery.energy import Energy
from prunecli.recovery.events import watching
from prunecli.recovery.layers import Errors
from prunecli.recovery.twins import Twins

_RATE = 0.012


class Example(NamedTuple):
    inputs: Inputs
    output: Any  # as the closed forms left it
    target: Any
    real: torch.Tensor | None


@dataclass(frozen=True)
class Block:
    twins: Twins
    module: nn.Module
    tensors: Mapping[str, torch.Tensor]  # that may change
    output_indices: Sequence[Mapping[int, torch.Tensor]]
    changes_input: bool

    def run(self, inputs: Inputs) -> Any:
        with self.twins.runner.casting():
            return Inputs(*map_tensors(inputs.values, torch.clone if self.changes_input else torch.detach)).run(
                self.module
            )

    def error(self, example: Example, output: Any = None) -> torch.Tensor:
        output = self.run(example.inputs) if output is None else output
        return squared_error(floats_in(output), floats_in(example.target, self.output_indices), example.real)


def refine(
    block: Block, fit: Sequence[Example], held: Sequence[Example], steps: int, seed: int, advance: Callable[[], None]
) -> Errors | None:
    """None if the block cannot be run on its own."""
    before = fmean(float(block.error(example, example.output)) for example in held)

    def held_error() -> float:
        return fmean(float(block.error(example)) for example in held)

    with watching(block.twins.pruned, energy := Energy(block.tensors)):
        if not abs(held_error() - before) < 0.05 * before:  # it keeps state between calls, or is exact already
            return None

    def losses() -> Iterator[Callable[[], torch.Tensor]]:
        turns = (np.random.default_rng([seed, turn]).permutation(len(fit)) for turn in count())
        for index in islice(chain.from_iterable(turns), steps):
            yield partial(block.error, fit[index])
            advance()

    after = descend(block.tensors, energy.amplitudes(), losses(), steps, _RATE, held_error, before)
    return Errors(before**0.5, after**0.5)
