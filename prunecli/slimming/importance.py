"""Scoring channels by their weights: |γ| (Network Slimming, Liu et al. 2017), or a filter's norm (Li et al. 2017)."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from prunecli.errors import InputError
from prunecli.graph.groups import Graph, Group
from prunecli.graph.labels import Axis
from prunecli.usercode import blame

Importance = str | Callable[..., Any]
Scores = NDArray[np.float64]


def ranked_axes(group: Group, importance: Importance) -> Sequence[Axis]:
    """The weights that rank a group: its norms' scales, or else the layers that produce it."""
    return (
        group.roles["bn"] if importance == "bn" else group.roles["ln"] if importance == "ln" else group.roles["output"]
    )


def score(graph: Graph, importance: Importance, seed: int, groups: Sequence[Group]) -> dict[Group, Scores]:
    """A channel that several layers share, or that is tied to others, gets the mean of its scores."""
    generator = np.random.default_rng(seed)
    if importance == "random":
        return {group: generator.random(len(group.channels)) for group in groups}
    totals, counts = np.zeros((2, len(graph.channel_of)))
    for axis in dict.fromkeys(axis for group in groups for axis in ranked_axes(group, importance)):
        values = _axis_scores(graph.trace.tensors[axis.tensor].detach(), axis, importance)
        np.add.at(totals, graph.channels(axis), values)
        np.add.at(counts, graph.channels(axis), 1)
    return {group: totals[group.channels] / counts[group.channels] for group in groups}


def _axis_scores(weight: torch.Tensor, axis: Axis, importance: Importance) -> Scores:
    by_channel = weight.movedim(axis.dim, 0)
    if callable(importance):
        with blame(f"The importance function, on {axis.tensor},"):
            values = torch.as_tensor(importance(by_channel.clone())).detach()
        if values.shape != by_channel.shape[:1]:
            raise InputError(
                f"The importance function must return one score for each of the {len(by_channel)} channels of "
                f"{axis.tensor}; it returned shape {tuple(values.shape)}."
            )
    else:
        rows = by_channel.reshape(len(by_channel), -1)
        precise = torch.promote_types(rows.dtype, torch.float32)
        values = torch.linalg.vector_norm(rows, 2 if importance == "l2" else 1, dim=1, dtype=precise)
    scores: Scores = values.cpu().double().numpy()
    if not np.isfinite(scores).all():
        raise InputError(f"{axis.tensor} contains NaN or infinity, or scores so. Use an earlier checkpoint.")
    # A filter's norm grows with its layer's size and initialisation; a scale means the same everywhere.
    return scores / scores.mean() if importance in ("l1", "l2") and scores.any() else scores
