"""Gradient steps on the weights that survived, kept only if held-out samples gain by them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from prunecli.channels.reindex import reindex
from prunecli.models.inputs import tensors_in

_WARM_UP = 0.05
_OUTLYING = 10  # times the median token's squared error


def descend(
    tensors: Mapping[str, torch.Tensor],
    amplitudes: Mapping[str, torch.Tensor],
    losses: Iterable[Callable[[], torch.Tensor]],
    steps: int,
    rate: float,
    held_error: Callable[[], float],
    error_before: float,
) -> float:
    """Adam, with each weight's step sized by its effect on its layer's output, so that one rate suits all models.

    Returns the held-out error of the weights that it leaves.
    """
    weights = list(tensors.values())
    starts = [weight.detach().clone() for weight in weights]
    reaches = [_reach(start, amplitudes.get(name)) for name, start in zip(tensors, starts, strict=True)]
    moves = [torch.zeros_like(weight) for weight in weights]
    optimizer = torch.optim.Adam([{"params": [move]} for move in moves], betas=(0.9, 0.99), eps=1e-15, fused=True)
    has_filters = any(weight.ndim > 2 for weight in weights)
    for weight in weights:
        weight.requires_grad_()
    for step, loss in enumerate(losses):
        with torch.enable_grad():
            value = loss()
        if not value.requires_grad or not value.isfinite():
            continue
        for move, gradient in zip(moves, torch.autograd.grad(value, weights, allow_unused=True), strict=True):
            is_laid_out = gradient is None or gradient.stride() == move.stride()
            move.grad = gradient if is_laid_out else torch.empty_like(move).copy_(gradient)
        for move, group in zip(moves, optimizer.param_groups, strict=True):
            group["lr"] = rate * min((step + 1) / (_WARM_UP * steps + 1), 1) * (1 - step / steps)
            if has_filters and move.grad is not None and move not in optimizer.state:
                # A filter that the samples never excite gets faint gradients that only ever say "less".
                # Adam would follow those at full speed.
                group["eps"] += float(move.grad.square().mean().sqrt())
        optimizer.step()
        optimizer.zero_grad()
        for weight, start, reach, move in zip(weights, starts, reaches, moves, strict=True):
            torch.addcmul(start, reach, move, out=weight.data)
    for weight in weights:
        weight.requires_grad_(False)
    if all(weight.isfinite().all() for weight in weights) and (error := held_error()) < error_before:
        return error
    for weight, start in zip(weights, starts, strict=True):
        weight.copy_(start)
    return error_before


def _reach(weight: torch.Tensor, amplitude: torch.Tensor | None) -> torch.Tensor:
    """How far one unit of Adam's moves each weight. For a zero that is nowhere."""
    if weight.ndim == 1:
        return weight.square().mean().sqrt() * 1.0
    amplitude = weight.new_ones(1) if amplitude is None else amplitude
    # Most inputs may be silent on a few samples, and their weights must not get unbounded steps.
    amplitude = amplitude + amplitude[amplitude > 0].median().nan_to_num(1) / 2
    effect = (weight * amplitude).square()
    typical = (effect.sum() / effect.count_nonzero().clamp_min(1)).sqrt()
    return torch.empty_like(weight).copy_((weight != 0) * typical / amplitude)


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
