"""How close the pruned model's outputs are to the dense model's, on the held-out samples."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Literal

import torch

from prunecli.calibrate.samples import Samples
from prunecli.data.source import Data
from prunecli.models.model import Model
from prunecli.training.batches import named_outputs

# What the largest score along the output's class axis stands for. None where it is known to stand for nothing.
Prediction = Literal["class", "token", "sequence", "unknown"] | None
_FEWEST_SAMPLES, _FEWEST_TOKENS = 20, 500


def prediction_of(model: Model, data: Data) -> Prediction:
    """An embedding or a regression has a largest element too, which means nothing."""
    task = model.info.task if model.info.library == "transformers" else data.task or model.info.task
    if "regression" in (task, data.task) or data.task == "features" or model.info.detector:
        return None
    if data.is_windows or "language" in (task, data.task):
        return "token"
    if task == "generation":
        return "sequence"
    if task == "features" or (not data.task and data.targets is not None and data.targets.is_floating_point()):
        return None
    return "class" if task or model.classes or data.targets is not None else "unknown"


def compare_outputs(
    outputs: Iterable[tuple[Any, ...]], samples: Samples, prediction: Prediction
) -> tuple[float | None, float | None]:
    """The percentage of predictions that agree, if there are enough to tell, and the worst output's relative error."""
    matches, predicted, squares = [], set[int](), defaultdict[str, torch.Tensor](lambda: torch.zeros(2))
    for (dense, pruned), inputs in zip(outputs, samples.held, strict=True):
        mask = inputs.kwargs.get("decoder_attention_mask" if prediction == "sequence" else "attention_mask")
        pairs = _comparable(dense, pruned)
        for name, (wanted, actual) in pairs.items():
            real = torch.ones(wanted.shape[:-1], dtype=torch.bool)
            real = mask.cpu().bool() if torch.is_tensor(mask) and mask.shape == real.shape else real
            squares[name] += torch.stack([(actual - wanted)[real].square().nansum(), wanted[real].square().nansum()])
            # Of several outputs without names, none is known to hold the scores.
            if prediction and (len(pairs) == 1 or name in ("logits", "out")) and wanted.ndim > 1 < wanted.shape[-1]:
                is_same = actual.argmax(-1) == wanted.argmax(-1)
                # One other token sends a decoder another way for good.
                matches.append((is_same | ~real).all(-1).reshape(-1) if prediction == "sequence" else is_same[real])
                predicted.update(wanted.argmax(-1)[real].unique().tolist())
    count = sum(map(len, matches))
    is_enough = count >= _FEWEST_TOKENS if prediction == "token" else samples.held_count >= _FEWEST_SAMPLES
    # Samples that all get one answer say nothing of the others.
    agreement = 100 * float(torch.cat(matches).sum()) / count if is_enough and len(predicted) > 1 else None
    return agreement, max((float((error / size).sqrt()) for error, size in squares.values() if size), default=None)


def _comparable(dense: Any, pruned: Any) -> dict[str, list[torch.Tensor]]:
    """By name, the outputs that have one shape in both models, with their channels last."""
    pairs = zip(named_outputs(dense).items(), named_outputs(pruned).values(), strict=False)
    return {
        name: [(t.movedim(1, -1) if t.ndim > 3 else t).float().cpu() for t in (wanted, actual)]
        for (name, wanted), actual in pairs
        if wanted.is_floating_point() and wanted.shape == actual.shape and wanted.ndim and wanted.numel()
    }
