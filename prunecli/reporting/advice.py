"""The last lines of `sparsify` and `slim`: what to run next, as a command that works for this checkpoint."""

import os
import re
import shlex
import subprocess
from collections.abc import Mapping
from typing import Any

from prunecli.checkpoint.table import Checkpoint
from prunecli.config.schema import ModelSpec, Options, Section, SparsifySpec, ValidationData, flags_of
from prunecli.job import Job
from prunecli.models.on_demand import names_its_model
from prunecli.pattern import parse_nm

_MAKES_SAMPLES = re.compile("running_var|patch_embed|ForCausalLM|LMHeadModel")
_WARNING = "The model now needs recovery. Pruning by itself costs accuracy, often nearly all of it."


def recovery_advice(job: Job[Section], record: Mapping[str, Any]) -> tuple[str, ...]:
    """`record` is what the output's manifest says of the model."""
    checkpoint, destination, key = job.checkpoint, job.destination, job.settings.key
    if checkpoint.is_onnx:
        return (f"{_WARNING} Prune the PyTorch checkpoint with --calibration SAMPLES, and `prunecli export` that.",)
    training = "prunecli.finetune"
    if destination and checkpoint.path:
        words = ["prunecli", "finetune", str(destination.path), *_model_words(checkpoint, record, job.model)]
        words += ["--key", key] if key and destination.form == "same" else []
        # A converted output has no --key, which its teacher would need.
        words += ["--train", "DATA", *["--teacher", checkpoint.source] * (not key or destination.form == "same")]
        training = _joined(words)
    if job.data.calibration is not None or getattr(job.settings, "max_drop", None) is not None:
        return (f"If you have training data, more can be won back: {training}",)
    return f"{_WARNING} If you have training data: {training}", *_calibrating(job, record)


def gate_advice(job: Job[SparsifySpec]) -> tuple[str, ...]:
    """A check of every layer would fail on those that --max-drop left dense."""
    settings, output = job.settings, str(job.destination.path) if job.destination else "OUTPUT"
    is_nm = isinstance(settings.pattern, str) and parse_nm(settings.pattern)
    words = ["--check", str(settings.pattern)] if is_nm else ["--max-density", str(settings.density or "SHARE")]
    words += [*_flag_words("include", settings.include, True), *_flag_words("exclude", settings.exclude, True)]
    return "To check the layers that were pruned:", _joined(["prunecli", "report", output, *words])


def _calibrating(job: Job[Section], record: Mapping[str, Any]) -> tuple[str, ...]:
    """The same job again, with repair. The command is a note of its own, so that it is printed on one line."""
    saved = job.checkpoint.state_dicts[0]
    can_make = any(map(_MAKES_SAMPLES.search, (*saved.tensors, str(saved.config.get("architectures")))))
    remedy = "To keep the accuracy, calibrate it on a few hundred unlabelled samples"
    remedy += ", or with no data at all on `synthetic` ones" * can_make
    if not (job.destination and job.checkpoint.path):
        return (f"{remedy}: pass `calibration`.",)
    words = ["prunecli", job.command, job.checkpoint.source]
    for group, settings in (
        (type(job.settings), job.settings),
        (ModelSpec, job.model),
        (ValidationData, job.data),
        (Options, job),
    ):
        for keyword, setting in flags_of(group).items():
            if keyword in job.given and keyword not in ("output", "quiet"):
                words += _flag_words(keyword, getattr(settings, setting.name), setting.metadata["flag"].repeats)
    words += ["--model", "MODEL"] * (
        job.model.ref is None and "MODEL" in _model_words(job.checkpoint, record, job.model)
    )
    words += [*["-o", str(job.destination.path)] * ("output" in job.given), *["--force"] * (not job.dry_run)]
    return f"{remedy}:", _joined([*words, "--calibration", "synthetic" if can_make else "SAMPLES"])


def _flag_words(keyword: str, value: Any, repeats: bool) -> list[str]:
    flag = "--" + keyword.replace("_", "-")
    if isinstance(value, bool):
        return [flag] * value
    if isinstance(value, Mapping):
        value = [f"{name}={_text(item)}" for name, item in value.items()]
    is_several = repeats and isinstance(value, list | tuple) and not any(isinstance(item, int) for item in value)
    return [word for item in (value if is_several else [value]) for word in (flag, _text(item))]


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return str(value) if isinstance(value, str | int | float | None) else "CODE"


def _joined(words: list[str]) -> str:
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def _model_words(checkpoint: Checkpoint, record: Mapping[str, Any], settings: ModelSpec) -> list[str]:
    words = ["--trust-pickle"] * settings.trust_pickle
    if "ref" in record:
        return words
    if settings.ref is None:
        is_known = words or names_its_model(checkpoint)
        return words if is_known else ["--model", "MODEL"]
    words += ["--model", settings.ref if isinstance(settings.ref, str) else "MODEL"]
    return words + [word for name, value in settings.args.items() for word in ("--model-arg", f"{name}={value}")]
