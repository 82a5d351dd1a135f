"""The packed layout: in a safetensors file, each N:M weight as its kept values and a bit for each element.

Both run in the weight's own row-major order, so `dense[bits] = values` unpacks it. A slab, which is M steps
along the input axis with all the axes after it, always keeps the same count. That gives random access.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil, lcm, prod
from typing import Any, NamedTuple

import numpy as np

from prunecli.checkpoint.dtypes import UINT8, Array
from prunecli.checkpoint.storage import Computed, Storage
from prunecli.checkpoint.tensor import Shape, Tensor, contiguous, read_flat
from prunecli.errors import DamagedError, InputError

KEY, VERSION = "prunecli_packed", 1
VALUES, INDICES = ":values", ":indices"
SUFFIX = ".packed.safetensors"  # in a folder, where other loaders must not take it for the weights


class Packing(NamedTuple):
    shape: Shape
    axis: int
    n: int
    m: int

    @property
    def inner(self) -> int:
        return prod(self.shape[self.axis + 1 :])

    @property
    def unit(self) -> int:
        """The fewest elements that are whole slabs and whole bytes of bits."""
        return lcm(self.m * self.inner, 8)

    @property
    def values_shape(self) -> Shape:
        return tuple(size // self.m * self.n if axis == self.axis else size for axis, size in enumerate(self.shape))

    @property
    def indices_shape(self) -> Shape:
        return (ceil(prod(self.shape) / 8),)


def describe(packings: Mapping[str, Packing]) -> dict[str, str]:
    """As safetensors metadata."""
    return {KEY: json.dumps({"version": VERSION, "tensors": {name: p._asdict() for name, p in packings.items()}})}


def unpacked(tensors: Mapping[str, Tensor], description: str, source: str) -> dict[str, Tensor]:
    """The tensors of a packed file as they were, each expanded as it is read."""
    try:
        document = json.loads(description)
    except (ValueError, RecursionError):
        document = None
    match document:
        case {"version": int(version)} if version > VERSION:
            raise InputError(f"a newer prunecli packed it (layout {version}). Upgrade prunecli")
        case {"version": 1, "tensors": dict(entries)}:
            dense = {
                name + VALUES: (name, _expanded(name, _packing(entry), tensors, source))
                for name, entry in entries.items()
            }
            indices = {name + INDICES for name in entries}
            return dict(dense.get(name, (name, tensor)) for name, tensor in tensors.items() if name not in indices)
    raise DamagedError("its description of the packing is malformed")


def _expanded(name: str, packing: Packing | None, tensors: Mapping[str, Tensor], source: str) -> Tensor:
    values, indices = tensors.get(name + VALUES), tensors.get(name + INDICES)
    shapes = (
        (values.shape, indices.shape) if values and indices and values.dtype.layout and indices.dtype is UINT8 else ()
    )
    if (
        not (packing and values and indices)
        or name in tensors
        or shapes != (packing.values_shape, packing.indices_shape)
    ):
        raise DamagedError(f"the packed parts of '{name[:80]}' do not fit together")
    size, unpack = values.dtype.size, _Unpacker(packing, values, indices, f"{source} is damaged: {name[:80]}")
    storage = Storage(Computed(unpack, size * packing.unit), 0, size * prod(packing.shape))
    return contiguous(storage, values.dtype, packing.shape)


def _packing(entry: Any) -> Packing | None:
    match entry:
        case {"shape": list(shape), "axis": int(axis), "n": int(n), "m": int(m)}:
            is_shape = len(shape) <= 32 and all(type(size) is int and 0 < size < 1 << 56 for size in shape)
            if is_shape and 0 <= axis < len(shape) and 0 < n < m and shape[axis] % m == 0:
                return Packing(tuple(shape), axis, n, m)
    return None


@dataclass(frozen=True)
class _Unpacker:
    packing: Packing
    values: Tensor
    indices: Tensor
    complaint: str

    def __call__(self, start: int, stop: int) -> Array:
        packing, size = self.packing, self.values.dtype.size
        start, stop = start // size, min(stop // size, prod(packing.shape))
        bits = np.unpackbits(read_flat(self.indices, start // 8, ceil(stop / 8)), count=stop - start, bitorder="little")
        values = read_flat(self.values, start // packing.m * packing.n, stop // packing.m * packing.n)
        places = np.flatnonzero(bits.view(bool))
        if len(places) != len(values):
            raise InputError(f"{self.complaint} has more or fewer indices than values. Download or pack it again.")
        dense = np.zeros(len(bits), values.dtype)
        dense[places] = values
        return dense
