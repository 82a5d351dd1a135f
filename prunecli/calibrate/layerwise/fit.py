"""Fitting one layer of the pruned model to the dense model's outputs: which solver applies, and which result stands."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch

from prunecli.calibrate.forward.activations import Activations, Rows
from prunecli.calibrate.forward.events import Use, input_axis
from prunecli.calibrate.forward.im2col import arranged
from prunecli.calibrate.forward.pair import ModelPair
from prunecli.calibrate.forward.profile import Profile
from prunecli.calibrate.layerwise import hessian as priors
from prunecli.calibrate.layerwise.admm import admm, ridge, shifted_inverses, undamped
from prunecli.calibrate.layerwise.hessian import Hessian, measure_inputs
from prunecli.calibrate.layerwise.projections import projection
from prunecli.calibrate.layerwise.validation import Validator
from prunecli.models.info import within
from prunecli.pattern import Pattern

_NEARLY_EXACT, _CLEAR_GAIN = 0.15, 0.8


class Errors(NamedTuple):
    """Of the outputs on held-out samples, relative to the dense model's."""

    before: float
    after: float


@dataclass(frozen=True)
class LayerTarget:
    pattern: Pattern | None
    importance: str
    original: torch.Tensor  # the dense layer's weight, in its own shape and type
    dense: torch.Tensor  # W₀ [groups, outputs, dense columns], for the outputs that stay
    start: torch.Tensor  # the same without the columns that go, which is where the solvers start
    kept: torch.Tensor | None  # the input channels that stay, if any go
    bias: str | None  # its name, if it may change
    is_normalised: bool  # a BatchNorm follows, whose statistics will be corrected
    is_late_vit_block: bool
    has_skip: bool = False
    lacks_classes: bool = False  # it is a classifier's head, and the samples are too few to show most of those

    def with_skip(self) -> "LayerTarget":
        """W₀ gains an identity, for the residual stream's error."""
        return replace(
            self, dense=torch.cat([self.dense, torch.eye(self.dense.shape[1])[None].to(self.dense)], 2), has_skip=True
        )

    @property
    def is_centred(self) -> bool:
        """Whether a bias or a BatchNorm takes the mean of the error."""
        return self.bias is not None or self.is_normalised


@dataclass(frozen=True)
class LayerInputs:
    """What the batches say of one input, which the next layer may share."""

    hessian: Hessian
    held: Rows | None

    @cached_property
    def inverses(self) -> list[torch.Tensor]:
        return shifted_inverses(self.hessian)


def target_for(use: Use, pair: ModelPair, profile: Profile) -> LayerTarget | None:
    """None where no closed form applies, which leaves the layer to its block's gradient steps."""
    plan, tensor, whole = pair.plan, pair.pruned_tensors[use.name], pair.dense_tensors[use.name]
    goal, indices, axis = plan.goals.get(use.name), plan.indices.get(use.name, {}), input_axis(tensor, use)
    is_part = use.weight.numel() != tensor.numel() or use.weight.ndim != tensor.ndim
    is_depthwise = use.convolution and 1 < use.convolution.groups == use.x.shape[1]
    is_expert = (use.weight.ndim, tensor.ndim) == (2, 3) and use.weight.numel() == tensor[0].numel()
    if goal is None or axis is None or (goal.kind and axis != goal.kind.axis) or is_depthwise:
        return None
    if indices and is_expert:
        whole, indices, axis = (
            whole[round(use.start * len(whole))],
            {a - 1: own for a, own in indices.items()},
            axis - 1,
        )
    elif indices and is_part:
        return None
    if indices:
        weight = whole if use.convolution or axis == 1 else whole.T
    else:
        weight = whole.as_strided(use.weight.shape, use.weight.stride(), use.weight.storage_offset())
    rows, kept = weight, indices.get(axis)
    if (outputs := indices.get(1 - axis)) is not None:
        rows = weight.index_select(int(bool(use.convolution and use.convolution.transposed)), outputs.to(weight.device))
    dense = arranged(rows, use.convolution).float()
    if kept is not None:
        kept = kept[kept < dense.shape[-1]].to(weight.device)  # every group keeps the same positions
    start = (dense if kept is None else dense.index_select(-1, kept)).flatten(2)
    owners = () if use.bias is None else (id(use.bias), id(use.bias._base))
    bias = next((name for name in plan.biases if id(pair.pruned_tensors[name]) in owners), None)
    is_normalised = profile.normalised.get(use.name) in plan.statistics
    is_late_vit_block = any(within(block, [use.name]) for block in profile.late_vit_blocks)
    return LayerTarget(
        goal.pattern, plan.importance, weight, dense.flatten(2), start, kept, bias, is_normalised, is_late_vit_block
    )


