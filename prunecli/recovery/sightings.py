"""From what the batches feed a layer to the rows that it is fitted on, each weighted by how much it should count."""

from collections.abc import Iterator, Sequence
from math import ceil
from typing import NamedTuple

import torch

from prunecli.recovery.events import Use
from prunecli.recovery.matrices import row_count, rows_of
from prunecli.recovery.statistics import Rows

_LARGEST_ROW, _LARGEST_DRIFT = 3, 2  # times the median
_CLASS_TOKEN = 1 / 7  # what it counts for, as a share of its sample's tokens


class Sighting(NamedTuple):
    """One batch at one layer."""

    pruned: Use
    dense: Use | None  # None if the dense model's rows are not the same rows
    real: torch.Tensor | None  # an attention mask: which tokens are not padding
    class_tokens: int = 0  # in the batch: one at the start of each sample, or none


def starts_with_class_token(x: torch.Tensor, samples: int) -> bool:
    """Until attention first mixes them, it is the one token that all samples share."""
    axis = _sample_axis(x, samples)
    if axis is None:
        return False
    is_shared = (x.movedim(axis, 0).diff(dim=0) == 0).all(2).all(0)
    return bool(is_shared[0] and not is_shared.all())


def _sample_axis(x: torch.Tensor, samples: int) -> int | None:
    return x.shape.index(samples) if x.ndim == 3 and samples in x.shape[:2] else None


def sampled_rows(
    sightings: Sequence[Sighting], limit: int, kept: torch.Tensor | None, arithmetic: torch.dtype, seed: int
) -> Iterator[Rows]:
    generator = torch.Generator().manual_seed(seed)
    counts = [row_count(sighting.pruned.x, sighting.pruned.convolution) for sighting in sightings]
    for sighting, count in zip(sightings, counts, strict=True):
        pruned, dense, real, _ = sighting
        picks = real.flatten().nonzero()[:, 0].cpu() if real is not None and real.shape == pruned.x.shape[:-1] else None
        if sum(counts) > limit:
            chosen = torch.randperm(count if picks is None else len(picks), generator=generator)
            chosen = chosen[: ceil(count * limit / sum(counts))].sort().values
            picks = chosen if picks is None else picks[chosen]
        picks, emphasis = _with_class_tokens(sighting, picks, min(limit / sum(counts), 1))
        picks = None if picks is None else picks.to(pruned.x.device)
        x = rows_of(pruned.x, pruned.convolution, picks)
        drift = None if dense is None else rows_of(dense.x, dense.convolution, picks)
        if drift is not None:
            drift = drift - x if kept is None else drift.index_add(3, kept, x.to(drift.dtype), alpha=-1)
            drift = drift.flatten(2).to(arithmetic)
        x = x.flatten(2).to(arithmetic)
        weights = _tempering(x, None if pruned.convolution or pruned.x.ndim < 3 else drift) * emphasis.to(x)
        if (weights != 1).any():
            x, drift = x * weights, None if drift is None else drift * weights
        yield Rows(x, drift, weights)


def _with_class_tokens(
    sighting: Sighting, picks: torch.Tensor | None, share: float
) -> tuple[torch.Tensor | None, torch.Tensor]:
    """The picks, which are this share of the rows, with all class tokens among them, and the weight of each.

    A class token is one row in hundreds and unlike the others, and often the only one that the head reads.
    """
    x, axis = sighting.pruned.x, _sample_axis(sighting.pruned.x, sighting.class_tokens)
    if axis is None or sighting.pruned.convolution:
        return picks, torch.ones(())
    rows = torch.arange(x.shape[:2].numel())
    firsts = rows.view(x.shape[:2]).select(1 - axis, 0)
    picks = rows if picks is None else torch.cat([picks, firsts]).unique()
    weight = (max(_CLASS_TOKEN * x.shape[1 - axis], 1) * share) ** 0.5
    return picks, torch.where(torch.isin(picks, firsts), weight, 1.0)[:, None]


def _tempering(x: torch.Tensor, drift: torch.Tensor | None) -> torch.Tensor:
    """A few tokens of a transformer are far larger than the rest, and the fit must not serve those alone. Once
    pruned, a vision transformer enlarges other tokens than before, a drift that no weights can undo."""
    weights = _limiting(x, _LARGEST_ROW)
    return weights if drift is None else weights.minimum(_limiting(drift, _LARGEST_DRIFT))


def _limiting(rows: torch.Tensor, times_median: float) -> torch.Tensor:
    sizes: torch.Tensor = torch.linalg.vector_norm(rows, dim=(0, 2), keepdim=True).float()
    return (times_median * sizes[sizes > 0].median() / sizes).clamp_max(1).nan_to_num(1).to(rows.dtype)
