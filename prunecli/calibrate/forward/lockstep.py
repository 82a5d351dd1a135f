"""The one iterator over a model's layers: every batch reaches a layer before any goes through it.

So a layer can be changed from all its inputs, and the next layer sees the result, for one forward pass in all.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from prunecli.calibrate.forward.activations import Activations
from prunecli.calibrate.forward.coroutine import Coroutine, Place
from prunecli.calibrate.forward.events import (
    Entry,
    Event,
    Exit,
    Listener,
    Normalising,
    Use,
    Watcher,
    announcing,
    input_axis,
)
from prunecli.calibrate.forward.pair import ModelPair, make_pair
from prunecli.calibrate.forward.profile import Profile
from prunecli.calibrate.forward.spill import Held
from prunecli.calibrate.gradient.losses import floats_in
from prunecli.calibrate.samples import Samples, first_samples, real_tokens, size_of
from prunecli.errors import InputError, trying
from prunecli.graph.reindex import reindex
from prunecli.models.inputs import Inputs, tensors_in
from prunecli.models.model import Model
from prunecli.models.structure import is_inside
from prunecli.usercode import blame


class Batch(NamedTuple):
    dense: Coroutine
    pruned: Coroutine  # the same one if only the dense model runs
    is_held: bool  # out of the fit, to validate it
    real: torch.Tensor | None  # [samples, tokens]: which are not padding
    size: int


class _Spilling(Watcher):
    """Notes each tensor that the pass makes, and lets those that are alive at a pause go to disk."""

    def __init__(self, module: nn.Module, listener: Listener, held: Held) -> None:
        super().__init__(module, self._pause)
        self.held, self.outer = held, listener

    def _pause(self, event: Event) -> Any:
        self.held.settle()
        self.held.add(tensors_in(reply := self.outer(event)))
        return reply

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        results = result if type(result) in (tuple, list) else (result,)
        self.held.add(own for own in results if torch.is_tensor(own) and self._owner(own) is None)
        return result

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        self.held.release()


@dataclass(eq=False)
class Lockstep:
    pair: ModelPair
    profile: Profile
    samples: Samples
    is_dense_only: bool = False
    batches: list[Batch] = field(default_factory=list)
    running: list[Coroutine] = field(default_factory=list)  # those that `stops` attends to

    @contextmanager
    def opened(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module in (self.pair.dense, self.pair.pruned):
                stack.enter_context(announcing(module, self.pair.model.info))
            stack.callback(close, self.batches)
            yield

    def start(self, batches: Iterable[Inputs], is_held: bool, at: Place | None = None) -> None:
        """Run them to their first event, or to `at`."""
        runner, modules = self.pair.runner, [self.pair.dense, *[self.pair.pruned] * (not self.is_dense_only)]

        def forward(module: nn.Module, inputs: Inputs, listener: Listener) -> Any:
            if module is self.pair.pruned:
                listener = partial(self._in_dense_order, listener)
            with (
                blame(f"Running the model on {self.samples.name}"),
                _Spilling(module, listener, Held(self.samples.spill)) as watcher,
            ):
                watcher.held.add(tensors_in(inputs.values))
                return runner(module, inputs)

        for inputs in map(runner.prepared, batches):
            passes = [Coroutine(partial(forward, module, inputs), runner.device) for module in modules]
            self.running += passes
            self.batches.append(
                Batch(passes[0], passes[-1], is_held, real_tokens(inputs, runner.device), size_of(inputs))
            )
            for own in passes:
                own.advance()
                while at and own.place not in (None, at):
                    own.advance()

    def _in_dense_order(self, listener: Listener, event: Event) -> Any:
        """An expert is known by its place in the dense stack."""
        kept = self.pair.plan.indices.get(event.name, {}).get(0)
        if isinstance(event, Use) and kept is not None and event.weight.ndim < self.pair.dense_tensors[event.name].ndim:
            dense = self.pair.dense_tensors[event.name]
            event = event._replace(start=int(kept[round(event.start * len(kept))]) / len(dense))
        return listener(event)

    def stops(self) -> Iterator[tuple[Place, list[Coroutine]]]:
        """The next place and the passes that stand at it, which the caller advances. `running` may change meanwhile.

        Passes part only where the model branches on values. Those further behind go first, so that they meet again.
        """
        order = {name: index for index, name in enumerate([*self.pair.dense_tensors, *self.profile.elements])}
        modules = {name.rpartition(".")[0]: index for name, index in reversed(order.items())}

        def rank(place: Place) -> tuple[float, ...]:
            # A stack of experts is used one expert after another, each with all its weights.
            module = modules.get(place.name.rpartition(".")[0], 0) if place.kind in (Use, Normalising) else 0
            return place.kind is Entry, place.kind is Exit, module, place.start, order.get(place.name, 0)

        while places := [own.place for own in self.running if own.place]:
            first = min(dict.fromkeys(places), key=rank)
            yield first, [own for own in self.running if own.place == first]

    def activations(self, place: Place, is_held: bool) -> list[Activations]:
        """The inputs of the layer at this place, for each batch that has reached it."""
        batches = (batch for batch in self.batches if batch.pruned.place == place and batch.is_held == is_held)
        return [self._activations(batch) for batch in batches]

    def _activations(self, batch: Batch) -> Activations:
        use, dense = batch.pruned.event, batch.dense.event
        indices = self.pair.plan.indices.get(use.name, {})
        has_dense = not self.is_dense_only and batch.dense.place == batch.pruned.place
        is_aligned = has_dense and not use.is_routed and len(use.x) == len(dense.x)
        if has_dense and not is_aligned and not (use.convolution and use.convolution.groups > 1):
            kept = indices.get(input_axis(self.pair.dense_tensors[use.name], dense) or 0)
            if kept is not None:  # the two models' rows are other tokens, and the dense model's alone do as well
                narrowed = dense.x.index_select(1 if use.convolution else -1, kept.to(dense.x.device))
                return Activations(use._replace(x=narrowed), dense, None)
        # A weight that is used again must not learn to undo the errors that precede its first use.
        is_wanted = indices or self.profile.visits[use.name, use.start] <= 1
        class_tokens = batch.size if self.profile.has_class_token and not use.is_routed else 0
        skips = None
        if is_aligned and (kind := self.skip_of(use.name)):
            outputs = indices.get(1 - (input_axis(self.pair.dense_tensors[use.name], dense) or 0))
            skips = reindex(dense.streams[kind], {} if outputs is None else {2: outputs}), use.streams[kind]
        return Activations(use, dense if is_wanted and is_aligned else None, batch.real, class_tokens, skips)

    def skip_of(self, name: str) -> str | None:
        """After slimming, a layer that writes to a residual stream is fitted so that the sum is the dense model's."""
        is_fitted = self.pair.plan.is_slimming and not is_inside(name, self.profile.late_vit_blocks)
        return self.profile.skips.get(name) if is_fitted and self.profile.visits[name, 0.0] == 1 else None


