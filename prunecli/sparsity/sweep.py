"""One pass over a checkpoint: prune the layers that have a pattern, and measure and copy the rest."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from prunecli.checkpoint.draft import Draft
from prunecli.checkpoint.tensor import Shape, Tensor
from prunecli.pattern import Custom
from prunecli.progress import progress
from prunecli.sparsity.choosers import make_choosers
from prunecli.sparsity.effective import EffectiveWeight, effective_weight, in_order
from prunecli.sparsity.layer import Layer
from prunecli.sparsity.prune import Outlet, Tally, prune_tasks
from prunecli.sparsity.removed import PRUNED_GAIN_SUFFIX
from prunecli.sparsity.sharing import tie_of
from prunecli.sparsity.survey import USUAL_GROUPS, Survey, merge, survey_tasks
from prunecli.sparsity.weights import Role
from prunecli.workers import Task, run_tasks


class Outcome(NamedTuple):
    survey: Survey  # of the output; for a layer that was just pruned, only the count
    companion_nonzero: Mapping[Role, int]
    tally: Tally | None = None  # if it was pruned


def measure(layers: Sequence[Layer], group_sizes: Sequence[int], quiet: bool) -> list[Outcome]:
    work = [_survey_work(layer, group_sizes, {}) for layer in layers]
    return list(map(_surveyed, _run("Measuring", [], work, False, quiet)))


def prune(
    layers: Sequence[Layer], draft: Draft, records: Mapping[str, Tensor], seed: int | None, quiet: bool
) -> list[Outcome]:
    """Write every layer to the draft. `records` says where to note what changed in each tensor."""
    ties: dict[Hashable, list[Layer]] = {}
    for layer in layers:
        if layer.pattern:
            ties.setdefault(tie_of(layer), []).append(layer)
    leaders = [tied[0] for tied in ties.values()]
    weights = list(map(effective_weight, leaders))
    choosers = make_choosers(leaders, weights, seed, quiet)

    work: list[_Work] = []
    for tied, weight, chooser in zip(ties.values(), weights, choosers, strict=True):
        values = _outlet([layer.weight.name for layer in tied], weight.order, draft, records)
        companions = {
            role: _outlet([layer.weight.companion_name(role) for layer in tied], weight.order, draft, records)
            for role in weight.companions
        }
        work.append({None: prune_tasks(tied[0].weight.name, weight, chooser, values, companions)})
    work += [_survey_work(layer, USUAL_GROUPS, draft.targets) for layer in layers if not layer.pattern]
    background = draft.background_tasks(draft.targets.values())
    serial = any(isinstance(layer.pattern, Custom) for layer in leaders)  # the user's code is not ours to thread
    results = _run("Pruning", background, work, serial, quiet)

    pruned = {tie: _pruned(result[None]) for tie, result in zip(ties, results, strict=False)}
    surveyed = map(_surveyed, results[len(ties) :])
    return [pruned[tie_of(layer)] if layer.pattern else next(surveyed) for layer in layers]


_Work = Mapping[Role | None, list[Task[Any]]]  # None is the weight itself
_Results = Mapping[Role | None, list[Any]]


def _outlet(names: Sequence[str], order: Shape, draft: Draft, records: Mapping[str, Tensor]) -> Outlet:
    targets = {draft.targets[name] for name in names if name in draft.targets}
    copies = [records[name + PRUNED_GAIN_SUFFIX] for name in names if name + PRUNED_GAIN_SUFFIX in records]
    own_records = [records[name] for name in names if name in records]
    return Outlet([in_order(t, order) for t in (*targets, *copies)], [in_order(t, order) for t in own_records])


def _survey_work(layer: Layer, group_sizes: Sequence[int], targets: Mapping[str, Tensor]) -> _Work:
    def tasks(weight: EffectiveWeight, name: str) -> list[Task[Any]]:
        target = targets.get(name)
        return survey_tasks(weight, group_sizes, target and in_order(target, weight.order))

    work: dict[Role | None, list[Task[Any]]] = {None: tasks(effective_weight(layer), layer.weight.name)}
    for role in layer.weight.companions:
        tensor = layer.weight.companion(role)
        alone = EffectiveWeight(tensor.geometry.order, in_order(tensor, tensor.geometry.order), None, 0, {})
        work[role] = tasks(alone, layer.weight.companion_name(role))
    return work


def _run(label: str, first: list[Task[Any]], work: Sequence[_Work], serial: bool, quiet: bool) -> list[_Results]:
    tasks = [task for parts in work for part in parts.values() for task in part]
    with progress(label, sum(task.size for task in (*first, *tasks)), quiet) as advance:
        run_tasks(first, advance)
        results = iter(run_tasks(tasks, advance, serial))
    return [
        {role: [piece for pieces in islice(results, len(part)) for piece in pieces] for role, part in parts.items()}
        for parts in work
    ]


def _surveyed(results: _Results) -> Outcome:
    return Outcome(merge(results[None]), {role: merge(part).nonzero for role, part in results.items() if role})


def _pruned(tallies: Sequence[Tally]) -> Outcome:
    counts: dict[Role, int] = {}
    for tally in tallies:
        for role, count in tally.companion_nonzero.items():
            counts[role] = counts.get(role, 0) + count
    before, nonzero, magnitude_before, magnitude = (sum(column) for column in islice(zip(*tallies, strict=True), 4))
    return Outcome(Survey(nonzero, {}), counts, Tally(before, nonzero, magnitude_before, magnitude, counts))
