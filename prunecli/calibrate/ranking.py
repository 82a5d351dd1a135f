"""Each channel's error curve: the error that removing it leaves in the model's output, once its readers are refitted.

`layerwise/obs.py` gives a layer's own error, with each output weighted by `sensitivity.py`. That treats positions as
independent, and is fitted to the samples. So each curve is then scaled to measurements on samples that were held out.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray

from prunecli.calibrate.calibration import Context, computing
from prunecli.calibrate.forward.activations import Activations, Rows
from prunecli.calibrate.forward.events import Entry, Exit, Use, input_axis
from prunecli.calibrate.forward.im2col import arranged, row_count, rows_of
from prunecli.calibrate.forward.lockstep import Lockstep, advance
from prunecli.calibrate.forward.pair import ModelPair, make_pair
from prunecli.calibrate.forward.profile import Profile
from prunecli.calibrate.layerwise.hessian import LATE_VIT_RIDGE, USUAL, Hessian, measure_inputs
from prunecli.calibrate.layerwise.obs import Reader, cheaper_half, reader_of, removal_costs
from prunecli.calibrate.samples import Samples, size_of
from prunecli.calibrate.sensitivity import PHRASE, first_order_error, sensitivities
from prunecli.graph.groups import Graph, Group
from prunecli.graph.labels import Axis
from prunecli.graph.reindex import places_of
from prunecli.models.inputs import tensors_in
from prunecli.models.model import Model
from prunecli.models.structure import Removal, is_inside
from prunecli.progress import progress
from prunecli.usercode import blame

_PROBED_SAMPLES = 64
# A convolution's measured error is mostly a few times the predicted one, and is repaired further on. Just before a
# global pool it is hundreds of times that, and stays. So a share of it is added.
_COHERENT = 0.1
_UNEXCITED = 30  # synthetic images barely excite the units that stand for classes, which then look that much too idle


class DenseLayer(NamedTuple):
    """As it runs in the dense model."""

    use: Use
    weights: torch.Tensor  # [groups, outputs, columns]
    hessian: Hessian
    held: Sequence[Activations]
    held_rows: Rows | None


def removal_errors(
    model: Model, graph: Graph, context: Context, groups: Sequence[Group], removable: Mapping[str, Removal], seed: int
) -> tuple[dict[Group, NDArray[np.float64]], Mapping[str, float]]:
    """By channel, rising in the order of removal, and by block or branch. What no sample reached has none."""
    stacks, runner, is_long_text = graph.trace.recorder.stacks, context.profile.runner, model.info.task == "language"
    context = replace(context, samples=_with_more_held(context.samples, is_long_text))
    experts = {group: np.zeros(len(group.channels)) for group in groups if group.kind == "experts"}
    # An expert is worth what its last layer puts out.
    last = {[c.tensor for c in graph.trace.calls if Axis(str(c.tensor), 0) in g.axes][-1]: g for g in experts}
    waiting = {group: set(group.roles["input"]) for group in groups if group not in experts}
    readers: dict[Group, list[Reader]] = {group: [] for group in waiting}
    names = {axis.tensor for axes in waiting.values() for axis in axes} | set(filter(None, last))
    fixed = {group: torch.zeros(len(group.channels), device=runner.device) for group in waiting}
    errors: dict[Group, NDArray[np.float64]] = {}
    unexcited = _class_layers(context.profile) if context.is_synthetic else set()

    def finish(group: Group) -> None:
        if (own := readers.pop(group)) or fixed[group].any():
            errors[group] = removal_costs(own, len(group.channels), fixed[group])

    def read(layer: DenseLayer, axis: Axis, weights: torch.Tensor, reading: Sequence[Group]) -> None:
        use, hessian, weights = layer.use, layer.hessian, weights * layer.hessian.scale
        inverse = torch.cholesky_inverse(hessian.factor(0.0)).mT if hessian.moments.gram.ndim == 3 else None
        gradients = probed.gradients.get(use.name, ()) if graph.trace.products or use.convolution else ()
        rows = [row_count(batch.pruned.x, batch.pruned.convolution) for batch in layer.held]
        is_probed = [own.shape[:-1].numel() for own in gradients] == rows
        by_rows = 1.0
        if inverse is not None and layer.held_rows is not None and (use.convolution or not is_probed):
            by_rows = _optimism(hessian, inverse, weights, layer.held_rows)
        for group in reading:
            columns = _columns(graph, group, axis, arranged(use.weight, use.convolution).shape).to(runner.device)
            if inverse is None:  # too wide to refit
                fixed[group] += weights.square().sum((0, 1))[columns].sum(1)
                continue
            reader, scale = reader_of(inverse, weights, columns.flatten()), by_rows
            if is_probed and gradients:
                gone, predicted = cheaper_half(reader, len(columns))
                sizes = map(size_of, context.samples.held)
                errors = _errors_without(layer, inverse, columns.flatten()[gone], gradients)
                measured = sum(
                    first_order_error(*own, is_long_text) for own in zip(gradients, errors, sizes, strict=True)
                )
                ratio = measured / predicted if predicted > 0 else 1
                scale = by_rows + _COHERENT * ratio if use.convolution else ratio
            reader.weights.mul_((scale * (_UNEXCITED if use.name in unexcited else 1)) ** 0.5)
            readers[group].append(reader)

    with (
        computing(model, context.samples.spill),
        progress("Ranking channels", len(names), context.quiet) as report_progress,
    ):
        pair = make_pair(model, runner)
        pair.load(pair.dense_tensors.keys() - model.absent, {})
        with blame(f"Running the model on {context.samples.name}"):
            has_logits = graph.trace.products and context.prediction != "unknown"
            prediction = context.prediction if has_logits else None
            probed = sensitivities(
                pair, context.samples.held, names, removable, prediction, seed, context.samples.spill
            )
        for layer in dense_layers(pair, context, names, stacks, seed):
            use, weights, tensor = layer.use, layer.weights, pair.dense_tensors[layer.use.name]
            axis, own = Axis(use.name, cast(int, input_axis(tensor, use))), probed.layers.get((use.name, use.start))
            if own is not None and own.numel() == weights.shape[:2].numel():
                weights = weights * own.sqrt().view(len(weights), -1, 1)
            elif use.name in stacks:  # the probed batches sent it no token
                weights = weights * 0
            if use.name in last:
                experts[last[use.name]][round(use.start * len(tensor))] = _mean_square(layer.hessian, weights)
            if reading := [group for group in readers if axis in group.roles["input"]]:
                read(layer, axis, weights, reading)
            for group in reading if use.start + use.weight.numel() / tensor.numel() > 1 - 1e-6 else ():  # its last part
                waiting[group].discard(axis)
                finish(group) if not waiting[group] else None
            report_progress(use.start == 0)
            del layer
        for group in list(readers):
            finish(group)
        pair.release(pair.dense_tensors)
    errors |= {group: own + 1e-30 for group, own in experts.items() if own.any()}
    return errors, probed.modules


def _class_layers(profile: Profile) -> set[str]:
    """Of a classifier with many classes: the last quarter of its layers, and so its head."""
    names = [name for name, _ in profile.layers] if profile.lacks_classes else []
    return set(names[len(names) * 3 // 4 :])


def _with_more_held(samples: Samples, is_long_text: bool) -> Samples:
    """A few samples carry most of the error, so measuring it takes more than validating a fit does."""
    counts = [
        next(tensors_in(inputs.values)).numel() // PHRASE if is_long_text else size_of(inputs)
        for inputs in (*samples.held, *samples.fit)
    ]
    enough = int(np.searchsorted(np.cumsum(counts), _PROBED_SAMPLES)) + 1
    more = min(max(enough - len(samples.held), 0), len(samples.fit) // 4)
    return replace(samples, held=[*samples.held, *samples.fit[:more]], fit=samples.fit[more:])


def dense_layers(
    pair: ModelPair, context: Context, names: set[str], stacks: set[str], seed: int
) -> Iterator[DenseLayer]:
    profile, arithmetic, rows = context.profile, pair.runner.arithmetic, context.effort.rows_per_column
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
                is_centred = use.bias is not None or use.name in profile.normalised
                moments, held_rows = measure_inputs(
                    fit or held, held, weights, None, is_centred, rows, arithmetic, seed
                )
                prior = LATE_VIT_RIDGE if is_inside(use.name, profile.late_vit_blocks) else USUAL
                hessian = Hessian(moments, arithmetic, prior=prior)
                yield DenseLayer(use, weights, hessian, held, held_rows)
                del fit, held
            if left <= seen and not names & stacks:  # other batches may reach experts that the profiled one did not
                return
            pair.follow(use) if place.kind is Exit else None
            advance(here)


def _errors_without(
    layer: DenseLayer, inverse: torch.Tensor, gone: torch.Tensor, like: Sequence[torch.Tensor]
) -> Iterator[torch.Tensor]:
    """Of the layer's outputs for each held-out batch, once it is refitted without the columns S: X K_S K_SS⁻¹ W_Sᵀ."""
    scale, mean = layer.hessian.scale, layer.hessian.moments.mean
    lost = torch.linalg.solve(inverse[:, gone[:, None], gone], (layer.weights * scale).mT[:, gone])
    change = inverse[:, :, gone] @ lost / scale.mT
    for (use, *_), output in zip(layer.held, like, strict=True):
        rows = rows_of(use.x, use.convolution, None).flatten(2).float()
        yield (rows @ change - mean @ change).transpose(0, 1).reshape(output.shape)


def _mean_square(hessian: Hessian, weights: torch.Tensor) -> float:
    """Of the layer's outputs, summed."""
    moments = hessian.moments
    return float(((weights @ moments.gram) * weights).sum() + (moments.mean @ weights.mT).square().sum())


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
