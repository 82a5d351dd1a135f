"""`finetune`: train a checkpoint, holding its masks and keeping its shapes."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from torch import nn

from prunecli.checkpoint.destination import Destination, check_replaceable, choose_destination, claimed
from prunecli.checkpoint.reader import Source, open_checkpoint
from prunecli.checkpoint.table import Checkpoint
from prunecli.data.reference import open_data
from prunecli.data.source import own_randomness, seed_everything
from prunecli.errors import InputError
from prunecli.jobs.common import find_spec, protect_inputs
from prunecli.jobs.modelling import borrowed_settings, model_of, open_counterpart
from prunecli.jobs.tuned import describe_run, finish
from prunecli.jobs.validation import Flags, make_evaluator, settings_from
from prunecli.models.loader import copy_of, fresh_model, pick_device
from prunecli.models.model import Model
from prunecli.models.state import require_plain_weights, require_saved_weights
from prunecli.reporting.report import Report
from prunecli.spec import FinetuneSpec, ModelSpec, PathLike, Section, Spec, inherit, override
from prunecli.training import loop
from prunecli.training.familiarity import require_familiar
from prunecli.training.objective import summed
from prunecli.training.parallel import join_world
from prunecli.training.setup import prepare
from prunecli.usercode import load_code


def finetune(
    checkpoint: "Source | None" = None,
    *,
    output: PathLike | None = None,
    train: Any = None,
    epochs: int | None = None,
    steps: int | None = None,
    lr: float | None = None,
    bn_l1: float | str | None = None,
    teacher: "Source | None" = None,
    loss: str | Callable[..., Any] | None = None,
    grad_accum: int | None = None,
    from_scratch: bool | None = None,
    resume: bool = False,
    key: str | None = None,
    seed: int | None = None,
    config: PathLike | None = None,
    no_config: bool = False,
    force: bool = False,
    dry_run: bool = False,
    quiet: bool = False,
    **flags: Unpack[Flags],
) -> Report:
    """Train a checkpoint into a new one, or a live module in place. The keywords are the command's flags."""
    quiet = quiet or os.environ.get("RANK", "0") != "0"
    spec, spec_name = find_spec(config, no_config, quiet)
    settings = override(
        _from_spec(spec, bool(from_scratch), has_length=epochs is not None or steps is not None),
        output=output,
        epochs=epochs,
        steps=steps,
        lr=lr,
        bn_l1=bn_l1,
        teacher=teacher,
        loss=loss,
        grad_accum=grad_accum,
        from_scratch=from_scratch,
        key=key,
        seed=seed,
    )
    model_settings, data_settings = settings_from(spec, flags)
    data_settings = override(data_settings, train=train, trust_data=settings.from_scratch or None)
    if data_settings.train is None:
        raise InputError("There is no training data. Add --train, or data.train in the spec.")
    source = settings.checkpoint if checkpoint is None else checkpoint
    if source is None and not settings.from_scratch:
        raise InputError("No checkpoint given. Name one, set finetune.checkpoint in the spec, or add --from-scratch.")
    if isinstance(source, nn.Module) and dry_run:
        source = copy_of(source)
    own_device = next(source.parameters()).device if isinstance(source, nn.Module) else None
    device = pick_device(model_settings.device) or own_device or pick_device("auto")
    # Weights are trained in float32 whatever the file holds: in 16 bits, small updates round away.
    model_settings = replace(model_settings, dtype=model_settings.dtype or "float32", device="cpu")

    with join_world(device) as world, own_randomness(), ExitStack() as resources:
        seed_everything(settings.seed or 0)
        if source is None:
            opened, model = fresh_model(model_settings)
        else:
            opened = open_checkpoint(source, settings.key, resources, quiet)
            model = model_of(opened, source, model_settings)
        require_plain_weights(model.module)
        require_saved_weights(model.module, model.copies[0])
        destination = None
        if settings.output or not isinstance(source, nn.Module):
            name = settings.output or (None if opened.path else "model.tuned.pt")
            destination = choose_destination(opened, name, "tuned", force or dry_run)
            protect_inputs(destination, settings.teacher, data_settings.train, data_settings.val, spec_name)
        if destination and world.rank == 0 and not dry_run:
            resources.enter_context(claimed(destination.path))
        state_path, log_path = _companions(destination, opened, may_exist=force or resume or dry_run)

        custom_loss = load_code(settings.loss) if isinstance(settings.loss, str) else settings.loss
        evaluator = None
        if data_settings.val is not None:
            evaluator = make_evaluator(model, data_settings, resources, quiet, _as_metric(custom_loss))
        data = open_data(data_settings.train, model, data_settings, resources)
        require_familiar(model, data, data_settings, must_be_typical=False)
        run, before = prepare(
            model,
            data,
            evaluator,
            custom_loss,
            _teacher(settings.teacher, settings.key, model_settings, model, resources),
            settings,
            data_settings,
            world,
            resources,
            resets=settings.from_scratch and source is not None,
        )
        run = replace(run, state_path=state_path, log_path=log_path, quiet=quiet)
        report = Report(
            "finetune",
            None if source is None else opened.source,
            str(destination.path) if destination else None,
            spec_name,
            dry_run,
            metrics_before=before,
            training=describe_run(run, None, 0.0),
        )
        if dry_run:
            return report
        start = time.monotonic()
        outcome = loop.train(run, resuming=resume and state_path is not None and state_path.exists())
        report = replace(report, training=describe_run(run, outcome, time.monotonic() - start))
        return finish(report, opened, model, run, outcome, destination, resources) if world.rank == 0 else report


def _from_spec(spec: Spec, from_scratch: bool, has_length: bool) -> FinetuneSpec:
    settings = spec.finetune
    # In a spec that also prunes, the top-level checkpoint is the dense original.
    prunes = not spec.sections.isdisjoint(("sparsify", "slim"))
    parent = replace(spec, checkpoint=None) if prunes or settings.from_scratch else spec
    settings = inherit(settings, parent, Section)
    if from_scratch:  # the spec's checkpoint and teacher are what this run is a step towards
        settings = replace(settings, checkpoint=None, teacher=None)
    return replace(settings, epochs=None, steps=None) if has_length else settings


def _companions(
    destination: Destination | None, checkpoint: Checkpoint, may_exist: bool
) -> tuple[Path | None, Path | None]:
    """Where the state for --resume and the log go."""
    if destination is None:
        return None, None
    state, log = (destination.path.with_name(destination.path.name + end) for end in (".resume", ".log.jsonl"))
    if state.exists() and not may_exist:
        raise InputError(f"{state} holds an interrupted run. Add --resume to go on, or --force to start again.")
    for path in (state, log):
        check_replaceable(path, checkpoint, force=True)
    return state, log


def _as_metric(custom_loss: Callable[..., Any] | None) -> Callable[..., Any] | None:
    def loss(module: nn.Module, batch: Any) -> Any:
        assert custom_loss is not None
        return summed(custom_loss(module, batch))

    return loss if custom_loss else None


def _teacher(
    source: "Source | None", key: str | None, settings: ModelSpec, student: Model, resources: ExitStack
) -> nn.Module | None:
    if source is None or isinstance(source, nn.Module):
        teacher: nn.Module | None = copy_of(source)
        return teacher
    opened = open_counterpart(source, key, resources)
    return model_of(opened, source, borrowed_settings(opened, settings, student)).module