def advance(passes: Sequence[Coroutine]) -> None:
    for own in passes:
        own.advance()


def close(batches: Sequence[Batch]) -> None:
    for batch in batches:
        batch.dense.close()
        batch.pruned.close()


def require_isolated_passes(model: Model, profile: Profile, samples: Samples) -> None:
    """All batches are in flight at once, so each must give what it gives alone."""
    pair = make_pair(model, profile.runner)
    pair.load(pair.dense_tensors, {})
    first, second = (first_samples(batches[0], 2) for batches in (samples.held, samples.fit))

    def first_output(*batches: Inputs) -> list[torch.Tensor]:
        lockstep = Lockstep(pair, profile, samples, is_dense_only=True)
        with lockstep.opened():
            lockstep.start(batches, is_held=False)
            for _, here in lockstep.stops():
                advance(here)
        return floats_in(lockstep.batches[0].dense.result)

    def is_as_alone(outputs: list[torch.Tensor]) -> bool:
        pairs = zip(outputs, alone, strict=False)
        return all(a.shape == b.shape and torch.allclose(a, b, 1e-3, 1e-5, equal_nan=True) for a, b in pairs)

    alone, together = [], list[torch.Tensor]()
    with trying():  # a model that fixes its batch size cannot be tried on two samples
        alone = first_output(first)
        together = first_output(first, second)
    # A model that draws random numbers differs from itself anyway.
    if alone and not (together and is_as_alone(together)) and is_as_alone(first_output(first)):
        raise InputError(
            "The model keeps a batch's values on the module during its forward, so it cannot be calibrated. "
            "Pass them on as local variables, or prune without --calibration and run `finetune`."
        )
    pair.release(pair.dense_tensors)
