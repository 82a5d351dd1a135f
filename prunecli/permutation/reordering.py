"""Finding an order for every channel group of a model, and proving that the model computes the same."""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial

import torch

from prunecli.data.source import derive_seed
from prunecli.graph.groups import Graph, Group
from prunecli.graph.labels import Axis
from prunecli.graph.reindex import Choice
from prunecli.graph.verification import Verifier
from prunecli.models.model import Model, read_weight
from prunecli.pattern import NM
from prunecli.permutation.stripes import Found, Problem, problem_for, solve
from prunecli.progress import progress
from prunecli.workers import WorkItem, run_work

_SIDE_BY_SIDE = 1 << 22  # larger problems take a turn each, with all threads on their tiles


@dataclass(frozen=True)
class Reordering:
    choice: Choice  # each group's channels in their new order
    gains: Mapping[Group, float]  # in what the masks of its readers keep, as a share of that
    left_alone: Mapping[Group, str]
    seconds: float  # of the search


def find_reordering(
    model: Model,
    graph: Graph,
    patterns: Mapping[Axis, NM],
    rms: Mapping[str, torch.Tensor],
    fixed: Mapping[Axis, str],
    effort: str,
    seed: int,
    quiet: bool,
) -> Reordering:
    """`patterns` are those of the axes that get a mask, and `fixed` says why an axis must keep its order.
    A weight with an input `rms` counts by its size times that."""
    left_alone: dict[Group, str] = {}
    problems: list[Problem] = []
    for group in graph.groups:
        found = group.pinned or _reason(group.axes, fixed) or problem_for(graph, group, patterns)
        if isinstance(found, str):
            left_alone[group] = found
        else:
            problems.append(found)

    def scores(name: str) -> torch.Tensor:
        values = read_weight(model.module, model.copies[0], name, graph.trace.tensors[name]).float().abs().cpu()
        if name not in rms:
            return values
        values *= rms[name].cpu()
        return values.div_(values.mean().clamp_min(1e-30))  # layers' inputs differ in scale, not in worth

    start, items = time.perf_counter(), {}
    for index, problem in enumerate(problems):
        items[problem.group] = WorkItem(
            problem.size + (1 << 17), partial(solve, problem, scores, effort, derive_seed(seed, index))
        )
    results: dict[Group, Found] = {}
    with progress("Searching for permutations", sum(item.size for item in items.values()), quiet) as advance:
        for is_large in (False, True):
            own = {group: item for group, item in items.items() if (item.size > _SIDE_BY_SIDE) == is_large}
            results |= dict(zip(own, run_work(list(own.values()), advance, serial=is_large), strict=True))
    seconds = time.perf_counter() - start

    gains = {
        group: found.after / found.before - 1
        for group, found in results.items()
        if found.after > found.before * (1 + 1e-7)
    }
    left_alone |= dict.fromkeys(results.keys() - gains.keys(), "no other order keeps more")
    choice, verifier = {group: results[group].order for group in graph.groups if group in gains}, Verifier(model, graph)
    while choice and (failure := verifier.check(choice)):
        left_alone |= verifier.culprits(choice, failure)
        choice = {group: order for group, order in choice.items() if group not in left_alone}
    return Reordering(choice, {group: gains[group] for group in choice}, left_alone, seconds)


def _reason(axes: Collection[Axis], fixed: Mapping[Axis, str]) -> str | None:
    return next((fixed[axis] for axis in axes if axis in fixed), None)
