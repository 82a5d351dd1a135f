"""The one pass through the model that repairs it: each layer in closed form, then each block by gradient."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from operator import is_
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import nn

from prunecli.data.source import derive_seed
from prunecli.models.blocks import find_blocks, within
from prunecli.models.inputs import Inputs, map_tensors
from prunecli.recovery import layers
from prunecli.recovery.brief import Brief
from prunecli.recovery.effort import Effort
from prunecli.recovery.events import Entry, Exit, Listener, Norm, Use, announcing, watching
from prunecli.recovery.journal import Journal
from prunecli.recovery.refinement import Block, Example, refine
from prunecli.recovery.samples import Samples, real_tokens, size_of
from prunecli.recovery.sightings import Sighting
from prunecli.recovery.survey import Survey
from prunecli.recovery.tasks import task_for, without_removed
from prunecli.recovery.twins import Twins
from prunecli.recovery.walk import Place, Walk, stations
from prunecli.recovery.workload import Workload
from prunecli.usercode import blame


class Pair(NamedTuple):
    """One batch in both models."""

    dense: Walk
    pruned: Walk
    is_held: bool
    real: torch.Tensor | None
    size: int


class _Shared(NamedTuple):
    """The last layer's evidence, for a next that reads the same input as k does after q."""

    inputs: Sequence[torch.Tensor]
    likeness: object
    evidence: layers.Evidence


