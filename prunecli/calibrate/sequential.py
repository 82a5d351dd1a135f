"""The pass that repairs a model in order: each layer in closed form, then each block by gradient steps.

Every batch runs through the dense and the pruned model side by side. The pruned one's input carries the errors of all
that came before, and the target is always the dense one's output, so each step also undoes some of those errors.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch

from prunecli.calibrate.effort import Effort
from prunecli.calibrate.forward.coroutine import Coroutine, Place
from prunecli.calibrate.forward.events import Entry, Exit, Normalising, Use
from prunecli.calibrate.forward.lockstep import Lockstep, advance, close
from prunecli.calibrate.forward.spill import kept
from prunecli.calibrate.gradient.blocks import Block, Example, finetune_block
from prunecli.calibrate.layerwise.fit import Errors, LayerInputs, collect, fit_layer, target_for
from prunecli.calibrate.layerwise.head import on_dense_features, restore_confidence
from prunecli.calibrate.layerwise.norms import correct_norm
from prunecli.calibrate.resume import ResumeLog
from prunecli.calibrate.schedule import Schedule
from prunecli.data.source import derive_seed
from prunecli.models.info import within
from prunecli.models.inputs import Inputs, map_tensors


class _Shared(NamedTuple):
    """The last layer's inputs, for a next that reads the same tensors, as k does after q."""

    tensors: Sequence[torch.Tensor]
    likeness: object
    inputs: LayerInputs


