"""The training loop."""

import json
import math
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from prunecli.data.source import Data, Order, Part, derive_seed, seed_everything
from prunecli.progress import progress
from prunecli.reporting.checks import gain
from prunecli.results import plain
from prunecli.training import parallel, resume
from prunecli.training.allocator import reusing_memory
from prunecli.training.evaluation import Evaluator
from prunecli.training.masks import hold_zeros
from prunecli.training.objective import Objective
from prunecli.training.parallel import World
from prunecli.training.penalty import Restraint, add_penalty, bn_scales, is_harmed, restrained
from prunecli.training.recipe import Recipe, make_optimizers
from prunecli.training.tasks.task import Metrics
from prunecli.usercode import blame

_LOG_EVERY = 10


@dataclass(frozen=True)
class Run:
    module: nn.Module
    objective: Objective
    data: Data
    order: Order
    recipe: Recipe
    masked: Mapping[str, int]  # the weights whose zeros are held, and their non-zeros
    evaluator: Evaluator | None
    world: World
    is_sharded: bool
    has_unused: bool
    identity: Mapping[str, Any]  # what must be the same for a run to resume
    state_path: Path | None = None
    log_path: Path | None = None
    quiet: bool = False
    given: Metrics | None = None  # the input's scores, if the penalty must not cost much of them
    keeps_last: bool = False  # whatever the scores say


@dataclass
class Standing:
    """Where a run stands. With the weights and the optimizers, this is all that resuming needs."""

    step: int = 0
    loss: float = math.nan  # a running mean
    best_step: int = 0
    best_metrics: Metrics = field(default_factory=dict)
    best_weights: resume.Weights = field(default_factory=dict)
    log_size: int = 0
    restraint: Restraint = (math.nan, math.nan, 0.0)
    last_metrics: Metrics = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    weights: resume.Weights  # in the first process only
    standing: Standing
    diverged: bool  # then the weights are the last good ones


class _Pace:
    """Says when a costly chore is due again, so that it takes at most a fiftieth of the time."""

    def __init__(self, shortest_wait: float) -> None:
        self.shortest_wait = shortest_wait
        self.due_at = time.monotonic() + shortest_wait

    def is_due(self) -> bool:
        return time.monotonic() >= self.due_at

    def do(self, chore: Callable[[], None]) -> None:
        start = time.monotonic()
        chore()
        self.due_at = time.monotonic() + max(50 * (time.monotonic() - start), self.shortest_wait)


def train(run: Run, resuming: bool) -> Outcome:
    with reusing_memory(), ExitStack() as resources:
        trainer = _Trainer(run, resources)
        if resuming:
            trainer.restore()
        elif run.state_path and run.world.rank == 0:
            run.state_path.unlink(missing_ok=True)  # of a run that --force has given up
        return trainer.train()


