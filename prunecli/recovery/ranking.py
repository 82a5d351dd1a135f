"""Ranking channels by the error that removing them leaves in the model's output, for the work that it saves."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

import numpy as np
import torch

from prunecli.channels.cost import cost_function
from prunecli.channels.groups import Graph, Group
from prunecli.channels.importance import Scores, score
from prunecli.channels.labels import Axis
from prunecli.channels.reindex import places_of
from prunecli.models.inputs import Inputs
from prunecli.models.model import Model
from prunecli.progress import progress
from prunecli.recovery.calibration import Setting, computing
from prunecli.recovery.elimination import Reader, reader_of, removal_costs
from prunecli.recovery.energy import input_axis
from prunecli.recovery.events import Listener, Use, watching
from prunecli.recovery.layers import FEWEST_ROWS, HELD_ROWS
from prunecli.recovery.matrices import arranged
from prunecli.recovery.samples import real_tokens
from prunecli.recovery.sensitivity import sensitivities
from prunecli.recovery.sightings import Sighting, sampled_rows
from prunecli.recovery.solvers import Problem
from prunecli.recovery.statistics import Rows, Statistics, gather, joined
from prunecli.recovery.twins import Twins, make_twins
from prunecli.recovery.walk import Walk, stations
from prunecli.usercode import blame

_PROBED_BATCHES = 8


def reconstruction_scores(
    model: Model, graph: Graph, setting: Setting, measure: str, seed: int, groups: Sequence[Group]
) -> dict[Group, Scores]:
    """`measure` is what the target counts: keep, macs or params."""
    waiting = {group: set(group.roles["input"]) for group in groups}
    readers: dict[Group, list[Reader]] = {group: [] for group in groups}
    runner, names = setting.survey.runner, {axis.tensor for axes in waiting.values() for axis in axes}
    fixed = {group: torch.zeros(len(group.channels), device=runner.device) for group in groups}
    costs: dict[Group, Scores] = {}

    def finish(group: Group) -> None:
        if (own := readers.pop(group)) or fixed[group].any():
            costs[group] = removal_costs(own, len(group.channels), fixed[group])

    with computing(model), progress("Ranking channels", len(names), setting.quiet) as advance:
        twins = make_twins(model, runner, lambda dense: {}, ())
        twins.load(twins.dense_tensors, {})
        with blame(f"Running the model on {setting.samples.name}"):
            weighing = sensitivities(twins.dense, runner, setting.samples.fit[:_PROBED_BATCHES], names, seed)
        for use, statistics, held in _readings(twins, setting, names, seed):
            axis = Axis(use.name, cast(int, input_axis(twins.dense_tensors[use.name], use)))
            weights = arranged(use.weight, use.convolution).flatten(2).float()
            if use.name in weighing and weighing[use.name].numel() == weights.shape[:2].numel():
                weights = weights * weighing[use.name].sqrt().view(len(weights), -1, 1)
            problem = Problem(statistics, runner.arithmetic)
            weights = weights * problem.scale
            inverse = torch.cholesky_inverse(problem.factor(0.0)).mT if statistics.gram.ndim == 3 else None
            if inverse is not None and held is not None:
                weights = weights * _optimism(problem, inverse, weights, held) ** 0.5
            for group in [group for group in readers if axis in waiting[group]]:
                columns = _columns(graph, group, axis, arranged(use.weight, use.convolution).shape).to(runner.device)
                if inverse is None:
                    fixed[group] += weights.square().sum((0, 1))[columns].sum(1)
                else:
                    readers[group].append(reader_of(inverse, weights, columns.flatten()))
                waiting[group].discard(axis)
                if not waiting[group]:
                    finish(group)
            advance(1)
        for group in list(readers):
            finish(group)
        twins.release(twins.dense_tensors)
    savings = _savings(graph, groups, measure)
    scores = {group: costs[group] / saving for group, saving in zip(groups, savings, strict=True) if group in costs}
    # Channels that no sample reached cannot be repaired, so they are the last to go.
    top = max((own.max() for own in scores.values()), default=1.0)
    unseen = score(graph, "l2", seed, [group for group in groups if group not in costs])
    return {group: scores[group] if group in scores else top * (1 + unseen[group]) for group in groups}


def _optimism(problem: Problem, inverse: torch.Tensor, weights: torch.Tensor, held: Rows) -> float:
    """How much more removing a column costs on held-out rows than the fitted ones promise."""
    diagonal, sizes = inverse.diagonal(dim1=1, dim2=2), weights.square().sum(1)
    residuals = ((held.pruned - held.weights * problem.statistics.mean) / problem.scale) @ inverse
    ratio = (sizes * residuals.square().mean(1) / diagonal.square()).sum() / (sizes / diagonal).sum()
    return float(ratio.nan_to_num(1.0).clamp(0.1, 10))


def _readings(
    twins: Twins, setting: Setting, names: set[str], seed: int
) -> Iterator[tuple[Use, Statistics, Rows | None]]:
    """Each of these layers in the order that they run, with the statistics of its input in the dense model."""
    runner, batches, left = twins.runner, [*setting.samples.held, *setting.samples.fit], set(names)

    def forward(inputs: Inputs, listener: Listener) -> Any:
        with blame(f"Running the model on {setting.samples.name}"), watching(twins.dense, listener):
            return runner(twins.dense, inputs)

    walks = {Walk(partial(forward, inputs), runner.device): real_tokens(inputs, runner.device) for inputs in batches}
    held_walks = list(walks)[: len(setting.samples.held)]
    with ExitStack() as stack:
        for walk in walks:
            stack.callback(walk.close)
            walk.advance()
        for place, here in stations(list(walks), {name: index for index, name in enumerate(twins.dense_tensors)}):
            use = here[0].event
            if (
                isinstance(use, Use)
                and place.name in left
                and use.weight.numel() == twins.dense_tensors[use.name].numel()
            ):
                left.remove(place.name)
                weights = arranged(use.weight, use.convolution).flatten(2).float()
                limit = max(setting.effort.rows * weights.shape[2], FEWEST_ROWS)
                sightings, held = (
                    [Sighting(cast(Use, w.event), None, walks[w]) for w in here if (w in held_walks) == wanted]
                    for wanted in (False, True)
                )
                rows = joined(list(sampled_rows(held, HELD_ROWS, None, runner.arithmetic, seed))) if held else None
                is_centred = use.bias is not None or use.name in setting.survey.normalised
                yield (
                    use,
                    gather(
                        use.name,
                        sampled_rows(sightings or held, limit, None, runner.arithmetic, seed),
                        weights,
                        is_centred,
                    ),
                    rows,
                )
                del sightings, held
            if not left & {name for name, _ in setting.survey.layers}:
                return
            for walk in here:
                walk.advance()


def _columns(graph: Graph, group: Group, axis: Axis, arranged_shape: torch.Size) -> torch.Tensor:
    """For each of the group's channels, its columns in a layer's matrix."""
    places, width = torch.from_numpy(places_of(graph, group, axis)), arranged_shape[-1]
    places = places[places < width].view(len(places), -1, 1)  # a transposed convolution's axis has every group
    return (places + width * torch.arange(arranged_shape[2:-1].numel())).flatten(1)


def _savings(graph: Graph, groups: Sequence[Group], measure: str) -> list[float]:
    """What one channel of each group takes off the target."""
    if measure == "keep":
        return [1.0] * len(groups)
    cost, full = cost_function(graph, groups, measure), np.array([len(group.channels) for group in groups])
    return [max(cost(full) - cost(full - (np.arange(len(groups)) == index)), 1e-9) for index in range(len(groups))]