@dataclass(eq=False)
class SequentialPass:
    lockstep: Lockstep
    effort: Effort
    schedule: Schedule
    log: ResumeLog
    report_progress: Callable[[int], None]
    _views: int = 1  # of the samples that have joined, the plain ones included
    _exits: int = 0
    _is_done: bool = False
    _seen: set[tuple[str, float]] = field(default_factory=set)
    _changed: set[str] = field(default_factory=set)  # since the log's last entry
    _errors: dict[str, list[Errors]] = field(default_factory=dict)  # likewise
    _block_inputs: dict[str, dict[Coroutine, Inputs]] = field(default_factory=dict)
    _shared: _Shared | None = None

    def __post_init__(self) -> None:
        self.pair, self.profile, self.samples = self.lockstep.pair, self.lockstep.profile, self.lockstep.samples
        self.plan, self.batches = self.pair.plan, self.lockstep.batches

    @property
    def _is_fitting(self) -> bool:
        """Through the blocks that the log has already, the batches only run."""
        return not self._is_done and self._exits >= len(self.log.entries)

    def run(self) -> Iterator[tuple[Any, Any]]:
        """Yields both models' outputs for each held-out batch. Those can be large, so they come one at a time."""
        self.pair.load(self.pair.dense_tensors.keys() - self.pair.model.absent, self.log.tensors)
        with self.lockstep.opened():
            self.lockstep.start(self.samples.held, is_held=True)
            self.lockstep.start(self.samples.fit, is_held=False)
            self._handle_stops()
            self._is_done = True
            self._record_the_rest()
            for dense, pruned, *_ in (batch for batch in self.batches if batch.is_held):
                self.lockstep.running[:] = dense, pruned
                self._handle_stops()
                yield dense.result, pruned.result
                dense.result = pruned.result = None

    def _handle_stops(self) -> None:
        handlers = {Entry: self._enter_block, Use: self._at_layer, Normalising: self._at_norm, Exit: self._leave_block}
        for place, here in self.lockstep.stops():
            handlers[place.kind](place, here)

    def _enter_block(self, place: Place, here: Sequence[Coroutine]) -> None:
        block = place.name
        self.pair.load(self.pair.model.on_disk.get(block, ()), self.log.tensors)
        if self.samples.augment and self._views < self.schedule.views.get(block, 1) and not self._is_done:
            # Views join where the activations have become small enough. This stop then comes again, for the next.
            self.lockstep.start(self.samples.augment(self._views), is_held=False, at=place)
            self._views += 1
            return
        if block in self.schedule.steps and self._is_fitting and not here[0].event.is_routed:
            passes = (batch.pruned for batch in self.batches if batch.pruned.place == place)
            self._block_inputs[block] = {own: self._kept(own.event.inputs, block) for own in passes}
        advance(here)

    def _kept(self, inputs: Inputs, block: str) -> Inputs:
        if block not in self.profile.mutating:
            return Inputs(*map_tensors(inputs.values, lambda tensor: tensor))
        return kept(Inputs(*map_tensors(inputs.values, torch.clone)), self.samples.spill)

    def _is_due(self, place: Place) -> bool:
        """A weight or a norm that runs several times is fitted at its first."""
        is_new = place[1:] not in self._seen
        self._seen.add(place[1:])
        return is_new and self._is_fitting and place.name in self.plan.changeable

    def _at_layer(self, place: Place, here: Sequence[Coroutine]) -> None:
        if any(batch.pruned.place == place and not batch.is_held for batch in self.batches) and self._is_due(place):
            self._fit_layer(place)
        self.report_progress(self.schedule.layers.get(place[1:], 0) * (not self._is_done))
        advance(here)

    def _fit_layer(self, place: Place) -> None:
        fit = self.lockstep.activations(place, is_held=False)
        held = self.lockstep.activations(place, is_held=True) if self.samples.count > 1 else []
        use, tensors = fit[0].pruned, [batch.pruned.x for batch in fit]
        if (target := target_for(use, self.pair, self.profile)) is None:
            return
        as_they_come, is_head = (fit, held), use.name == self.profile.head and target.importance != "wanda"
        if is_head and self.profile.lacks_classes:
            fit, held = ([on_dense_features(batch, target.kept) for batch in own] for own in (fit, held))
            target, self._shared = replace(target, lacks_classes=True), None
        if all(batch.skips for batch in (*fit, *held)):
            target = target.with_skip()
        else:
            fit, held = ([batch._replace(skips=None) for batch in own] for own in (fit, held))
        likeness = (use.convolution, target.is_centred, len(tensors), target.has_skip and use.name)
        if not (self._shared and self._shared.likeness == likeness and all(map(is_, self._shared.tensors, tensors))):
            self._shared = None  # frees the last Hessian before the next is made
            seed, arithmetic = derive_seed(self.plan.seed, len(self._seen)), self.pair.runner.arithmetic
            self._shared = _Shared(
                tensors, likeness, collect(fit, held, target, self.effort.rows_per_column, arithmetic, seed)
            )
        if errors := fit_layer(use, target, self._shared.inputs, self.effort.rounds):
            self._errors.setdefault(use.name, []).append(errors)
        if is_head and held:
            restore_confidence(*as_they_come, target)
        if self._shared.inputs.hessian.moments.is_projected or use.convolution:
            self._shared = None
        for name, tensor in ((use.name, use.weight), (target.bias, use.bias)):
            if name:
                self.pair.round(name, tensor)
                self._changed.add(name)

    def _at_norm(self, place: Place, here: Sequence[Coroutine]) -> None:
        batches = [b for b in self.batches if b.dense.place == place == b.pruned.place and not b.is_held]
        if batches and self._is_due(place):
            channels, norm = self.plan.indices.get(place.name, {}).get(0), batches[0].pruned.event
            correct_norm([b.pruned.event for b in batches], [b.dense.event for b in batches], channels)
            self.pair.round(place.name, norm.mean, norm.variance)
            self._changed.update({place.name, place.name.removesuffix("mean") + "var"} & self.plan.changeable)
        advance(here)

    def _leave_block(self, place: Place, here: Sequence[Coroutine]) -> None:
        pair, path = self.pair, place.name
        self._shared, inputs, errors = None, self._block_inputs.pop(path, {}), None
        names = within(path, pair.pruned_tensors)
        trainable = {name: pair.pruned_tensors[name] for name in names if name in self.plan.trainable}
        module, indices = pair.pruned.get_submodule(path), self.plan.output_indices.get(path, ())
        block = Block(pair, module, trainable, indices, path in self.profile.mutating)
        if self._is_fitting:
            errors = self._finetune(block, place, inputs)
            self._changed.update(self.plan.changeable.intersection(names))
            self._record(path, errors)
        if errors is None and not self._is_done:
            self.report_progress(self.schedule.steps.get(path, 0) * self.schedule.step_work.get(path, 0))
        self._exits += 1
        if path == self.schedule.last_block and not self._is_done:
            self.lockstep.running.clear()
            close([batch for batch in self.batches if not batch.is_held])
        for paused in (paused for paused in here if paused.event):  # a trained block's outputs are made anew
            paused.advance(block.run(inputs.pop(paused)) if errors and paused in inputs else None)
        pair.release(pair.model.on_disk.get(path, ()))

    def _finetune(self, block: Block, place: Place, inputs: dict[Coroutine, Inputs]) -> Errors | None:
        fit, held = list[Example](), list[Example]()
        for dense, pruned, is_held, real, _ in self.batches:
            if pruned in inputs and dense.place == place == pruned.place:
                (held if is_held else fit).append(
                    Example(inputs[pruned], pruned.event.output, dense.event.output, real)
                )
        if not (fit and held and block.tensors):
            return None
        steps, work = self.schedule.steps[place.name], self.schedule.step_work[place.name]
        seed = derive_seed(self.plan.seed, self._exits)
        return finetune_block(block, fit, held, steps, seed, lambda: self.report_progress(work))

    def _record(self, block: str | None, errors: Errors | None) -> None:
        layer_errors = {name: np.mean(own, 0).tolist() for name, own in self._errors.items()}
        self.pair.store(sorted(self._changed), self.log, {"block": block, "errors": errors, "layers": layer_errors})
        self._changed.clear()
        self._errors.clear()

    def _record_the_rest(self) -> None:
        """What lies outside the blocks, and the masks of what no sample reached. Slimming's edits cover that."""
        pair = self.pair
        for names in (list(pair.loaded), *pair.model.on_disk.values()):
            changeable = () if self.plan.is_slimming else self.plan.changeable.intersection(names)
            self._changed.update(name for name in changeable if not pair.is_stored(name, self.log.tensors))
            if self._changed:
                pair.load(names, self.log.tensors)
                self._record(None, None)
                pair.release(pair.model.absent)
