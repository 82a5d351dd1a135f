"""How channels move through operations that rearrange, combine or reduce tensors."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise

import numpy as np

from prunecli.graph.flow import Dims, Op, Recorder
from prunecli.graph.labels import FIXED, FREE, Dim, Factor, Ledger, dim_of, has_origin, labels_in

Rule = Callable[[Recorder, Op], Dims | list[Dims]]  # gives the dimensions of all the op's outputs, or of each


def unknown(recorder: Recorder, op: Op) -> Dims:
    """An operation with no rule keeps every channel that reaches it."""
    for flow in op.inputs:
        recorder.ledger.pin(*flow.dims)
    return ()


def pointwise(recorder: Recorder, op: Op) -> Dims:
    shape = op.outputs[0].shape
    if len(op.inputs) == 1 and op.inputs[0].shape == shape:
        return op.inputs[0].dims
    inputs = sorted(op.inputs, key=lambda flow: -flow.shape.numel())  # the main operand's labels carry on
    return tuple(
        recorder.ledger.unify_all(f.dims[axis] for f in inputs if len(f.shape) >= -axis and f.shape[axis] != 1)
        if shape[axis] != 1
        else FIXED
        for axis in range(-len(shape), 0)
    )


def like_first(recorder: Recorder, op: Op) -> Dims:
    return op.inputs[0].dims


def filled(recorder: Recorder, op: Op) -> Dims:
    return (FREE,) * op.outputs[0].ndim


def reshape(recorder: Recorder, op: Op) -> Dims:
    source, shape = op.inputs[0], op.outputs[0].shape
    if source.shape.numel() != shape.numel() or not shape.numel():
        return unknown(recorder, op)
    if [n for n in source.shape if n != 1] == [n for n in shape if n != 1]:
        kept = iter(dim for dim, size in zip(source.dims, source.shape, strict=True) if size != 1)
        dims = tuple(FIXED if size == 1 else next(kept) for size in shape)
    else:
        factors = [
            f for dim, n in zip(source.dims, source.shape, strict=True) if n != 1 for f in dim or [Factor(n, None)]
        ]
        inferred = _inferred_axis(op)
        dims = tuple(_take(recorder, factors, n, 0 < axis == inferred) for axis, n in enumerate(shape))
    if {"size", "shape", "sizes"} & op.arguments.keys():
        recorder.note_sized(*(dim for axis, dim in enumerate(dims) if axis != _inferred_axis(op)))
    return dims


def _inferred_axis(op: Op) -> int | None:
    sizes = next((list(op.arguments[key]) for key in ("size", "shape", "sizes") if key in op.arguments), [])
    start = op.arguments["dim"] % len(op.inputs[0].shape) if "sizes" in op.arguments else 0
    return start + sizes.index(-1) if -1 in sizes else None


def _take(recorder: Recorder, factors: list[Factor], size: int, is_inferred: bool) -> Dim:
    """Remove from the front of `factors` those that make up one dimension of the new shape."""
    taken = []
    while size > 1:
        first = factors.pop(0)
        if size % first.size == 0:
            taken.append(first)
            size //= first.size
        elif first.size % size == 0:
            outer, factors[:0] = _divide(recorder, first, size, is_inferred)
            taken.append(outer)
            size = 1
        else:
            factors[0] = Factor(first.size * factors[0].size, recorder.ledger.flat((first, factors[0])))
    return tuple(taken) if labels_in(tuple(taken)) or has_origin(tuple(taken)) else FIXED


def _divide(recorder: Recorder, factor: Factor, rows: int, rows_adapt: bool) -> tuple[Factor, list[Factor]]:
    """Only one side of a grid can shrink: the heads, if there are any. Otherwise the rows are taken for a fixed count
    of groups, unless the code infers them, as `view(B, -1, h, w)` does."""
    ledger, columns = recorder.ledger, factor.size // rows
    inner = factor.origin or (None if factor.labels is None else (int(factor.labels[0]), 1))
    outer = inner and (inner[0], inner[1] * columns)
    if factor.labels is None or outer is None:
        return Factor(rows, None, outer), [Factor(columns, None, inner)]
    grid = factor.labels.reshape(rows, columns)
    if outer[0] in recorder.hints.heads:
        rows_shrink = recorder.hints.heads[outer[0]] == outer[1]
    else:
        rows_shrink = bool((grid == grid[:, :1]).all() or (rows_adapt and not (grid == grid[:1]).all()))
    if rows_shrink:
        return Factor(rows, ledger.tie_rows(grid.T), outer), [Factor(columns, None, inner)]
    return Factor(rows, None, outer), [Factor(columns, ledger.tie_rows(grid), inner)]


def permute(recorder: Recorder, op: Op) -> Dims:
    dims = list(op.inputs[0].dims)
    if "dims" in op.arguments:
        return tuple(dims[axis] for axis in op.arguments["dims"])
    if len(dims) > 1:
        first, second = op.arguments.get("dim0", 0), op.arguments.get("dim1", 1)
        dims[first], dims[second] = dims[second], dims[first]
    return tuple(dims)


def expand(recorder: Recorder, op: Op) -> Dims:
    """`expand` and `repeat`: a dimension of one element is broadcast, and a longer one is tiled."""
    source, shape = op.inputs[0], op.outputs[0].shape
    added = len(shape) - len(source.shape)
    dims: list[Dim] = [FREE] * added
    for dim, old, new in zip(source.dims, source.shape, shape[added:], strict=True):
        tiled = (Factor(new // old, None), *dim) if dim and old and new > old else dim
        dims.append(FREE if old == 1 else tiled)
    return tuple(dims)


def concatenate(recorder: Recorder, op: Op) -> Dims:
    ledger, rank = recorder.ledger, op.outputs[0].ndim
    axis, parts = op.arguments["dim"] % rank, [flow for flow in op.inputs if len(flow.shape) == rank]
    dims = [FIXED if i == axis else ledger.unify_all(part.dims[i] for part in parts) for i in range(rank)]
    pieces = [ledger.flat(part.dims[axis]) for part in parts]
    if any(piece is not None for piece in pieces):
        fillers = {i: ledger.fresh(parts[i].shape[axis]) for i, piece in enumerate(pieces) if piece is None}
        ledger.pin(*(dim_of(filler) for filler in fillers.values() if filler.size))
        labels = np.concatenate([fillers[i] if piece is None else piece for i, piece in enumerate(pieces)])
        recorder.widths.append(labels)
        dims[axis] = dim_of(labels)
    return tuple(dims)


def stack(recorder: Recorder, op: Op) -> Dims:
    dims = [recorder.ledger.unify_all(column) for column in zip(*(flow.dims for flow in op.inputs), strict=True)]
    dims.insert(op.arguments["dim"] % (len(dims) + 1), FIXED)
    return tuple(dims)


def split(recorder: Recorder, op: Op) -> Dims | list[Dims]:
    """Equal parts stay equal if each loses the same positions."""
    source, axis = op.inputs[0], op.arguments["dim"]
    sizes = [output.shape[axis] for output in op.outputs]
    if len(set(sizes)) > 1 or 0 in sizes:
        return [_part(recorder, source.dims, axis, slice(*ends)) for ends in pairwise([0, *accumulate(sizes)])]
    dims = _one_of_equal_parts(recorder.ledger, source.dims, axis, len(sizes))
    recorder.parts += [(recorder.place(), labels) for labels in labels_in(dims[axis])]
    if "split" in op.name:
        recorder.note_sized(dims[axis])
    return dims


def _part(recorder: Recorder, dims: Dims, axis: int, part: slice) -> Dims:
    """Channels that are picked by their positions stay, except heads: a fused projection is cut up by their count."""
    result, ledger = list(dims), recorder.ledger
    if (labels := ledger.flat(dims[axis])) is None:
        result[axis] = FIXED
    else:
        ledger.sliced.append((labels, ledger.explain()))
        result[axis] = dim_of(labels[part] if labels[part].size else None)
        recorder.note_sized(result[axis])
    return tuple(result)


def _one_of_equal_parts(ledger: Ledger, dims: Dims, axis: int, parts: int) -> Dims:
    result = list(dims)
    if (labels := ledger.flat(dims[axis])) is not None:
        result[axis] = dim_of(ledger.tie_rows(labels.reshape(parts, -1)))
    return tuple(result)


def slice_(recorder: Recorder, op: Op) -> Dims:
    source, axis = op.inputs[0], op.arguments["dim"]
    size, kept = source.shape[axis], op.outputs[0].shape[axis]
    if kept == size:
        return source.dims
    if 2 * kept == size and op.arguments["step"] == 1 and (op.arguments["start"] or 0) % kept == 0:
        recorder.note_sized(source.dims[axis])
        return _one_of_equal_parts(recorder.ledger, source.dims, axis, 2)
    if (
        2 * kept == size
        and op.arguments["step"] == 2
        and (labels := recorder.ledger.flat(source.dims[axis])) is not None
    ):
        pairs = dim_of(recorder.ledger.tie_rows(labels.reshape(-1, 2).T))  # a gate interleaved with its values
        return tuple(pairs if index == axis % len(source.dims) else dim for index, dim in enumerate(source.dims))
    return _part(recorder, source.dims, axis, slice(*(op.arguments[key] for key in ("start", "end", "step"))))


def _without(recorder: Recorder, dims: Dims, axes: Iterable[int], drop: bool = False) -> Dims:
    """Pin these axes, and leave them fixed or drop them."""
    gone = {axis % max(len(dims), 1) for axis in axes}
    recorder.ledger.pin(*(dim for axis, dim in enumerate(dims) if axis in gone))
    return tuple(FIXED if axis in gone else dim for axis, dim in enumerate(dims) if not (drop and axis in gone))


def select(recorder: Recorder, op: Op) -> Dims:
    source = op.inputs[0]
    dims = _without(recorder, source.dims, [op.arguments["dim"]], drop=True)
    return (*dims[:-1], source.layers[op.arguments["index"]]) if picks_layer(op) else dims


def picks_layer(op: Op) -> bool:
    """As `h_n[-1]` does."""
    return op.name == "select" and op.arguments["dim"] == 0 and bool(op.inputs[0].layers)


def along_positions(recorder: Recorder, op: Op) -> Dims:
    """`roll`, `flip`, `cumsum` and the like depend on where an element stands along their axes."""
    for index in op.inputs[1:]:
        recorder.ledger.pin(*index.dims)
    return _without(recorder, op.inputs[0].dims, _axes(op))


def _axes(op: Op) -> Sequence[int]:
    axes = op.arguments.get("dim", op.arguments.get("dims"))
    return [axes] if isinstance(axes, int) else axes or range(len(op.inputs[0].shape))


def index(recorder: Recorder, op: Op) -> Dims:
    dims = op.inputs[0].dims
    indexed = [axis for axis, indices in enumerate(op.arguments["indices"]) if indices is not None]
    if not indexed or indexed[-1] - indexed[0] >= len(indexed):
        return unknown(recorder, op)
    # A boolean index covers as many axes as it has.
    end = indexed[0] + sum(1 if "int" in str(i.dtype) else i.ndim for i in op.arguments["indices"] if i is not None)
    before, after = dims[: indexed[0]], dims[end:]
    recorder.ledger.pin(*dims[indexed[0] : end], *(dim for flow in op.inputs[1:] for dim in flow.dims))
    return (*before, *[FIXED] * (op.outputs[0].ndim - len(before) - len(after)), *after)


def write_rows(recorder: Recorder, op: Op) -> Dims:
    """`index_add` and `index_put` along one axis. The other axes of both sides meet."""
    target, *indices, values = op.inputs
    if len(target.shape) != len(values.shape) or len(op.arguments.get("indices", [0])) > 1:
        return unknown(recorder, op)
    axis = op.arguments.get("dim", 0) % len(target.shape)
    recorder.ledger.pin(target.dims[axis], values.dims[axis], *(dim for flow in indices for dim in flow.dims))
    pairs = zip(target.dims, values.dims, values.shape, strict=True)
    return tuple(
        FIXED if index == axis else own if size == 1 else recorder.ledger.unify(own, new)
        for index, (own, new, size) in enumerate(pairs)
    )


def regions(recorder: Recorder, op: Op) -> Dims:
    """`roi_align` and `roi_pool` read each channel alone, at the places that their second input names."""
    x, places = op.inputs
    recorder.ledger.pin(x.dims[0], *x.dims[2:], *places.dims)
    return (FIXED, x.dims[1], *[FIXED] * (len(x.dims) - 2))


def pad(recorder: Recorder, op: Op) -> Dims:
    amounts = op.arguments["pad"]
    return _without(recorder, op.inputs[0].dims, {-1 - i // 2 for i, amount in enumerate(amounts) if amount})


def spatial(recorder: Recorder, op: Op) -> Dims:
    """Pools and resampling work on the last axes and treat each channel alone."""
    rank = 1 if "1d" in op.name else 3 if "3d" in op.name else 2
    if op.name.startswith(("avg_pool", "max_pool")):
        recorder.sequence.append("A" if op.name.startswith("avg") else "M")
    return _without(recorder, op.inputs[0].dims, range(-rank, 0))


def reduce(recorder: Recorder, op: Op) -> Dims:
    if len(op.inputs) > 1:  # max and min of two tensors
        return pointwise(recorder, op)
    dims = op.inputs[0].dims
    gone = {axis % max(len(dims), 1) for axis in _axes(op)}
    if len(op.outputs) > 1 and not op.outputs[1].is_floating_point():  # the position of a maximum
        recorder.ledger.pin(*(dim for axis, dim in enumerate(dims) if axis in gone))
    recorder.ledger.mix(*(dim for axis, dim in enumerate(dims) if axis in gone))
    keeps_axes = op.outputs[0].ndim == len(dims)
    return tuple(FIXED if axis in gone else dim for axis, dim in enumerate(dims) if keeps_axes or axis not in gone)


def softmax(recorder: Recorder, op: Op) -> Dims:
    dims = op.inputs[0].dims
    recorder.ledger.mix(*dims[op.arguments["dim"] :][:1])
    return dims


def glu(recorder: Recorder, op: Op) -> Dims:
    return _one_of_equal_parts(recorder.ledger, op.inputs[0].dims, op.arguments["dim"], 2)


def pixel_shuffle(recorder: Recorder, op: Op) -> Dims:
    dims = list(_without(recorder, op.inputs[0].dims, (-2, -1)))
    labels, before, after = recorder.ledger.flat(dims[-3]), op.inputs[0].shape[-3], op.outputs[0].shape[-3]
    if labels is not None:
        is_shuffle = after < before
        dims[-3] = dim_of(
            recorder.ledger.tie_rows(labels.reshape(after, -1).T) if is_shuffle else labels.repeat(after // before)
        )
    return tuple(dims)
