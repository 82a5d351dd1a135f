"""Everything that is settled and checked before the first step."""

import os
import random
from collections.abc import Callable, Collection
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from prunecli.checkpoint.destination import check_replaceable
from prunecli.config.schema import DataSpec, FinetuneSpec
from prunecli.data.reference import open_data
from prunecli.data.source import Data, Order, checksum_of, fingerprint, in_order, own_randomness, seed_everything
from prunecli.errors import InputError
from prunecli.job import Job
from prunecli.models.adapters.huggingface import is_hugging_face
from prunecli.models.binding import tensors_of
from prunecli.models.calling import keeping_modes
from prunecli.models.loader import copy_of
from prunecli.models.model import Model
from prunecli.models.on_demand import borrowed_settings, model_of, open_counterpart
from prunecli.models.resize import assigned
from prunecli.training import parallel
from prunecli.training.evaluation import Evaluator
from prunecli.training.familiarity import require_familiar
from prunecli.training.loop import Run
from prunecli.training.masks import pruned_weights
from prunecli.training.objective import Objective, accelerate, make_objective, summed
from prunecli.training.parallel import World
from prunecli.training.penalty import PROBED_SAMPLES
from prunecli.training.recipe import make_recipe
from prunecli.training.tasks.task import Metrics, Teacher
from prunecli.training.validation import dense_outputs, make_evaluator
from prunecli.usercode import blame, load_code

_PROBED_BATCHES = 8


def prepare(job: Job[FinetuneSpec], model: Model, world: World) -> tuple[Run, Metrics | None]:
    """The run, and the model's scores before it."""
    job = replace(job, data=replace(job.data, trust_data=True)) if job.settings.from_scratch else job
    module, settings, data_settings, resources = model.module, job.settings, job.data, job.resources
    paths = _companions(job)
    custom_loss = load_code(settings.loss) if isinstance(settings.loss, str) else settings.loss
    teacher, dense = _teacher(job, model), dense_outputs(job, has_text=False)
    # Where a sample has no target, a decoder reads what the teacher writes.
    reader = replace(model, module=teacher.module) if teacher and model.info.has_decoder else model
    evaluator = None if data_settings.val is None else make_evaluator(job, reader, dense, _as_metric(custom_loss))
    data = open_data("train", reader, data_settings, resources)
    require_familiar(model, data, data_settings, must_be_typical=False)
    is_guarded = settings.bn_l1 == "auto" and not settings.from_scratch
    if is_guarded and evaluator is None:
        evaluator = Evaluator(_some_of(data), data_settings.batch_size, _as_metric(custom_loss), job.quiet, dense)

    contiguous = [parameter for parameter in module.parameters() if parameter.ndim == 4 and parameter.is_contiguous()]
    # The user's own module goes back in the mode and the layout that it came in.
    resources.enter_context(keeping_modes(module))
    resources.callback(_make_contiguous, contiguous)
    if not any(parameter.requires_grad for parameter in module.parameters()):  # it was saved for inference
        for parameter in (parameter for parameter in module.parameters() if parameter.is_floating_point()):
            resources.callback(parameter.requires_grad_().requires_grad_, False)
    masked = {} if job.source is None else pruned_weights(module)
    if settings.from_scratch and job.source is not None:  # new weights in the checkpoint's shapes
        _reset(module, masked)
    order = _order(data, settings, data_settings, world)
    is_sharded = parallel.should_shard(module, world, settings.parallel)
    sources = _sources(module, data, evaluator, teacher)
    if not is_sharded:
        module.to(world.device)
    if teacher is not None:
        teacher.module.to(model.device).eval()

    batch = next(in_order(data, 8 if data.targets is None else 4))
    objective = make_objective(module, data, batch, settings, custom_loss, teacher)
    is_classifier = objective.task is not None and objective.task.name == "classification"
    recipe = make_recipe(module, data, order, settings, may_use_sgd=is_classifier)
    has_unused = world.size > 1 and not is_sharded and _has_unused(objective, module, batch)
    if is_sharded:
        parallel.shard(module, world)
        objective = objective.moved_to(world.device)
    # Scoring now names bad validation data before an epoch is spent.
    sharing = None if is_sharded else world
    before = evaluator(module, sharing) if evaluator else None
    if evaluator and teacher and dense.is_needed:  # without labels, the teacher is what both are held against
        dense.is_filled = False
        evaluator.describing(teacher.info)(teacher.module, sharing)
        before = evaluator(module, sharing)
    objective = accelerate(objective, module, batch, is_sharded)

    identity = asdict(recipe) | {"the seed": order.seed} | _loss_settings(settings, data_settings) | sources
    run = Run(module, objective, data, order, recipe, masked, evaluator, world, is_sharded, has_unused, identity)
    run = replace(run, state_path=paths[0], log_path=paths[1], quiet=job.quiet, given=before if is_guarded else None)
    # Under the penalty the early epochs often score best, but only the last is ready for slimming. Nor is the epoch
    # best that stays closest to the input.
    run = replace(run, keeps_last=bool(recipe.bn_l1) or (dense.is_needed and teacher is None))
    return run, None if settings.from_scratch else before


