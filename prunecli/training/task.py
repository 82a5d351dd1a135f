"""What a batch and a model's output mean: classification, causal language modelling or regression."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from prunecli.data.source import Data
from prunecli.errors import InputError, some_of
from prunecli.models import huggingface
from prunecli.models.inputs import tensors_in

IGNORED = -100
_LABEL_KEYS = ("labels", "label", "y", "target")


class Task(NamedTuple):
    name: str  # classification, language or regression
    options: Mapping[str, Any]  # passed to the model with every batch

    def predict(self, module: nn.Module, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """The outputs and their targets. For classes, rows of scores and a label or distribution for each."""
        inputs, target = split(batch)
        output = main_output(call(module, inputs, self.options)).float()
        if self.name == "language":
            tokens = inputs["input_ids"] if isinstance(inputs, Mapping) else inputs
            if target is None:
                mask = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
                target = tokens if mask is None else tokens.masked_fill(mask == 0, IGNORED)
            # Shifting the targets, not the much larger scores, saves a copy of those.
            return output.flatten(0, 1), F.pad(target[:, 1:], (0, 1), value=IGNORED).flatten()
        if self.name == "regression":
            return output, target.to(output.dtype).reshape(output.shape)
        if output.ndim == 1 or output.shape[1:] == (1,):  # one logit stands for two classes
            output = F.pad(output.reshape(-1, 1), (1, 0))
        if target.shape == output.shape:
            return output, target.float()
        if output.shape[:-1] != target.shape and output.ndim > 2:
            output = output.movedim(1, -1)  # a class for each pixel
        return output.flatten(0, -2), target.long().flatten()

    def loss(self, output: torch.Tensor, target: torch.Tensor, smoothing: float = 0.0) -> torch.Tensor:
        if self.name == "regression":
            return F.mse_loss(output, target)
        return F.cross_entropy(output, target, ignore_index=IGNORED, label_smoothing=smoothing)

    def distance(self, output: torch.Tensor, teacher: torch.Tensor, temperature: float) -> torch.Tensor:
        if self.name == "regression":
            return F.mse_loss(output, teacher)
        student, wanted = ((scores / temperature).log_softmax(1) for scores in (output, teacher))
        return F.kl_div(student, wanted, reduction="batchmean", log_target=True) * temperature**2

    def totals(self, output: torch.Tensor, target: torch.Tensor) -> tuple[dict[str, float], int]:
        """Sums of the metrics over the batch, and what they count."""
        if self.name == "regression":
            return {"mse": float(F.mse_loss(output, target, reduction="sum"))}, target.numel()
        labels = target.argmax(1) if target.ndim == 2 else target
        sums = {"loss": float(F.cross_entropy(output, target, ignore_index=IGNORED, reduction="sum"))}
        if self.name == "classification":
            sums = {"top1": 100.0 * int((output.argmax(1) == labels).sum())} | sums
        return sums, int((labels != IGNORED).sum())


def split(batch: Any) -> tuple[Any, Any]:
    """The inputs and the target, which is None for unlabelled data."""
    if isinstance(batch, Mapping):
        inputs = {key: value for key, value in batch.items() if key not in _LABEL_KEYS}
        target = next((batch[key] for key in _LABEL_KEYS if key in batch), None)
        return next(iter(inputs.values())) if len(inputs) == 1 else inputs, target
    if isinstance(batch, tuple | list) and len(batch) > 1:
        return batch[0] if len(batch) == 2 else tuple(batch[:-1]), batch[-1]
    return batch[0] if isinstance(batch, tuple | list) else batch, None


def call(module: nn.Module, inputs: Any, options: Mapping[str, Any]) -> Any:
    if isinstance(inputs, Mapping):
        return module(**inputs, **options)
    return module(*inputs, **options) if isinstance(inputs, tuple) else module(inputs, **options)


def main_output(output: Any) -> torch.Tensor:
    named = output if isinstance(output, Mapping) else {"logits": getattr(output, "logits", None)}
    found = next((named[key] for key in ("logits", "out") if named.get(key) is not None), None)
    found = next(tensors_in(output), None) if found is None else found
    if not isinstance(found, torch.Tensor):
        raise InputError("The model returns no tensor. Give --loss and --metric for it.")
    return found


def infer_task(module: nn.Module, batch: Any, data: Data, named: str | None) -> Task:
    """Run one batch, and check the labels against the output before any work is spent on them."""
    inputs, target = split(batch)
    is_causal = huggingface.is_causal(module)
    options = {"use_cache": False} if is_causal else {}
    output = main_output(call(module, inputs, options))
    first = next(tensors_in(inputs))
    if named == "language" or is_causal or (target is None and output.ndim == 3 and not first.is_floating_point()):
        return Task("language", options)
    if not isinstance(target, torch.Tensor):
        raise InputError(
            f"{data.name} has no labels. Use a folder for each class or a `y`, or give --loss and --metric."
        )
    fits_output = target.numel() == output.numel()
    is_whole = not target.is_floating_point() or bool((target == target.round()).all())
    is_classes = is_whole and (not fits_output or not target.is_floating_point())
    task = Task(named or ("classification" if is_classes else "regression"), options)
    scores, labels = (output, target) if task.name == "regression" else task.predict(module, batch)
    if (not fits_output) if task.name == "regression" else len(scores) != len(labels):
        raise InputError(
            f"The model's output {list(output.shape)} does not match the labels {list(target.shape)} of "
            f"{data.name}. Check the labels, or give --loss and --metric."
        )
    if task.name == "classification":
        check_labels(data, scores.shape[1], labels)
    return task


def check_labels(data: Data, classes: int, labels: torch.Tensor) -> None:
    if data.guessed_classes and len(data.guessed_classes) != classes:
        raise InputError(
            f"{data.name} has {len(data.guessed_classes)} classes ({some_of(data.guessed_classes, 3)}), but the "
            f"model has {classes} outputs. Add --classes with a file that lists them all in output order."
        )
    known = labels[labels != IGNORED] if labels.ndim == 1 else labels.new_zeros(1)
    lowest, highest = data.label_range or ((int(known.min()), int(known.max())) if known.numel() else (0, 0))
    if lowest < 0 or highest >= classes:
        raise InputError(
            f"{data.name} has the label {lowest if lowest < 0 else highest}, but the model's {classes} classes "
            f"are 0 to {classes - 1}. Correct the labels."
        )
