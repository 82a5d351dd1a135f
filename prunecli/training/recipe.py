"""The optimizer, rate and schedule: the spec's, or defaults that suit the model and the data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from prunecli.config.schema import FinetuneSpec
from prunecli.data.source import Data, Order
from prunecli.errors import InputError
from prunecli.training.penalty import auto_strength, bn_scales, require_scales
from prunecli.usercode import blame, is_code_reference, load_code

_SCALE_RATE = 0.1  # for BatchNorm scales that get an SGD of their own


@dataclass(frozen=True)
class Recipe:
    steps: int
    steps_per_epoch: int
    batch_size: int
    grad_accum: int
    optimizer: str
    lr: float
    momentum: float
    weight_decay: float
    schedule: str
    warmup: float
    clip: float
    bn_l1: float
    is_auto_penalty: bool

    def rate_factor(self, step: int) -> float:
        return _rate_factor(self.schedule, self.warmup, self.steps, step)


def _rate_factor(schedule: str, warmup: float, steps: int, step: int) -> float:
    rising = int(warmup * steps)
    if step < rising:
        return (step + 1) / (rising + 1)
    done = (step - rising) / (steps - rising)
    return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[schedule]


def make_recipe(module: nn.Module, data: Data, order: Order, settings: FinetuneSpec, may_use_sgd: bool) -> Recipe:
    """BatchNorm classifiers train best with SGD; AdamW is the safe choice for everything else."""
    per_epoch = order.steps_per_epoch(data)
    default_epochs = min(math.ceil(400 / per_epoch), 10) * (3 if settings.from_scratch else 1)
    steps = settings.steps or per_epoch * (settings.epochs or default_epochs)
    has_attention = any("Attention" in type(layer).__name__ for layer in module.modules())
    optimizer = settings.optimizer or ("sgd" if may_use_sgd and bn_scales(module) and not has_attention else "adamw")
    is_sgd = optimizer == "sgd"
    lr = settings.lr if settings.lr is not None else _default_rate(module, is_sgd, per_epoch, order, settings)
    warmup = settings.warmup if settings.warmup is not None else 0.0 if settings.schedule == "constant" else 0.15
    strength = 0.0 if settings.bn_l1 in (None, "auto") else float(settings.bn_l1 or 0)
    scales = require_scales(module) if strength or settings.bn_l1 == "auto" else []
    if settings.bn_l1 == "auto":
        factors = sum(_rate_factor(settings.schedule, warmup, steps, step) for step in range(steps))
        strength = auto_strength(scales, (lr if is_sgd else _SCALE_RATE) * factors / (1 - settings.momentum) or 1)
    decay = settings.weight_decay if settings.weight_decay is not None else 5e-4 if is_sgd else 0.01
    return Recipe(
        steps,
        per_epoch,
        order.batch_size,
        order.accumulate,
        optimizer,
        lr,
        settings.momentum,
        decay,
        settings.schedule,
        warmup,
        settings.clip if settings.clip is not None else 0.0 if is_sgd else 1.0,
        strength,
        settings.bn_l1 == "auto",
    )


def _default_rate(module: nn.Module, is_sgd: bool, per_epoch: int, order: Order, settings: FinetuneSpec) -> float:
    if is_sgd:
        rate = 0.1 * min(order.batch_size * order.accumulate / 128, 4)
    else:  # larger models need smaller steps
        rate = 2e-3 * min(math.sqrt(1e6 / sum(parameter.numel() for parameter in module.parameters())), 1)
    # On little data, large steps erase more of a trained model than the data can teach it again.
    return rate if settings.from_scratch else rate * min(max(math.sqrt(per_epoch / 2000), 0.05), 0.5)


def make_optimizers(module: nn.Module, recipe: Recipe, fused: bool) -> list[torch.optim.Optimizer]:
    # Adam would normalise the automatic penalty away, so there the scales get an SGD of their own.
    scales = set(bn_scales(module).values()) if recipe.is_auto_penalty and recipe.optimizer != "sgd" else set()
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    if not trained:
        raise InputError("Every parameter of the model is frozen. Set requires_grad on some.")
    own = [parameter for parameter in trained if parameter not in scales]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in own if p.ndim >= 2], "weight_decay": recipe.weight_decay},
        {"params": [p for p in own if p.ndim < 2], "weight_decay": 0.0},  # biases and norms do not decay
    ]
    groups = [group for group in groups if group["params"]]
    if is_code_reference(recipe.optimizer):
        with blame(f"Making the optimizer {recipe.optimizer}"):
            optimizers = [load_code(recipe.optimizer)(groups, lr=recipe.lr)]
    elif recipe.optimizer == "sgd":
        optimizers = [_sgd(groups, recipe.lr, recipe.momentum, fused)]
    else:
        kind = torch.optim.AdamW if recipe.optimizer == "adamw" else torch.optim.Adam
        optimizers = [kind(groups, recipe.lr, (recipe.momentum, 0.999), fused=fused or None)]
    if separate := [parameter for parameter in trained if parameter in scales]:
        optimizers.append(_sgd(separate, _SCALE_RATE, recipe.momentum, fused))
    return optimizers


def _sgd(parameters: Sequence[Any], rate: float, momentum: float, fused: bool) -> torch.optim.Optimizer:
    optimizer = torch.optim.SGD(parameters, rate, momentum, nesterov=momentum > 0, fused=fused or None)
    # The fused kernel makes all its buffers on the first step, and leaves them unwritten if it skips that step.
    for parameter in (own for group in optimizer.param_groups for own in group["params"] if momentum):
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer
