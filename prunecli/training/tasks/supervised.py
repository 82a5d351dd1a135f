"""Tasks with a tensor of labels: classification of samples, pixels or tokens, next tokens, and regression."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from prunecli.config.schema import FinetuneSpec
from prunecli.data.padding import IGNORED
from prunecli.data.source import Data
from prunecli.errors import InputError, some_of
from prunecli.models.calling import call
from prunecli.training.batches import named_outputs, split
from prunecli.training.tasks.similarity import spearman
from prunecli.training.tasks.task import Losses, Metrics, Task, Teacher, divergence, summed

TINY = 1e-7


@dataclass(frozen=True)
class Supervised(Task):
    name: str  # classification, language or regression
    options: Mapping[str, Any]  # passed to the model with every batch
    output: str  # which of the model's outputs the labels are for
    is_binary: bool = False  # each output is a yes or no of its own
    gives_probabilities: bool = False  # the model ends in a sigmoid or a softmax
    is_shifted: bool = False  # the labels are already the next tokens
    is_dense: bool = False  # each pixel has a class
    outside: int | None = None  # the tag of the tokens that are part of no entity
    is_ranked: bool = False  # only the order of the values matters

    def observe(self, module: nn.Module, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """For classes, rows of scores and a label or distribution for each."""
        inputs, target = split(batch)
        output = named_outputs(call(module, inputs, self.options))[self.output].float()
        if self.name == "language":
            # Shifting the targets, not the much larger scores, saves a copy of those.
            target = _tokens(inputs) if target is None else target
            following = target if self.is_shifted else F.pad(target[:, 1:], (0, 1), value=IGNORED)
            return output.flatten(0, 1), following.flatten()
        if self.name == "regression":
            return output, target.to(output.dtype).reshape(output.shape)
        output = _at_mask_size(output, target)
        # Some models apply their softmax in eval mode only.
        is_probability = self.gives_probabilities and (not module.training or bool(output.min() >= 0))
        if self.is_binary:
            logits = output.logit(TINY) if is_probability else output
            return F.pad(logits.reshape(-1, 1), (1, 0)), target.long().flatten()
        output = output.clamp_min(TINY).log() if is_probability else output
        output = output if output.ndim > 1 else output[None]  # `squeeze` takes the batch of a last, lone sample
        if output.ndim > 2 and output.shape[:-1] != target.shape:  # a class for each pixel
            output, target = output.movedim(1, -1), target.movedim(1, -1) if target.ndim == output.ndim else target
        if target.shape == output.shape:
            return output.flatten(0, -2), target.flatten(0, -2).float()
        return output.flatten(0, -2), target.long().flatten()

    def losses(self, module: nn.Module, teacher: Teacher | None, batch: Any, settings: FinetuneSpec) -> Losses:
        output, target = self.observe(module, batch)
        with torch.no_grad():
            taught = self.observe(teacher.module, batch)[0] if teacher else None
        if self.name == "regression":
            return F.mse_loss(output, target), None if taught is None else F.mse_loss(output, taught)
        smoothing = settings.label_smoothing
        if smoothing is None:  # smoothing helps accuracy, but it would raise a language model's perplexity
            smoothing = 0.1 if self.name == "classification" else 0.0
        loss = F.cross_entropy(output, target, ignore_index=IGNORED, label_smoothing=smoothing)
        loss = loss if (target != IGNORED).any() else 0 * output.sum()
        temperature = settings.temperature or (1.0 if self.name == "language" else 2.0)
        return loss, None if taught is None else divergence(output, taught, temperature)

    def tally(self, actual: torch.Tensor, wanted: torch.Tensor) -> dict[str, Any]:
        if self.name == "regression":
            sums = {"count": wanted.numel(), "mse": float(F.mse_loss(actual, wanted, reduction="sum"))}
            return sums | ({"pairs": torch.stack([actual.flatten(), wanted.flatten()]).cpu()} if self.is_ranked else {})
        labels = wanted.argmax(1) if wanted.ndim == 2 else wanted
        is_scored, classes = labels != IGNORED, actual.shape[1]
        if (wrong := labels[is_scored & ((labels < 0) | (labels >= classes))]).numel():
            raise _out_of_range("The data", int(wrong.max()), classes)
        loss = float(F.cross_entropy(actual, wanted, ignore_index=IGNORED, reduction="sum"))
        if self.name == "language":
            return {"count": int(is_scored.sum()), "loss": loss}
        predicted, labels = actual.argmax(1)[is_scored], labels[is_scored]
        # By class: the hits, the predictions and the labels.
        counts = [own.bincount(minlength=classes).cpu() for own in (labels[predicted == labels], predicted, labels)]
        return {"count": len(labels), "loss": loss, "classes": torch.stack(counts)}

    def scores(self, tallies: Sequence[dict[str, Any]]) -> Metrics:
        sums = summed([{key: value for key, value in tally.items() if key != "pairs"} for tally in tallies])
        if not (count := sums.get("count")):
            return {}
        if self.name == "regression":
            ranked = {"spearman": spearman(*torch.cat([t["pairs"] for t in tallies], 1))} if self.is_ranked else {}
            return ranked | {"mse": sums["mse"] / count}
        if self.name == "language":
            return {"perplexity": math.exp(min(sums["loss"] / count, 700)), "loss": sums["loss"] / count}
        hits, predicted, labelled = sums["classes"].double()
        scores = {"top1": 100 * float(hits.sum()) / count, "loss": sums["loss"] / count}
        if self.is_dense:  # over the classes that occur in either
            return {"miou": 100 * float((hits / (predicted + labelled - hits)).nanmean())} | scores
        if self.outside is not None:
            inside = torch.arange(len(hits)) != self.outside
            return {"f1": 200 * float(hits[inside].sum() / (predicted + labelled)[inside].sum().clamp_min(1))} | scores
        return scores


def _at_mask_size(output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """SegFormer, say, predicts at a quarter of the image's size."""
    is_coarser = (
        output.ndim == 4
        and target.ndim >= 3
        and all(1 < a < b for a, b in zip(output.shape[2:], target.shape[-2:], strict=True))
    )
    is_coarser = is_coarser and output.shape[:-1] != target.shape
    return F.interpolate(output, target.shape[-2:], mode="bilinear") if is_coarser else output


