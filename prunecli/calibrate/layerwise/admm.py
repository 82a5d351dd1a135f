"""Choosing a layer's mask and its surviving weights together, by ADMM (Boža 2024).

Minimise ½ δHδᵀ − δcᵀ over each sparse row w = w₀ + δ; `hessian.py` defines H and c. With Z the sparse copy of the
weights and U the scaled dual variable, all [groups, outputs, columns], a round is

    W ← W₀ + (C + ρ(Z − U − W₀))(H + ρI)⁻¹;   Z ← project(W + U);   U ← U + W − Z.

ρ rises, so the mask moves early and settles late. Conjugate gradients then finish the weights under that mask.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from prunecli.calibrate.layerwise.hessian import Hessian, product
from prunecli.calibrate.layerwise.projections import Projection

_RHOS = (0.25, 0.7, 2.0)
_LOOSE_DAMPING = 0.02
_FINISHING_STEPS = 6


def ridge(hessian: Hessian, start: torch.Tensor, cross: torch.Tensor | None) -> torch.Tensor:
    """The exact minimum with no mask: W₀ + CH⁻¹."""
    if cross is None:
        return start
    return start + torch.cholesky_solve((cross / hessian.scale).mT, hessian.factor(0.0)).mT / hessian.scale


def shifted_inverses(hessian: Hessian) -> list[torch.Tensor]:
    """ρ(H + ρI)⁻¹ for each ρ. Layers with one input share them."""
    return [(rho * torch.cholesky_inverse(hessian.factor(rho))).to(hessian.arithmetic).mT for rho in _RHOS]


def admm(
    hessian: Hessian,
    inverses: Sequence[torch.Tensor],
    start: torch.Tensor,
    cross: torch.Tensor | None,
    project: Projection,
    rounds: int,
) -> torch.Tensor:
    origin = start * hessian.scale
    cross = torch.zeros_like(origin) if cross is None else cross / hessian.scale
    own = F.normalize(start, dim=2).mul_(hessian.prior.own_row**0.5) if hessian.prior.own_row else None
    sparse, dual, previous = origin.clone(), torch.zeros_like(origin), _RHOS[0]
    for rho, inverse in zip(_RHOS, inverses, strict=True):
        dual *= previous / rho  # it is the true dual variable divided by ρ
        previous, constant = rho, cross / rho - origin
        if own is not None:  # Sherman and Morrison's formula adds vᵀv to the inverse
            response = _times(own, inverse).float()
            response /= rho + _dots(response, own)
        for _ in range(rounds // len(_RHOS)):
            change = _times(sparse.sub_(dual).add_(constant), inverse)
            free = dual.add(origin).add_(change)  # W + U
            if own is not None:
                free.addcmul_(response, _dots(change.float(), own), value=-1)
            mask = project(free.abs())
            sparse = free * mask
            dual = free.sub_(sparse)
    return _conjugate_gradients(hessian.matrix.to(hessian.arithmetic), own, origin, cross, sparse, mask) / hessian.scale


def undamped(hessian: Hessian, start: torch.Tensor, cross: torch.Tensor | None, fitted: torch.Tensor) -> torch.Tensor:
    """The same mask with nearly no damping, for a layer whose lost inputs the others can replace exactly."""
    cross = torch.zeros_like(start) if cross is None else cross / hessian.scale
    matrix, scale = hessian.damped(_LOOSE_DAMPING).to(hessian.arithmetic), hessian.scale
    return _conjugate_gradients(matrix, None, start * scale, cross, fitted * scale, fitted != 0) / scale


def _conjugate_gradients(
    matrix: torch.Tensor,
    own: torch.Tensor | None,
    origin: torch.Tensor,
    cross: torch.Tensor,
    weights: torch.Tensor,
    mask: torch.Tensor,
) -> torch.Tensor:
    """Towards (W − W₀)H = C on the mask, for all rows at once."""
    mask = mask.to(origin.dtype)

    def times_hessian(rows: torch.Tensor) -> torch.Tensor:
        result = _times(rows, matrix)
        return result if own is None else torch.addcmul(result, own, _dots(own, rows))

    residual = (cross - times_hessian(weights - origin)).mul_(mask)
    direction, size = residual.clone(), _dots(residual, residual)
    for _ in range(_FINISHING_STEPS):
        image = mask * times_hessian(direction)
        curvature = _dots(direction, image)
        step = torch.where(curvature > 0, size / curvature, 0)
        weights.addcmul_(direction, step)
        residual.addcmul_(image, step, value=-1)
        previous, size = size, _dots(residual, residual)
        direction = residual.addcmul(direction, torch.where(previous > 0, size / previous, 0))
    return weights


def _times(rows: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    return product(rows.to(matrix.dtype), matrix)


def _dots(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return torch.as_tensor(torch.linalg.vecdot(left, right))[..., None]
