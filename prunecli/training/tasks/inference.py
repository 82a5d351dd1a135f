"""Telling the task from the data, the model's description and one batch."""

from typing import Any

import torch
from torch import nn

from prunecli.data.source import Data
from prunecli.errors import InputError
from prunecli.models.calling import call
from prunecli.models.inputs import tensors_in
from prunecli.training.batches import LastActivation, named_outputs, split
from prunecli.training.tasks.detection import Detection
from prunecli.training.tasks.imitation import imitation_task
from prunecli.training.tasks.similarity import Similarity
from prunecli.training.tasks.supervised import Supervised, labelled_output, supervised_task
from prunecli.training.tasks.task import Task
from prunecli.training.tasks.transcripts import Transcripts


def infer_task(module: nn.Module, batch: Any, data: Data) -> Task:
    (inputs, target), info, named = split(batch), data.model, data.task
    if info.detector and (named == "detection" or target is None):
        return Detection(info.detector)
    if named == "similarity":
        return Similarity(info)
    if named in ("generation", "ctc"):
        return Transcripts(named, info, data.tokenizer)
    is_causal = info.task == "language"
    options = {"use_cache": False} if is_causal else {}
    with (last := LastActivation()):
        outputs = named_outputs(call(module, inputs, options))
    key = labelled_output(outputs, target, data)
    output, first = outputs[key], next(tensors_in(inputs))
    is_text = output.ndim == 3 and first.shape == output.shape[:2] and not first.is_floating_point()
    is_shifted = is_text and torch.is_tensor(target) and torch.equal(target[..., :-1], first[:, 1:])
    # An encoder sees the next token, and only a library's class tells it from a decoder.
    is_decoder = is_causal or (is_text and target is None and info.library != "transformers")
    if named == "language" or (named is None and (is_decoder or is_shifted)):
        return Supervised("language", options, key, is_shifted=is_shifted)
    # Features are no scores for the classes that a folder may have.
    if target is None or ((named or info.task) == "features" and key != "logits" and not _is_real(target)):
        return imitation_task(data, outputs, key, first, last.of(output))
    if not isinstance(target, torch.Tensor):
        raise InputError(f"The labels of {data.name} are not a tensor. Give --loss and --metric for them.")
    return supervised_task(
        module, batch, data, Supervised("", options, key, gives_probabilities=bool(last.of(output))), output
    )


def _is_real(target: Any) -> bool:
    return not torch.is_tensor(target) or target.is_floating_point()
