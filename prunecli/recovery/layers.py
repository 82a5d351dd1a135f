"""Fitting one layer or BatchNorm of the pruned model to the dense model's outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from prunecli.pattern import Structured, Unstructured
from prunecli.recovery import solvers
from prunecli.recovery.brief import Goal
from prunecli.recovery.events import Norm, Use
from prunecli.recovery.judging import Judge
from prunecli.recovery.matrices import arranged
from prunecli.recovery.sightings import Sighting, sampled_rows
from prunecli.recovery.statistics import Rows, gather, joined

FEWEST_ROWS, HELD_ROWS = 16_384, 1024
_FEWEST_FOR_MOMENTS = 16
_NEARLY_EXACT, _CLEAR_GAIN = 0.15, 0.8
_MOSTLY_LOST = 0.7
_STRAY_ZEROS = 0.01  # a dense layer has the odd exact zero, which is no mask


class Errors(NamedTuple):
    """Of the layer's outputs on held-out samples, relative to the dense model's."""

    before: float
    after: float


@dataclass(frozen=True)
class Task:
    goal: Goal
    dense: torch.Tensor  # the dense layer's weight
    indices: Mapping[int, torch.Tensor]  # by axis of the weight, what slimming keeps
    shifts_bias: bool
    is_centred: bool  # a bias or a BatchNorm takes the mean of the error
    restores_spread: bool
    is_specialised: bool
    importance: str


@dataclass(frozen=True)
class Evidence:
    """What the batches say of one input, which the next layer may share."""

    problem: solvers.Problem
    held: Rows | None


def _matrices(use: Use, task: Task) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """The dense matrix's rows that stay, the same without the columns that go, and the inputs that stay."""
    input_axis, output_axis = task.goal.kind.axis or 0, task.goal.kind.output_axis
    weight, kept = task.dense, task.indices.get(input_axis)
    is_transposed = use.convolution is not None and use.convolution.transposed
    if output_axis in task.indices:
        weight = weight.index_select(int(is_transposed), task.indices[output_axis].to(weight.device))
    dense = arranged(weight, use.convolution).float()
    if kept is not None:
        kept = kept[kept < dense.shape[-1]].to(weight.device)  # every group keeps the same positions
    return dense.flatten(2), (dense if kept is None else dense.index_select(-1, kept)).flatten(2), kept


def collect(
    fit: Sequence[Sighting], held: Sequence[Sighting], task: Task, rows: int, arithmetic: torch.dtype, seed: int
) -> Evidence:
    use = fit[0].pruned
    dense, start, kept = _matrices(use, task)
    limit = max(rows * start.shape[2], FEWEST_ROWS)
    statistics = gather(use.name, sampled_rows(fit, limit, kept, arithmetic, seed), dense, task.is_centred)
    held_rows = joined(list(sampled_rows(held, HELD_ROWS, kept, arithmetic, seed))) if held else None
    detectors = start if task.goal.pattern else None
    are_filters = bool(task.is_specialised or use.convolution or use.x.min() >= 0)
    return Evidence(solvers.Problem(statistics, arithmetic, detectors, are_filters, task.is_specialised), held_rows)


