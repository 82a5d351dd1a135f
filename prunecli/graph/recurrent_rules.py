"""How channels move through LSTMs, GRUs and plain RNNs."""

from typing import Any

import numpy as np

from prunecli.graph.flow import Dims, LayerCall, Op, Recorder
from prunecli.graph.labels import FIXED, Dim, dim_of, labels_in
from prunecli.graph.shape_rules import unknown


def recurrent(recorder: Recorder, op: Op) -> Dims | list[Dims]:
    """A hidden unit is a row of every gate, and a column of the recurrent weights. Each layer and direction may keep
    other units, but all keep as many."""
    ledger, arguments, x = recorder.ledger, op.arguments, op.inputs[0]
    directions, each = 1 + arguments["bidirectional"], 4 if arguments["has_biases"] else 2
    steps, weights = x.shape[:-1].numel(), arguments["params"]
    if len(weights) != each * directions * arguments["num_layers"] or weights[1].shape[1] == 1:  # it has projections
        recorder.fixed_macs += steps * sum(weight.numel() for weight in weights if weight.ndim == 2)
        return unknown(recorder, op)
    inputs, states = x.dims[-1], list[Dim]()
    for start in range(0, len(weights), each):
        states.append(_cell(recorder, weights[start : start + each], inputs, steps))
        if len(states) % directions == 0:
            inputs = dim_of(np.concatenate(labels_in(*states[-directions:])))
    given = arguments["hx"] if isinstance(arguments["hx"], list | tuple) else [arguments["hx"]]
    for dim in (recorder.flow(state).dims[-1] for state in given):
        for own in states:
            ledger.unify(own, dim)
    recorder.recurrent += labels_in(*states)
    recorder.equal[ledger.owner(states[0])] = labels_in(*states)
    recorder.state_layers = tuple(states)
    return [(*x.dims[:-1], inputs), *[(FIXED, FIXED, states[0])] * (len(op.outputs) - 1)]


def _cell(recorder: Recorder, weights: Any, x: Dim, steps: int) -> Dim:
    ledger, flows = recorder.ledger, [recorder.flow(weight) for weight in weights]
    gates = ledger.unify_all(flow.dims[0] for flow in flows)
    units = dim_of(ledger.tie_rows(labels_in(gates)[0].reshape(-1, flows[1].shape[1])))
    for flow, inputs in zip(flows, (x, units), strict=False):
        ledger.unify(inputs, flow.dims[1])
        recorder.give_role(flow.dims[1], "input")
        axis = recorder.give_role(flow.dims[0], "output")
        macs = steps * flow.shape.numel()
        recorder.calls.append(
            LayerCall(axis and axis.tensor, macs, flow.dims[1], flow.dims[0], module=recorder.place())
        )
    recorder.widths += labels_in(units)
    return units


def packing(recorder: Recorder, op: Op) -> Dims:
    """`pack_padded_sequence` and its inverse move whole time steps."""
    dims = op.inputs[0].dims
    recorder.ledger.pin(*dims[:-1])
    return (*[FIXED] * (op.outputs[0].ndim - 1), dims[-1])
