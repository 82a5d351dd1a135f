"""Fitting one layer or BatchNorm of the pruned model to the dense model's outputs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil
from typing import NamedTuple

import torch

from prunecli.pattern import Structured, Unstructured
from prunecli.recovery import solvers
from prunecli.recovery.brief import Goal
from prunecli.recovery.events import Norm, Use
from prunecli.recovery.matrices import arranged, row_count, rows_of
from prunecli.recovery.statistics import Rows, gather, joined

FEWEST_ROWS, HELD_ROWS = 16_384, 1024
_FEWEST_FOR_MOMENTS = 16
_NEARLY_EXACT, _CLEAR_GAIN = 0.15, 0.8
_MOSTLY_LOST = 0.7
_LARGEST_ROW = 3  # times the median


class Sighting(NamedTuple):
    """One batch at one layer."""

    pruned: Use
    dense: Use | None  # None if the dense model's rows are not the same rows
    real: torch.Tensor | None  # an attention mask: which tokens are not padding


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
    importance: str


@dataclass(frozen=True)
class Evidence:
    """What the batches say of one input, which the next layer may share."""

    problem: solvers.Problem
    held: Rows | None


def sampled_rows(
    sightings: Sequence[Sighting], limit: int, kept: torch.Tensor | None, arithmetic: torch.dtype, seed: int
) -> Iterator[Rows]:
    generator = torch.Generator().manual_seed(seed)
    counts = [row_count(sighting.pruned.x, sighting.pruned.convolution) for sighting in sightings]
    for (pruned, dense, real), count in zip(sightings, counts, strict=True):
        picks = real.flatten().nonzero()[:, 0].cpu() if real is not None and real.shape == pruned.x.shape[:-1] else None
        if sum(counts) > limit:
            chosen = torch.randperm(count if picks is None else len(picks), generator=generator)
            chosen = chosen[: ceil(count * limit / sum(counts))].sort().values
            picks = chosen if picks is None else picks[chosen]
        picks = None if picks is None else picks.to(pruned.x.device)
        x = rows_of(pruned.x, pruned.convolution, picks)
        drift = None if dense is None else rows_of(dense.x, dense.convolution, picks)
        if drift is not None:
            drift = drift - x if kept is None else drift.index_add(3, kept, x.to(drift.dtype), alpha=-1)
        yield _tempered(x.flatten(2).to(arithmetic), None if drift is None else drift.flatten(2).to(arithmetic))


def _tempered(x: torch.Tensor, drift: torch.Tensor | None) -> Rows:
    """A few tokens of a transformer are far larger than the rest, and the fit must not serve those alone."""
    sizes = torch.linalg.vector_norm(x, dim=(0, 2), keepdim=True).float()
    weights = (_LARGEST_ROW * sizes[sizes > 0].median() / sizes).clamp_max(1).nan_to_num(1).to(x.dtype)
    return (
        Rows(x * weights, None if drift is None else drift * weights, weights)
        if (weights < 1).any()
        else Rows(x, drift, weights)
    )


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
    detectors, are_filters = start if task.goal.pattern else None, bool(use.convolution or use.x.min() >= 0)
    return Evidence(solvers.Problem(statistics, arithmetic, detectors, are_filters), held_rows)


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

    errors = None
    if evidence.held:
        before, after = _errors(evidence.held, dense, start, [(w, shift_for(w)) for w in (first_cut, fitted)])
        if after < _NEARLY_EXACT and not is_mask_only and problem.statistics.count > 2 * start.shape[2]:
            loose = solvers.loosened(problem, start, pull, fitted)
            (error,) = _errors(evidence.held, dense, start, [(loose, shift_for(loose))])
            # Damping pays off on data unlike the samples, so only a clear gain is worth giving it up.
            fitted, after = (loose, error) if error < _CLEAR_GAIN * after else (fitted, after)
        is_better = after < before or task.importance == "wanda"
        errors = Errors(before, after if is_better else before)
    # With nothing held out to judge by, a layer needs as many rows as it has columns.
    is_better = is_better if evidence.held else problem.statistics.count >= start.shape[2]
    is_better = is_better and bool(fitted.isfinite().all())
    if task.shifts_bias and use.bias is not None and (is_better or evidence.held):
        use.bias.add_(shift_for(fitted if is_better else first_cut).flatten())
    if is_better and is_mask_only and not task.indices:  # exact in any type
        view.copy_(arranged(task.dense, use.convolution) * (fitted != 0).view(view.shape))
    elif is_better:
        view.copy_(fitted.view(view.shape))
    return errors


def _projection(task: Task, start: torch.Tensor, first_cut: torch.Tensor) -> solvers.Projection | None:
    """Zeros that the model had already stay zeros. A pattern that is not ours to search keeps its first mask."""
    pattern, has_zeros = task.goal.pattern, not start.all()
    is_searched = task.importance in ("reconstruction", "wanda")
    if is_searched and isinstance(pattern, Structured) and not pattern.two_way:
        choose = partial(solvers.keep_pattern, pattern)
    elif is_searched and isinstance(pattern, Unstructured):
        choose = partial(solvers.keep_largest, round(pattern.density * start.numel()))
    elif pattern or has_zeros:
        mask = first_cut != 0
        return lambda scores: mask
    else:
        return None
    allowed = start != 0
    return (lambda scores: choose(scores.mul_(allowed)) & allowed) if has_zeros else choose


def _errors(
    rows: Rows, dense: torch.Tensor, start: torch.Tensor, candidates: Sequence[tuple[torch.Tensor, torch.Tensor]]
) -> list[float]:
    def times(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return (x @ weights.to(x.dtype).mT).float()

    lacking = torch.zeros(()) if rows.drift is None else times(rows.drift, dense)
    size = (times(rows.pruned, start) + lacking).norm().clamp_min(1e-30)
    return [
        float((times(rows.pruned, w - start) + shift * rows.weights - lacking).norm() / size) for w, shift in candidates
    ]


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
    sums = torch.zeros(2, len(centre), dtype=torch.float64)
    for norm in norms:
        rows = norm.x.movedim(1, -1).reshape(-1, len(centre))
        rows = rows[:: max(len(rows) * len(norms) // 65_536, 1) | 1] - centre
        sums += torch.stack([rows.sum(0), rows.square().sum(0)]).cpu()
        count += len(rows)
    offset = sums[0] / count
    return centre + offset.to(centre), (sums[1] / count - offset.square()).clamp_min(0).to(centre)
