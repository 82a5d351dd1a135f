"""Tensors that share memory are pruned alike or not at all."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from prunecli.checkpoint.storage import Storage
from prunecli.checkpoint.table import Checkpoint
from prunecli.checkpoint.tensor import Tensor
from prunecli.errors import InputError
from prunecli.pattern import NM
from prunecli.sparsity.layer import Layer

_MAX_COMPARISONS = 200_000
_OUTSIDER = -1  # owns the tensors that the command does not work on


def protect_shared(layers: Sequence[Layer], checkpoint: Checkpoint) -> list[Layer]:
    owners: dict[Tensor, set[int]] = {}
    for index, layer in enumerate(layers):
        for tensor in (layer.weight.values, *map(layer.weight.companion, layer.weight.companions)):
            owners.setdefault(tensor, set()).add(index)
    outsiders = [tensor for other in checkpoint.unchosen for tensor in other.tensors.values()]
    for tensor in outsiders + [loose for file in checkpoint.files for loose in file.loose]:
        owners.setdefault(tensor, set()).add(_OUTSIDER)
    links = [indices for tensor, indices in owners.items() if len(indices) > 1 and tensor.numel]
    links += [owners[first] | owners[second] for first, second in _overlapping(list(owners))]

    result = list(layers)
    for cluster in _clusters(links):
        members = [layers[index] for index in sorted(cluster - {_OUTSIDER})]
        if not members:
            continue
        largest = max(members, key=lambda layer: layer.weight.values.numel)
        reason = _conflict(largest, members) if _OUTSIDER not in cluster else "a tensor outside the state dict"
        overlaps = _OUTSIDER in cluster or len({layer.weight.values for layer in members}) > 1
        for index in cluster - {_OUTSIDER}:
            layer = layers[index]
            is_alias = layer is not largest and _lies_within(layer.weight.values, largest.weight.values)
            result[index] = layer._replace(alias=is_alias, overlaps=overlaps)
            if reason and layer.pattern:
                result[index] = result[index]._replace(pattern=None, skipped=f"shares memory with {reason}")
    return result


def tie_of(layer: Layer) -> Hashable:
    """Equal for layers that are one weight under several names."""
    weight = layer.weight
    return weight.values, *((role, weight.companion(role)) for role in weight.companions)


def _conflict(largest: Layer, members: Sequence[Layer]) -> str | None:
    for layer in members:
        if layer.skipped:
            return f"{layer.weight.name}, which is skipped"
    for layer in members:
        is_tied = tie_of(layer) == tie_of(largest) and layer.kind.axis == largest.kind.axis
        if layer.pattern != largest.pattern or not (is_tied or _has_same_groups(layer, largest)):
            return "a tensor that needs another mask"
    return None


def _has_same_groups(part: Layer, whole: Layer) -> bool:
    """Whether a slice, such as q of a fused qkv, gets the same N:M mask alone as within the whole."""
    inner, outer, pattern = part.weight.values, whole.weight.values, whole.pattern
    if not isinstance(pattern, NM) or part.weight.companions or whole.weight.companions:
        return False
    if inner.dtype is not outer.dtype or inner.strides != outer.strides or part.kind[1:3] != whole.kind[1:3]:
        return False
    rest, start = inner.offset - outer.offset, [0] * len(outer.shape)
    for axis in outer.geometry.order:
        if outer.shape[axis] > 1:
            start[axis], rest = divmod(rest, outer.strides[axis])
    is_slice = not rest and all(0 <= s <= n - k for s, n, k in zip(start, outer.shape, inner.shape, strict=True))
    axes = (whole.kind.axis or 0, whole.kind.output_axis)[: 1 + pattern.two_way]
    return is_slice and all(start[axis] % pattern.m == 0 for axis in axes)


def _lies_within(inner: Tensor, outer: Tensor) -> bool:
    (start, stop), (outer_start, outer_stop) = inner.byte_range, outer.byte_range
    is_inside = inner.storage is outer.storage and outer_start <= start and stop <= outer_stop
    return inner == outer or (is_inside and outer.geometry.gapless)


def _overlapping(tensors: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    by_storage: dict[Storage, list[Tensor]] = {}
    for tensor in tensors:
        by_storage.setdefault(tensor.storage, []).append(tensor)
    comparisons = 0
    for views in (views for views in by_storage.values() if len(views) > 1):
        still_open: list[Tensor] = []
        for view in sorted((view for view in views if view.numel), key=lambda view: view.byte_range):
            still_open = [other for other in still_open if other.byte_range[1] > view.byte_range[0]]
            comparisons += len(still_open)
            if comparisons > _MAX_COMPARISONS:
                raise InputError("Too many tensors are interleaved in one storage. Clone them before saving.")
            yield from ((other, view) for other in still_open if _share_elements(other, view))
            still_open.append(view)


def _share_elements(first: Tensor, second: Tensor) -> bool:
    """NumPy answers from the addresses alone, so these arrays need no memory behind them."""
    anchor = np.empty(1, np.uint8)

    def phantom(tensor: Tensor) -> Any:
        size = tensor.dtype.size
        shape, strides = ((2, *tensor.shape, size), (tensor.offset * size, *(s * size for s in tensor.strides), 1))
        return np.lib.stride_tricks.as_strided(anchor, shape, strides, writeable=False)[1]

    try:
        return bool(np.shares_memory(phantom(first), phantom(second), max_work=1000))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _clusters(links: Sequence[set[int]]) -> list[set[int]]:
    """Merge the sets that have a layer in common. Outsiders do not connect one cluster to another."""
    cluster_of: dict[int, set[int]] = {}
    for link in links:
        clusters = [cluster_of.setdefault(index, {index}) for index in link - {_OUTSIDER}]
        merged = max(clusters, key=len, default=set())
        merged |= link
        for cluster in clusters:
            if cluster is not merged:
                merged |= cluster
                cluster_of.update(dict.fromkeys(cluster - {_OUTSIDER}, merged))
    return list({id(cluster): cluster for cluster in cluster_of.values()}.values())