def fit_layer(use: Use, task: Task, evidence: Evidence, rounds: int) -> Errors | None:
    """Change the weight and bias in place, unless held-out rows show that no better than the first cut."""
    problem, view = evidence.problem, arranged(use.weight, use.convolution)
    dense, start, _ = _matrices(use, task)
    first_cut = view.flatten(2).float()
    pull, drift_mean = problem.statistics.pull(dense, problem.arithmetic)
    project = _projection(task, start, first_cut)
    is_mask_only = task.importance == "wanda" or problem.statistics.gram.ndim == 2
    if is_mask_only:
        energy = problem.statistics.energy + problem.statistics.mean[:, 0].square() * (task.importance == "wanda")
        # The tiny addend lets the weights rank among inputs that never fired.
        fitted = start * project(start.abs() * (energy.sqrt() + 1e-12)[:, None]) if project else start
    elif project:
        fitted = solvers.sparse_fit(problem, start, pull, project, rounds)
    else:
        fitted = solvers.refit(problem, start, pull)

    def shift_for(weights: torch.Tensor) -> torch.Tensor:
        shift = problem.statistics.mean @ (start - weights).mT
        return shift if drift_mean is None else shift + drift_mean

    errors, has_rows = None, problem.statistics.count >= start.shape[2]
    if evidence.held:
        judge = Judge(
            evidence.held, dense, start, shift_for, task.is_centred, task.restores_spread and not is_mask_only
        )
        cut, best = judge(first_cut), judge(fitted)
        if best.error < _NEARLY_EXACT and not is_mask_only and problem.statistics.count > 2 * start.shape[2]:
            loose = judge(solvers.loosened(problem, start, pull, fitted))
            # Damping pays off on data unlike the samples, so only a clear gain is worth giving it up.
            best = loose if loose.error < _CLEAR_GAIN * best.error else best
        best = best if best.error < cut.error or task.importance == "wanda" else cut
        fitted, shift, errors = best.weights, best.shift, Errors(cut.error, best.error)
    elif has_rows:  # with nothing held out to judge by, a layer needs as many rows as it has columns
        shift = shift_for(fitted)
    if not ((errors or has_rows) and fitted.isfinite().all()):
        return errors
    if task.shifts_bias and use.bias is not None:
        use.bias.add_(shift.flatten())
    if is_mask_only and not task.indices:  # exact in any type
        view.copy_(arranged(task.dense, use.convolution) * (fitted != 0).view(view.shape))
    elif fitted is not first_cut:
        view.copy_(fitted.view(view.shape))
    return errors


def _projection(task: Task, start: torch.Tensor, first_cut: torch.Tensor) -> solvers.Projection | None:
    """Zeros that the model had already stay zeros. A pattern that is not ours to search keeps its first mask."""
    pattern, has_zeros = task.goal.pattern, not start.all()
    is_searched = task.importance in ("reconstruction", "wanda")
    if is_searched and isinstance(pattern, Structured) and not pattern.two_way:
        choose = partial(solvers.keep_pattern, pattern)
    elif task.importance == "wanda" and isinstance(pattern, Unstructured):
        choose = partial(solvers.keep_largest_of_rows, pattern.density)
    elif is_searched and isinstance(pattern, Unstructured):
        choose = partial(solvers.keep_largest, round(pattern.density * start.numel()))
    elif pattern or start.count_nonzero() < (1 - _STRAY_ZEROS) * start.numel():
        mask = first_cut != 0
        return lambda scores: mask
    else:
        return None
    allowed = start != 0
    return (lambda scores: choose(scores.mul_(allowed)) & allowed) if has_zeros else choose


def correct_norm(pruned: Sequence[Norm], dense: Sequence[Norm], kept: torch.Tensor | None, error: float) -> None:
    """Give the BatchNorm's outputs the dense model's mean and variance on these samples. Unlike estimating the
    statistics afresh, this changes nothing where pruning changed nothing.

    `error` is the last layer's. Where little of the signal is left, restoring its variance only magnifies noise.
    """
    if sum(norm.x.numel() // len(norm.mean) for norm in pruned) < _FEWEST_FOR_MOMENTS:
        return
    (mean, variance), (wanted_mean, wanted_variance) = _moments(pruned), _moments(dense)
    own, original = pruned[0], dense[0]
    wanted = [wanted_mean, wanted_variance, original.mean, original.variance]
    wanted_mean, wanted_variance, old_mean, old_variance = (t if kept is None else t[kept] for t in wanted)
    # A channel that has died must not have its noise magnified.
    ratio = ((variance + own.eps) / (wanted_variance + own.eps)).clamp(1 / 16, 16)
    ratio = ratio.clamp_min(1) if error > _MOSTLY_LOST else ratio
    own.mean.copy_(mean - (wanted_mean - old_mean) * ratio.sqrt())
    own.variance.copy_((old_variance * ratio + own.eps * (ratio - 1)).clamp_min(0))


def _moments(norms: Sequence[Norm]) -> tuple[torch.Tensor, torch.Tensor]:
    centre, count = norms[0].mean.float(), 0
    sums = torch.zeros(2, len(centre), dtype=torch.float64)  # on the CPU: not every device has float64
    for norm in norms:
        rows = norm.x.movedim(1, -1).reshape(-1, len(centre))
        rows = rows[:: max(len(rows) * len(norms) // 65_536, 1) | 1] - centre
        sums += torch.stack([rows.sum(0), rows.square().sum(0)]).cpu()
        count += len(rows)
    offset = sums[0] / count
    return centre + offset.to(centre), (sums[1] / count - offset.square()).clamp_min(0).to(centre)
