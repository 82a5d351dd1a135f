"""What a layer's inputs look like in the pruned model, and how they differ from the dense model's.

With X the pruned model's rows and D the dense model's less X, the weights W + Δ give the dense outputs
best where Δ minimises |X Δᵀ − D Wᵀ|². That takes only XᵀX and XᵀD, which layers with one input share.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from prunecli.errors import InputError

_CHUNK_ROWS = 2048  # sums in 16 bits are rounded once a chunk, and those errors average out
_PANEL = 512


class Rows(NamedTuple):
    pruned: torch.Tensor  # (groups, rows, columns)
    drift: torch.Tensor | None  # (groups, rows, dense columns); None where there is none
    weights: torch.Tensor  # (1, rows, 1), which both have been multiplied by


@dataclass(frozen=True)
class Statistics:
    """Means over the rows, about their own mean if the layer has a bias to take that."""

    count: int
    gram: torch.Tensor  # (groups, columns, columns), or only its diagonal for a very wide layer
    mean: torch.Tensor  # zero if not centred
    cross: torch.Tensor | None  # XᵀD, or XᵀD Wᵀ if `is_projected`
    drift_mean: torch.Tensor | None
    is_projected: bool

    @property
    def energy(self) -> torch.Tensor:
        return (self.gram if self.gram.ndim == 2 else self.gram.diagonal(dim1=1, dim2=2)).clamp_min(0)

    def pull(self, dense: torch.Tensor, arithmetic: torch.dtype) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """(XᵀD Wᵀ)ᵀ and the mean of D Wᵀ."""
        if self.drift_mean is None or self.is_projected:
            return None if self.cross is None else self.cross.mT, self.drift_mean
        pull = None if self.cross is None else (dense.to(arithmetic) @ self.cross.mT.to(arithmetic)).float()
        return pull, self.drift_mean @ dense.mT


def widest(device: torch.device) -> int:
    """Beyond this many columns, inverting XᵀX takes minutes and gigabytes."""
    return 32_768 if device.type == "cuda" else 16_384


def gather(name: str, batches: Iterable[Rows], dense: torch.Tensor, is_centred: bool) -> Statistics:
    """`dense` is the matrix W. A layer with few outputs is cheaper through it."""
    groups, outputs, width = dense.shape
    is_projected, count = 3 * outputs < width, 0
    for x, drift, weights in _chunks(batches):
        if not count:
            columns = x.shape[2]
            is_wide = columns > widest(x.device)
            # A first guess at the mean keeps it from swamping the variance in the sums.
            guess, mass = x.mean(1, keepdim=True) * is_centred, 0.0
            gram = dense.new_zeros((groups, columns) if is_wide else (groups, columns, columns))
            total, drift_total = dense.new_zeros(groups, 1, columns), dense.new_zeros(())
            cross, narrow = None, dense.to(x.dtype)
        count += x.shape[1]
        mass += float(weights.float().square().sum())
        if is_centred:
            x = x.addcmul(weights, guess, value=-1)
            total += weights.mT @ x
        if drift is not None:
            drift = _product(drift, narrow.mT) if is_projected else drift
            drift_total = drift_total + (weights.mT @ drift).float() * is_centred
        if is_wide:
            gram += x.float().square().sum(1)
            continue
        for start in range(0, columns, _PANEL):  # the upper triangle is enough
            gram[:, start : start + _PANEL, start:] += _product(x[..., start : start + _PANEL].mT, x[..., start:])
        if drift is not None:
            cross = _product(x.mT, drift).float() if cross is None else cross.add_(_product(x.mT, drift))
    offset, drift_mean = total / mass, drift_total / mass if drift_total.ndim else None
    if is_wide:
        gram = gram / mass - offset[:, 0].square()
    else:
        gram = gram.triu_().div_(mass)
        gram = gram.add(gram.triu(1).mT).baddbmm_(offset.mT, offset, alpha=-1)
    if cross is not None and drift_mean is not None:
        cross = cross.div_(mass).baddbmm_(offset.mT, drift_mean, alpha=-1)
    result = Statistics(count, gram, guess + offset, cross, drift_mean, is_projected)
    if not result.energy.isfinite().all():
        raise InputError(
            f"The calibration data makes the input of {name} NaN or infinite. Check the data and the model."
        )
    return result


def _product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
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


def joined(parts: list[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    drifts = [part.drift for part in parts if part.drift is not None]
    pruned, weights = (torch.cat([getattr(part, name) for part in parts], 1) for name in ("pruned", "weights"))
    return Rows(pruned, torch.cat(drifts, 1) if len(drifts) == len(parts) else None, weights)
