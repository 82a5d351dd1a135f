"""Tracing without the arithmetic.

In a shape-only pass each layer returns its bias and each norm its shift. That is several times faster
than a real pass, and every channel then carries the constant that it would if its scale were zero:
just what folding needs.
"""

from collections.abc import Mapping
from math import prod
from typing import Any

import torch

from prunecli.graph.flow import Flow, Recorder

PRODUCTS = ("linear", "addmm", "mm", "matmul")
NORMS = ("batch_norm", "instance_norm", "group_norm", "layer_norm", "rms_norm")


def operands(name: str, arguments: Mapping[str, Any]) -> list[torch.Tensor]:
    """The left and right side of one of the PRODUCTS."""
    values = list(arguments.values())
    return values[1:3] if name == "addmm" else values[:2]


def bias_of(name: str, arguments: Mapping[str, Any]) -> torch.Tensor | None:
    bias: torch.Tensor | None = arguments["self"] if name == "addmm" else arguments.get("bias")
    return bias


def is_layer(x: Flow, weight: Flow) -> bool:
    return weight.is_weight and len(weight.shape) == 2 and not x.is_weight


def output(recorder: Recorder, function: Any, name: str, arguments: Mapping[str, Any]) -> torch.Tensor | None:
    """What stands in for an operation's output, or None if it must really run."""
    if name in PRODUCTS:
        x, weight = operands(name, arguments)
        inputs, outputs = (weight.shape[::-1] if name == "linear" else weight.shape) if weight.ndim == 2 else (-1, -1)
        if is_layer(recorder.flow(x), recorder.flow(weight)) and x.shape[-1:] == (inputs,) and x.dtype == weight.dtype:
            return _filled(x, (*x.shape[:-1], outputs), bias_of(name, arguments), -1)
    elif name == "convolution":
        x, bias = arguments["input"], arguments["bias"]
        is_depthwise = 1 < arguments["groups"] == x.shape[1]
        if not is_depthwise and not recorder.flow(x).is_weight:
            shape = function(**{**arguments, "input": x[:0]}).shape  # an empty batch checks the sizes for free
            return _filled(x, (len(x), *shape[1:]), bias, 1)
    elif name in NORMS and not recorder.flow(arguments["input"]).is_weight:
        return _norm(recorder, function, name, arguments)
    return None


def _filled(like: torch.Tensor, shape: tuple[int, ...], values: torch.Tensor | None, axis: int) -> torch.Tensor:
    if values is None:
        return like.new_zeros(shape)
    spread = values.view(-1, *[1] * (len(shape) - 2)) if axis == 1 else values
    return like.new_empty(shape).copy_(spread)


def _norm(recorder: Recorder, function: Any, name: str, arguments: Mapping[str, Any]) -> torch.Tensor | None:
    x, scale, shift = arguments["input"], arguments["weight"], arguments.get("bias")
    expected = tuple(arguments.get("normalized_shape") or x.shape[1:2])
    axis = -1 if "normalized_shape" in arguments else 1
    statistics = arguments.get("running_mean")
    sizes = [
        x.shape[-len(expected) :] if axis < 0 else expected,
        *(t.shape for t in (scale, statistics) if t is not None),
    ]
    if any(size != expected for size in sizes) or expected[0] % arguments.get("num_groups", 1):
        return None  # let the real operation raise its own error
    if name == "batch_norm" and scale is not None and not arguments["training"]:
        # A channel that an earlier zero scale made constant passes through this BatchNorm for real.
        owners = [recorder.ledger.owner(recorder.flow(t).dims[index]) for t, index in ((x, 1), (scale, 0))]
        earlier = recorder.constant.get(owners[0]) if owners[0] else None
        is_constant = scale == 0
        if earlier is not None and earlier.shape == scale.shape:
            is_constant |= earlier
        if owners[1] and is_constant.any():
            recorder.constant[owners[1]] = is_constant
            result: torch.Tensor = function(**{**arguments, "weight": scale * is_constant})
            return result
    return _filled(x, x.shape, shift, axis)


def linear_response(weight: torch.Tensor, removed: torch.Tensor) -> torch.Tensor:
    return weight @ removed.to(weight.dtype)


def convolution_response(arguments: Mapping[str, Any], removed: torch.Tensor) -> torch.Tensor:
    """The mean over the output map. A kernel tap counts as often as it lies inside the zero padding."""
    weight, groups, transposed = arguments["weight"], arguments["groups"], arguments["transposed"]
    kernel = weight.shape[2:]
    taps = torch.eye(prod(kernel)).view(-1, 1, *kernel)
    geometry = [arguments[key] for key in ("stride", "padding", "dilation", "transposed", "output_padding")]
    ones = torch.ones(1, 1, *arguments["input"][2:])
    reach = torch.ops.aten.convolution(ones, taps.transpose(0, 1) if transposed else taps, None, *geometry, 1)
    per_tap = weight.flatten(2) @ reach[0].flatten(1).mean(1).to(weight)
    matrices = per_tap.view(groups, -1, weight.shape[1])
    response: torch.Tensor = (matrices.mT if transposed else matrices) @ removed.view(groups, -1, 1).to(weight)
    return response.flatten()
