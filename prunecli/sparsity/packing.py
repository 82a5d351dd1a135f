"""Writing N:M weights in the packed layout, and their masks as Apex ASP keeps them."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial

import numpy as np

from prunecli.checkpoint import dtypes
from prunecli.checkpoint.dtypes import Array
from prunecli.checkpoint.formats import packed
from prunecli.checkpoint.formats.packed import Packing
from prunecli.checkpoint.pieces import PIECE_BYTES
from prunecli.checkpoint.storage import Computed, Storage
from prunecli.checkpoint.tensor import Tensor, contiguous, read_flat, write_flat
from prunecli.pattern import parse_nm
from prunecli.sparsity.layer import Layer
from prunecli.sparsity.masks import keep_n_of_m
from prunecli.workers import WorkItem

_APEX_TYPES = ("Linear", "Conv1d", "Conv2d", "Conv3d", "MultiheadAttention")


def packings_for(layers: Sequence[Layer], patterns: Mapping[str, str | None]) -> dict[str, Packing]:
    """By key. `patterns` are the measured ones. A weight that a separate mask prunes is stored dense, and stays so."""
    return {
        layer.weight.key: Packing(layer.weight.values.shape, layer.kind.axis, pattern.n, pattern.m)
        for layer in layers
        if (pattern := parse_nm(patterns.get(layer.weight.name) or "")) and layer.kind.axis is not None
        if not {"mask", "gain"} & layer.weight.companions.keys()
    }


def packed_parts(key: str, tensor: Tensor, packing: Packing) -> dict[str, Tensor]:
    """Stand-ins with the shapes and types of what is stored in its place."""
    return {
        key + packed.VALUES: contiguous(tensor.storage, tensor.dtype, packing.values_shape),
        key + packed.INDICES: contiguous(tensor.storage, dtypes.UINT8, packing.indices_shape),
    }


def pack_work(tensor: Tensor, packing: Packing, values: Tensor, indices: Tensor) -> list[WorkItem[None]]:
    def pack(start: int, stop: int) -> None:
        bits = read_flat(tensor, start, stop)
        keep = _kept(bits, tensor, packing)
        write_flat(values, start // packing.m * packing.n, bits.take(np.flatnonzero(keep)))
        write_flat(indices, start // 8, np.packbits(keep, bitorder="little"))

    step = max(PIECE_BYTES // tensor.dtype.size // packing.unit, 1) * packing.unit
    ranges = [(start, min(start + step, tensor.numel)) for start in range(0, tensor.numel, step)]
    return [WorkItem((stop - start) * tensor.dtype.size, partial(pack, start, stop)) for start, stop in ranges]


def _kept(bits: Array, tensor: Tensor, packing: Packing) -> Array:
    """Exactly N of each group, zeros making up the number."""
    groups = dtypes.magnitudes(bits, tensor.dtype).reshape(-1, packing.m, packing.inner)
    return keep_n_of_m(groups, 1, packing.n, packing.m).reshape(-1)


def apex_masks(layers: Sequence[Layer], packings: Mapping[str, Packing], sparse: Collection[str]) -> dict[str, Tensor]:
    """ASP has a buffer for every weight that it can prune, pruned or not. `sparse` names those with any zeros."""
    masks = {}
    for weight in (layer.weight for layer in layers if _has_apex_mask(layer)):
        tensor, packing = weight.values, packings.get(weight.key)
        compute = partial(_mask, tensor, packing, weight.name in sparse and "mask" not in weight.companions)
        storage = Storage(Computed(compute, packing.unit if packing else 1), 0, tensor.numel)
        module, dot, leaf = weight.key.rpartition(".")
        masks[f"{module}{dot}__{leaf}_mma_mask"] = contiguous(storage, dtypes.BY_NAME["bool"], tensor.shape)
    return masks


def _has_apex_mask(layer: Layer) -> bool:
    """By ASP's defaults, which know nothing of heads or routers, and test the sizes of only two types."""
    values, leaf = layer.weight.values, layer.weight.key.rpartition(".")[2]
    if not layer.kind.types or layer.kind.types[0] not in _APEX_TYPES or not leaf.endswith("weight"):
        return False
    fits = not (values.shape[0] % 8 or values.shape[1] % 16)
    return bool(values.dtype.layout) and (fits or values.dtype.name not in ("float32", "float16"))


def _mask(tensor: Tensor, packing: Packing | None, is_sparse: bool, start: int, stop: int) -> Array:
    bits = read_flat(tensor, start, min(stop, tensor.numel))
    return _kept(bits, tensor, packing) if packing else (dtypes.magnitudes(bits, tensor.dtype) != 0) | (not is_sparse)
