"""`finetune`: train a checkpoint, holding its masks and keeping its shapes."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Unpack

from torch import nn

from prunecli.checkpoint.destination import claimed
from prunecli.checkpoint.reader import Source
from prunecli.config.keywords import Keywords
from prunecli.config.resolve import Config, configure
from prunecli.config.schema import FinetuneSpec
from prunecli.data.source import own_randomness, seed_everything
from prunecli.errors import InputError
from prunecli.job import Job, open_job
from prunecli.models.loader import copy_of, fresh_model, pick_device
from prunecli.models.model import Model
from prunecli.models.on_demand import model_of
from prunecli.models.state import require_plain_weights, require_saved_weights
from prunecli.results import Report
from prunecli.training import loop
from prunecli.training.parallel import join_world
from prunecli.training.result import describe_run, finish
from prunecli.training.setup import prepare


def finetune(
    checkpoint: "Source | None" = None,
    *,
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
    **keywords: Unpack[Keywords],
) -> Report:
    """Train a checkpoint into a new one, or a live module in place. The keywords are the command's flags."""
    config = configure(FinetuneSpec, locals())
    if config.data.train is None:
        raise InputError("There is no training data. Add --train, or data.train in the spec.")
    if config.source is None and not config.settings.from_scratch:
        raise InputError("No checkpoint given. Name one, set finetune.checkpoint in the spec, or add --from-scratch.")
    own_device = next(config.source.parameters()).device if isinstance(config.source, nn.Module) else None
    device = pick_device(config.model.device) or own_device or pick_device("auto")

    with join_world(device) as world, own_randomness(), ExitStack() as resources:
        seed_everything(config.settings.seed or 0)
        job, model = _open(config, resources)
        if job.writes_to and world.rank == 0:
            resources.enter_context(claimed(job.writes_to.path))
        run, before = prepare(job, model, world)
        report = Report("", None, model=model.summary, metrics_before=before, training=describe_run(run, None, 0.0))
        if job.dry_run:
            return job.finished(report, None)
        start = time.monotonic()
        outcome = loop.train(run, resuming=resume and run.state_path is not None and run.state_path.exists())
        report = replace(report, training=describe_run(run, outcome, time.monotonic() - start))
        return finish(job, report, model, run, outcome) if world.rank == 0 else job.finished(report, None)


def _open(config: Config[FinetuneSpec], resources: ExitStack) -> tuple[Job[FinetuneSpec], Model]:
    # Weights are trained in float32 whatever the file holds: in 16 bits, small updates round away.
    config = replace(config, model=replace(config.model, dtype=config.model.dtype or "float32", device="cpu"))
    if config.source is None:
        checkpoint, model = fresh_model(config.model)
        job = Job(**vars(config), checkpoint=checkpoint, resources=resources)
    else:
        job = resources.enter_context(
            open_job(replace(config, source=copy_of(config.source)) if config.dry_run else config)
        )
        model = model_of(job.checkpoint, job.source, job.model)
    require_plain_weights(model.module)
    require_saved_weights(model.module, model.copies[0])
    return job.with_output("tuned", job.settings.output or ("model.tuned.pt" if job.source is None else None)), model
