"""Calibration has all batches in flight at once, which is sound only if one forward pass cannot disturb another."""

from functools import partial
from typing import Any

import torch

from prunecli.errors import InputError, trying
from prunecli.models.inputs import Inputs
from prunecli.models.model import Model
from prunecli.recovery.descent import floats_in
from prunecli.recovery.events import Listener, watching
from prunecli.recovery.runner import Runner
from prunecli.recovery.samples import Samples, first_samples
from prunecli.recovery.twins import make_twins
from prunecli.recovery.walk import Walk


def require_isolated_passes(model: Model, runner: Runner, samples: Samples) -> None:
    """Run two batches in turns, a layer at a time. Each must give what it gives alone."""
    twins = make_twins(model, runner, lambda dense: {}, ())
    twins.load(twins.dense_tensors, {})
    first, second = (first_samples(batches[0], 2) for batches in (samples.held, samples.fit))

    def forward(inputs: Inputs, listener: Listener) -> Any:
        with watching(twins.dense, listener):
            return runner(twins.dense, inputs)

    def in_turns(*batches: Inputs) -> list[torch.Tensor]:
        walks = [Walk(partial(forward, inputs), runner.device) for inputs in batches]
        running = walks
        try:
            while running:
                for walk in running:
                    walk.advance()
                running = [walk for walk in running if walk.event]
        finally:
            for walk in walks:
                walk.close()
        return floats_in(walks[0].result)

    alone, together = [], list[torch.Tensor]()
    with trying():  # a model that fixes its batch size cannot be tried on two samples
        alone = in_turns(first)
        together = in_turns(first, second)
    # A model that draws random numbers differs from itself anyway.
    if alone and not _are_close(together, alone) and _are_close(in_turns(first), alone):
        raise InputError(
            "The model keeps a batch's values on the module during its forward, so it cannot be calibrated. "
            "Pass them on as local variables, or prune without --calibration and run `finetune`."
        )
    twins.release(twins.dense_tensors)


def _are_close(first: list[torch.Tensor], second: list[torch.Tensor]) -> bool:
    return len(first) == len(second) and all(
        a.shape == b.shape and torch.allclose(a, b, rtol=1e-3, atol=1e-5, equal_nan=True)
        for a, b in zip(first, second, strict=True)
    )
