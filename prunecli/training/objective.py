"""The loss of one batch, and the memory layout and precision in which it is computed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from prunecli.config.schema import FinetuneSpec
from prunecli.data.source import Data
from prunecli.errors import InputError, trying
from prunecli.models.calling import call
from prunecli.models.resize import assigned
from prunecli.training.batches import split
from prunecli.training.evaluation import describe_batch, placement, sample_count, to_device
from prunecli.training.tasks.inference import infer_task
from prunecli.training.tasks.task import Task, Teacher
from prunecli.usercode import blame

# MACs a sample. A smaller model has little time to save, so on a CPU it keeps float32's precision.
CPU_BFLOAT16_FROM = 5_000_000


@dataclass(frozen=True)
class Objective:
    task: Task | None  # None with the user's own loss
    custom: Callable[..., Any] | None
    teacher: Teacher | None
    settings: FinetuneSpec
    device: torch.device
    dtype: torch.dtype
    autocast: torch.dtype | None = None

    def moved_to(self, device: torch.device) -> "Objective":
        if self.teacher:
            self.teacher.module.to(device)
        return replace(self, device=device)

    def __call__(self, module: nn.Module, batch: Any) -> torch.Tensor:
        batch = to_device(batch, self.device, self.dtype)
        with torch.autocast(self.device.type, self.autocast, enabled=self.autocast is not None):
            if self.task is None:
                assert self.custom is not None
                return _scalar(self.custom(module, batch))
            own, taught = self.task.losses(module, self.teacher, batch, self.settings)
        terms = [term.float() for term in (own, taught) if term is not None]
        return torch.lerp(terms[0], terms[-1], self.settings.teacher_weight) if len(terms) > 1 else terms[0]


def summed(loss: Any) -> Any:
    """The user's loss may come as a dict of terms, as a detector's does."""
    return sum(loss.values()) if isinstance(loss, Mapping) else loss


def _scalar(loss: Any) -> torch.Tensor:
    total = summed(loss)
    if not isinstance(total, torch.Tensor) or total.numel() != 1 or not total.requires_grad:
        raise InputError("--loss must return one number that has a gradient, or a dict of such. Check what it returns.")
    return total.reshape(())


def make_objective(
    module: nn.Module,
    data: Data,
    batch: Any,
    settings: FinetuneSpec,
    custom: Callable[..., Any] | None,
    teacher: Teacher | None,
) -> Objective:
    """Tries one batch, so that a mismatch is named before training starts."""
    if custom and teacher:
        raise InputError("--teacher needs the built-in loss. Distil inside your --loss instead.")
    device, dtype = placement(module)
    with blame(f"Training on {describe_batch(batch, data.name)}"), assigned(module, {}):
        task = None
        if custom is None:
            with torch.no_grad():
                task = infer_task(module.eval(), to_device(batch, device, dtype), data)
            is_unlabelled = task.name == "imitation" or (task.name != "language" and split(batch)[1] is None)
            if is_unlabelled and teacher is None:
                raise InputError(
                    f"{data.name} has no labels for this model. Add --teacher with the dense checkpoint to learn "
                    "from that, give labels (see --columns), or give --loss."
                )
        objective = Objective(task, custom, teacher, settings, device, dtype)
        objective(module.train(), batch)
    return objective


def accelerate(objective: Objective, module: nn.Module, batch: Any, is_sharded: bool) -> Objective:
    """Mixed precision and channels-last weights, where the model runs with them."""
    objective = replace(objective, autocast=_autocast_type(objective, module, batch, is_sharded))
    if is_sharded:  # a trial that failed half-way would leave the processes out of step
        return objective
    networks = [module, *([objective.teacher.module] if objective.teacher else [])]
    weights = [p for network in networks for p in network.parameters() if p.ndim == 4]
    for relayout in (True, False) if weights else (False,):
        for weight in weights:
            weight.data = weight.data.clone(memory_format=torch.channels_last if relayout else torch.contiguous_format)
        # A `view` after a convolution fails on channels-last tensors, and some operations have no 16-bit form.
        with trying(RuntimeError), assigned(module, {}):
            objective(module.train(), batch)
            return objective
    return replace(objective, autocast=None)


def _autocast_type(objective: Objective, module: nn.Module, batch: Any, is_sharded: bool) -> torch.dtype | None:
    precision, device = objective.settings.precision, objective.device
    if precision != "auto" or objective.dtype != torch.float32:
        chosen: torch.dtype | None = getattr(torch, precision) if precision.endswith("16") else None
        return chosen
    # Sixteen bits are too coarse for a regression's outputs, and the user's own loss may be one.
    if (
        objective.task is None
        or objective.task.name in ("regression", "detection")
        or getattr(objective.task, "kind", "") == "values"
    ):
        return None
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    if device.type != "cpu":
        return torch.float16
    if not torch.cpu._is_avx512_bf16_supported() or is_sharded:
        return None
    with FlopCounterMode(display=False) as counter, torch.no_grad(), assigned(module, {}):
        call(module.eval(), split(to_device(batch, device, objective.dtype))[0], {})
    return torch.bfloat16 if counter.get_total_flops() >= 2 * CPU_BFLOAT16_FROM * sample_count(batch) else None
