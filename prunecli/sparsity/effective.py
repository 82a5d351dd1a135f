"""A weight as its layer computes with it, read in pieces in memory order."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from prunecli.checkpoint import dtypes
from prunecli.checkpoint.dtypes import Array, DType
from prunecli.checkpoint.pieces import PIECE_BYTES, piece_work
from prunecli.checkpoint.tensor import Box, Shape, Tensor
from prunecli.sparsity.layer import Layer
from prunecli.sparsity.weights import Role
from prunecli.workers import run_work


class EffectiveWeight(NamedTuple):
    """Axes, tensors and boxes here are all in the memory order of the values."""

    order: Shape
    values: Tensor
    axis: int | None
    output_axis: int
    companions: Mapping[Role, Tensor]
    scale: Array | None = None  # weight norm's g / |v|, which broadcasts against the values

    @property
    def dtype(self) -> DType:
        """Of the magnitudes."""
        return dtypes.FLOAT64 if self.scale is not None or "mask" in self.companions else self.values.dtype

    @property
    def piece_bytes(self) -> int:
        return PIECE_BYTES * self.values.dtype.size // self.dtype.size

    def magnitudes(self, stored: Array, box: Box) -> Array:
        """From the magnitudes of the stored values to those that the layer computes with."""
        factor = self.factor(box)
        if factor is None:
            return stored
        with np.errstate(all="ignore"):
            product = np.multiply(dtypes.widen(stored, self.values.dtype), np.abs(factor), dtype=np.float64)
        return product.view(np.uint64)

    def factor(self, box: Box) -> Array | None:
        if self.scale is not None:
            return slices_of(self.scale, box)
        mask = self.companions.get("mask")
        return None if mask is None else dtypes.widen(dtypes.magnitudes(mask.read(box), mask.dtype), mask.dtype)


def effective_weight(layer: Layer) -> EffectiveWeight:
    weight, kind = layer.weight, layer.kind
    order = weight.values.geometry.order
    companions = {role: in_order(weight.companion(role), order) for role in weight.companions}
    axis, output_axis = (None, 0) if kind.axis is None else map(order.index, (kind.axis, kind.output_axis))
    effective = EffectiveWeight(order, in_order(weight.values, order), axis, output_axis, companions)
    if "gain" not in companions or weight.values.dtype.layout is None:
        return effective
    gain = dtypes.to_float64(companions["gain"].read(), companions["gain"].dtype)
    norms = slice_norms(effective)
    with np.errstate(all="ignore"):
        return effective._replace(scale=np.divide(gain, norms, out=np.zeros(norms.shape), where=norms > 0))


def in_order(tensor: Tensor, order: Shape) -> Tensor:
    if not tensor.shape and order:  # the one gain of a weight that is normed as a whole
        return tensor._replace(shape=(1,) * len(order), strides=(1,) * len(order))
    return tensor if order == tuple(range(len(order))) else tensor.permute(order)


def slices_of(per_slice: Array, box: Box) -> Array:
    """The part of a gain-shaped array that broadcasts against a box."""
    return per_slice[
        tuple(slice(*span) if n > 1 else slice(None) for span, n in zip(box, per_slice.shape, strict=True))
    ]


def slice_norms(
    weight: EffectiveWeight,
    keep: Callable[[Array, Box], Array] | None = None,
    steps: Sequence[int] | None = None,
    piece_bytes: int = PIECE_BYTES,
) -> Array:
    """The length of each slice of a weight-normed tensor, counting only what `keep` keeps."""
    squares = np.zeros(weight.companions["gain"].shape)
    summed = tuple(axis for axis, length in enumerate(squares.shape) if length == 1)

    def add(total: Array, box: Box) -> None:
        stored = dtypes.magnitudes(weight.values.read(box), weight.values.dtype)
        kept = stored if keep is None else stored * keep(stored, box)
        with np.errstate(all="ignore"):
            values = dtypes.widen(kept, weight.values.dtype).astype(np.float64)
            slices_of(total, box)[...] += np.square(values).sum(axis=summed, keepdims=True)

    # One thread, so that the sums come out the same on every run.
    run_work(piece_work(weight.values, partial(add, squares), steps, piece_bytes), serial=True)
    return np.sqrt(squares)
