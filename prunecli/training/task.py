"""What a batch and a model's output mean: classification, causal language modelling or regression."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from prunecli.data.source import Data
from prunecli.errors import InputError, some_of
from prunecli.models import huggingface
from prunecli.models.inputs import tensors_in

IGNORED = -100
_LABEL_KEYS = ("labels", "label", "y", "target")
_TINY = 1e-7


class Task(NamedTuple):
    name: str  # classification, language or regression
    options: Mapping[str, Any]  # passed to the model with every batch
    is_binary: bool = False  # each output is a yes or no of its own
    gives_probabilities: bool = False  # the model ends in a sigmoid or a softmax
    is_shifted: bool = False  # the labels are already the next tokens

    def predict(self, module: nn.Module, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """The outputs and their targets. For classes, rows of scores and a label or distribution for each."""
        inputs, target = split(batch)
        output = main_output(call(module, inputs, self.options)).float()
        if self.name == "language":
            # Shifting the targets, not the much larger scores, saves a copy of those.
            target = _tokens(inputs) if target is None else target
            following = target if self.is_shifted else F.pad(target[:, 1:], (0, 1), value=IGNORED)
            return output.flatten(0, 1), following.flatten()
        if self.name == "regression":
            return output, target.to(output.dtype).reshape(output.shape)
        if self.is_binary:
            logits = output.logit(_TINY) if self.gives_probabilities else output
            return F.pad(logits.reshape(-1, 1), (1, 0)), target.long().flatten()
        output = output.clamp_min(_TINY).log() if self.gives_probabilities else output
        output = output if output.ndim > 1 else output[None]  # `squeeze` takes the batch of a last, lone sample
        if output.ndim > 2 and output.shape[:-1] != target.shape:  # a class for each pixel
            output, target = output.movedim(1, -1), target.movedim(1, -1) if target.ndim == output.ndim else target
        if target.shape == output.shape:
            return output.flatten(0, -2), target.flatten(0, -2).float()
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


def _tokens(inputs: Any) -> torch.Tensor:
    """Padding is not scored."""
    tokens: torch.Tensor = inputs["input_ids"] if isinstance(inputs, Mapping) else inputs
    mask = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
    return tokens if mask is None else tokens.masked_fill(mask == 0, IGNORED)


class _LastActivation(TorchFunctionMode):
    """Remembers the last sigmoid or softmax, since no output can show by its values that it is one."""

    result: torch.Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in ("sigmoid", "softmax"):
            self.result = result
        return result


def infer_task(module: nn.Module, batch: Any, data: Data, named: str | None) -> Task:
    """Run one batch, and check the labels against the output before any work is spent on them."""
    inputs, target = split(batch)
    is_causal = huggingface.is_causal(module)
    options = {"use_cache": False} if is_causal else {}
    with (last := _LastActivation()):
        output = main_output(call(module, inputs, options))
    first = next(tensors_in(inputs))
    is_text = output.ndim == 3 and first.shape == output.shape[:2] and not first.is_floating_point()
    is_shifted = is_text and torch.is_tensor(target) and torch.equal(target[..., :-1], first[:, 1:])
    if named == "language" or (named is None and (is_causal or is_shifted or (is_text and target is None))):
        return Task("language", options, is_shifted=is_shifted)
    if not isinstance(target, torch.Tensor):
        raise InputError(f"{data.name} has no labels. Use a folder for each class or a `y`, or give --loss.")

    known = target if data.targets is None else data.targets
    fits_output = target.numel() == output.numel()
    is_yes_no = bool(((known == 0) | (known == 1) | (known == IGNORED)).all())
    is_distribution = known.ndim > 1 and known.shape[1] > 1 and bool(((known.sum(1) - 1).abs() < 1e-3).all())
    is_distribution = is_distribution and bool((known >= 0).all())
    is_whole = not known.is_floating_point() or bool((known == known.round()).all())
    is_classes = (is_yes_no or is_distribution or not known.is_floating_point()) if fits_output else is_whole
    gives_probabilities = last.result is not None and last.result.data_ptr() == output.data_ptr()
    name = named or ("classification" if is_classes else "regression")
    task = Task(name, options, fits_output and not is_distribution, gives_probabilities)
    scores, labels = (output, target) if name == "regression" else task.predict(module, batch)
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
        raise InputError(
            f"{data.name} has the label {wrong.max().item():g}, but the model's {classes} classes are 0 to "
            f"{classes - 1}. Correct the labels, or set data.task to regression in the spec."
        )
