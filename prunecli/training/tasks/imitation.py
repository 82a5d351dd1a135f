"""Without labels, the dense model's outputs are the target: to score against, or to learn from."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from prunecli.config.schema import FinetuneSpec
from prunecli.data.source import Data
from prunecli.models.calling import call
from prunecli.models.info import ModelInfo
from prunecli.models.inputs import tensors_in
from prunecli.training.batches import named_outputs, real_positions, split
from prunecli.training.tasks.similarity import embedding
from prunecli.training.tasks.supervised import TINY
from prunecli.training.tasks.task import Losses, Metrics, Task, Teacher, divergence, relative_error, summed

Kind = Literal["scores", "embedding", "values", "unknown"]  # unknown: rows that may be scores or embeddings
_ALL_CLASSES, _KEPT_CLASSES = 1024, 128
_ROWS = 1 << 14  # of one image's pixels


class Likeliest(NamedTuple):
    """What is kept of the dense model's scores over a large vocabulary: its likeliest classes, and as many drawn
    from the rest. Then KL ≈ Σ weight · (log p − log q), with no bias. Each is [rows, classes]."""

    classes: torch.Tensor
    log_probabilities: torch.Tensor
    weights: torch.Tensor


@dataclass(frozen=True)
class Imitation(Task):
    kind: Kind
    info: ModelInfo
    output: str | None = None
    activation: str | None = None  # that the model ends in
    is_binary: bool = False  # each output is a yes or no of its own
    name: str = "imitation"

    def _rows(self, module: nn.Module, batch: Any, info: ModelInfo) -> list[torch.Tensor]:
        """The first is what is scored. An embedder's tokens follow, since they say more of each sample."""
        inputs = split(batch)[0]
        result = call(module, inputs, self.info.options)
        outputs = {key: value.float() for key, value in named_outputs(result).items() if value.is_floating_point()}
        output = outputs.get(self.output or "", next(iter(outputs.values())))
        real = real_positions(inputs, output)
        if self.kind == "embedding":
            tokens = [output if real is None else output[real]] * (output.ndim == 3)
            return [embedding(result, inputs, info, self.output), *tokens]
        if self.kind == "values":
            return [
                torch.atleast_1d(output).reshape(len(torch.atleast_1d(output)), -1) if real is None else output[real]
            ]
        if "end_logits" in outputs:  # the answer's first and last token
            return [torch.cat([outputs["start_logits"], outputs["end_logits"]])]
        if self.is_binary:
            return [F.pad((output.logit(TINY) if self.activation else output).reshape(-1, 1), (1, 0))]
        output = output.clamp_min(TINY).log() if self.activation and output.min() >= 0 else output
        is_signal = (
            output.ndim == 3 and not self.info.input_name and output.shape[2] == next(tensors_in(inputs)).shape[-1]
        )
        output = output.movedim(1, -1) if output.ndim > 3 or (is_signal and not self.info.takes_tokens) else output
        return [torch.atleast_2d(output).flatten(0, -2) if real is None else output[real]]

    def losses(self, module: nn.Module, teacher: Teacher | None, batch: Any, settings: FinetuneSpec) -> Losses:
        assert teacher is not None
        rows = self._rows(module, batch, self.info)
        with torch.no_grad():
            taught = self._rows(teacher.module, batch, teacher.info)
        if self.kind == "scores":
            return None, divergence(rows[0], taught[0], settings.temperature or (1.0 if self.info.has_decoder else 2.0))
        return None, torch.stack(list(map(relative_error, rows, taught))).sum()

    def observe(self, module: nn.Module, batch: Any) -> tuple[torch.Tensor, None]:
        rows, samples = self._rows(module, batch, self.info)[0], len(next(tensors_in(split(batch)[0])))
        return rows[:: ceil(len(rows) / samples / _ROWS) | 1], None  # an odd step does not keep to a few columns

    def remembered(self, rows: torch.Tensor) -> Any:
        if self.kind != "scores" or rows.shape[1] <= _ALL_CLASSES:
            return rows.cpu().clone()
        logs = rows.log_softmax(1)
        best = logs.topk(_KEPT_CLASSES)
        rest = logs.exp().scatter_(1, best.indices, 0).cumsum_(1)
        quantiles = (torch.arange(_KEPT_CLASSES, device=rows.device) + 0.5) / _KEPT_CLASSES
        drawn = torch.searchsorted(rest, rest[:, -1:] * quantiles).clamp_max(rows.shape[1] - 1)
        classes = torch.cat([best.indices, drawn], 1)
        weights = torch.cat([best.values.exp(), (rest[:, -1:] / _KEPT_CLASSES).expand_as(drawn)], 1)
        return Likeliest(classes.int().cpu(), logs.gather(1, classes).cpu(), weights.cpu())

    def tally(self, actual: torch.Tensor, wanted: Any) -> dict[str, Any]:
        sums: dict[str, Any] = {"count": len(actual)}
        if isinstance(wanted, Likeliest):
            logs = actual.log_softmax(1)
            own = logs.gather(1, wanted.classes.to(logs.device).long())
            kl = (wanted.weights * (wanted.log_probabilities - own.cpu())).where(wanted.weights > 0, 0).sum()
            return sums | {"agreement": 100 * int((own[:, 0] == logs.amax(1)).sum()), "kl": float(kl)}
        actual, wanted = actual.cpu().double(), wanted.double()
        if actual.shape != wanted.shape:
            raise ValueError(f"it gives {list(actual.shape)} where the dense model gave {list(wanted.shape)}")
        if self.kind in ("scores", "unknown"):
            is_same = (actual.argmax(1) == wanted.argmax(1)) & ~actual.isnan().any(1)
            sums |= {"agreement": 100 * int(is_same.sum()), "kl": _kl(actual.log_softmax(1), wanted.log_softmax(1))}
        if self.kind in ("embedding", "unknown"):
            sums["cosine"] = 100 * float(F.cosine_similarity(actual, wanted).sum())
        if self.kind == "values":  # a few outputs each have a mean of their own
            columns = wanted if wanted.shape[1] <= 16 else wanted.reshape(-1, 1)
            error = float((actual - wanted).square().sum())
            return {"count": len(columns), "error": error, "sum": columns.sum(0), "squares": columns.square().sum(0)}
        return sums

    def scores(self, tallies: Sequence[dict[str, Any]]) -> Metrics:
        sums = summed(tallies)
        if not (count := sums.pop("count", 0)):
            return {}
        if self.kind == "values":
            spread = float((sums["squares"] - sums["sum"].square() / count).sum())
            return {"r2": 100 * (1 - sums["error"] / max(spread, 1e-30))}
        return {name: round(total / count, 9) + 0.0 for name, total in sums.items()}


def _kl(actual: torch.Tensor, wanted: torch.Tensor) -> float:
    """KL(dense ‖ pruned) in nats, summed over rows of log-probabilities."""
    return float((wanted.exp() * (wanted - actual)).where(wanted > -torch.inf, 0).sum())


def imitation_task(
    data: Data, outputs: dict[str, torch.Tensor], key: str, first: torch.Tensor, activation: str | None
) -> Imitation:
    """`first` is the model's first input, and `activation` what its output `key` came from."""
    info, output = data.model, outputs[key]
    task = data.task or info.task
    is_single = output.ndim < 2 or output.shape[1] == 1
    kind: Kind = "scores"
    if task == "regression" or (is_single and not activation and output.ndim < 3 and data.task != "classification"):
        kind = "values"
    elif task == "features" and not {"logits", "end_logits"} & outputs.keys():
        kind = "embedding"
    elif task is None and not activation:  # an image of the input's own shape is a restored one
        kind = "values" if output.shape == first.shape else "scores" if output.ndim > 2 else "unknown"
    is_binary = activation == "sigmoid" or (is_single and output.ndim != 3) or info.is_multi_label
    return Imitation(kind, info, data.output if kind == "embedding" else key, activation, is_binary)
