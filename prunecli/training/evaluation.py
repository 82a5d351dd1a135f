"""Measuring a model on validation data."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from prunecli.data.source import Data, in_order, own_randomness, seed_everything
from prunecli.errors import InputError
from prunecli.models.inputs import map_tensors, tensors_in
from prunecli.progress import progress
from prunecli.training.parallel import World
from prunecli.training.task import Task, infer_task
from prunecli.usercode import blame

Metrics = dict[str, float]  # the first is the one that counts
_WHOLE_SET_PARAMETERS = ("batches", "loader", "dataloader", "data")


def to_device(batch: Any, device: torch.device, dtype: torch.dtype) -> Any:
    def move(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(device, dtype if tensor.is_floating_point() else None, non_blocking=device.type == "cuda")

    return map_tensors(batch, move)


@contextmanager
def keeping_modes(module: nn.Module) -> Iterator[None]:
    """Put each layer back in the train or eval mode that it had."""
    modes = [(layer, layer.training) for layer in module.modules()]
    try:
        yield
    finally:
        for layer, training in modes:
            layer.training = training


def placement(module: nn.Module) -> tuple[torch.device, torch.dtype]:
    weight = next(tensor for tensor in (*module.parameters(), *module.buffers()) if tensor.is_floating_point())
    return weight.device, weight.dtype


def describe_batch(batch: Any, source: str) -> str:
    return f"a batch of {source} (shapes {[list(tensor.shape) for tensor in tensors_in(batch)][:3]})"


@dataclass(frozen=True)
class Evaluator:
    data: Data
    batch_size: int | None = None
    metric: Callable[..., Any] | None = None
    quiet: bool = False

    def __call__(self, module: nn.Module, world: World | None = None) -> Metrics:
        """With a world, its processes share the batches."""
        with (
            keeping_modes(module),
            torch.no_grad(),
            own_randomness(),
            progress("Evaluating", self.data.count, self.quiet) as advance,
        ):
            seed_everything(0)
            return self._measure(module.eval(), world, advance)

    def _measure(self, module: nn.Module, world: World | None, advance: Callable[[int], None]) -> Metrics:
        device, dtype = placement(module)

        def batches(rank: int = 0, processes: int = 1) -> Iterator[Any]:
            for batch in in_order(self.data, self.batch_size, rank, processes):
                yield to_device(batch, device, dtype)
                advance(processes * (1 if self.data.fetch is None else self.batch_size or self.data.batch_size))

        if self.metric and list(inspect.signature(self.metric).parameters)[1:2] in ([n] for n in _WHOLE_SET_PARAMETERS):
            return self._custom(module, batches())
        task: Task | None = None
        totals: list[tuple[Metrics, int]] = []
        for batch in batches(world.rank, world.size) if world else batches():
            if self.metric:
                count = sample_count(batch)
                totals.append(({name: value * count for name, value in self._custom(module, batch).items()}, count))
                continue
            with blame(f"Running the model on {describe_batch(batch, self.data.name)}"):
                task = task or infer_task(module, batch, self.data)
                sums, count = task.totals(*task.predict(module, batch))
            totals.append(({"perplexity": sums["loss"]} if task.name == "language" else sums, count))
        totals = [total for part in world.gather(totals) for total in part] if world else totals
        count = sum(count for _, count in totals)
        if not count:
            raise InputError(f"{self.data.name} has nothing to score. Check its labels.")
        means = {name: sum(sums[name] for sums, _ in totals) / count for name in totals[0][0]}
        if self.metric is None and "perplexity" in means:
            return {"perplexity": math.exp(min(means["perplexity"], 700)), "loss": means["perplexity"]}
        return means

    def _custom(self, module: nn.Module, argument: Any) -> Metrics:
        assert self.metric is not None
        with blame("The metric"):
            result = self.metric(module, argument)
            named = result if isinstance(result, Mapping) else {getattr(self.metric, "__name__", "metric"): result}
            if not named:
                raise InputError("The metric returned an empty dict. Return a number, or a dict of numbers.")
            return {str(name): float(value) for name, value in named.items()}


def sample_count(batch: Any) -> int:
    first = batch[0] if isinstance(batch, tuple | list) else batch
    while isinstance(first, Mapping):
        first = next(iter(first.values()), None)
    return len(first) if hasattr(first, "__len__") else 1
