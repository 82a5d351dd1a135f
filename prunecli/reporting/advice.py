"""The last lines of `sparsify` and `slim`: what to run next, as a command that works for this checkpoint."""

import os
import shlex
import subprocess
from collections.abc import Mapping
from typing import Any

from prunecli.checkpoint.table import Checkpoint
from prunecli.config.schema import ModelSpec, Section
from prunecli.job import Job
from prunecli.models.on_demand import names_its_model

_WARNING = "The model now needs recovery. Pruning by itself costs accuracy, often nearly all of it."


def recovery_advice(job: Job[Section], record: Mapping[str, Any]) -> str:
    """`record` is what the output's manifest says of the model."""
    checkpoint, destination, key = job.checkpoint, job.destination, job.settings.key
    if checkpoint.is_onnx:
        return f"{_WARNING} Prune the PyTorch checkpoint with --calibration SAMPLES, and `prunecli export` that."
    training = "prunecli.finetune"
    if destination and checkpoint.path:
        words = ["prunecli", "finetune", str(destination.path), *_model_words(checkpoint, record, job.model)]
        words += ["--key", key] if key and destination.form == "same" else []
        # A converted output has no --key, which its teacher would need.
        words += ["--train", "DATA", *["--teacher", checkpoint.source] * (not key or destination.form == "same")]
        training = (subprocess.list2cmdline if os.name == "nt" else shlex.join)(words)
    if job.data.calibration is not None:
        return f"If you have training data, more can be won back: {training}"
    return f"{_WARNING} Prune with --calibration SAMPLES, which needs no labels, or train it: {training}"


def _model_words(checkpoint: Checkpoint, record: Mapping[str, Any], settings: ModelSpec) -> list[str]:
    words = ["--trust-pickle"] * settings.trust_pickle
    if "ref" in record:
        return words
    if settings.ref is None:
        is_known = words or names_its_model(checkpoint)
        return words if is_known else ["--model", "MODEL"]
    words += ["--model", settings.ref if isinstance(settings.ref, str) else "MODEL"]
    return words + [word for name, value in settings.args.items() for word in ("--model-arg", f"{name}={value}")]
