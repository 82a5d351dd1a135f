"""Adam on the weights that survived, kept only if held-out samples gain by it.

W = W_start + S ⊙ M. Adam trains M from 0, and the step sizes S make a unit of M move the layer's output alike for
every weight, so that one rate suits all models.
"""

from collections.abc import Callable, Iterable, Mapping

import torch

from prunecli.errors import trying

_WARM_UP = 0.05


def descend(
    tensors: Mapping[str, torch.Tensor],
    rms: Mapping[str, torch.Tensor],
    losses: Iterable[Callable[[], torch.Tensor]],
    steps: int,
    rate: float,
    held_error: Callable[[], float],
    error_before: float,
) -> float:
    """`rms` is that of each weight's inputs. Returns the held-out error of the weights that it leaves."""
    weights = list(tensors.values())
    starts = [weight.detach().clone() for weight in weights]
    sizes = [_step_sizes(start, rms.get(name)) for name, start in zip(tensors, starts, strict=True)]
    moves = [torch.zeros_like(weight) for weight in weights]
    optimizer = torch.optim.Adam([{"params": [move]} for move in moves], betas=(0.9, 0.99), eps=1e-15, fused=True)
    has_filters = any(weight.ndim > 2 for weight in weights)
    for weight in weights:
        weight.requires_grad_()
    for step, loss in enumerate(losses):
        gradients = None
        # Code that is only ever run for inference may change in place what autograd needs.
        with torch.enable_grad(), trying(RuntimeError):
            value = loss()
            gradients = torch.autograd.grad(value, weights, allow_unused=True) if value.isfinite() else None
        if gradients is None:
            continue
        for move, gradient in zip(moves, gradients, strict=True):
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
        for weight, start, size, move in zip(weights, starts, sizes, moves, strict=True):
            torch.addcmul(start, size, move, out=weight.data)
    for weight in weights:
        weight.requires_grad_(False)
    if all(weight.isfinite().all() for weight in weights) and (error := held_error()) < error_before:
        return error
    for weight, start in zip(weights, starts, strict=True):
        weight.copy_(start)
    return error_before


def _step_sizes(weight: torch.Tensor, rms: torch.Tensor | None) -> torch.Tensor:
    """Per-weight step size, in the weight's shape: the RMS of W ⊙ rms over its own input's rms; 0 if masked."""
    if weight.ndim == 1:
        return weight.square().mean().sqrt()
    rms = weight.new_ones(1) if rms is None else rms
    # Most inputs may be silent on a few samples, and their weights must not get unbounded steps.
    rms = rms + rms[rms > 0].median().nan_to_num(1) / 2
    effect = (weight * rms).square()
    typical = (effect.sum() / effect.count_nonzero().clamp_min(1)).sqrt()
    return torch.empty_like(weight).copy_((weight != 0) * typical / rms)
