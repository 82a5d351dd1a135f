"""Turning a choice of channels into indices along each weight axis, and applying them."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from prunecli.graph.groups import Graph, Group
from prunecli.graph.labels import Axis, Labels

Choice = Mapping[Group, Labels]  # for each group, the channels that it keeps, or all of them in a new order
Indices = Mapping[str, Mapping[int, torch.Tensor]]  # by tensor and axis, the indices that stay


def survivors(graph: Graph, choice: Choice) -> NDArray[np.bool_]:
    """By channel."""
    stays = np.ones(len(graph.channel_of), bool)
    for group, kept in choice.items():
        stays[group.channels] = False
        stays[kept] = True
    return stays


def is_reordering(group: Group, kept: Labels) -> bool:
    return len(kept) == len(group.channels)


def places_of(graph: Graph, group: Group, axis: Axis) -> Labels:
    """For each of a group's channels, its indices along an axis."""
    channels = graph.channels(axis)
    own = np.flatnonzero(np.isin(channels, group.channels))
    return own[np.argsort(channels[own], kind="stable")].reshape(len(group.channels), -1)


def reordered(graph: Graph, choice: Choice, axis: Axis) -> Labels:
    """For each index along an axis, the index that moves there."""
    index = np.arange(len(graph.channels(axis)))
    for group, order in choice.items():
        if axis in group.axes and is_reordering(group, order):
            places = places_of(graph, group, axis)
            index[places] = places[np.searchsorted(group.channels, order)]
    return index


def indices_for(graph: Graph, choice: Choice) -> Indices:
    stays = survivors(graph, choice)
    indices: dict[str, dict[int, torch.Tensor]] = {}
    for axis in {axis: None for group in choice for axis in group.axes}:
        index = reordered(graph, choice, axis)
        indices.setdefault(axis.tensor, {})[axis.dim] = torch.from_numpy(index[stays[graph.channels(axis)[index]]])
    return indices


def output_indices(graph: Graph, choice: Choice, module: str) -> list[dict[int, torch.Tensor]]:
    """The same for each tensor that a module returns."""
    stays, recorder = survivors(graph, choice), graph.trace.recorder
    return [
        {
            axis: torch.from_numpy(np.flatnonzero(kept))
            for axis, labels in enumerate(map(recorder.ledger.flat, dims))
            if labels is not None and not (kept := stays[graph.channel_of[labels]]).all()
        }
        for dims in recorder.outputs.get(module, ())
    ]


def shape_after(shape: Sequence[int], indices: Mapping[int, torch.Tensor]) -> tuple[int, ...]:
    return tuple(len(indices[axis]) if axis in indices else size for axis, size in enumerate(shape))


def reindex(tensor: torch.Tensor, indices: Mapping[int, torch.Tensor]) -> torch.Tensor:
    result = tensor.detach()
    for axis in sorted(indices):
        index = indices[axis].to(result.device)
        if axis == 1 and result.ndim > 2 and result.shape[2:].numel() == 1:
            # `index_select` has a fast path for the last axis, which a 1x1 convolution would miss.
            result = result.flatten(1).index_select(1, index).view(len(result), -1, *result.shape[2:])
        else:
            result = result.index_select(axis, index)
    return result
