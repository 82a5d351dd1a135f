"""How far the pruned model's outputs are from the dense model's."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from prunecli.graph.reindex import reindex
from prunecli.models.inputs import tensors_in
from prunecli.training.tasks import task

_OUTLYING = 10  # times the median token's squared error


def floats_in(output: Any, indices: Sequence[Mapping[int, torch.Tensor]] = ()) -> list[torch.Tensor]:
    """The floating-point tensors of an output, each cut down to the channels that stay."""
    tensors = list(tensors_in(output))
    if len(indices) == len(tensors):
        tensors = [reindex(tensor, own) if own else tensor for tensor, own in zip(tensors, indices, strict=True)]
    return [tensor for tensor in tensors if tensor.is_floating_point() and tensor.numel()]


def squared_error(
    outputs: Sequence[torch.Tensor], targets: Sequence[torch.Tensor], real: torch.Tensor | None
) -> torch.Tensor:
    """Relative to the targets, and averaged over the tensors that can be compared."""
    pairs = [pair for pair in zip(outputs, targets, strict=False) if pair[0].shape == pair[1].shape]
    pairs = [pair for pair in pairs if pair[0].requires_grad] or pairs
    errors = [_squared_error(output, target, real) for output, target in pairs]
    errors = [error for error in errors if error.isfinite()]  # an attention mask holds infinities
    return torch.stack(errors).mean() if errors else torch.tensor(torch.nan)


def _squared_error(output: torch.Tensor, target: torch.Tensor, real: torch.Tensor | None) -> torch.Tensor:
    difference = output.float() - target
    if target.ndim != 3:
        return difference.square().sum() / target.float().square().sum().clamp_min(1e-30)
    # A few tokens of a transformer are thousands of times larger than the rest, and would be all that counts.
    sizes = target.float().square().sum(2)
    errors = difference.square().sum(2) / sizes.clamp_min(sizes.median()).clamp_min(1e-30)
    errors = errors[real] if real is not None and real.shape == errors.shape else errors
    # So would the errors of tokens that only the pruned model makes large, but for the logarithm.
    knee = _OUTLYING * errors.detach()[errors > 0].median().nan_to_num(1)
    return (errors / knee).log1p().mean() * knee


def divergence(scores: torch.Tensor, wanted: torch.Tensor, real: torch.Tensor | None) -> torch.Tensor:
    """KL(dense ‖ pruned). Most classes are unlikely for any one sample, and errors there do not matter."""
    actual, dense = ((own.flatten(0, -2) if real is None else own[real]).float() for own in (scores, wanted))
    return task.divergence(actual, dense, 1.0)
