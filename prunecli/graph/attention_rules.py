"""How heads move through a product of two activations, and experts through a router's choice."""

from collections.abc import Sequence

from prunecli.graph.flow import Dims, Flow, Op, Product, Recorder
from prunecli.graph.labels import FIXED, FREE, Dim, Factor, dim_of, labels_in
from prunecli.graph.shape_rules import unknown

ATTENTION = "attention uses them"


def product(recorder: Recorder, op: Op, macs: int, operands: Sequence[Flow]) -> Dims:
    """Along the axes before the last two, each index is a product of its own. Channels there are heads."""
    ledger, shape = recorder.ledger, op.outputs[0].shape
    if any(flow.is_weight for flow in operands) or any(len(flow.shape) < 2 for flow in operands):
        recorder.fixed_macs += macs * (not all(flow.is_weight for flow in op.inputs))
        return unknown(recorder, op)
    recorder.attention += labels_in(*(dim for flow in op.inputs for dim in flow.dims))
    # The head size stays, since the scale and the rotary frequencies depend on it.
    ledger.pin(*(dim for flow in op.inputs for dim in flow.dims[-2:]), reason=ATTENTION)
    batch = []
    for axis in range(-len(shape), -2):
        flows = [flow for flow in op.inputs if len(flow.shape) >= -axis and flow.shape[axis] > 1]
        for factor in (factor for flow in flows for factor in flow.dims[axis] or () if factor.origin):
            recorder.head_strides.update(filter(None, [factor.origin]))
            recorder.has_missed_heads |= factor.labels is None
        batch.append(ledger.unify_all(_repeated(flow, axis, shape[axis]) for flow in flows) if flows else FIXED)
        # A bias of zeros for each head, which T5 makes once and hands to every layer.
        if any(flow.dims[axis] is FREE for flow in flows if not any(flow is own for own in operands)):
            recorder.equal.setdefault(("bias", shape[axis]), []).extend(labels_in(batch[-1]))
    heads = labels_in(*batch)
    ledger.pin(*map(dim_of, heads[1:]), reason=ATTENTION)
    size = next((f.size for flow in operands for dim in flow.dims[-2:] for f in dim or () if f.origin), 0)
    recorder.products.append(Product(recorder.place(), macs, heads[0] if heads else None, size))
    return (*batch, FIXED, FIXED)


def _repeated(flow: Flow, axis: int, size: int) -> Dim:
    """In grouped-query attention one key head serves several query heads, and they go together."""
    dim, times = flow.dims[axis], size // flow.shape[axis]
    return (*dim, Factor(times, None)) if dim and times > 1 else dim


def batched_product(recorder: Recorder, op: Op) -> Dims:
    operands = op.inputs[1:3] if op.name == "baddbmm" else op.inputs[:2]
    return product(recorder, op, operands[0].shape[-1] * op.outputs[0].numel(), operands)


def attention(recorder: Recorder, op: Op) -> Dims:
    query, key, value = (flow.shape for flow in op.inputs[:3])
    return product(recorder, op, query[:-1].numel() * key[-2] * (query[-1] + value[-1]), op.inputs[:3])


def top_k(recorder: Recorder, op: Op) -> Dims:
    """A choice among a layer's outputs routes tokens, if a module nearby stacks that many weight matrices."""
    scores, axis, ledger = op.inputs[0], op.arguments["dim"], recorder.ledger
    labels = ledger.flat(scores.dims[axis]) if scores.dims else None
    for path in reversed(recorder.modules[-2:]) if labels is not None else ():
        alike = {
            recorder.names[key]: flow
            for key, flow in recorder.weights.items()
            if len(flow.shape) > 1 and flow.shape[0] == scores.shape[axis]
            if recorder.names[key].startswith(f"{path}.".lstrip("."))
        }
        owners = {name.rpartition(".")[0] for name, flow in alike.items() if len(flow.shape) == 3}
        router = ledger.owner(scores.dims[axis])
        if stacks := [n for n in alike if n.rpartition(".")[0] in owners and router and n != router.tensor]:
            ledger.unify_all([scores.dims[axis], *(alike[name].dims[0] for name in stacks)])
            recorder.stacks.update(stacks)
            recorder.routers += [(own, op.arguments["k"]) for own in labels_in(scores.dims[axis])]
            break
    return unknown(recorder, op)
