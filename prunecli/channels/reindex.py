"""Turning a choice of channels into indices along each weight axis, and applying them."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray

from prunecli.channels.groups import Graph, Group
from prunecli.channels.labels import Labels

Choice = Mapping[Group, Labels]  # the channels that each group keeps
Indices = Mapping[str, Mapping[int, torch.Tensor]]  # by tensor and axis, the indices that stay


def survivors(graph: Graph, choice: Choice) -> NDArray[np.bool_]:
    """By channel."""
    stays = np.ones(len(graph.channel_of), bool)
    for group, kept in choice.items():
        stays[group.channels] = False
        stays[kept] = True
    return stays


def indices_for(graph: Graph, choice: Choice) -> Indices:
    stays = survivors(graph, choice)
    indices: dict[str, dict[int, torch.Tensor]] = {}
    for axis in {
        axis: None for group, kept in choice.items() if len(kept) < len(group.channels) for axis in group.axes
    }:
        indices.setdefault(axis.tensor, {})[axis.dim] = torch.from_numpy(np.flatnonzero(stays[graph.channels(axis)]))
    return indices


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
