"""Which nodes of a float graph are layers, and the call that quantizes them."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from prunecli.checkpoint.table import data_path
from prunecli.checkpoint.tensor import Shape
from prunecli.deploy.failures import exporting
from prunecli.deploy.onnx_macs import macs_by_node
from prunecli.deploy.onnx_module import Feed
from prunecli.usercode import require_package

CONVOLUTIONS, PRODUCTS = ("Conv", "ConvTranspose"), ("MatMul", "Gemm")
_BETWEEN = "Add Mul Concat Relu Clip Sigmoid MaxPool AveragePool GlobalAveragePool Resize".split()  # convolutions


class Layer(NamedTuple):
    node: str
    operator: str
    weight: str
    macs: int
    size: int  # of its weight


@dataclass(frozen=True)
class Recipe:
    is_static: bool  # the activations' ranges come from samples, and are stored in QDQ nodes
    is_sparse: bool  # for TensorRT's sparse kernels, which want symmetric activations and float biases
    is_convolutional: bool

    @property
    def operators(self) -> Sequence[str]:
        """A convolution with dynamic ranges runs slower than in float."""
        return (*PRODUCTS, *CONVOLUTIONS) if self.is_static else (*PRODUCTS, "LSTM")


def layers_of(path: Path, shapes: Sequence[Shape]) -> list[Layer]:
    graph, macs = require_package("onnx", "onnx").load(path, load_external_data=False).graph, macs_by_node(path, shapes)
    stored = {tensor.name: prod(tensor.dims) for tensor in graph.initializer}
    return [
        Layer(node.name, node.op_type, node.input[1], macs[node.op_type, node.name], stored[node.input[1]])
        for node in graph.node
        if _is_layer(node, stored)
    ]


class _Reader:
    def __init__(self, feeds: Iterator[Feed]) -> None:
        self.get_next = lambda: next(feeds, None)


def quantize(
    source: Path, target: Path, recipe: Recipe, feeds: Callable[[], Iterator[Feed]], spared: Collection[str]
) -> Any:
    """Returns the new graph, without any external data. `spared` are the nodes that stay float."""
    onnx, library = require_package("onnx", "onnx"), require_package("onnxruntime.quantization", "onnx")
    model = onnx.load(source, load_external_data=False)
    stored = {tensor.name for tensor in model.graph.initializer}
    attention = [node.name for node in model.graph.node if node.op_type == "MatMul" and node.input[1] not in stored]
    spared = [*attention, *_decoding(model.graph, stored, spared), *spared, *(f"{name}_MatMul" for name in spared)]
    options: dict[str, Any] = {
        "per_channel": True,
        # x86 without VNNI adds pairs of products in 16 bits, which 8-bit weights would overflow.
        "reduce_range": True,
        "weight_type": library.QuantType.QInt8,  # symmetric, so that a zero stays one
        "nodes_to_exclude": spared,
        "use_external_data_format": data_path(source).exists(),
    }
    data_path(target).unlink(missing_ok=True)  # the quantizer would append to it
    with exporting("ONNX Runtime", "cannot quantize the model"):
        if recipe.is_static:
            library.quantize_static(source, target, _Reader(feeds()), **options, **_static_options(library, recipe))
        else:
            library.quantize_dynamic(source, target, [*recipe.operators, "Gather"], **options)
    return onnx.load(target, load_external_data=False)


def _decoding(graph: Any, stored: Collection[str], spared: Collection[str]) -> list[str]:
    """The nodes after the last layers. A detector joins pixels and probabilities there, which no one scale can hold."""
    read, after = set[str](), []
    for node in reversed(graph.node):
        if (_is_layer(node, stored) and node.name not in spared) or read.intersection(node.output):
            read.update(node.input)
        else:
            after.append(node.name)
    return after


def _is_layer(node: Any, stored: Collection[str]) -> bool:
    return node.op_type in (*CONVOLUTIONS, *PRODUCTS, "LSTM") and node.input[1] in stored


def _static_options(library: Any, recipe: Recipe) -> Mapping[str, Any]:
    # The mean of the batches' ranges clips the rarest values.
    extra: dict[str, Any] = {"CalibMovingAverage": True}
    extra |= {"ActivationSymmetric": True, "QuantizeBias": False} if recipe.is_sparse else {}
    # A transformer's residual stream has outliers that 8 bits cannot hold, so only its layers' inputs are quantized.
    extra |= {} if recipe.is_convolutional else {"OpTypesToExcludeOutputQuantization": list(recipe.operators)}
    return {
        "op_types_to_quantize": [*recipe.operators, *_BETWEEN * recipe.is_convolutional],
        "activation_type": library.QuantType.QInt8 if recipe.is_sparse else library.QuantType.QUInt8,
        "extra_options": extra,
    }