@dataclass(eq=False)
class Pass:
    twins: Twins
    brief: Brief
    samples: Samples
    survey: Survey
    effort: Effort
    workload: Workload
    journal: Journal
    advance: Callable[[int], None]
    _pairs: list[Pair] = field(default_factory=list)
    _walks: list[Walk] = field(default_factory=list)  # that take part now
    _views: int = 1
    _exits: int = 0
    _is_done: bool = False
    _seen: set[tuple[str, float]] = field(default_factory=set)
    _changed: set[str] = field(default_factory=set)  # since the journal's last entry
    _errors: dict[str, list[layers.Errors]] = field(default_factory=dict)  # likewise
    _entries: dict[str, dict[Walk, Inputs]] = field(default_factory=dict)
    _last_error: float = 0.0
    _shared: _Shared | None = None

    @property
    def _is_fitting(self) -> bool:
        """Through the blocks that the journal has already, the batches only run."""
        return not self._is_done and self._exits >= len(self.journal.entries)

    def run(self) -> Iterator[tuple[Any, Any]]:
        """Yields both models' outputs for each held-out batch. Those can be large, so they come one at a time."""
        twins = self.twins
        twins.load(twins.dense_tensors.keys() - twins.model.absent, self.journal.tensors)
        with ExitStack() as stack:
            for module in (twins.dense, twins.pruned):
                stack.enter_context(announcing(find_blocks(module)))
            stack.callback(_close, self._pairs)
            self._start(self.samples.held, is_held=True)
            self._start(self.samples.fit, is_held=False)
            self._go()
            self._is_done = True
            self._record_the_rest()
            for dense, pruned, *_ in (pair for pair in self._pairs if pair.is_held):
                self._walks[:] = dense, pruned
                self._go()
                yield dense.result, pruned.result
                dense.result = pruned.result = None

    def _go(self) -> None:
        order = {name: index for index, name in enumerate([*self.twins.dense_tensors, *self.survey.elements])}
        handlers = {Entry: self._enter, Use: self._fit, Norm: self._correct, Exit: self._leave}
        for place, here in stations(self._walks, order):
            handlers[place.kind](place, here)

    def _start(self, batches: Iterable[Inputs], is_held: bool, at: Place | None = None) -> None:
        twins, device = self.twins, self.twins.runner.device

        def forward(module: nn.Module, inputs: Inputs, listener: Listener) -> Any:
            with blame(f"Running the model on {self.samples.name}"), watching(module, listener):
                return twins.runner(module, inputs)

        for inputs in map(twins.runner.prepared, batches):
            dense, pruned = (Walk(partial(forward, module, inputs), device) for module in (twins.dense, twins.pruned))
            self._walks += [dense, pruned]
            self._pairs.append(Pair(dense, pruned, is_held, real_tokens(inputs, device), size_of(inputs)))
            for walk in (dense, pruned):
                walk.advance()
                while at and walk.place not in (None, at):
                    walk.advance()

    def _enter(self, place: Place, here: Sequence[Walk]) -> None:
        block = place.name
        self.twins.load(self.twins.model.on_disk.get(block, ()), self.journal.tensors)
        if self.samples.view and self._views < self.workload.views.get(block, 1) and not self._is_done:
            # Further views join where the activations have become small enough to hold them.
            self._start(self.samples.view(self._views), is_held=False, at=place)
            self._views += 1
            return
        if block in self.workload.steps and self._is_fitting and not cast(Entry, here[0].event).is_routed:
            keep = torch.clone if block in self.survey.mutating else torch.detach
            walks = (pair.pruned for pair in self._pairs if pair.pruned.place == place)
            self._entries[block] = {w: Inputs(*map_tensors(cast(Entry, w.event).inputs.values, keep)) for w in walks}
        _advance(here)

    def _is_due(self, place: Place) -> bool:
        is_new = place[1:] not in self._seen
        self._seen.add(place[1:])
        return is_new and self._is_fitting and place.name in self.brief.changeable

    def _fit(self, place: Place, here: Sequence[Walk]) -> None:
        pairs = [pair for pair in self._pairs if pair.pruned.place == place]
        if not all(pair.is_held for pair in pairs) and self._is_due(place):
            fit, held = ([self._sighting(pair) for pair in pairs if pair.is_held == wanted] for wanted in (False, True))
            self._fit_layer(fit, held if self.samples.count > 1 else [])
            del fit, held
        self.advance(self.workload.layers.get(place[1:], 0) * (not self._is_done))
        _advance(here)

    def _sighting(self, pair: Pair) -> Sighting:
        use, dense = cast(Use, pair.pruned.event), cast(Use, pair.dense.event)
        # A weight that is used again must not learn to undo the errors that precede its first use.
        is_wanted = use.name in self.brief.indices or self.survey.visits[use.name, use.start] <= 1
        is_aligned = pair.dense.place == pair.pruned.place and not use.is_routed and len(use.x) == len(dense.x)
        if (
            not is_aligned
            and pair.dense.place == pair.pruned.place
            and (narrowed := without_removed(dense, self.brief)) is not None
        ):
            return Sighting(use._replace(x=narrowed), dense, None)  # the dense model's rows do as well
        class_tokens = pair.size if self.survey.has_class_token and not use.is_routed else 0
        return Sighting(use, dense if is_wanted and is_aligned else None, pair.real, class_tokens)

    def _fit_layer(self, fit: Sequence[Sighting], held: Sequence[Sighting]) -> None:
        use, inputs = fit[0].pruned, [sighting.pruned.x for sighting in fit]
        task = task_for(use, self.twins, self.brief, self.survey)
        if task is None:
            return
        likeness = (use.convolution, task.is_centred, len(inputs))
        if not (self._shared and self._shared.likeness == likeness and all(map(is_, self._shared.inputs, inputs))):
            self._shared = None
            seed, arithmetic = derive_seed(self.brief.seed, len(self._seen)), self.twins.runner.arithmetic
            self._shared = _Shared(
                inputs, likeness, layers.collect(fit, held, task, self.effort.rows, arithmetic, seed)
            )
        if errors := layers.fit_layer(use, task, self._shared.evidence, self.effort.rounds):
            self._errors.setdefault(use.name, []).append(errors)
            self._last_error = errors.after
        if self._shared.evidence.problem.statistics.is_projected or use.convolution:
            self._shared = None
        self.twins.round(use.name, use.weight, use.bias if task.shifts_bias else None)
        self._changed.add(use.name)

    def _correct(self, place: Place, here: Sequence[Walk]) -> None:
        pairs = [pair for pair in self._pairs if pair.dense.place == place == pair.pruned.place and not pair.is_held]
        if pairs and self._is_due(place):
            kept = self.brief.indices.get(place.name, {}).get(0)
            layers.correct_norm(
                [cast(Norm, p.pruned.event) for p in pairs],
                [cast(Norm, p.dense.event) for p in pairs],
                kept,
                self._last_error,
            )
            self.twins.round(place.name, *cast(Norm, pairs[0].pruned.event)[1:3])
            self._changed.update({place.name, place.name.removesuffix("mean") + "var"} & self.brief.changeable)
        _advance(here)

    def _leave(self, place: Place, here: Sequence[Walk]) -> None:
        twins, path = self.twins, place.name
        self._shared, entries, errors = None, self._entries.pop(path, {}), None
        own = within(path, twins.pruned_tensors)
        block = Block(
            twins,
            twins.pruned.get_submodule(path),
            {name: twins.pruned_tensors[name] for name in own if name in self.brief.trainable},
            self.brief.output_indices.get(path, ()),
            path in self.survey.mutating,
        )
        if self._is_fitting:
            errors = self._refine(block, place, entries)
            self._changed.update(self.brief.changeable.intersection(own))
            self._record(path, errors)
        if errors is None and not self._is_done:
            self.advance(self.workload.steps.get(path, 0) * self.workload.step_work.get(path, 0))
        self._exits += 1
        if path == self.workload.last_block and not self._is_done:
            self._walks.clear()
            _close([pair for pair in self._pairs if not pair.is_held])
        for walk in (walk for walk in here if walk.event):
            walk.advance(block.run(entries.pop(walk)) if errors and walk in entries else None)
        twins.release(twins.model.on_disk.get(path, ()))

    def _refine(self, block: Block, place: Place, entries: dict[Walk, Inputs]) -> layers.Errors | None:
        examples: tuple[list[Example], list[Example]] = ([], [])
        for dense, pruned, is_held, real, _ in self._pairs:
            if pruned in entries and dense.place == place == pruned.place:
                examples[is_held].append(
                    Example(entries[pruned], cast(Exit, pruned.event).output, cast(Exit, dense.event).output, real)
                )
        if not (all(examples) and block.tensors):
            return None
        steps, work = self.workload.steps[place.name], self.workload.step_work[place.name]
        return refine(block, *examples, steps, derive_seed(self.brief.seed, self._exits), lambda: self.advance(work))

    def _record(self, block: str | None, errors: layers.Errors | None) -> None:
        layer_errors = {name: np.mean(own, 0).tolist() for name, own in self._errors.items()}
        self.twins.store(
            sorted(self._changed), self.journal, {"block": block, "errors": errors, "layers": layer_errors}
        )
        self._changed.clear()
        self._errors.clear()
        self._last_error = 0.0

    def _record_the_rest(self) -> None:
        """What lies outside the blocks, and the first cut of what no sample reached."""
        twins = self.twins
        for names in (list(twins.loaded), *twins.model.on_disk.values()):
            self._changed.update(
                name
                for name in self.brief.changeable.intersection(names)
                if not twins.is_stored(name, self.journal.tensors)
            )
            if self._changed:
                twins.load(names, self.journal.tensors)
                self._record(None, None)
                twins.release(twins.model.absent)


def _close(pairs: Sequence[Pair]) -> None:
    for pair in pairs:
        pair.dense.close()
        pair.pruned.close()


def _advance(walks: Sequence[Walk]) -> None:
    for walk in walks:
        walk.advance()
