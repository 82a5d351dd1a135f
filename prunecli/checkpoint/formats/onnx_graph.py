"""What an ONNX graph does with each of its stored tensors."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from prunecli.checkpoint.table import Usage
from prunecli.checkpoint.tensor import Shape

_PRODUCTS = ("MatMul", "Gemm", "MatMulInteger")
_ZERO_POINTS = {"DequantizeLinear": (0, 2), "MatMulInteger": (1, 3)}  # the positions of a weight and of its zero point
_PASSING = ("Transpose", "Identity", "Cast", "CastLike", "QuantizeLinear", "DequantizeLinear")
_MAX_HOPS = 16
# torch's exporters keep the state dict's names, and number what they compute from those tensors.
_NUMBERED = re.compile(r"(onnx::)?\w+_\d+|\d+|/.*|permute|transpose|t")
Calls = tuple[Any, ...]  # the nodes that have called local functions, outermost first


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
    flow, nodes = _Flow(model), list(nodes_of(model.graph))
    found = {name: list(flow.uses_of(name.rstrip("'"), len(shape))) for name, shape in shapes.items() if len(shape) > 1}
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
        elif model.producer_name == "pytorch" and not ("weight" in name or _NUMBERED.fullmatch(name.rstrip("'"))):
            usage = usage._replace(dense_because=usage.dense_because or "a buffer, or a parameter of no known layer")
        result[name] = usage
    return result


def zero_points(model: Any) -> Iterator[tuple[str, str]]:
    """The names of each quantized weight and of its zero point, which is empty where that is 0 by default."""
    for node in (node for node in nodes_of(model.graph) if node.op_type in _ZERO_POINTS):
        names = [*node.input, "", "", "", ""]
        yield names[_ZERO_POINTS[node.op_type][0]], names[_ZERO_POINTS[node.op_type][1]]


def _function_id(node: Any) -> tuple[str, str, str]:
    """Of a local function, or of a node that may call one."""
    return node.domain, getattr(node, "op_type", None) or node.name, node.overload


class _Flow:
    """Follows a stored tensor to the nodes that compute with it, into and out of local functions."""

    def __init__(self, model: Any) -> None:
        self.functions = {_function_id(function): function for function in model.functions}
        self.readers: dict[tuple[Any, str], list[tuple[Any, int]]] = {}  # by function, or None, and value
        self.callers: dict[Any, Any] = {}
        self.homes: dict[str, list[Any]] = {}  # by constant, the functions that hold one of that name
        for scope, body in ((None, model.graph), *self.functions.items()):
            for node in nodes_of(body):
                self.callers.setdefault(_function_id(node), node)
                for position, name in enumerate(node.input):
                    self.readers.setdefault((scope, name), []).append((node, position))
                for name in node.output if scope and node.op_type == "Constant" else ():
                    self.homes.setdefault(name, []).append(scope)

    def uses_of(self, name: str, rank: int) -> Iterator[tuple[Any, Usage]]:
        starts = [(), *((self.callers[scope],) for scope in self.homes.get(name, ()) if scope in self.callers)]
        return (use for calls in starts for use in self._uses(name, list(range(rank)), calls, 0))

    def _uses(self, name: str, axes: list[int], calls: Calls, hops: int) -> Iterator[tuple[Any, Usage]]:
        """`axes` are the stored tensor's, in the order that the value called `name` has them."""
        scope = _function_id(calls[-1]) if calls else None
        for inner, outer in zip(self.functions[scope].output, calls[-1].output, strict=False) if scope else ():
            if inner == name and hops < _MAX_HOPS:
                yield from self._uses(outer, axes, calls[:-1], hops + 1)
        for node, position in self.readers.get((scope, name), ()):
            attributes, function = _attributes(node, calls), self.functions.get(_function_id(node))
            if function and position < len(function.input) and hops < _MAX_HOPS:
                yield from self._uses(function.input[position], axes, (*calls, node), hops + 1)
            elif node.op_type in _PASSING and not position and node.output and hops < _MAX_HOPS:
                order = list(attributes["perm"].ints) if "perm" in attributes else list(range(len(axes)))[::-1]
                is_turned = node.op_type == "Transpose" and sorted(order) == sorted(axes)
                yield from self._uses(node.output[0], [axes[i] for i in order] if is_turned else axes, calls, hops + 1)
            elif node.op_type not in ("Shape", "Size", "CastLike"):
                yield node, _usage(node, position, attributes, axes)


def _attributes(node: Any, calls: Calls) -> dict[str, Any]:
    """Inside a function, an attribute may stand for one of the caller's."""
    given = _attributes(calls[-1], calls[:-1]) if calls else {}
    named = {own.name: given.get(own.ref_attr_name) if own.ref_attr_name else own for own in node.attribute}
    return {name: attribute for name, attribute in named.items() if attribute is not None}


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
