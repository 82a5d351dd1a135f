"""An ONNX model's MACs. It is run once, since shapes that the graph computes are not known otherwise."""

from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prunecli.checkpoint.formats.onnx_graph import nodes_of
from prunecli.checkpoint.table import Checkpoint
from prunecli.checkpoint.tensor import Shape
from prunecli.config.schema import ModelSpec
from prunecli.config.values import shapes_of
from prunecli.deploy.runtime import node_events, random_feed
from prunecli.errors import InputError, trying
from prunecli.usercode import blame, require_package

if TYPE_CHECKING:
    from prunecli.models.model import Model

_UNCOUNTED = ("Einsum", "Attention", "MoE")
_MOST_BYTES = 1 << 30  # that is run unasked


def usual_shapes(settings: ModelSpec, subjects: Sequence[tuple[Checkpoint, "Model | None"]]) -> Sequence[Shape]:
    """For the sizes that an ONNX file leaves open: those given, else a model's beside it, else its own record's."""
    known = [shapes_of(settings.input_shape), *(own.shapes for _, own in subjects if own)]
    if given := next(filter(None, known), None):
        return given
    with trying(InputError):
        records = (own.manifest.model.get("input_shape") for own, _ in subjects if own.is_onnx and own.manifest)
        return shapes_of(next(records, None))
    return ()


def macs_by_node(path: Path, shapes: Sequence[Shape]) -> Counter[tuple[str, str]]:
    """By each node's operator and name."""
    with blame(f"Running {path.name}"):
        events = node_events(path, None, "cpu", lambda own: own.run(None, random_feed(own, None, shapes)), True)
    macs = Counter[tuple[str, str]]()
    for event in events:
        macs[event["op_name"], event["name"]] += _macs(event)
    return macs


def macs_of(checkpoint: Checkpoint, shapes: Sequence[Shape], is_needed: bool) -> tuple[int | None, tuple[str, ...]]:
    """With a note on why not. A graph that may take long is run only if they are needed."""
    assert checkpoint.path is not None
    if not is_needed and (checkpoint.size > _MOST_BYTES or _has_loops(checkpoint.path)):
        return None, ()
    with trying(InputError) if not is_needed else nullcontext():
        macs = macs_by_node(checkpoint.path, shapes)
        unknown = next((kind for kind, _ in macs if kind.endswith(_UNCOUNTED)), None)
        notes = (f"No MACs are given, since those of {unknown} nodes cannot be counted.",) if unknown else ()
        return None if unknown else macs.total(), notes
    return None, ()


def _has_loops(path: Path) -> bool:
    model = require_package("onnx", "onnx").load(path, load_external_data=False)
    return any(node.op_type == "Loop" for body in (model.graph, *model.functions) for node in nodes_of(body))


def _macs(event: dict[str, Any]) -> int:
    kind = event["op_name"]
    inputs, outputs = (
        [[int(size) for size in next(iter(entry.values()))] for entry in event.get(key, ())]
        for key in ("input_type_shape", "output_type_shape")
    )
    if not (inputs and outputs and inputs[0]):
        return 0
    if kind == "ConvTranspose":
        return prod(inputs[0]) * prod(inputs[1][1:])
    if kind in ("Conv", "ConvInteger", "QLinearConv", "FusedConv", "DeformConv"):
        return prod(outputs[0]) * prod(inputs[3 if kind == "QLinearConv" else 1][1:])
    if kind.endswith("Gemm"):
        return prod(inputs[0]) * outputs[0][-1]
    if "MatMul" in kind:
        return prod(outputs[0]) * inputs[0][-1]
    if kind.endswith(("LSTM", "GRU", "RNN")):
        return prod(inputs[0][:2]) * (prod(inputs[1]) + prod(inputs[2]))
    return 0