class _Trainer:
    def __init__(self, run: Run, resources: ExitStack) -> None:
        self.run, self.is_first = run, run.world.rank == 0
        module, device = run.module, run.world.device
        self.runner = module if run.is_sharded else parallel.replicate(module, run.world, run.has_unused)
        self.optimizers = make_optimizers(module, run.recipe, fused=not run.is_sharded)
        self.rates = [(group, group["lr"]) for optimizer in self.optimizers for group in optimizer.param_groups]
        self.scaler = torch.amp.GradScaler(
            device.type, init_scale=1024, enabled=run.objective.autocast == torch.float16
        )
        self.scales = list(bn_scales(module).values()) if run.recipe.bn_l1 else []
        self.parameters = list(module.parameters())
        masked = [parameter for name, parameter in module.named_parameters() if name in run.masked]
        resources.enter_context(hold_zeros(masked, self.optimizers[0]))
        self.standing = Standing()
        self.last_good: resume.Weights = {}
        self.saving, self.copying = _Pace(10.0), _Pace(0.0)
        if run.log_path:
            run.log_path.parent.mkdir(parents=True, exist_ok=True)
        self.log = resources.enter_context(run.log_path.open("a")) if run.log_path and self.is_first else None

    def restore(self) -> None:
        assert self.run.state_path is not None
        state = resume.load_state(self.run.state_path, self.run.identity)
        resume.set_weights(self.run.module, state["weights"])
        rates = [rate for _, rate in self.rates]
        resume.set_optimizer_states(self.optimizers, state["optimizers"])
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        self.rates = list(zip(groups, rates, strict=True))
        self.scaler.load_state_dict(state["scaler"])
        self.standing = Standing(**state["standing"])

    def train(self) -> Outcome:
        run, standing, recipe = self.run, self.standing, self.run.recipe
        if self.log:
            self.log.truncate(standing.log_size)
            self.log.seek(standing.log_size)
        self.runner.train()
        self._copy_last_good()
        epochs = math.ceil(recipe.steps / recipe.steps_per_epoch)

        def status() -> str:
            return f"step {standing.step}/{recipe.steps}, loss {standing.loss:.4g}"

        with progress("Training", recipe.steps - standing.step, run.quiet, status) as advance:
            while standing.step < recipe.steps:
                epoch, first = divmod(standing.step, recipe.steps_per_epoch)
                end = min((epoch + 1) * recipe.steps_per_epoch, recipe.steps)
                for parts in run.order.steps(run.data, epoch, first):
                    is_good, should_save = self._step(parts, epoch)
                    if not is_good:
                        return Outcome(standing.best_weights or self.last_good, standing, diverged=True)
                    advance(1)
                    if standing.step == end:
                        break
                    if should_save:
                        self.saving.do(self._save)
                self._end_epoch(epoch, epochs)
                if standing.step < recipe.steps and (should_save or epoch == 0):
                    self.saving.do(self._save)
        weights = standing.best_weights if standing.best_metrics else resume.copy_weights(run.module, self.is_first)
        diverged = resume.are_finite(self.last_good) and not resume.are_finite(weights)
        return Outcome(self.last_good if diverged else weights, standing, diverged)

    def _step(self, parts: Sequence[Part], epoch: int) -> tuple[bool, bool]:
        """Whether the loss was finite, and whether the state is due to be saved."""
        run, standing = self.run, self.standing
        # Dropout and layer drop depend on the step alone, so there is no generator state to save.
        seed_everything(derive_seed(run.order.seed, standing.step, run.world.rank, 0))
        total = 0.0
        for index, part in enumerate(parts):
            with blame(f"Step {standing.step + 1}"), parallel.accumulating(self.runner, index == len(parts) - 1):
                loss = run.objective(self.runner, part.batch) * part.weight
                torch.autograd.backward(self.scaler.scale(loss))
            total += loss.item()
        # The first process's clock decides for all, since both chores need every one of them.
        chores = [self.is_first and pace.is_due() for pace in (self.saving, self.copying)]
        total, should_save, should_copy = run.world.total([total / run.world.size, *map(float, chores)])
        if not math.isfinite(total):
            return False, False
        if should_copy:  # these weights have just given a finite loss
            self.copying.do(self._copy_last_good)
        self._update(total)
        standing.step += 1
        standing.loss = (
            total if math.isnan(standing.loss) else standing.loss + (total - standing.loss) / min(standing.step, 20)
        )
        if standing.step % _LOG_EVERY == 0 or standing.step == 1:
            self._write({"epoch": epoch + 1, "loss": total, "lr": self.rates[0][0]["lr"]})
        return True, bool(should_save)

    def _update(self, loss: float) -> None:
        recipe = self.run.recipe
        factor = recipe.rate_factor(self.standing.step)
        for group, rate in self.rates:
            group["lr"] = rate * factor
        for parameter in self.parameters:
            if parameter.grad is not None and parameter.grad.is_sparse:  # most optimizers refuse these
                parameter.grad = parameter.grad.to_dense()
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        if recipe.clip:
            nn.utils.clip_grad_norm_(self.parameters, recipe.clip)
        share = 1.0
        if recipe.is_auto_penalty:
            self.standing.restraint, share = restrained(self.standing.restraint, loss, self.standing.step, recipe.steps)
        add_penalty(self.scales, share * recipe.bn_l1, recipe.is_auto_penalty)
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()
        for parameter in self.parameters:
            parameter.grad = None

    def _end_epoch(self, epoch: int, epochs: int) -> None:
        run, standing = self.run, self.standing
        metrics: Metrics = {}
        if run.evaluator:
            run.world.share_buffers(run.module)
            # Sharded layers must run in step, so there every process evaluates every batch.
            metrics = run.evaluator(run.module, None if run.is_sharded else run.world)
            is_valid = math.isfinite(next(iter(metrics.values()))) and math.isfinite(metrics.get("loss", 0))
            is_valid = is_valid and not (run.given and is_harmed(metrics, run.given))
            standing.last_metrics = metrics
            if is_valid and (run.keeps_last or not standing.best_metrics or gain(metrics, standing.best_metrics) >= 0):
                standing.best_step, standing.best_metrics = standing.step, metrics
                standing.best_weights = resume.copy_weights(run.module, self.is_first)
        self._write({"epoch": epoch + 1, "loss": standing.loss} | ({"val": metrics} if metrics else {}))
        if not run.quiet:
            scores = "".join(f", val {name} {value:.4g}" for name, value in metrics.items())
            print(f"Epoch {epoch + 1}/{epochs}: loss {standing.loss:.4g}{scores}", file=sys.stderr)

    def _copy_last_good(self) -> None:
        self.last_good = resume.copy_weights(self.run.module, self.is_first)

    def _write(self, record: Mapping[str, Any]) -> None:
        if self.log:
            print(json.dumps(plain({"step": self.standing.step, **record})), file=self.log, flush=True)
            self.standing.log_size = self.log.tell()

    def _save(self) -> None:
        if self.run.state_path is None:
            return
        state = {
            "weights": resume.copy_weights(self.run.module, self.is_first),
            "optimizers": resume.optimizer_states(self.optimizers),
            "scaler": self.scaler.state_dict(),
            "standing": vars(self.standing),
        }
        if self.is_first:
            resume.save_state(self.run.state_path, self.run.identity, state)
