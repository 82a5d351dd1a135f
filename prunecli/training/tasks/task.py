"""What every task provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from prunecli.config.schema import FinetuneSpec
from prunecli.models.info import ModelInfo

Metrics = dict[str, float]  # the first is the one that counts
Losses = tuple[torch.Tensor | None, torch.Tensor | None]  # against the labels, and against the teacher


class Teacher(NamedTuple):
    module: nn.Module
    info: ModelInfo


class Task(ABC):
    name: str

    @abstractmethod
    def losses(self, module: nn.Module, teacher: Teacher | None, batch: Any, settings: FinetuneSpec) -> Losses: ...

    @abstractmethod
    def observe(self, module: nn.Module, batch: Any) -> tuple[Any, Any]:
        """What the model makes of a batch, and what it should have."""

    def tally(self, actual: Any, wanted: Any) -> Any:
        """The little of a batch that `scores` needs."""
        return actual, wanted

    @abstractmethod
    def scores(self, tallies: Sequence[Any]) -> Metrics:
        """Empty if there was nothing to score."""


def divergence(scores: torch.Tensor, taught: torch.Tensor, temperature: float) -> torch.Tensor:
    """T² · KL(teacher ‖ student) over rows of class scores (Hinton et al. 2015)."""
    student, wanted = ((own / temperature).log_softmax(1) for own in (scores, taught))
    return F.kl_div(student, wanted, reduction="batchmean", log_target=True) * temperature**2


def relative_error(values: torch.Tensor, taught: torch.Tensor) -> torch.Tensor:
    return F.mse_loss(values, taught) / taught.square().mean().clamp_min(1e-20)


def summed(tallies: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return {key: sum(tally[key] for tally in tallies) for key in (tallies[0] if tallies else ())}
