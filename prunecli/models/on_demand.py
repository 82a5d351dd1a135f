"""A job's model, its teacher and its baseline. torch is imported only once one of them is built."""

import os
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

from prunecli.checkpoint.reader import Source, open_checkpoint
from prunecli.checkpoint.table import Checkpoint
from prunecli.config.schema import ModelSpec, Section
from prunecli.errors import InputError, some_of
from prunecli.job import Job

if TYPE_CHECKING:
    from prunecli.models.model import Model


def model_of(
    checkpoint: Checkpoint,
    source: Source,
    settings: ModelSpec,
    streams: bool = False,
    copies_live: bool = False,
    only_runs: bool = False,
) -> "Model":
    from prunecli.models.adapters import ultralytics
    from prunecli.models.loader import copy_of, open_model

    if isinstance(source, str | os.PathLike):
        # A module given as `model=` only describes the architecture; the checkpoint goes into a copy.
        model = open_model(checkpoint, replace(settings, ref=copy_of(settings.ref)), None, streams, only_runs)
    elif copies_live:
        model = open_model(checkpoint, replace(settings, ref=copy_of(source), args={}))
    else:
        return open_model(checkpoint, settings, source, only_runs=only_runs)
    if model.info.library == "ultralytics":
        ultralytics.prepare(model.module, settings.dtype is None)
    return model


def optional_model(job: Job[Section], is_needed: bool, streams: bool = False) -> "Model | None":
    """Building a model takes seconds, so a command that can do without builds one only when asked."""
    checkpoint, settings = job.checkpoint, job.model
    is_described = settings.ref is not None or settings.input_shape or settings.example_inputs is not None
    if checkpoint.is_onnx and not is_needed:
        return None
    if is_needed or is_described or (settings.trust_pickle and checkpoint.state_dicts[0].modules):
        return model_of(checkpoint, job.source, settings, streams, only_runs=not streams and job.command != "export")
    if settings.args:
        raise InputError("--model-arg needs a model. Add --model.")
    return None


def without_strays(checkpoint: Checkpoint, model: "Model", rivals_too: bool) -> Checkpoint:
    """Less the files beside the model's whose weights a loader may take for it, and which cannot follow its change."""
    from prunecli.checkpoint.revision import without
    from prunecli.models.copies import stray_files

    own = model.copies[0].state_dict
    rivals = {rival.state_dict.path for rival in model.rivals if rivals_too and rival.state_dict.folder == own.folder}
    paths = stray_files(checkpoint, model.copies, model.rivals) | set(filter(None, rivals))
    paths -= {copy.state_dict.path for copy in model.copies}
    return without(checkpoint, paths, "other weights for the model, which would contradict the new ones")


def untouched_notes(checkpoint: Checkpoint, model: "Model") -> tuple[str, ...]:
    """Name the networks that a change of the model leaves as they are."""
    own = {copy.state_dict.place for copy in model.copies}
    present = [d for d in (*checkpoint.state_dicts, *checkpoint.unchosen) if d.place not in own]
    names = [d.place for d in present if any(len(tensor.shape) > 1 for tensor in d.tensors.values())]
    return (f"Kept as they were, since they are not this model: {some_of(names)}.",) if names else ()


def names_its_model(checkpoint: Checkpoint) -> bool:
    config = checkpoint.state_dicts[0].config
    is_mapped = any(str(key).startswith("AutoModel") for key in config.get("auto_map") or ())
    is_recorded = checkpoint.manifest is not None and "ref" in checkpoint.manifest.model
    return (
        is_recorded
        or "architecture" in config
        or "_diffusers_version" in config
        or ("model_type" in config and not is_mapped)
    )


def with_layer_kinds(checkpoint: Checkpoint, model: "Model") -> Checkpoint:
    from prunecli.models.binding import described_modules

    modules = described_modules(model.module, model.copies)
    state_dicts = tuple(replace(d, modules={**d.modules, **modules.get(d, {})}) for d in checkpoint.state_dicts)
    return replace(checkpoint, state_dicts=state_dicts)


def open_counterpart(source: Source, key: str | None, resources: ExitStack) -> Checkpoint:
    """A teacher or a baseline. --key picks its state dict too, if it has several."""
    opened = open_checkpoint(source, None, resources)
    return open_checkpoint(source, key, resources) if key and len(opened.state_dicts) > 1 else opened


def borrowed_settings(checkpoint: Checkpoint, settings: ModelSpec, model: "Model") -> ModelSpec:
    """A counterpart gets the model's input, and its architecture unless it names its own."""
    from prunecli.models.adapters.huggingface import has_own_class

    settings = replace(
        settings, input_shape=list(model.shapes) if model.has_given_shape else None, unrelated=(), blocks=()
    )
    config = checkpoint.state_dicts[0].config
    if names_its_model(checkpoint) and not (settings.ref and "model_type" in config and has_own_class(config)):
        return replace(settings, ref=None, args={})
    if settings.ref is not None or checkpoint.state_dicts[0].modules:
        return settings
    return replace(
        settings,
        ref=model.record.get("ref") or model.module,
        args=model.record.get("args", {}),
        input_shape=list(model.shapes) or None,
    )
