"""What an ONNX graph does with each of its stored tensors."""

from collections.abc import Iterator, Mapping
from typing import Any

from prunecli.checkpoint.table import Usage
from prunecli.checkpoint.tensor import Shape

_PRODUCTS = ("MatMul", "Gemm")
_MAX_HOPS = 8


def nodes_of(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        yield node
        for inner in _subgraphs(node):
            yield from nodes_of(inner)


def _subgraphs(node: Any) -> Iterator[Any]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def stored_tensors(model: Any) -> Iterator[tuple[str | None, Any]]:
    """Every tensor in the file, with the name that nodes read it by if they can."""
    nodes = [node for body in (model.graph, *model.functions) for node in nodes_of(body)]
    for graph in (model.graph, *(inner for node in nodes for inner in _subgraphs(node))):
        yield from ((tensor.name, tensor) for tensor in graph.initializer)
        yield from ((None, part) for sparse in graph.sparse_initializer for part in (sparse.values, sparse.indices))
    for node in nodes:
        for attribute in node.attribute:
            for tensor in [attribute.t] if attribute.HasField("t") else attribute.tensors:
                is_weight = node.op_type == "Constant" and node.output and len(tensor.dims) > 1
                yield node.output[0] if is_weight else None, tensor


def usages(model: Any, shapes: Mapping[str, Shape]) -> dict[str, Usage]:
    nodes = list(nodes_of(model.graph))
    readers: dict[str, list[tuple[Any, int]]] = {}
    for node in nodes:
        for position, name in enumerate(node.input):
            readers.setdefault(name, []).append((node, position))

    def uses(name: str, axes: list[int], hops: int = 0) -> Iterator[tuple[Any, Usage]]:
        """`axes` are the stored tensor's, in the order that the value called `name` has them."""
        for node, position in readers.get(name, ()):
            attributes = {attribute.name: attribute for attribute in node.attribute}
            if node.op_type in ("Transpose", "Identity", "Cast") and node.output and hops < _MAX_HOPS:
                order = list(attributes["perm"].ints) if "perm" in attributes else list(range(len(axes)))[::-1]
                is_turned = node.op_type == "Transpose" and sorted(order) == sorted(axes)
                yield from uses(node.output[0], [axes[i] for i in order] if is_turned else axes, hops + 1)
            elif node.op_type not in ("Shape", "Size"):
                yield node, _usage(node, position, attributes, axes)

    found = {
        name: list(uses(name.rstrip("'"), list(range(len(shape))))) for name, shape in shapes.items() if len(shape) > 1
    }
    tables = {shapes[name] for name, own in found.items() if any(usage.types == ("Embedding",) for _, usage in own)}
    last = next((node for node in reversed(nodes) if node.op_type in _PRODUCTS), None)
    result = {}
    for name, own in found.items():
        usage = next((usage for _, usage in own if usage.dense_because), own[0][1] if own else Usage())
        if not usage.dense_because and any(other.axis != usage.axis for _, other in own):
            usage = Usage(dense_because="read along different axes")
        elif (
            usage.axis is not None
            and own[0][0] is last
            and (shapes[name][usage.output_axis], shapes[name][usage.axis]) in tables
        ):
            usage = usage._replace(dense_because="a language model's output head")
        result[name] = usage
    return result


def _usage(node: Any, position: int, attributes: Mapping[str, Any], axes: list[int]) -> Usage:
    def number(key: str, default: int) -> int:
        return int(attributes[key].i) if key in attributes else default

    kind, spatial = node.op_type, len(axes) - 2
    # Exporters name a node after its module, which says more than `onnx::MatMul_412` does.
    path = node.name.strip("/").rpartition("/")[0].replace("/", ".")
    layer = f"{path}.weight" if path else ""
    if (kind, position) == ("Conv", 1):
        return Usage((f"Conv{spatial}d", kind), axes[1], axes[0], layer=layer)
    if (kind, position) == ("ConvTranspose", 1):
        return Usage((f"ConvTranspose{spatial}d", kind), axes[0], axes[1], max(number("group", 1), 1), layer=layer)
    if kind in _PRODUCTS and position < 2:
        outputs, inputs = axes[-2:] if position == number("transB" if position else "transA", 0) else axes[:-3:-1]
        return Usage(("Linear", kind), inputs, outputs, layer=layer)
    if (kind, position) == ("Gather", 0):
        return Usage(("Embedding",), dense_because="an embedding table")
    return Usage(dense_because="not the weight of a Conv, ConvTranspose, MatMul or Gemm")
