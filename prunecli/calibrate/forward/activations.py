"""From a layer's inputs to the rows of its least-squares problem: sampled, and weighted by how much each should count.

A row is what the layer reads for one position of its output: a token, or a convolution's patch.
"""

from collections.abc import Iterator, Sequence
from math import ceil
from typing import NamedTuple

import torch

from prunecli.calibrate.forward.events import Use
from prunecli.calibrate.forward.im2col import row_count, rows_of

_LARGEST_ERROR = 2  # times the median
_CLASS_TOKEN = 1 / 7  # what it counts for, as a share of its sample's tokens


class Activations(NamedTuple):
    """One batch at one layer."""

    pruned: Use
    dense: Use | None  # None if the dense model's rows are not the same rows
    real: torch.Tensor | None  # an attention mask: which tokens are not padding
    class_tokens: int = 0  # in the batch: one at the start of each sample, or none
    skips: tuple[torch.Tensor, torch.Tensor] | None = None  # what its output is added to, in the dense and pruned model


class Rows(NamedTuple):
    pruned: torch.Tensor  # X, [groups, rows, columns]
    input_error: torch.Tensor | None  # E = X_dense − X, [groups, rows, dense columns]; X is 0 in the removed columns
    row_weights: torch.Tensor  # [1, rows, 1], which both have been multiplied by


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
    batches: Sequence[Activations], limit: int, kept: torch.Tensor | None, arithmetic: torch.dtype, seed: int
) -> Iterator[Rows]:
    """About `limit` rows in all, without padding. `kept` lists the dense input channels that the pruned model has."""
    generator = torch.Generator().manual_seed(seed)
    counts = [row_count(batch.pruned.x, batch.pruned.convolution) for batch in batches]
    for batch, count in zip(batches, counts, strict=True):
        pruned, dense, real, _, skips = batch
        picks = real.flatten().nonzero()[:, 0].cpu() if real is not None and real.shape == pruned.x.shape[:-1] else None
        if sum(counts) > limit:
            chosen = torch.randperm(count if picks is None else len(picks), generator=generator)
            chosen = chosen[: ceil(count * limit / sum(counts))].sort().values
            picks = chosen if picks is None else picks[chosen]
        picks, emphasis = _with_class_tokens(batch, picks, min(limit / sum(counts), 1))
        picks = None if picks is None else picks.to(pruned.x.device)
        x = rows_of(pruned.x, pruned.convolution, picks)
        error = None if dense is None else rows_of(dense.x, dense.convolution, picks)
        if error is not None:
            error = error - x if kept is None else error.index_add(3, kept, x.to(error.dtype), alpha=-1)
            error = error.flatten(2).to(arithmetic)
        x = x.flatten(2).to(arithmetic)
        weights = x.new_ones(1, x.shape[1], 1) * emphasis.to(x)
        if error is not None and pruned.x.ndim > 2 and not pruned.convolution:
            weights = weights * _clipping(error)
        if (
            error is not None and skips
        ):  # the stream's error, as further inputs that the dense layer passes on as they are
            wanted, actual = (rows_of(skip, None, picks).flatten(2) for skip in skips)
            error = torch.cat([error, missing := (wanted - actual).to(arithmetic)], 2)
            weights = weights * _clipping(missing)
        if (weights != 1).any():
            x, error = x * weights, None if error is None else error * weights
        yield Rows(x, error, weights)


def _with_class_tokens(
    batch: Activations, picks: torch.Tensor | None, share: float
) -> tuple[torch.Tensor | None, torch.Tensor]:
    """The picks, which are this share of the rows, with all class tokens among them, and the weight of each.

    A class token is one row in hundreds and unlike the others, and often the only one that the head reads.
    """
    x, axis = batch.pruned.x, _sample_axis(batch.pruned.x, batch.class_tokens)
    if axis is None or batch.pruned.convolution:
        return picks, torch.ones(())
    rows = torch.arange(x.shape[:2].numel())
    firsts = rows.view(x.shape[:2]).select(1 - axis, 0)
    picks = rows if picks is None else torch.cat([picks, firsts]).unique()
    weight = (max(_CLASS_TOKEN * x.shape[1 - axis], 1) * share) ** 0.5
    return picks, torch.where(torch.isin(picks, firsts), weight, 1.0)[:, None]


def _clipping(error: torch.Tensor) -> torch.Tensor:
    """Row weights for tokens. Once pruned, a vision transformer enlarges other tokens than before, an input error
    that no weights can undo, and the fit must not serve those alone."""
    sizes: torch.Tensor = torch.linalg.vector_norm(error, dim=(0, 2), keepdim=True).float()
    return (_LARGEST_ERROR * sizes[sizes > 0].median() / sizes).clamp_max(1).nan_to_num(1).to(error.dtype)


def joined(parts: list[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    errors = [part.input_error for part in parts if part.input_error is not None]
    pruned, weights = (torch.cat([getattr(part, name) for part in parts], 1) for name in ("pruned", "row_weights"))
    return Rows(pruned, torch.cat(errors, 1) if len(errors) == len(parts) else None, weights)