def _some_of(data: Data) -> Data:
    """Evenly spaced samples, or a loader's first batches."""
    count, fetch = min(data.count, PROBED_SAMPLES), data.fetch
    if fetch is None:
        with own_randomness(), blame(f"Reading from {data.name}"):
            seed_everything(0)
            batches = list(islice(data.loader or (), _PROBED_BATCHES))
        note = f"The scores are those on {len(batches)} of the training batches. Add --val for others."
        return replace(data, count=len(batches), loader=batches, notes=[note])
    note = f"The scores are those on {count} of the training samples. Add --val for others."
    return replace(data, count=count, fetch=lambda at, seed: fetch(at * data.count // count, seed), notes=[note])


def _companions(job: Job[FinetuneSpec]) -> tuple[Path | None, Path | None]:
    """Where the state for --resume and the log go."""
    if job.destination is None:
        return None, None
    state, log = (job.destination.path.with_name(job.destination.path.name + end) for end in (".resume", ".log.jsonl"))
    if state.exists() and not (job.force or job.resume or job.dry_run):
        raise InputError(f"{state} holds an interrupted run. Add --resume to go on, or --force to start again.")
    for path in (state, log):
        check_replaceable(path, job.checkpoint, force=True)
    return state, log


def _as_metric(custom_loss: Callable[..., Any] | None) -> Callable[..., Any] | None:
    def loss(module: nn.Module, batch: Any) -> Any:
        assert custom_loss is not None
        return summed(custom_loss(module, batch))

    return loss if custom_loss else None


def _teacher(job: Job[FinetuneSpec], student: Model) -> Teacher | None:
    if (source := job.settings.teacher) is None or isinstance(source, nn.Module):
        return None if source is None else Teacher(copy_of(source), student.info)
    opened = open_counterpart(source, job.settings.key, job.resources)
    model = model_of(opened, source, borrowed_settings(opened, job.model, student))
    return Teacher(model.module, model.info)


def _sources(module: nn.Module, data: Data, evaluator: Evaluator | None, teacher: Teacher | None) -> dict[str, Any]:
    """Checksums of what a run learns from, for --resume to compare."""
    with blame("Reading the data"):
        return {
            "the checkpoint": [checksum_of(list(module.parameters()))],
            "the training data": fingerprint(data),
            "the validation data": fingerprint(evaluator.data) if evaluator else [],
            "the teacher": [] if teacher is None else [checksum_of(tensors_of(teacher.module))],
        }


def _loss_settings(settings: FinetuneSpec, data_settings: DataSpec) -> dict[str, Any]:
    given = {name: getattr(settings, name) for name in ("loss", "label_smoothing", "teacher_weight", "temperature")}
    given |= {name: getattr(data_settings, name) for name in ("metric", "task", "augment")}
    return {name: getattr(v, "__name__", type(v).__name__) if callable(v) else v for name, v in given.items()}


def _order(data: Data, settings: FinetuneSpec, data_settings: DataSpec, world: World) -> Order:
    # A small set gets smaller batches, so that an epoch still has some steps.
    batch_size = data_settings.batch_size or min(data.batch_size, max(data.count // 16, 8))
    if min(data.count, data.count if data.fetch is None else batch_size) < world.size:
        raise InputError(f"A batch is too small to share among {world.size} processes. Raise --batch-size.")
    default_workers = 0 if world.device.type != "cuda" else min((os.cpu_count() or 1) // world.size, 8)
    workers = default_workers if data_settings.workers is None else data_settings.workers
    return Order(batch_size, settings.grad_accum, settings.seed or 0, world.rank, world.size, workers)


@torch.no_grad()
def _reset(module: nn.Module, masked: Collection[str]) -> None:
    masks = {parameter: parameter != 0 for name, parameter in module.named_parameters() if name in masked}
    for parameter in module.parameters():  # tables and tokens, which no layer knows how to initialise
        if parameter.ndim > 1 and parameter.numel() > 1:
            parameter.normal_(0, float(parameter.std()))
    for layer in module.modules():
        getattr(layer, "reset_parameters", getattr(layer, "_reset_parameters", lambda: None))()
        if is_hugging_face(module):
            for parameter in layer.parameters(recurse=False):
                vars(parameter).pop("_is_hf_initialized", None)
            module._init_weights(layer)  # type: ignore[operator]
    for parameter, mask in masks.items():
        parameter.mul_(mask)


def _has_unused(objective: Objective, module: nn.Module, batch: Any) -> bool:
    """DDP waits for every gradient unless it is told that some may never come, as with experts or layer drop."""
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    draws = random.getstate(), np.random.get_state(legacy=False)["state"]["pos"]
    with assigned(module, {}), _Choices() as choices:
        gradients = torch.autograd.grad(objective(module.train(), batch), trained, allow_unused=True)
    has_drawn = draws != (random.getstate(), np.random.get_state(legacy=False)["state"]["pos"])
    return choices.were_made or has_drawn or any(gradient is None for gradient in gradients)


class _Choices(TorchFunctionMode):
    """Notices Python reading a tensor's values, after which another batch may take another path."""

    were_made = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.were_made |= getattr(func, "__name__", "") in ("__bool__", "__int__", "__float__", "item", "tolist")
        return func(*args, **(kwargs or {}))


def _make_contiguous(parameters: list[nn.Parameter]) -> None:
    for parameter in parameters:
        parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
