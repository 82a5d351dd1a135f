"""One pass over a checkpoint: prune the layers that have a pattern, and measure and copy the rest."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from prunecli.checkpoint.tensor import Shape, Tensor
from prunecli.checkpoint.writer import Writer
from prunecli.pattern import Custom
from prunecli.progress import progress
from prunecli.sparsity.choosers import make_choosers
from prunecli.sparsity.effective import EffectiveWeight, effective_weight, in_order
from prunecli.sparsity.layer import Layer
from prunecli.sparsity.measurement import USUAL_GROUPS, Measurement, measuring_work, merge
from prunecli.sparsity.prune import Outlet, Tally, prune_work
from prunecli.sparsity.removed import PRUNED_GAIN_SUFFIX
from prunecli.sparsity.sharing import tie_of
from prunecli.sparsity.weights import Role
from prunecli.workers import WorkItem, run_work


class Outcome(NamedTuple):
    measurement: Measurement  # of the output; for a layer that was just pruned, only the count
    companion_nonzero: Mapping[Role, int]
    tally: Tally | None = None  # if it was pruned

    def since(self, dense: "Outcome") -> "Outcome":
        """For a layer that was repaired before it was masked: with its dense weight as the "before"."""
        if not (self.tally and dense.tally):
            return self
        count, magnitude = dense.tally.nonzero_before, dense.tally.magnitude_before
        return self._replace(tally=self.tally._replace(nonzero_before=count, magnitude_before=magnitude))


def measure(layers: Sequence[Layer], group_sizes: Sequence[int], quiet: bool) -> list[Outcome]:
    work = [_layer_measuring(layer, group_sizes, {}) for layer in layers]
    return list(map(_measured, _run("Measuring", [], work, False, quiet)))


def prune(
    layers: Sequence[Layer], writer: Writer, records: Mapping[str, Tensor], seed: int | None, quiet: bool
) -> list[Outcome]:
    """Write every layer to the writer. `records` says where to note what changed in each tensor."""
    ties: dict[Hashable, list[Layer]] = {}
    for layer in layers:
        if layer.pattern:
            ties.setdefault(tie_of(layer), []).append(layer)
    leaders = [tied[0] for tied in ties.values()]
    weights = list(map(effective_weight, leaders))
    choosers = make_choosers(leaders, weights, seed, quiet)

    work: list[_Work] = []
    for tied, weight, chooser in zip(ties.values(), weights, choosers, strict=True):
        values = _outlet([layer.weight.name for layer in tied], weight.order, writer, records)
        companions = {
            role: _outlet([layer.weight.companion_name(role) for layer in tied], weight.order, writer, records)
            for role in weight.companions
        }
        work.append({None: prune_work(tied[0].weight.name, weight, chooser, values, companions)})
    work += [_layer_measuring(layer, USUAL_GROUPS, writer.targets) for layer in layers if not layer.pattern]
    background = writer.background_work(writer.targets.values())
    serial = any(isinstance(layer.pattern, Custom) for layer in leaders)  # the user's code is not ours to thread
    results = _run("Pruning", background, work, serial, quiet)

    pruned = {tie: _pruned(result[None]) for tie, result in zip(ties, results, strict=False)}
    measured = map(_measured, results[len(ties) :])
    return [pruned[tie_of(layer)] if layer.pattern else next(measured) for layer in layers]


_Work = Mapping[Role | None, list[WorkItem[Any]]]  # None is the weight itself
_Results = Mapping[Role | None, list[Any]]


def _outlet(names: Sequence[str], order: Shape, writer: Writer, records: Mapping[str, Tensor]) -> Outlet:
    targets = {writer.targets[name] for name in names if name in writer.targets}
    copies = [records[name + PRUNED_GAIN_SUFFIX] for name in names if name + PRUNED_GAIN_SUFFIX in records]
    own_records = [records[name] for name in names if name in records]
    return Outlet([in_order(t, order) for t in (*targets, *copies)], [in_order(t, order) for t in own_records])


def _layer_measuring(layer: Layer, group_sizes: Sequence[int], targets: Mapping[str, Tensor]) -> _Work:
    def items(weight: EffectiveWeight, name: str) -> list[WorkItem[Any]]:
        target = targets.get(name)
        return measuring_work(weight, group_sizes, target and in_order(target, weight.order))

    work: dict[Role | None, list[WorkItem[Any]]] = {None: items(effective_weight(layer), layer.weight.name)}
    for role in layer.weight.companions:
        tensor = layer.weight.companion(role)
        alone = EffectiveWeight(tensor.geometry.order, in_order(tensor, tensor.geometry.order), None, 0, {})
        work[role] = items(alone, layer.weight.companion_name(role))
    return work


def _run(label: str, first: list[WorkItem[Any]], work: Sequence[_Work], serial: bool, quiet: bool) -> list[_Results]:
    items = [item for parts in work for part in parts.values() for item in part]
    with progress(label, sum(item.size for item in (*first, *items)), quiet) as advance:
        run_work(first, advance)
        results = iter(run_work(items, advance, serial))
    return [
        {role: [piece for pieces in islice(results, len(part)) for piece in pieces] for role, part in parts.items()}
        for parts in work
    ]


def _measured(results: _Results) -> Outcome:
    return Outcome(merge(results[None]), {role: merge(part).nonzero for role, part in results.items() if role})


def _pruned(tallies: Sequence[Tally]) -> Outcome:
    counts: dict[Role, int] = {}
    for tally in tallies:
        for role, count in tally.companion_nonzero.items():
            counts[role] = counts.get(role, 0) + count
    before, nonzero, magnitude_before, magnitude = (sum(column) for column in islice(zip(*tallies, strict=True), 4))
    return Outcome(Measurement(nonzero, {}), counts, Tally(before, nonzero, magnitude_before, magnitude, counts))
