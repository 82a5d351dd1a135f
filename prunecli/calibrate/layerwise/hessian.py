"""One layer's least-squares problem, and its Hessian (as in OBC and SparseGPT: Frantar and Alistarh, 2022 and 2023).

X [rows, columns] is the layer's input in the pruned model, E the dense model's input less X, and W₀ [outputs, columns]
its dense weights. W = W₀ + Δ gives the dense outputs best where Δ minimises |XΔᵀ − EW₀ᵀ|². For each row δ of Δ that is

    ½ δHδᵀ − δcᵀ,   H = XᵀX + λD + μPᵀP + vᵀv,   C = W₀EᵀX (the cross term, whose row is c).

λD is diagonal damping. The last two terms are a prior, for masked layers only. A unit fires hardest on an input that
looks like its weights, and a few hundred samples show that for few units, so the others would fade. P is W₀ with unit
rows; layers that read one input, as q, k and v do, share the first one's H. Under a strong prior, `admm.py` adds v,
the row's own direction. Every matrix has a leading axis for a convolution's groups.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F

from prunecli.calibrate.forward.activations import Activations, Rows, joined, sampled_rows
from prunecli.calibrate.forward.im2col import arranged
from prunecli.errors import InputError

_CHUNK_ROWS = 2048  # sums in 16 bits are rounded once a chunk, and those errors average out
_PANEL = 512
FEWEST_ROWS, _HELD_ROWS = 16_384, 1024
_SCARCITY = 0.2  # λ = damping + scarcity · columns / rows


class Prior(NamedTuple):
    damping: float
    share: float = 0.0  # μ: the variance of inputs like the weights, as a share of the samples'
    own_row: float = 0.0  # |v|², in variances


USUAL = Prior(0.15, 0.07)
RECTIFIED = Prior(0.15, 0.2, 4)  # for a Linear layer that reads such features
CONVOLUTION = Prior(0.05, 0.05, 4)  # under a mask; its many patches show more of what may come
LATE_VIT, LATE_VIT_RIDGE = Prior(0.6, 0.2, 4), Prior(3.0)  # under a mask, and without one
HEAD = Prior(0.15, 1, 100)  # whose rows are classes that the samples mostly lack


@dataclass(frozen=True)
class Moments:
    """Means over the rows, about their own mean if the layer has a bias to take that."""

    count: int
    gram: torch.Tensor  # XᵀX, [groups, columns, columns], or only its diagonal for a very wide layer
    mean: torch.Tensor  # of X; zero if not centred
    cross: torch.Tensor | None  # XᵀE, which layers with one input can share, or XᵀEW₀ᵀ if `is_projected`
    error_mean: torch.Tensor | None
    is_projected: bool

    @property
    def mean_square(self) -> torch.Tensor:
        return (self.gram if self.gram.ndim == 2 else self.gram.diagonal(dim1=1, dim2=2)).clamp_min(0)

    def cross_term(
        self, dense: torch.Tensor, arithmetic: torch.dtype
    ) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """C [groups, outputs, columns], and the mean of EW₀ᵀ. None where the input has no error."""
        if self.error_mean is None or self.is_projected:
            return None if self.cross is None else self.cross.mT, self.error_mean
        cross = None if self.cross is None else (dense.to(arithmetic) @ self.cross.mT.to(arithmetic)).float()
        return cross, self.error_mean @ dense.mT


@dataclass(frozen=True)
class Hessian:
    """H for inputs divided by `scale`, which gives XᵀX + λD a unit diagonal. Weights are multiplied by it to match."""

    moments: Moments
    arithmetic: torch.dtype
    prior_weights: torch.Tensor | None = None  # W₀, if the prior is wanted
    prior: Prior = USUAL

    @cached_property
    def damping(self) -> torch.Tensor:
        """λD, [groups, columns]. It holds the weights near their start, the harder the fewer rows there are. An input
        that the samples never excite is damped as a typical one, since other data may."""
        squares = self.moments.mean_square
        typical = squares.where(squares > 0, torch.nan).nanmedian(1, keepdim=True).values.nan_to_num(1.0)
        return (self.prior.damping + _SCARCITY * squares.shape[1] / self.moments.count) * (squares + typical) / 2

    @cached_property
    def scale(self) -> torch.Tensor:
        return (self.moments.mean_square + self.damping).sqrt()[:, None]

    def damped(self, share: float) -> torch.Tensor:
        """XᵀX + share · λD."""
        matrix = (self.moments.gram / self.scale).div_(self.scale.mT)
        matrix.diagonal(dim1=1, dim2=2).copy_(1 - (1 - share) * self.damping / self.scale[:, 0].square())
        return matrix

    @cached_property
    def matrix(self) -> torch.Tensor:
        if self.prior_weights is None:
            return self.damped(1.0)
        units = F.normalize(self.prior_weights * self.scale, dim=2).to(self.arithmetic)
        return self.damped(1.0).add_(units.mT @ units, alpha=self.prior.share * units.shape[2] / units.shape[1])

    def factor(self, shift: float) -> torch.Tensor:
        """The Cholesky factor of H + shift · I. Rounding can leave H indefinite, which a larger shift mends."""
        while True:
            shifted = self.matrix.clone()
            shifted.diagonal(dim1=1, dim2=2).add_(shift)
            factor, failures = torch.linalg.cholesky_ex(shifted)
            if not failures.any():
                return torch.as_tensor(factor)
            shift = 4 * shift + USUAL.damping


def measure_inputs(
    fit: Sequence[Activations],
    held: Sequence[Activations],
    dense: torch.Tensor,
    kept: torch.Tensor | None,
    is_centred: bool,
    rows_per_column: int,
    arithmetic: torch.dtype,
    seed: int,
) -> tuple[Moments, Rows | None]:
    """The moments of the rows to fit on, and some held-out rows. `dense` is W₀, and `kept` the inputs that stay."""
    use = fit[0].pruned
    limit = max(rows_per_column * arranged(use.weight, use.convolution).shape[2:].numel(), FEWEST_ROWS)
    moments = _moments(use.name, sampled_rows(fit, limit, kept, arithmetic, seed), dense, is_centred)
    return moments, joined(list(sampled_rows(held, _HELD_ROWS, kept, arithmetic, seed))) if held else None


def _widest(device: torch.device) -> int:
    """Beyond this many columns, inverting XᵀX takes minutes and gigabytes."""
    return 32_768 if device.type == "cuda" else 16_384


def _moments(name: str, batches: Iterable[Rows], dense: torch.Tensor, is_centred: bool) -> Moments:
    """For a layer with few outputs, XᵀEW₀ᵀ is cheaper than XᵀE."""
    groups, outputs, width = dense.shape
    is_projected, count = 3 * outputs < width, 0
    for x, error, row_weights in _chunks(batches):
        if not count:
            columns = x.shape[2]
            is_wide = columns > _widest(x.device)
            # A first guess at the mean keeps it from swamping the variance in the sums.
            guess, mass = x.mean(1, keepdim=True) * is_centred, 0.0
            gram = dense.new_zeros((groups, columns) if is_wide else (groups, columns, columns))
            total, error_total = dense.new_zeros(groups, 1, columns), dense.new_zeros(())
            cross, narrow = None, dense.to(x.dtype)
        count += x.shape[1]
        mass += float(row_weights.float().square().sum())
        if is_centred:
            x = x.addcmul(row_weights, guess, value=-1)
            total += row_weights.mT @ x
        if error is not None:
            error = product(error, narrow.mT) if is_projected else error
            error_total = error_total + (row_weights.mT @ error).float() * is_centred
        if is_wide:
            gram += x.float().square().sum(1)
            continue
        for start in range(0, columns, _PANEL):  # the upper triangle is enough
            gram[:, start : start + _PANEL, start:] += product(x[..., start : start + _PANEL].mT, x[..., start:])
        if error is not None:
            cross = product(x.mT, error).float() if cross is None else cross.add_(product(x.mT, error))
    offset, error_mean = total / mass, error_total / mass if error_total.ndim else None
    if is_wide:
        gram = gram / mass - offset[:, 0].square()
    else:
        gram = gram.triu_().div_(mass)
        gram = gram.add(gram.triu(1).mT).baddbmm_(offset.mT, offset, alpha=-1)
    if cross is not None and error_mean is not None:
        cross = cross.div_(mass).baddbmm_(offset.mT, error_mean, alpha=-1)
    result = Moments(count, gram, guess + offset, cross, error_mean, is_projected)
    if not result.mean_square.isfinite().all():
        raise InputError(
            f"The calibration data makes the input of {name} NaN or infinite. Check the data and the model."
        )
    return result


def product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """`bmm` would copy a strided operand first."""
    return (left[0] @ right[0])[None] if len(left) == 1 else left @ right


def _chunks(batches: Iterable[Rows]) -> Iterator[Rows]:
    pending: list[Rows] = []
    for rows in batches:
        pending.append(rows)
        if sum(part.pruned.shape[1] for part in pending) >= _CHUNK_ROWS:
            yield joined(pending)
            pending = []
    yield from [joined(pending)] if pending else []
