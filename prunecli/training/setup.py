"""Everything that is settled and checked before the first step."""

import os
import random
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from prunecli.data.source import Data, Order, checksum_of, fingerprint, in_order
from prunecli.errors import InputError
from prunecli.models.binding import tensors_of
from prunecli.models.huggingface import is_hugging_face
from prunecli.models.model import Model
from prunecli.models.resize import assigned
from prunecli.spec import DataSpec, FinetuneSpec
from prunecli.training import parallel
from prunecli.training.evaluation import Evaluator, Metrics, keeping_modes
from prunecli.training.loop import Run
from prunecli.training.masks import pruned_weights
from prunecli.training.objective import Objective, accelerate, make_objective
from prunecli.training.parallel import World
from prunecli.training.recipe import make_recipe
from prunecli.usercode import blame


def prepare(
    model: Model,
    data: Data,
    evaluator: Evaluator | None,
    custom_loss: Callable[..., Any] | None,
    teacher: nn.Module | None,
    settings: FinetuneSpec,
    data_settings: DataSpec,
    world: World,
    resources: ExitStack,
    resets: bool,
) -> tuple[Run, Metrics | None]:
    """The run, and the model's scores before it. `resets` draws new weights in the checkpoint's shapes."""
    module = model.module
    contiguous = [parameter for parameter in module.parameters() if parameter.ndim == 4 and parameter.is_contiguous()]
    # The user's own module goes back in the mode and the layout that it came in.
    resources.enter_context(keeping_modes(module))
    resources.callback(_make_contiguous, contiguous)
    if not any(parameter.requires_grad for parameter in module.parameters()):  # it was saved for inference
        for parameter in (parameter for parameter in module.parameters() if parameter.is_floating_point()):
            resources.callback(parameter.requires_grad_().requires_grad_, False)
    masked = pruned_weights(module) if resets or not settings.from_scratch else {}
    if resets:
        _reset(module, masked)
    order = _order(data, settings, data_settings, world)
    is_sharded = parallel.should_shard(module, world, settings.parallel)
    sources = _sources(module, data, evaluator, teacher)
    if not is_sharded:
        module.to(world.device)
    if teacher is not None:
        teacher.to(model.device).eval()

    batch = next(in_order(data, 8 if data.targets is None else 4))
    objective = make_objective(module, data, batch, settings, custom_loss, teacher, data_settings.task)
    is_classifier = objective.task is not None and objective.task.name == "classification"
    recipe = make_recipe(module, data, order, settings, may_use_sgd=is_classifier)
    has_unused = world.size > 1 and not is_sharded and _has_unused(objective, module, batch)
    if is_sharded:
        parallel.shard(module, world)
        objective = objective.moved_to(world.device)
    # Scoring now names bad validation data before an epoch is spent.
    before = evaluator(module, None if is_sharded else world) if evaluator else None
    objective = accelerate(objective, module, batch, is_sharded)

    identity = asdict(recipe) | {"the seed": order.seed} | _loss_settings(settings, data_settings) | sources
    run = Run(module, objective, data, order, recipe, masked, evaluator, world, is_sharded, has_unused, identity)
    return run, None if settings.from_scratch else before


def _sources(module: nn.Module, data: Data, evaluator: Evaluator | None, teacher: nn.Module | None) -> dict[str, Any]:
    """Checksums of what a run learns from, for --resume to compare."""
    with blame("Reading the data"):
        return {
            "the checkpoint": [checksum_of(list(module.parameters()))],
            "the training data": fingerprint(data),
            "the validation data": fingerprint(evaluator.data) if evaluator else [],
            "the teacher": [] if teacher is None else [checksum_of(tensors_of(teacher))],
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
