"""im2col. A Linear or a convolution as matrices: weights [groups, outputs, columns], inputs [groups, rows, columns].

A convolution's columns run over its taps, and within each tap over a group's input channels. So M
neighbouring columns are one N:M group, as sparse kernels want it.
"""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import torch

_ORDER = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_TRANSPOSED_ORDER = ("input", "weight", "bias", "stride", "padding", "output_padding", "groups", "dilation")


class Side(NamedTuple):
    """One spatial axis of a convolution."""

    inputs: int
    outputs: int
    kernel: int
    stride: int
    padding: int
    dilation: int


class Convolution(NamedTuple):
    sides: tuple[Side, ...]
    groups: int
    transposed: bool


def convolution_of(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any, Any, Convolution]:
    """The input, weight, bias and geometry of a call to `conv2d` or its kin."""
    transposed = "transpose" in name
    given = dict(zip(_TRANSPOSED_ORDER if transposed else _ORDER, args, strict=False), **kwargs)
    x, weight = given["input"], given["weight"]

    def along(key: str, axis: int, default: int) -> Any:
        value = given.get(key, default)
        return value if isinstance(value, int | str) else value[axis % len(value)]

    sides = []
    for axis, kernel in enumerate(weight.shape[2:]):
        size = x.shape[axis + 2 - weight.ndim]
        stride, padding, dilation = along("stride", axis, 1), along("padding", axis, 0), along("dilation", axis, 1)
        reach = dilation * (kernel - 1)
        both = reach if padding == "same" else 0 if padding == "valid" else 2 * padding
        outputs = (size + both - reach - 1) // stride + 1
        if transposed:
            outputs = (size - 1) * stride - both + reach + along("output_padding", axis, 0) + 1
        sides.append(Side(size, outputs, kernel, stride, both // 2, dilation))
    return x, weight, given.get("bias"), Convolution(tuple(sides), given.get("groups", 1), transposed)


def arranged(weight: torch.Tensor, convolution: Convolution | None) -> torch.Tensor:
    """A view of shape (groups, outputs, *taps, inputs). Flattened from axis 2, it is the matrix."""
    if convolution is None:
        return weight[None]
    grouped: torch.Tensor = weight.unflatten(0, (convolution.groups, -1))
    return grouped.movedim(1 if convolution.transposed else 2, -1)


def row_count(x: torch.Tensor, convolution: Convolution | None) -> int:
    return len(x) * prod(side.outputs for side in convolution.sides) if convolution else x.shape[:-1].numel()


def rows_of(x: torch.Tensor, convolution: Convolution | None, picks: torch.Tensor | None) -> torch.Tensor:
    """What the layer reads for these positions of its output, or for all: (groups, rows, taps, inputs)."""
    if convolution is None:
        flat = x.reshape(-1, x.shape[-1])
        return (flat if picks is None else flat.index_select(0, picks))[None, :, None]
    if picks is None:
        picks = torch.arange(row_count(x, convolution), device=x.device)
    sample, *places = torch.unravel_index(picks, (len(x), *(side.outputs for side in convolution.sides)))
    index, inside = sample[:, None], torch.ones_like(sample, dtype=torch.bool)[:, None]
    for side, place in zip(convolution.sides, places, strict=True):
        taps = torch.arange(side.kernel, device=x.device) * side.dilation
        source = place[:, None] * side.stride - side.padding + taps
        is_real = torch.ones_like(source, dtype=torch.bool)
        if convolution.transposed:
            spread = place[:, None] + side.padding - taps
            source, is_real = spread // side.stride, spread % side.stride == 0
        is_real &= (source >= 0) & (source < side.inputs)
        index = (index[:, :, None] * side.inputs + (source * is_real)[:, None]).flatten(1)
        inside = (inside[:, :, None] & is_real[:, None]).flatten(1)
    gathered = x.movedim(1, -1).reshape(-1, x.shape[1]).index_select(0, index.flatten())
    gathered.index_fill_(0, (~inside).flatten().nonzero()[:, 0], 0)
    return gathered.view(*index.shape, convolution.groups, -1).movedim(2, 0)
