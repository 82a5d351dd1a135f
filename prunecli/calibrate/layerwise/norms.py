"""Correcting a BatchNorm's running statistics for what pruning did to its input (REPAIR: Jordan et al. 2023).

With m, v the input's moments on the samples, r = (v_pruned + ε) / (v_dense + ε) for each channel, and μ, σ² the stored
ones:   μ ← m_pruned − (m_dense − μ)√r;   σ² + ε ← (σ² + ε) r.
"""

from collections.abc import Sequence

import torch

from prunecli.calibrate.forward.events import Normalising

_FEWEST_FOR_MOMENTS = 16


def correct_norm(pruned: Sequence[Normalising], dense: Sequence[Normalising], kept: torch.Tensor | None) -> None:
    """Give the BatchNorm's outputs the dense model's mean and variance on these samples. Unlike estimating the
    statistics afresh, this changes nothing where pruning changed nothing."""
    if sum(norm.x.numel() // len(norm.mean) for norm in pruned) < _FEWEST_FOR_MOMENTS:
        return
    (mean, variance), (wanted_mean, wanted_variance) = _moments(pruned), _moments(dense)
    own, original = pruned[0], dense[0]
    wanted = [wanted_mean, wanted_variance, original.mean, original.variance]
    wanted_mean, wanted_variance, old_mean, old_variance = (t if kept is None else t[kept] for t in wanted)
    # A channel that has died must not have its noise magnified.
    ratio = ((variance + own.eps) / (wanted_variance + own.eps)).clamp(1 / 16, 16)
    own.mean.copy_(mean - (wanted_mean - old_mean) * ratio.sqrt())
    own.variance.copy_((old_variance * ratio + own.eps * (ratio - 1)).clamp_min(0))


def _moments(norms: Sequence[Normalising]) -> tuple[torch.Tensor, torch.Tensor]:
    centre, count = norms[0].mean.float(), 0
    sums = torch.zeros(2, len(centre), dtype=torch.float64)  # on the CPU: not every device has float64
    for norm in norms:
        rows = norm.x.movedim(1, -1).reshape(-1, len(centre))
        rows = rows[:: max(len(rows) * len(norms) // 65_536, 1) | 1] - centre
        sums += torch.stack([rows.sum(0), rows.square().sum(0)]).cpu()
        count += len(rows)
    offset = sums[0] / count
    return centre + offset.to(centre), (sums[1] / count - offset.square()).clamp_min(0).to(centre)
