"""What a batch and a model's output mean: classification, causal language modelling or regression."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from prunecli.data.source import Data
from prunecli.errors import InputError, some_of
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
    output: str = ""  # which of the model's outputs the labels are for

    def predict(self, module: nn.Module, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """The outputs and their targets. For classes, rows of scores and a label or distribution for each."""
        inputs, target = split(batch)
        output = named_outputs(call(module, inputs, self.options))[self.output].float()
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


def named_outputs(output: Any) -> dict[str, torch.Tensor]:
    """The first tensor of each part of a model's output, by the part's key or position."""
    parts = output._asdict() if hasattr(output, "_asdict") else getattr(output, "__dict__", {"0": output})
    parts = output if isinstance(output, Mapping) else {"0": output} if torch.is_tensor(output) else parts
    parts = dict(enumerate(output)) if type(output) in (tuple, list) else parts
    return {str(key): first for key, part in parts.items() if (first := next(tensors_in(part), None)) is not None}


def _labelled_output(outputs: Mapping[str, torch.Tensor], target: Any, data: Data) -> str:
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


class _LastActivation(TorchFunctionMode):
    """Remembers the last sigmoid or softmax, since no output can show by its values that it is one."""

    result: torch.Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in ("sigmoid", "softmax"):
            self.result = result
        return result


def infer_task(module: nn.Module, batch: Any, data: Data) -> Task:
    """Run one batch, and check the labels against the output before any work is spent on them."""
    inputs, target = split(batch)
    named, is_causal = data.task, data.model.task == "language"
    options = {"use_cache": False} if is_causal else {}
    with (last := _LastActivation()):
        outputs = named_outputs(call(module, inputs, options))
    chosen = _labelled_output(outputs, target, data)
    output, first = outputs[chosen], next(tensors_in(inputs))
    is_text = output.ndim == 3 and first.shape == output.shape[:2] and not first.is_floating_point()
    is_shifted = is_text and torch.is_tensor(target) and torch.equal(target[..., :-1], first[:, 1:])
    # An encoder sees the next token, and only a library's class tells it from a decoder.
    is_decoder = is_causal or (is_text and target is None and data.model.library != "transformers")
    if named == "language" or (named is None and (is_decoder or is_shifted)):
        return Task("language", options, is_shifted=is_shifted, output=chosen)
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
    task = Task(name, options, fits_output and not is_distribution, gives_probabilities, output=chosen)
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