def labelled_output(outputs: Mapping[str, torch.Tensor], target: Any, data: Data) -> str:
    """Which of several outputs the labels are for. A network may return its features before its scores."""
    if not outputs:
        raise InputError("The model returns no tensor. Give --loss and --metric for it.")
    if data.output is not None and data.output not in outputs:
        raise InputError(f"data.output is '{data.output}', but the model returns {some_of(list(outputs))}. Name one.")
    named, first = next((key for key in (data.output, "logits", "out") if key in outputs), None), next(iter(outputs))
    if named or not torch.is_tensor(target) or not target.numel():
        return named or first
    # The scores for each label: one for each class, or a single one.
    widths = {
        key: tensor.numel() // target.numel()
        for key, tensor in outputs.items()
        if tensor.shape[:1] == target.shape[:1] and tensor.is_floating_point() and tensor.numel() % target.numel() == 0
    }
    if len(set(widths.values())) < 2:
        return first
    labels = target if data.targets is None else data.targets
    wanted = (1,) if labels.is_floating_point() else (int(labels.max()) + 1, *[1] * bool(labels.max() == 1))
    fitting = [key for key, width in widths.items() if width in wanted]
    if len({widths[key] for key in fitting}) != 1:
        raise InputError(
            f"The model returns several outputs ({some_of(list(widths))}), and the labels of {data.name} could be for "
            "any. Set data.output in the spec to one of them, or give --loss and --metric."
        )
    return fitting[0]


def _tokens(inputs: Any) -> torch.Tensor:
    """Padding is not scored."""
    tokens: torch.Tensor = inputs["input_ids"] if isinstance(inputs, Mapping) else inputs
    mask = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
    return tokens if mask is None else tokens.masked_fill(mask == 0, IGNORED)


def supervised_task(module: nn.Module, batch: Any, data: Data, task: Supervised, output: torch.Tensor) -> Supervised:
    """`task` has the output and the options. The labels are checked before any work is spent on them."""
    target = split(batch)[1]
    output = _at_mask_size(output, target) if not target.is_floating_point() else output
    known = target if data.targets is None else data.targets
    fits_output = target.numel() == output.numel()
    is_yes_no = bool(((known == 0) | (known == 1) | (known == IGNORED)).all())
    is_distribution = known.ndim > 1 and known.shape[1] > 1 and bool(((known.sum(1) - 1).abs() < 1e-3).all())
    is_distribution = is_distribution and bool((known >= 0).all())
    is_whole = not known.is_floating_point() or bool((known == known.round()).all())
    is_classes = (is_yes_no or is_distribution or not known.is_floating_point()) if fits_output else is_whole
    name = data.task or ("classification" if is_classes else "regression")
    task = replace(
        task,
        name=name,
        is_binary=fits_output and not is_distribution,
        is_dense=output.ndim > 3 and output.shape[2:].numel() > 1,
        outside=data.model.labels.get("O") if output.ndim == 3 else None,
        is_ranked=data.is_scored_pairs,
    )
    scores, labels = (output, target) if name == "regression" else task.observe(module, batch)
    if (not fits_output) if name == "regression" else len(scores) != len(labels):
        raise InputError(
            f"The model's output {list(output.shape)} does not match the labels {list(target.shape)} of "
            f"{data.name}. Check the labels, or give --loss and --metric."
        )
    if name == "classification":
        _check_labels(data, scores.shape[1], known)
    return task


def _check_labels(data: Data, classes: int, labels: torch.Tensor) -> None:
    if data.guesses_classes and len(data.classes) != classes:
        raise InputError(
            f"{data.name} has {len(data.classes)} classes ({some_of(data.classes, 3)}), but the "
            f"model has {classes} outputs. Add --classes with a file that lists them all in output order."
        )
    wrong = labels[((labels < 0) | (labels >= classes)) & (labels != IGNORED)]
    if wrong.numel():
        raise _out_of_range(data.name, wrong.max().item(), classes)


def _out_of_range(source: str, label: float, classes: int) -> InputError:
    return InputError(
        f"{source} has the label {label:g}, but the model's {classes} classes are 0 to {classes - 1}. Correct the "
        "labels, add --ignore-label for a mask's, or set data.task to regression in the spec."
    )
