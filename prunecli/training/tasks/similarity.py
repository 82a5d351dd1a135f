"""An embedder on scored pairs: the cosine of two texts' embeddings should rise with their score."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from prunecli.config.schema import FinetuneSpec
from prunecli.models.calling import call
from prunecli.models.info import ModelInfo
from prunecli.training.batches import named_outputs, real_positions, split
from prunecli.training.tasks.task import Losses, Metrics, Task, Teacher, relative_error
from prunecli.usercode import require_package

_SHARPNESS = 20


def embedding(output: Any, inputs: Any, info: ModelInfo, key: str | None = None) -> torch.Tensor:
    """[samples, features]: by the model's own pooling, else its projection, else the mean of its tokens."""
    outputs = named_outputs(output)
    named = (own for own in outputs if own.endswith(("_embeds", "sentence_embedding")))
    keys = [key, *named, *["pooler_output"] * (not info.takes_tokens)]
    states = next((outputs[own] for own in keys if own in outputs), next(iter(outputs.values()))).float()
    if states.ndim != 3:
        return states.flatten(1)
    real = real_positions(inputs, states)
    real = torch.ones(states.shape[:2], dtype=torch.bool, device=states.device) if real is None else real
    return info.pooling(states, real) if info.pooling else (states * real[..., None]).sum(1) / real.sum(1, keepdim=True)


def _embed(module: nn.Module, info: ModelInfo, batch: Any) -> torch.Tensor:
    inputs = split(batch)[0]
    return embedding(call(module, inputs, info.options), inputs, info)


def _cosines(embeddings: torch.Tensor) -> torch.Tensor:
    """A batch has all the first texts, and then all the second ones."""
    first, second = embeddings.chunk(2)
    return F.cosine_similarity(first, second)


def spearman(actual: torch.Tensor, wanted: torch.Tensor) -> float:
    return 100 * float(require_package("torchmetrics.functional", "data").spearman_corrcoef(actual, wanted))


@dataclass(frozen=True)
class Similarity(Task):
    info: ModelInfo
    name: str = "similarity"

    def observe(self, module: nn.Module, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        return _cosines(_embed(module, self.info, batch)).cpu(), split(batch)[1].float().cpu()

    def losses(self, module: nn.Module, teacher: Teacher | None, batch: Any, settings: FinetuneSpec) -> Losses:
        """CoSENT (Su 2022): log(1 + Σ exp λ(cosᵢ − cosⱼ)) over the pairs that score i below j. Any scale will do."""
        embeddings, scores = _embed(module, self.info, batch), split(batch)[1]
        cosines = _SHARPNESS * _cosines(embeddings)
        loss = F.pad((cosines[:, None] - cosines)[scores[:, None] < scores], (1, 0)).logsumexp(0)
        with torch.no_grad():
            taught = _embed(*teacher, batch) if teacher else None
        return loss, None if taught is None else _SHARPNESS * relative_error(embeddings, taught)

    def scores(self, tallies: Sequence[Any]) -> Metrics:
        return {"spearman": spearman(*map(torch.cat, zip(*tallies, strict=True)))}
