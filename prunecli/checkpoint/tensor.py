"""A lazy tensor: a strided view of a storage, read and written a box at a time."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from prunecli.checkpoint.dtypes import UINT8, Array, DType
from prunecli.checkpoint.storage import Storage

Shape = tuple[int, ...]
Box = tuple[tuple[int, int], ...]  # the start and stop along each axis


class Tensor(NamedTuple):
    """Equal tensors are the same view of the same bytes, which is how ties show."""

    storage: Storage
    dtype: DType
    shape: Shape
    strides: Shape  # in elements, like `offset`
    offset: int = 0

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.size

    @property
    def geometry(self) -> "Geometry":
        return _geometry(self.shape, self.strides)

    @property
    def byte_range(self) -> tuple[int, int]:
        """From the first to just past the last byte of the storage that it touches."""
        return self.offset * self.dtype.size, (self.offset + self.geometry.span) * self.dtype.size

    @property
    def whole(self) -> Box:
        return tuple([(0, length) for length in self.shape])

    def permute(self, order: Shape) -> "Tensor":
        shape, strides = tuple([self.shape[i] for i in order]), tuple([self.strides[i] for i in order])
        return Tensor(self.storage, self.dtype, shape, strides, self.offset)

    def read(self, box: Box | None = None) -> Array:
        """A contiguous copy of the elements' bits."""
        start, shape = self._locate(box)
        array = np.empty(shape, self.dtype.bits)
        if not array.size:
            return array
        if _geometry(shape, self.strides).contiguous:
            self.storage.medium.read_into(start, array)
        else:
            array[...] = self._strided(start, shape, writable=False)
        return array

    def write(self, bits: Array, box: Box | None = None) -> None:
        start, shape = self._locate(box)
        if not bits.size:
            return
        if _geometry(shape, self.strides).contiguous:
            self.storage.medium.write(start, np.ascontiguousarray(bits))
        else:
            self._strided(start, shape, writable=True)[...] = bits

    def _locate(self, box: Box | None) -> tuple[int, Shape]:
        offset, shape = self.offset, self.shape
        if box is not None:
            shape = tuple([stop - start for start, stop in box])
            for (start, _), stride in zip(box, self.strides, strict=True):
                offset += start * stride
        return self.storage.start + offset * self.dtype.size, shape

    def _strided(self, start: int, shape: Shape, writable: bool) -> Array:
        size = self.dtype.size
        window = self.storage.medium.window(start, _geometry(shape, self.strides).span * size, writable)
        return np.ndarray(shape, self.dtype.bits, window, strides=[stride * size for stride in self.strides])


class Geometry(NamedTuple):
    order: Shape  # the axes from the outermost in memory to the innermost
    span: int  # elements from the first to just past the last
    contiguous: bool
    gapless: bool  # contiguous once its axes are put in `order`
    may_repeat: bool  # two indices may reach one element, as after `expand`


@lru_cache(maxsize=1024)
def _geometry(shape: Shape, strides: Shape) -> Geometry:
    axes = tuple(range(len(shape)))
    packed = contiguous_strides(shape)
    if 0 in shape or all(shape[i] == 1 or strides[i] == packed[i] for i in axes):
        return Geometry(axes, prod(shape), True, True, False)
    order = tuple(sorted(axes, key=lambda i: -strides[i]))
    span, may_repeat = 1, False
    for axis in reversed(order):
        may_repeat |= shape[axis] > 1 and strides[axis] < span
        span += (shape[axis] - 1) * strides[axis]
    return Geometry(order, span, False, span == prod(shape) and not may_repeat, may_repeat)


def contiguous_strides(shape: Shape) -> Shape:
    return tuple([prod(shape[axis + 1 :]) for axis in range(len(shape))])


def contiguous(storage: Storage, dtype: DType, shape: Shape) -> Tensor:
    return Tensor(storage, dtype, shape, contiguous_strides(shape))


def byte_view(storage: Storage, start: int, stop: int) -> Tensor:
    return Tensor(storage, UINT8, (stop - start,), (1,), start)


def read_flat(tensor: Tensor, start: int, stop: int) -> Array:
    """A run of the elements in row-major order."""
    if tensor.geometry.contiguous:
        return _flat(tensor).read(((start, stop),))
    row = prod(tensor.shape[1:])
    rows = tensor.read(((start // row, -(-stop // row)), *tensor.whole[1:]))
    return rows.reshape(-1)[start % row :][: stop - start]


def write_flat(tensor: Tensor, start: int, bits: Array) -> None:
    """The same, into a contiguous tensor."""
    _flat(tensor).write(bits, ((start, start + bits.size),))


def _flat(tensor: Tensor) -> Tensor:
    return tensor._replace(shape=(tensor.numel,), strides=(1,))


def split(tensor: Tensor, box: Box, limit: int, steps: Sequence[int], axis: int = 0) -> Iterator[Box]:
    """Cut a box of a tensor in memory order into boxes that span about `limit` bytes.

    Cuts along each axis fall on multiples of its step, so that no mask group is divided.
    """
    lengths = [stop - start for start, stop in box]
    elements = limit // tensor.dtype.size // prod(lengths[:axis]) if 0 not in lengths else 0
    if axis == len(box) or 0 in lengths:
        yield box
        return
    slice_size = max(tensor.strides[axis], prod(lengths[axis + 1 :]))
    if lengths[axis] * slice_size <= elements:
        yield box
        return
    step = max(elements // slice_size // steps[axis], 1) * steps[axis]
    for start in range(box[axis][0], box[axis][1], step):
        part = (*box[:axis], (start, min(start + step, box[axis][1])), *box[axis + 1 :])
        # A piece may run over the limit: that is cheaper than one with gaps in it.
        if step * slice_size <= 2 * elements:
            yield part
        else:
            yield from split(tensor, part, limit, steps, axis + 1)
