"""Each channel's error curve: the error that removing it leaves in the model's output, once its readers are refitted.

`layerwise/obs.py` gives a layer's own error. Two measurements make one layer's comparable with another's:
`sensitivity.py` says how much each of its outputs matters, and held-out rows how much the fitted ones understate it.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray

from prunecli.calibrate.calibration import Context, computing
from prunecli.calibrate.forward.activations import Rows
from prunecli.calibrate.forward.events import Entry, Exit, Use, input_axis
from prunecli.calibrate.forward.im2col import arranged
from prunecli.calibrate.forward.lockstep import Lockstep, advance
from prunecli.calibrate.forward.pair import ModelPair, make_pair
from prunecli.calibrate.layerwise.hessian import Hessian, measure_inputs
from prunecli.calibrate.layerwise.obs import Reader, reader_of, removal_costs
from prunecli.calibrate.sensitivity import sensitivities
from prunecli.graph.groups import Graph, Group
from prunecli.graph.labels import Axis
from prunecli.graph.reindex import places_of
from prunecli.models.model import Model
from prunecli.models.structure import Removal
from prunecli.progress import progress
from prunecli.usercode import blame

_PROBED_BATCHES = 8


def removal_errors(
    model: Model, graph: Graph, context: Context, groups: Sequence[Group], removable: Mapping[str, Removal], seed: int
) -> tuple[dict[Group, NDArray[np.float64]], Mapping[str, float]]:
    """By channel, rising in the order of removal, and by block or branch. What no sample reached has none."""
    stacks, runner = graph.trace.recorder.stacks, context.profile.runner
    experts = {group: np.zeros(len(group.channels)) for group in groups if group.kind == "experts"}
    # An expert is worth what its last layer puts out.
    last = {[c.tensor for c in graph.trace.calls if Axis(str(c.tensor), 0) in g.axes][-1]: g for g in experts}
    waiting = {group: set(group.roles["input"]) for group in groups if group not in experts}
    readers: dict[Group, list[Reader]] = {group: [] for group in waiting}
    names = {axis.tensor for axes in waiting.values() for axis in axes} | set(filter(None, last))
    fixed = {group: torch.zeros(len(group.channels), device=runner.device) for group in waiting}
    errors: dict[Group, NDArray[np.float64]] = {}

    def finish(group: Group) -> None:
        if (own := readers.pop(group)) or fixed[group].any():
            errors[group] = removal_costs(own, len(group.channels), fixed[group])

    with computing(model), progress("Ranking channels", len(names), context.quiet) as report_progress:
        pair = make_pair(model, runner)
        pair.load(pair.dense_tensors.keys() - model.absent, {})
        with blame(f"Running the model on {context.samples.name}"):
            weighing, modules = sensitivities(pair, context.samples.fit[:_PROBED_BATCHES], names, removable, seed)
        for use, weights, hessian, held in _layers(pair, context, names, stacks, seed):
            tensor, own = pair.dense_tensors[use.name], weighing.get((use.name, use.start))
            axis = Axis(use.name, cast(int, input_axis(tensor, use)))
            if own is not None and own.numel() == weights.shape[:2].numel():
                weights = weights * own.sqrt().view(len(weights), -1, 1)
            elif use.name in stacks:  # the probed batches sent it no token
                weights = weights * 0
            if use.name in last:
                experts[last[use.name]][round(use.start * len(tensor))] = _mean_square(hessian, weights)
            weights = weights * hessian.scale
            reading = [group for group in readers if axis in group.roles["input"]]
            is_refitted = reading and hessian.moments.gram.ndim == 3
            inverse = torch.cholesky_inverse(hessian.factor(0.0)).mT if is_refitted else None
            if inverse is not None and held is not None:
                weights = weights * _optimism(hessian, inverse, weights, held) ** 0.5
            for group in reading:
                columns = _columns(graph, group, axis, arranged(use.weight, use.convolution).shape).to(runner.device)
                if inverse is None:  # too wide to refit
                    fixed[group] += weights.square().sum((0, 1))[columns].sum(1)
                else:
                    readers[group].append(reader_of(inverse, weights, columns.flatten()))
                if (use.start + use.weight.numel() / tensor.numel()) > 1 - 1e-6:  # the last of its parts
                    waiting[group].discard(axis)
                if not waiting[group]:
                    finish(group)
            report_progress(use.start == 0)
        for group in list(readers):
            finish(group)
        pair.release(pair.dense_tensors)
    errors |= {group: own + 1e-30 for group, own in experts.items() if own.any()}
    return errors, {path: modules[path] for path in removable if path in modules}


def _mean_square(hessian: Hessian, weights: torch.Tensor) -> float:
    """Of the layer's outputs, summed."""
    moments = hessian.moments
    return float(((weights @ moments.gram) * weights).sum() + (moments.mean @ weights.mT).square().sum())


def _layers(
    pair: ModelPair, context: Context, names: set[str], stacks: set[str], seed: int
) -> Iterator[tuple[Use, torch.Tensor, Hessian, Rows | None]]:
    """Each of these layers as it runs in the dense model, with its matrix, its Hessian and its held-out rows."""
    profile, arithmetic = context.profile, pair.runner.arithmetic
    lockstep, seen = Lockstep(pair, profile, context.samples, is_dense_only=True), set[tuple[str, float]]()
    left = {place for place in profile.layers if place[0] in names}
    with lockstep.opened():
        lockstep.start(context.samples.held, is_held=True)
        lockstep.start(context.samples.fit, is_held=False)
        for place, here in lockstep.stops():
            use = here[0].event
            pair.follow(use) if place.kind is Entry else None
            if place.kind is Use and place.name in names and place[1:] not in seen:
                seen.add(place[1:])
                fit, held = (lockstep.activations(place, is_held) for is_held in (False, True))
                weights = arranged(use.weight, use.convolution).flatten(2).float()
                is_centred, rows = (
                    use.bias is not None or use.name in profile.normalised,
                    context.effort.rows_per_column,
                )
                moments, held_rows = measure_inputs(
                    fit or held, held, weights, None, is_centred, rows, arithmetic, seed
                )
                del fit, held
                yield use, weights, Hessian(moments, arithmetic), held_rows
            if left <= seen and not names & stacks:
                return
            pair.follow(use) if place.kind is Exit else None
            advance(here)


def _optimism(hessian: Hessian, inverse: torch.Tensor, weights: torch.Tensor, held: Rows) -> float:
    """How much more removing a column costs on held-out rows than the fitted ones promise.

    Column j's residual, once the others have predicted it, is (XK)_j / K_jj. Its variance in the fit is 1 / K_jj.
    """
    diagonal, sizes = inverse.diagonal(dim1=1, dim2=2), weights.square().sum(1)
    residuals = ((held.pruned - held.row_weights * hessian.moments.mean) / hessian.scale) @ inverse
    ratio = (sizes * residuals.square().mean(1) / diagonal.square()).sum() / (sizes / diagonal).sum()
    return float(ratio.nan_to_num(1.0).clamp(0.1, 10))


def _columns(graph: Graph, group: Group, axis: Axis, arranged_shape: torch.Size) -> torch.Tensor:
    """For each of the group's channels, its columns in a layer's matrix."""
    places, width = torch.from_numpy(places_of(graph, group, axis)), arranged_shape[-1]
    places = places[places < width].view(len(places), -1, 1)  # a transposed convolution's axis has every group
    return (places + width * torch.arange(arranged_shape[2:-1].numel())).flatten(1)
