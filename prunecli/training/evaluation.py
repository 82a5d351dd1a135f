"""Measuring a model on validation data."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import nn

from prunecli.budget.allowance import Scored, jackknife
from prunecli.data.padding import IGNORED
from prunecli.data.source import Data, checksum_of, in_order, own_randomness, seed_everything, shuffled
from prunecli.errors import InputError
from prunecli.models.calling import keeping_modes
from prunecli.models.info import ModelInfo
from prunecli.models.inputs import map_tensors, tensors_in
from prunecli.progress import progress
from prunecli.training.batches import split
from prunecli.training.dense_outputs import DenseOutputs
from prunecli.training.parallel import World
from prunecli.training.tasks.detection import Detection, confident
from prunecli.training.tasks.imitation import Imitation
from prunecli.training.tasks.inference import infer_task
from prunecli.training.tasks.task import Metrics, Task
from prunecli.usercode import blame

_WHOLE_SET_PARAMETERS = ("batches", "loader", "dataloader", "data")
_TOKENS = Imitation("scores", ModelInfo())


def to_device(batch: Any, device: torch.device, dtype: torch.dtype) -> Any:
    def move(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(device, dtype if tensor.is_floating_point() else None, non_blocking=device.type == "cuda")

    return map_tensors(batch, move)


def placement(module: nn.Module) -> tuple[torch.device, torch.dtype]:
    weight = next((t for t in (*module.parameters(), *module.buffers()) if t.is_floating_point()), torch.empty(0))
    return weight.device, weight.dtype


def describe_batch(batch: Any, source: str) -> str:
    return f"a batch of {source} (shapes {[list(tensor.shape) for tensor in tensors_in(batch)][:3]})"


@dataclass(frozen=True)
class Evaluator:
    data: Data
    batch_size: int | None = None
    metric: Callable[..., Any] | None = None
    quiet: bool = False
    dense: DenseOutputs | None = None  # None if there is no other model to compare with

    folds: int = 0  # of the batches, to tell how far the main score can be trusted

    def __call__(self, module: nn.Module, world: World | None = None) -> Metrics:
        """With a world, its processes share the batches."""
        return dict(self.scored(module, world).metrics)

    def scored(self, module: nn.Module, world: World | None = None) -> Scored:
        with (
            keeping_modes(module),
            torch.no_grad(),
            own_randomness(),
            progress("Evaluating", self.data.count, self.quiet) as advance,
        ):
            seed_everything(0)
            return self._measure(module.eval(), world, advance)

    def in_folds(self, folds: int) -> "Evaluator":
        size = min(self.batch_size or self.data.scoring_batch or self.data.batch_size, self.data.count // folds)
        return replace(self, data=shuffled(self.data), batch_size=max(size, 1), folds=folds)

    def describing(self, info: ModelInfo) -> "Evaluator":
        """The same batches for another model, which may pool its outputs with other weights."""
        return replace(self, data=replace(self.data, model=info))

    def _measure(self, module: nn.Module, world: World | None, advance: Callable[[int], None]) -> Scored:
        size, place = self.batch_size or self.data.scoring_batch or self.data.batch_size, placement(module)

        def batches(world: World | None) -> Iterator[Any]:
            for batch in in_order(self.data, size, *((world.rank, world.size) if world else ())):
                yield batch
                advance((world.size if world else 1) * (1 if self.data.fetch is None else size))

        def gathered(own: list[Any]) -> list[Any]:
            return [item for part in world.gather(own) for item in part] if world else own

        if self.metric and list(inspect.signature(self.metric).parameters)[1:2] in ([n] for n in _WHOLE_SET_PARAMETERS):
            return self._of_whole_set(module, lambda: (to_device(batch, *place) for batch in batches(None)))
        if self.metric:
            means = gathered([(self._custom(module, to_device(b, *place)), sample_count(b)) for b in batches(world)])
            return Scored(_weighted(means), jackknife(_weighted, means, self.folds), sum(count for _, count in means))
        task: Task | None = None
        tallies = []
        for batch in batches(world):
            with blame(f"Running the model on {describe_batch(batch, self.data.name)}"):
                moved = to_device(batch, *place)
                task = task or infer_task(module, moved, self.data)
                tallies.append(self._tally(task, batch, *task.observe(module, moved)))
        task = task or infer_task(module, to_device(next(in_order(self.data, size)), *place), self.data)
        own, compared = zip(*gathered(tallies), strict=True)
        scores = task.scores(own)
        if self.dense:
            self.dense.is_filled = True
        if not scores:
            raise InputError(f"{self.data.name} has nothing to score. Check its labels.")
        count = sum(tally["count"] for tally in own) if isinstance(own[0], dict) and "count" in own[0] else None
        scores |= _TOKENS.scores(compared) if None not in compared else {}
        return Scored(scores, jackknife(task.scores, own, self.folds), count)

    def _of_whole_set(self, module: nn.Module, batches: Callable[[], Iterator[Any]]) -> Scored:
        """Such a metric keeps no tallies, so each fold is run again on its own."""
        folds = min(self.folds, sum(1 for _ in batches())) if self.folds else 0
        parts = (islice(batches(), fold, None, folds) for fold in range(folds))
        return Scored(self._custom(module, batches()), [next(iter(self._custom(module, p).values())) for p in parts])

    def _tally(self, task: Task, batch: Any, actual: Any, wanted: Any) -> tuple[Any, Any]:
        """For the task's own scores, and for a language model's agreement with the dense one."""
        if task.name == "language" and self.dense and self.dense.has_text:
            rows = actual if (wanted != IGNORED).all() else actual[wanted != IGNORED]
            known = self._remembered(batch, partial(_TOKENS.remembered, rows), rows.shape[1])
            return task.tally(actual, wanted), None if known is None else _TOKENS.tally(rows, known)
        if wanted is not None:
            return task.tally(actual, wanted), None
        if self.dense is None:
            raise InputError(
                f"{self.data.name} has no labels, so it can only compare two models. "
                "Add --baseline with the dense checkpoint, or give labels (see --columns)."
            )
        self.dense.is_needed = True
        assert isinstance(task, Imitation | Detection)
        known = self._remembered(
            batch, lambda: task.remembered(actual) if isinstance(task, Imitation) else confident(actual)
        )
        if known is None:
            raise InputError(f"{self.data.name} gives other batches each time it is read. Turn off its shuffling.")
        return task.tally(actual, known), None

    def _remembered(self, batch: Any, outputs: Callable[[], Any], classes: int = 0) -> Any:
        assert self.dense is not None
        key = checksum_of([split(batch)[0], classes])
        if self.dense.is_filled:
            return self.dense.get(key)
        self.dense.add(key, known := outputs())
        return known

    def _custom(self, module: nn.Module, argument: Any) -> Metrics:
        assert self.metric is not None
        with blame("The metric"):
            result = self.metric(module, argument)
            named = result if isinstance(result, Mapping) else {getattr(self.metric, "__name__", "metric"): result}
            if not named:
                raise InputError("The metric returned an empty dict. Return a number, or a dict of numbers.")
            return {str(name): float(value) for name, value in named.items()}


def _weighted(means: Sequence[tuple[Metrics, int]]) -> Metrics:
    total = sum(count for _, count in means)
    return {name: sum(own[name] * count for own, count in means) / total for name in means[0][0]}


def sample_count(batch: Any) -> int:
    first = batch[0] if isinstance(batch, tuple | list) else batch
    while isinstance(first, Mapping):
        first = next(iter(first.values()), None)
    return len(first) if hasattr(first, "__len__") else 1
