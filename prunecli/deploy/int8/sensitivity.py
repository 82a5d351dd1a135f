"""How far the model's output moves when one layer alone reads 8-bit inputs through 7-bit weights.

Each layer gets a switch, which an input of the graph sets. So one session serves all of them.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from prunecli.deploy.int8.distance import outputs_of
from prunecli.deploy.int8.quantizer import Layer
from prunecli.deploy.onnx_module import Feed
from prunecli.deploy.runtime import open_session
from prunecli.progress import progress
from prunecli.usercode import require_package

_SWITCH, _LEVELS = "quantized_layer", 64


def layer_errors(
    source: Path,
    layers: Sequence[Layer],
    keys: Sequence[str],
    feeds: Sequence[Feed],
    distance: Callable[[Sequence[Any], Sequence[Any]], float],
    quiet: bool,
) -> list[float]:
    """`keys` name the outputs. A file is written beside `source`."""
    onnx = require_package("onnx", "onnx")
    model, numbers = onnx.load(source), {layer.node: number for number, layer in enumerate(layers)}
    weights, nodes = {tensor.name: tensor for tensor in model.graph.initializer}, []
    for node in model.graph.node:
        if node.name in numbers and node.op_type != "LSTM":
            rounded = _rounded(onnx.numpy_helper.to_array(weights[node.input[1]]), node)
            model.graph.initializer.append(onnx.numpy_helper.from_array(rounded, f"{node.name}/weight"))
            nodes += _switched(onnx, node, numbers[node.name])
        else:
            nodes.append(node)
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    model.graph.input.append(onnx.helper.make_tensor_value_info(_SWITCH, onnx.TensorProto.INT64, []))
    onnx.save(model, path := source.with_name("switched.onnx"), save_as_external_data=True)
    session = open_session(path, None, "cpu")

    def outputs(number: int) -> list[Any]:
        return outputs_of(session, keys, (feed | {_SWITCH: np.array(number, np.int64)} for feed in feeds))

    exact, errors = outputs(-1), []
    with progress("Trying each layer", len(layers), quiet) as advance:
        for number in range(len(layers)):
            errors.append(distance(outputs(number), exact))
            advance(1)
    return errors


def _rounded(weight: Any, node: Any) -> Any:
    is_turned = any(own.name == "transB" and own.i for own in node.attribute)
    outputs = 0 if node.op_type == "Conv" or is_turned else 1 if node.op_type == "ConvTranspose" else weight.ndim - 1
    step = abs(weight).max(tuple(a for a in range(weight.ndim) if a != outputs), keepdims=True) / _LEVELS + 1e-20
    return ((weight / step).round() * step).astype(weight.dtype)


def _switched(onnx: Any, node: Any, number: int) -> list[Any]:
    helper, name, output = onnx.helper, node.name, node.output[0]
    coded = [f"{name}/{part}" for part in ("bytes", "scale", "zero")]

    def branch(label: str, before: list[Any], inputs: list[str]) -> Any:
        own = helper.make_node(node.op_type, [*inputs, *node.input[2:]], [f"{name}/{label}"])
        own.attribute.extend(node.attribute)
        made = helper.make_tensor_value_info(own.output[0], onnx.TensorProto.FLOAT, None)
        return helper.make_graph([*before, own], own.output[0], [], [made])

    rounding = [
        helper.make_node("DynamicQuantizeLinear", node.input[:1], coded),
        helper.make_node("DequantizeLinear", coded, [f"{name}/input"]),
    ]
    branches = {
        "then_branch": branch("rounded", rounding, [f"{name}/input", f"{name}/weight"]),
        "else_branch": branch("exact", [], node.input[:2]),
    }
    return [
        helper.make_node("Constant", [], [f"{name}/number"], value=onnx.numpy_helper.from_array(np.int64(number))),
        helper.make_node("Equal", [_SWITCH, f"{name}/number"], [f"{name}/is_on"]),
        helper.make_node("If", [f"{name}/is_on"], [output], **branches),
    ]
