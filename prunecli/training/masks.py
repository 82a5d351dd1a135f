"""Keeping pruned weights at zero through any optimizer."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from prunecli.checkpoint.live import PRUNED_MARK
from prunecli.errors import InputError
from prunecli.training.parallel import local, whole

# A trained dense layer has the odd exact zero too, and those must stay free to move.
_DENSE_FROM = 0.95


def keep_sparse(model: nn.Module, optimizer: torch.optim.Optimizer) -> ExitStack:
    """Hold the zeros of the model's pruned weights: mask gradients before each step and weights after it.

    Call it once the weights are loaded. `close()` on the result lets go.
    """
    names = pruned_weights(model)
    if not names:
        raise InputError("The model has no pruned weights to hold. Load the sparse checkpoint first.")
    return hold_zeros([parameter for name, parameter in model.named_parameters() if name in names], optimizer)


def pruned_weights(model: nn.Module) -> dict[str, int]:
    """With their non-zero counts. Where a manifest has marked none, they are those that look pruned."""
    has_marks, counts = any(hasattr(parameter, PRUNED_MARK) for parameter in model.parameters()), {}
    for name, parameter in model.named_parameters():
        if parameter.ndim >= 2 and parameter.numel() and (hasattr(parameter, PRUNED_MARK) or not has_marks):
            count = int(whole((parameter.detach() != 0).sum()))
            if count < parameter.numel() if has_marks else _looks_pruned(parameter.detach(), count):
                counts[name] = count
    return counts


def _looks_pruned(weight: torch.Tensor, nonzero: int) -> bool:
    """A tensor of zeros, or of zeros and one other value as an identity is, was initialised so."""
    if not 0 < nonzero < min(_DENSE_FROM * weight.numel(), weight.numel() - 1):
        return False
    values = whole(weight)
    return nonzero == 1 or bool(values[values != 0].diff().any())


def hold_zeros(parameters: Iterable[nn.Parameter], optimizer: torch.optim.Optimizer) -> ExitStack:
    masks = {parameter: _mask(local(parameter.detach()) != 0, parameter) for parameter in parameters}

    @torch.no_grad()
    def apply(to_gradients: bool) -> None:
        tensors, factors = [], []
        for parameter, mask in masks.items():
            tensor = parameter.grad if to_gradients else parameter
            if tensor is not None and not tensor.is_sparse:
                if mask.device != tensor.device:  # the model has moved since
                    mask = masks[parameter] = _mask(mask.bool(), parameter)
                tensors.append(local(tensor))
                factors.append(mask)
        if tensors:
            torch._foreach_mul_(tensors, factors)

    def before(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        apply(to_gradients=True)
        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        if not callable(closure):
            return None

        def masked_closure() -> Any:  # L-BFGS and Lightning compute their gradients inside the step
            loss = closure()
            apply(to_gradients=True)
            return loss

        return (args[0], *args[2:]), kwargs | {"closure": masked_closure}

    def after(*_: Any) -> None:
        apply(to_gradients=False)

    hooks = ExitStack()
    hooks.enter_context(optimizer.register_step_pre_hook(before))
    hooks.enter_context(optimizer.register_step_post_hook(after))
    return hooks


def _mask(keep: torch.Tensor, parameter: nn.Parameter) -> torch.Tensor:
    """A CPU multiplies much faster by its own type; on a GPU, memory matters more."""
    return keep.to(parameter.device, parameter.dtype if parameter.device.type == "cpu" else torch.bool)
