"""Choosing a layer's mask and its surviving weights together.

For each row w of the weights, with w₀ its start, minimise ½ (w − w₀) H (w − w₀)ᵀ − (w − w₀) cᵀ over the sparse
w. ADMM alternates the exact minimum near a sparse point with the nearest sparse point. A weak pull at
first lets the mask move freely, and a stronger one settles it. Conjugate gradients then finish the
weights under that mask. All of it runs on inputs scaled to unit variance.

A unit fires hardest on an input that looks like its own weights, and a few hundred samples show that for few
units. Fitted to the samples alone, the others would fade. So H also counts such inputs, those of all rows alike.
Filters, which are convolutions and layers that read rectified features, count them more, and each row its own.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F

from prunecli.pattern import Structured
from prunecli.recovery.statistics import Statistics
from prunecli.sparsity.masks import keep_n_of_m

Projection = Callable[[torch.Tensor], torch.Tensor]  # from scores, which it may change, to a mask
_PULLS = (0.25, 0.7, 2.0)
_DAMPING, _CAUTIOUS_DAMPING = 0.15, 0.6
_SCARCITY = 0.2
_LIKELY, _LIKELY_FOR_FILTERS = 0.07, 0.2  # the variance of all rows' inputs, as a share of the samples'
_OWN_ROW = 4.0  # that of a row's own, in variances of one input
_LOOSE_DAMPING = 0.02
_FINISHING_STEPS = 6


@dataclass(frozen=True)
class Problem:
    statistics: Statistics
    arithmetic: torch.dtype
    detectors: torch.Tensor | None = None  # rows of weights that read these inputs
    are_filters: bool = False
    is_cautious: bool = False  # the samples leave out much of what the layer will see

    @cached_property
    def damping(self) -> torch.Tensor:
        """It holds the weights near their start, the harder the fewer rows there are. An input that the
        samples never excite is damped as a typical one, since other data may."""
        energy, columns = self.statistics.energy, self.statistics.energy.shape[1]
        typical = energy.where(energy > 0, torch.nan).nanmedian(1, keepdim=True).values.nan_to_num(1.0)
        least = _CAUTIOUS_DAMPING if self.is_cautious else _DAMPING
        return (least + _SCARCITY * columns / self.statistics.count) * (energy + typical) / 2

    @cached_property
    def scale(self) -> torch.Tensor:
        return (self.statistics.energy + self.damping).sqrt()[:, None]

    def damped(self, share: float) -> torch.Tensor:
        hessian = (self.statistics.gram / self.scale).div_(self.scale.mT)
        hessian.diagonal(dim1=1, dim2=2).copy_(1 - (1 - share) * self.damping / self.scale[:, 0].square())
        return hessian

    @cached_property
    def hessian(self) -> torch.Tensor:
        if self.detectors is None:
            return self.damped(1.0)
        likely = F.normalize(self.detectors * self.scale, dim=2).to(self.arithmetic)
        share = _LIKELY_FOR_FILTERS if self.are_filters else _LIKELY
        return self.damped(1.0).add_(likely.mT @ likely, alpha=share * likely.shape[2] / likely.shape[1])

    @cached_property
    def inverses(self) -> list[torch.Tensor]:
        return [(pull * torch.cholesky_inverse(self.factor(pull))).to(self.arithmetic).mT for pull in _PULLS]

    def factor(self, shift: float) -> torch.Tensor:
        """Rounding can leave the Hessian slightly indefinite, which a larger shift mends."""
        while True:
            shifted = self.hessian.clone()
            shifted.diagonal(dim1=1, dim2=2).add_(shift)
            factor, failures = torch.linalg.cholesky_ex(shifted)
            if not failures.any():
                return torch.as_tensor(factor)
            shift = 4 * shift + _DAMPING

    def times(self, rows: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
        narrow = rows.to(self.arithmetic)
        return (narrow[0] @ matrix[0])[None] if len(rows) == 1 else narrow @ matrix


def refit(problem: Problem, start: torch.Tensor, pull: torch.Tensor | None) -> torch.Tensor:
    """The exact minimum with no mask: ridge regression."""
    if pull is None:
        return start
    return start + torch.cholesky_solve((pull / problem.scale).mT, problem.factor(0.0)).mT / problem.scale


def sparse_fit(
    problem: Problem, start: torch.Tensor, pull: torch.Tensor | None, project: Projection, rounds: int
) -> torch.Tensor:
    origin = start * problem.scale
    force = torch.zeros_like(origin) if pull is None else pull / problem.scale
    own = F.normalize(start, dim=2).mul_(_OWN_ROW**0.5) if problem.are_filters else None
    # In the scaled form of ADMM, `slack` is the dual variable divided by the pull.
    sparse, slack, previous = origin.clone(), torch.zeros_like(origin), _PULLS[0]
    for strength, inverse in zip(_PULLS, problem.inverses, strict=True):
        slack *= previous / strength
        previous, constant = strength, force / strength - origin
        if own is not None:  # Sherman and Morrison's formula adds it to the inverse
            response = problem.times(own, inverse).float()
            response /= strength + _dots(response, own)
        for _ in range(rounds // len(_PULLS)):
            change = problem.times(sparse.sub_(slack).add_(constant), inverse)
            free = slack.add(origin).add_(change)
            if own is not None:
                free.addcmul_(response, _dots(change.float(), own), value=-1)
            mask = project(free.abs())
            sparse = free * mask
            slack = free.sub_(sparse)
    return _conjugate_gradients(problem, problem.hessian, own, origin, force, sparse, mask) / problem.scale


def loosened(problem: Problem, start: torch.Tensor, pull: torch.Tensor | None, fitted: torch.Tensor) -> torch.Tensor:
    """The same mask with nearly no damping, for a layer whose lost inputs the others can replace exactly."""
    force = torch.zeros_like(start) if pull is None else pull / problem.scale
    hessian, origin, weights = problem.damped(_LOOSE_DAMPING), start * problem.scale, fitted * problem.scale
    return _conjugate_gradients(problem, hessian, None, origin, force, weights, fitted != 0) / problem.scale


def _conjugate_gradients(
    problem: Problem,
    hessian: torch.Tensor,
    own: torch.Tensor | None,
    origin: torch.Tensor,
    force: torch.Tensor,
    weights: torch.Tensor,
    mask: torch.Tensor,
) -> torch.Tensor:
    hessian, mask = hessian.to(problem.arithmetic), mask.to(origin.dtype)

    def bend(rows: torch.Tensor) -> torch.Tensor:
        bent = problem.times(rows, hessian)
        return bent if own is None else torch.addcmul(bent, own, _dots(own, rows))

    residual = (force - bend(weights - origin)).mul_(mask)
    direction, size = residual.clone(), _dots(residual, residual)
    for _ in range(_FINISHING_STEPS):
        bent = mask * bend(direction)
        curvature = _dots(direction, bent)
        step = torch.where(curvature > 0, size / curvature, 0)
        weights.addcmul_(direction, step)
        residual.addcmul_(bent, step, value=-1)
        previous, size = size, _dots(residual, residual)
        direction = residual.addcmul(direction, torch.where(previous > 0, size / previous, 0))
    return weights


def _dots(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return torch.as_tensor(torch.linalg.vecdot(left, right))[..., None]


def keep_pattern(pattern: Structured, scores: torch.Tensor) -> torch.Tensor:
    if scores.is_cpu:  # ten times as fast as `topk`
        bits = scores.float().contiguous().numpy().view(np.uint32)
        return torch.from_numpy(keep_n_of_m(bits, scores.ndim - 1, pattern.n, pattern.m))
    groups = scores.reshape(-1, pattern.m)
    return (
        torch.zeros_like(groups, dtype=torch.bool).scatter_(1, groups.topk(pattern.n).indices, True).view(scores.shape)
    )


def keep_largest_of_rows(density: float, scores: torch.Tensor) -> torch.Tensor:
    """Wanda compares the weights of one output with each other."""
    count = round(density * scores.shape[-1])
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, scores.topk(count).indices, True)


def keep_largest(count: int, scores: torch.Tensor) -> torch.Tensor:
    """At most `count`: scores that tie at the threshold all go."""
    dropped = scores.numel() - count
    if not dropped:
        return torch.ones_like(scores, dtype=torch.bool)
    return scores > float(np.partition(scores.flatten().cpu().numpy(), dropped - 1)[dropped - 1])
