"""How channels move through operations with weights: layers and norms."""

from functools import partial
from math import prod

import torch

from prunecli.graph import shape_only
from prunecli.graph.attention_rules import product
from prunecli.graph.flow import Dims, Flow, LayerCall, Op, Recorder
from prunecli.graph.labels import FIXED, Dim, dim_of, labels_in
from prunecli.graph.shape_rules import unknown


def convolution(recorder: Recorder, op: Op) -> Dims:
    ledger, arguments = recorder.ledger, op.arguments
    x, weight = op.inputs[:2]
    groups, transposed = arguments["groups"], arguments["transposed"]
    macs = (x.shape if transposed else op.outputs[0].shape).numel() * prod(weight.shape[1:])
    if not weight.is_weight:
        recorder.fixed_macs += macs
        return unknown(recorder, op)
    ledger.pin(*x.dims[2:], *weight.dims[2:])
    all_groups, one_group = weight.dims[:2]  # axis 0 runs over every group, axis 1 within one
    response = None
    if groups > 1 and groups == x.shape[1]:  # depthwise: each input keeps its own filters
        inputs = FIXED
        if (labels := ledger.flat(x.dims[1])) is None:
            ledger.pin(all_groups, one_group)
            outputs = FIXED
        else:
            outputs = dim_of(labels.repeat(op.outputs[0].shape[1] // groups))
            ledger.unify(dim_of(labels) if transposed else outputs, all_groups)
            ledger.pin(one_group)
    else:
        spread = _across_groups(recorder, all_groups, one_group, groups)
        inputs, outputs = (all_groups, spread) if transposed else (spread, all_groups)
        recorder.give_role(all_groups if transposed else one_group, "input")
        recorder.give_role(one_group if transposed else all_groups, "output")
        ledger.unify(x.dims[1], inputs)
        response = partial(shape_only.convolution_response, {**arguments, "input": x.shape})
    axis = ledger.owner(all_groups) or ledger.owner(one_group)
    _record(recorder, op, LayerCall(axis and axis.tensor, macs, inputs, outputs, response), arguments["input"], 1)
    return (x.dims[0], outputs, *[FIXED] * (len(x.dims) - 2))


def _across_groups(recorder: Recorder, all_groups: Dim, one_group: Dim, groups: int) -> Dim:
    """Every group of a grouped convolution loses the same positions, which keeps the groups equal."""
    if groups == 1:
        return one_group
    if (labels := recorder.ledger.flat(all_groups)) is not None:
        recorder.ledger.tie_rows(labels.reshape(groups, -1))
    within = recorder.ledger.flat(one_group)
    return dim_of(None if within is None else within.reshape(1, -1).repeat(groups, 0).ravel())


def linear(recorder: Recorder, op: Op) -> Dims:
    """`linear`, and each matrix product whose right side is a weight matrix."""
    x, weight = shape_only.operands(op.name, op.arguments)
    flow, weight_flow = (op.inputs[1], op.inputs[2]) if op.name == "addmm" else op.inputs[:2]
    if not shape_only.is_layer(flow, weight_flow):
        return product(recorder, op, flow.shape[-1] * op.outputs[0].numel(), [flow, weight_flow])
    outputs, inputs = weight_flow.dims if op.name == "linear" else weight_flow.dims[::-1]
    recorder.ledger.unify(flow.dims[-1], inputs)
    axis = recorder.give_role(inputs, "input")
    axis = recorder.give_role(outputs, "output") or axis
    macs = op.outputs[0].numel() * flow.shape[-1]
    response = partial(shape_only.linear_response, weight if op.name == "linear" else weight.T)
    _record(recorder, op, LayerCall(axis and axis.tensor, macs, inputs, outputs, response), x, -1)
    return (*flow.dims[:-1], outputs)


def _record(recorder: Recorder, op: Op, call: LayerCall, x: torch.Tensor, channel_axis: int) -> None:
    if (bias := shape_only.bias_of(op.name, op.arguments)) is not None:
        dims = recorder.flow(bias).dims
        recorder.ledger.unify(call.outputs, dims[-1] if dims else FIXED)
        recorder.ledger.pin(*dims[:-1])
        call.bias = recorder.names.get(id(bias)) if bias.shape == (op.outputs[0].shape[channel_axis],) else None
    if recorder.is_shape_only and call.response and labels_in(call.inputs) and x.numel():
        others = [axis for axis in range(x.ndim) if axis != channel_axis % x.ndim]
        call.constants = x.mean(others, dtype=torch.float32) if others else x.float().clone()
    call.module = recorder.place()
    recorder.calls.append(call)
    recorder.widths += labels_in(call.outputs)


def deformable_convolution(recorder: Recorder, op: Op) -> Dims:
    """A convolution whose taps are moved by offsets, and scaled by a mask, that all its channels share."""
    x, weight, offsets, mask, bias = op.inputs
    if op.arguments["groups"] > 1 or op.arguments["offset_groups"] > 1 or not weight.is_weight:
        return opaque_layer(recorder, op)
    ledger, (outputs, inputs) = recorder.ledger, weight.dims[:2]
    ledger.pin(*x.dims[2:], *weight.dims[2:], *offsets.dims, *mask.dims)
    ledger.unify(x.dims[1], inputs)
    ledger.unify(outputs, bias.dims[0])
    axis = recorder.give_role(inputs, "input")
    axis = recorder.give_role(outputs, "output") or axis
    macs = op.outputs[0].numel() * prod(weight.shape[1:])
    response = partial(shape_only.linear_response, op.arguments["weight"].sum((2, 3)))
    call = LayerCall(axis and axis.tensor, macs, inputs, outputs, None if op.arguments["use_mask"] else response)
    _record(recorder, op, call, op.arguments["input"], 1)
    return (x.dims[0], outputs, FIXED, FIXED)


def opaque_layer(recorder: Recorder, op: Op) -> Dims:
    """Layers whose channels are not followed. Each output element takes one row of the weight."""
    weight = op.arguments["weight"]
    recorder.fixed_macs += op.outputs[0].numel() * (weight.numel() // weight.shape[-1 if op.name == "conv_tbc" else 0])
    return unknown(recorder, op)


def vector_product(recorder: Recorder, op: Op) -> Dims:
    if not all(flow.is_weight for flow in op.inputs):
        recorder.fixed_macs += max(flow.shape.numel() for flow in op.inputs)
    return unknown(recorder, op)


def embedding(recorder: Recorder, op: Op) -> Dims:
    table, indices = op.inputs
    recorder.ledger.pin(table.dims[0], *indices.dims)
    recorder.give_role(table.dims[1], "output")
    return (*[FIXED] * len(indices.shape), table.dims[1])


def weight_norm(recorder: Recorder, op: Op) -> Dims:
    """Each slice is normalised alone, so whole slices can go."""
    (v, g), axis = op.inputs, op.arguments["dim"]
    if axis < 0 or len(g.shape) != len(v.shape):
        return unknown(recorder, op)
    recorder.ledger.pin(*v.dims[:axis], *v.dims[axis + 1 :])
    recorder.ledger.unify(v.dims[axis], g.dims[axis])
    return v.dims


def batch_norm(recorder: Recorder, op: Op) -> Dims:
    """Also `instance_norm`: both treat each channel alone and average over the other axes."""
    x, scale = op.inputs[0], op.arguments["weight"]
    # The scale's labels carry on, which is how a later BatchNorm finds this one.
    channels = recorder.ledger.unify_all([*(flow.dims[0] for flow in op.inputs[1:]), x.dims[1]])
    if scale is not None and not x.is_weight:
        recorder.give_role(op.inputs[1].dims[0], "bn" if op.name == "batch_norm" else "ln")
    if op.arguments.get("training") or op.arguments.get("use_input_stats"):
        recorder.ledger.mix(x.dims[0], *x.dims[2:])
    elif mean := recorder.names.get(id(op.arguments["running_mean"])):
        for call, offset in x.sources:
            call.running_means.append((mean, offset))
    return (x.dims[0], x.dims[1] if x.is_weight else channels, *x.dims[2:])


def layer_norm(recorder: Recorder, op: Op) -> Dims:
    x, rank = op.inputs[0], len(op.arguments["normalized_shape"])
    normalised = [recorder.ledger.unify_all(flow.dims[axis] for flow in op.inputs) for axis in range(-rank, 0)]
    recorder.ledger.mix(*normalised)
    recorder.note_sized(*normalised)
    if op.arguments["weight"] is not None and rank == 1:
        recorder.give_role(op.inputs[1].dims[0], "ln")
    return (*x.dims[:-rank], *normalised)


def group_norm(recorder: Recorder, op: Op) -> Dims:
    """Every group loses the same positions. Where that would leave nothing to choose, whole groups go."""
    x: Flow = op.inputs[0]
    channels = recorder.ledger.unify_all([x.dims[1], *(flow.dims[0] for flow in op.inputs[1:])])
    is_whole = recorder.place() in recorder.hints.whole_groups
    if (labels := recorder.ledger.flat(channels)) is not None:
        grid = labels.reshape(op.arguments["num_groups"], -1)
        recorder.ledger.tie_rows(grid.T if is_whole else grid)
        recorder.group_norms[recorder.place()] = labels
    recorder.ledger.mix(*[channels] * (not is_whole), *x.dims[2:])
    if op.arguments["weight"] is not None:
        recorder.give_role(op.inputs[1].dims[0], "ln")
    return (x.dims[0], channels, *x.dims[2:])
