"""Timing single layers, at any width, on either runtime."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from prunecli.calibrate.forward.events import Use
from prunecli.deploy.latency import Stopwatch
from prunecli.deploy.runtime import node_events
from prunecli.deploy.timing import time_in_turns
from prunecli.usercode import require_package

_TURNS, _SECONDS = 4, 0.002


class Kernel(NamedTuple):
    """A Linear has a weight of (outputs, inputs), and no strides."""

    x: tuple[int, ...]
    weight: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...] = ()
    paddings: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    groups: int = 1
    transposed: bool = False

    def resized(self, axis: int, size: int) -> "Kernel":
        """Along axis 0 or 1 of the weight."""
        weight, groups = (*self.weight[:axis], size, *self.weight[axis + 1 :]), self.groups
        if 1 < groups == self.x[1]:  # depthwise: a group for each input
            groups = max(groups * weight[0] // self.weight[0], 1)
        weight = (max(weight[0] // groups, 1) * groups, *weight[1:])
        inputs = weight[0] if self.transposed else weight[1] * groups
        return self._replace(x=(self.x[0], inputs, *self.x[2:]), weight=weight, groups=groups)


def kernel_of(use: Use) -> Kernel:
    weight, dtype = tuple(use.weight.shape), str(use.weight.dtype).removeprefix("torch.")
    if use.convolution is None:
        return Kernel((use.x.shape[:-1].numel(), weight[1]), weight, dtype)
    sides, groups, transposed = use.convolution
    *_, strides, paddings, dilations = zip(*sides, strict=True)
    return Kernel(tuple(use.x.shape), weight, dtype, strides, paddings, dilations, groups, transposed)


def time_kernels(kernels: Sequence[Kernel], stopwatch: Stopwatch, device: torch.device) -> list[float]:
    """In milliseconds, and in turns. Each gets one of its fastest runs, since noise only adds."""
    if stopwatch.runtime != "torch":
        return _in_onnx_runtime(kernels, stopwatch)
    # All read the same two buffers, so memory does not grow with their number.
    largest = (max(torch.Size(getattr(kernel, part)).numel() for kernel in kernels) for part in ("x", "weight"))
    buffers = [torch.full((size,), 0.01, dtype=getattr(torch, kernels[0].dtype), device=device) for size in largest]

    def run(kernel: Kernel, x: torch.Tensor, weight: torch.Tensor) -> None:
        if kernel.strides:
            extra = [0] * len(kernel.strides)
            geometry = kernel.strides, kernel.paddings, kernel.dilations, kernel.transposed, extra, kernel.groups
            torch.convolution(x, weight, None, *geometry)
        else:
            F.linear(x, weight)
        if device.type != "cpu":
            torch.accelerator.synchronize(device)

    def operands(kernel: Kernel) -> list[torch.Tensor]:
        return [own[: torch.Size(shape).numel()].view(shape) for own, shape in zip(buffers, kernel[:2], strict=True)]

    with stopwatch.using_threads():
        timings = time_in_turns([partial(run, kernel, *operands(kernel)) for kernel in kernels], _SECONDS, _TURNS)
    return [timing.low for timing in timings]


def _in_onnx_runtime(kernels: Sequence[Kernel], stopwatch: Stopwatch) -> list[float]:
    """By the profiler, which leaves out the changes of layout that only a lone layer needs."""
    onnx = require_package("onnx", "onnx")
    helper, dtype = onnx.helper, np.dtype("float16" if kernels[0].dtype == "float16" else "float32")
    kind, nodes, weights = helper.np_dtype_to_tensor_dtype(dtype), [], []
    inputs = {kernel.x: f"x{index}" for index, kernel in enumerate(kernels)}
    for index, kernel in enumerate(kernels):
        name, attributes, operator, shape = f"layer{index}_", dict[str, Any](), "MatMul", kernel.weight[::-1]
        if kernel.strides:
            attributes = {"strides": kernel.strides, "pads": kernel.paddings * 2, "dilations": kernel.dilations}
            attributes["group"], operator = kernel.groups, "ConvTranspose" if kernel.transposed else "Conv"
            shape = kernel.weight
        # Equal weights would let the runtime merge equal layers.
        weights.append(onnx.numpy_helper.from_array(np.full(shape, 0.01 * (index + 1), dtype), f"w{index}"))
        nodes.append(helper.make_node(operator, [inputs[kernel.x], f"w{index}"], [name], name, **attributes))
    given = [helper.make_tensor_value_info(name, kind, shape) for shape, name in inputs.items()]
    made = [helper.make_tensor_value_info(node.name, kind, None) for node in nodes]
    graph = helper.make_graph(nodes, "layers", given, made, weights)
    feed = {name: np.ones(shape, dtype) for shape, name in inputs.items()}
    with TemporaryDirectory() as folder:
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
        onnx.save(model, path := Path(folder, "layers.onnx"), save_as_external_data=True)
        events = node_events(
            path, stopwatch.threads, stopwatch.device, lambda own: [own.run(None, feed) for _ in range(_TURNS + 1)]
        )
    times = [np.inf] * len(kernels)
    for event in events:
        if found := re.match(r"layer(\d+)_", event["name"]):
            times[int(found[1])] = min(times[int(found[1])], max(event["dur"], 1) / 1000)
    return times