def collect(
    fit: Sequence[Activations],
    held: Sequence[Activations],
    target: LayerTarget,
    rows: int,
    arithmetic: torch.dtype,
    seed: int,
) -> LayerInputs:
    use = fit[0].pruned
    moments, held_rows = measure_inputs(fit, held, target.dense, target.kept, target.is_centred, rows, arithmetic, seed)
    prior_weights = target.start if target.pattern else None
    return LayerInputs(Hessian(moments, arithmetic, prior_weights, _prior(use, target)), held_rows)


def _prior(use: Use, target: LayerTarget) -> priors.Prior:
    if target.lacks_classes:
        return priors.HEAD
    if target.is_late_vit_block:
        return priors.LATE_VIT if target.pattern else priors.LATE_VIT_RIDGE
    if use.convolution and target.pattern:
        return priors.CONVOLUTION
    return priors.RECTIFIED if use.x.min() >= 0 else priors.USUAL


def fit_layer(use: Use, target: LayerTarget, inputs: LayerInputs, rounds: int) -> Errors | None:
    """Write the weight and bias in place, from the candidate that does best on the held-out rows.

    One candidate is the baseline, pruned without data. Each gets its outputs rescaled and its bias shifted first.
    """
    hessian, moments, start = inputs.hessian, inputs.hessian.moments, target.start
    view, is_wanda = arranged(use.weight, use.convolution), target.importance == "wanda"
    baseline = view.flatten(2).float()
    cross, mean_error = moments.cross_term(target.dense, hessian.arithmetic)
    project = projection(target.pattern, target.importance, start, baseline)
    is_mask_only = is_wanda or moments.gram.ndim == 2
    if is_mask_only:  # Wanda (Sun et al. 2024): |W| times the root mean square of its input
        squares = moments.mean_square + moments.mean[:, 0].square() * is_wanda
        # The tiny addend lets the weights rank among inputs that never fired.
        fitted = start * project(start.abs() * (squares.sqrt() + 1e-12)[:, None]) if project else start
    elif project:
        fitted = admm(hessian, inputs.inverses, start, cross, project, rounds)
    else:
        fitted = ridge(hessian, start, cross)

    def shift_for(weights: torch.Tensor) -> torch.Tensor:
        """What the bias must gain for the outputs to have their dense mean."""
        shift = moments.mean @ (start - weights).mT
        return shift if mean_error is None else shift + mean_error

    errors, has_rows = None, moments.count >= start.shape[2]
    if inputs.held:
        rescales = not (target.is_normalised or is_mask_only or target.has_skip)
        validate = Validator(inputs.held, target.dense, start, shift_for, target.is_centred, rescales)
        plain, best = validate(baseline), validate(fitted)
        if best.error < _NEARLY_EXACT and not is_mask_only and moments.count > 2 * start.shape[2]:
            loose = validate(undamped(hessian, start, cross, fitted))
            # Damping pays off on data unlike the samples, so only a clear gain is worth giving it up.
            best = loose if loose.error < _CLEAR_GAIN * best.error else best
        best = best if best.error < plain.error or is_wanda else plain
        fitted, shift, errors = best.weights, best.shift, Errors(plain.error, best.error)
    elif has_rows:  # with nothing held out to judge by, a layer needs as many rows as it has columns
        shift = shift_for(fitted)
    if not ((errors or has_rows) and fitted.isfinite().all()):
        return errors
    if target.bias and use.bias is not None:
        use.bias.add_(shift.flatten())
    if is_mask_only and target.original.shape == use.weight.shape:  # exact in any type
        view.copy_(arranged(target.original, use.convolution) * (fitted != 0).view(view.shape))
    elif fitted is not baseline:
        view.copy_(fitted.view(view.shape))
    return errors
