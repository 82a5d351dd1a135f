"""How many views and gradient steps each block gets, and the work and memory that makes, in MACs and bytes."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import ceil

import torch

from prunecli.calibrate.effort import Effort
from prunecli.calibrate.forward.profile import LayerProfile, Profile
from prunecli.calibrate.forward.runner import Runner
from prunecli.calibrate.forward.spill import BUDGET
from prunecli.calibrate.layerwise.hessian import FEWEST_ROWS
from prunecli.calibrate.plan import Plan
from prunecli.calibrate.samples import Samples
from prunecli.models.binding import first_names
from prunecli.models.info import within
from prunecli.models.model import Model

_VIEW_ELEMENTS = 3 << 26  # in one activation of all views
_VALUES_PER_WEIGHT = 100
_SMALL_HEAD = 0.05  # of the weights
_FEWEST_STEPS, _MOST_PASSES = 24, 6
_BLOCK_MACS, _DISTILLING_MACS = 20e12, 8e12  # that slimming's passes may come to, counted as the dense model's forward
# What work other than large products costs, in multiply-accumulates of those.
_PER_ACTIVATION, _PER_WEIGHT, _PER_CUBE = 300, 600, 5


@dataclass(frozen=True)
class Schedule:
    views: Mapping[str, int]  # by block
    steps: Mapping[str, int]
    step_work: Mapping[str, int]
    layers: Mapping[tuple[str, float], int]  # to reach and fit each
    last_block: str | None  # after which nothing can change
    distilling_steps: int
    distilling_step_work: int
    memory: int

    @property
    def total(self) -> int:
        refining = sum(steps * self.step_work[block] for block, steps in self.steps.items())
        return sum(self.layers.values()) + refining + self.distilling_steps * self.distilling_step_work


def make_schedule(model: Model, plan: Plan, samples: Samples, profile: Profile, effort: Effort) -> Schedule:
    is_repairing = plan.importance != "wanda"
    can_judge = is_repairing and samples.count > 1
    batches, blocks = len(samples.fit), list(profile.elements)
    last_block = _last_block(profile, plan)
    blocks = blocks[: blocks.index(last_block) + 1] if last_block in blocks else blocks
    views = _views(model, profile, blocks, batches, samples.views if is_repairing else 1)

    sizes = {name: tensor.numel() for name, tensor in first_names(model.module).items()}
    forward = dict.fromkeys(blocks, 0)
    weights = {block: sum(sizes[name] for name in within(block, plan.goals)) for block in blocks}
    layers, solving_memory = {}, 0
    for place, layer in profile.layers.items():
        if layer.block not in (None, *blocks):
            continue
        size, is_fitted = layer.groups * layer.outputs * layer.columns, place[0] in plan.goals
        count = batches * views.get(layer.block or "", 1) + len(samples.held)
        layers[place] = 2 * count * _forward(layer) + is_fitted * _fitting(layer, count, effort)
        solving_memory = max(solving_memory, is_fitted * (40 * layer.groups * layer.columns**2 + 56 * size))
        if layer.block is not None:
            forward[layer.block] += _forward(layer)
    turns, distilling_passes = (
        max(samples.views, ceil(effort.passes / samples.surplus)),
        effort.distilling_passes / samples.surplus,
    )
    if profile.takes_images and samples.augment and samples.surplus < 2:  # it would learn those few images' classes
        distilling_passes = 0
    if plan.is_slimming and effort.passes:  # a large model gets fewer passes, and many lines get theirs end to end
        allowed = effort.sample_multiple / max(sum(forward.values()) * batches, 1)
        turns = min(turns, max(int(allowed * _BLOCK_MACS), effort.passes))
        if samples.are_many_lines:
            turns, distilling_passes = 1, min(max(allowed * _DISTILLING_MACS, 1), _MOST_PASSES * effort.sample_multiple)
    steps = {
        block: max(turns * batches, _FEWEST_STEPS)
        for block in blocks
        if effort.passes and can_judge and weights[block] and profile.visits[block, 0.0] == 1
        if block not in profile.late_vit_blocks and within(block, plan.goals) != [profile.head]
    }
    step_work = {block: 3 * forward[block] + 2 * _PER_WEIGHT * weights[block] for block in blocks}
    distilling_steps = ceil(distilling_passes * batches) * can_judge

    resident = sum(size for name, size in sizes.items() if distilling_steps or name not in model.absent)
    changing = sum(sizes[name] for name in plan.goals if distilling_steps or name not in model.absent)
    in_block = max((sum(sizes[name] for name in names) for names in model.on_disk.values()), default=0)
    training = 20 * (changing if distilling_steps else max(weights.values(), default=0) * bool(steps))
    activations = max((profile.elements[b] * (batches * views[b] + len(samples.held)) for b in blocks), default=0)
    memory = (
        8 * resident
        + 4 * changing
        + 8 * in_block
        + max(solving_memory, training)
        + min(
            8 * profile.runner.arithmetic.itemsize * activations,
            2 * BUDGET if profile.runner.device.type == "cpu" else 1 << 62,
        )
    )
    return Schedule(
        views, steps, step_work, layers, last_block, distilling_steps, 4 * sum(step_work.values()) // 3, memory
    )


def _views(model: Model, profile: Profile, blocks: Sequence[str], batches: int, most: int) -> dict[str, int]:
    """A block needs more the fewer values it puts out for each weight. Views that have joined stay to the end."""
    weights, values = Counter[str | None](), Counter[str | None]()
    for layer in profile.layers.values():
        weights[layer.block] += layer.macs // layer.rows
        values[layer.block] += layer.macs // layer.columns * batches
    needs = [ceil(_VALUES_PER_WEIGHT * weights[block] / max(values[block], 1)) for block in blocks]
    # A view runs through all the blocks before it joins, which a small head does not repay.
    rests = list(accumulate(weights[block] for block in reversed(blocks)))[::-1]
    wanted = list(accumulate((n * (rest > _SMALL_HEAD * rests[0]) for n, rest in zip(needs, rests, strict=True)), max))
    largest = list(accumulate((profile.elements[block] for block in reversed(blocks)), max))[::-1]
    if model.on_disk:  # blocks that have been let go cannot be passed again, so all join at the start
        wanted, largest = wanted[-1:] * len(blocks), largest[:1] * len(blocks)
    room = (_VIEW_ELEMENTS // max(size * batches, 1) for size in largest)
    return {block: max(min(most, *limits), 1) for block, *limits in zip(blocks, wanted, room, strict=True)}


def _forward(layer: LayerProfile) -> int:
    return layer.macs + _PER_ACTIVATION * layer.rows * layer.groups * layer.outputs


def _fitting(layer: LayerProfile, batches: int, effort: Effort) -> int:
    rows, columns = min(layer.rows * batches, max(effort.rows_per_column * layer.columns, FEWEST_ROWS)), layer.columns
    gathering = rows * columns * (columns // 2 + min(2 * layer.outputs, columns) + 2 * _PER_ACTIVATION)
    solving = 3 * _PER_CUBE * columns**3 // 2 + (effort.rounds + 8) * layer.outputs * columns * (columns + _PER_WEIGHT)
    return layer.groups * (gathering + solving)


def _last_block(profile: Profile, plan: Plan) -> str | None:
    found = None
    for name, is_exit in reversed(profile.sequence):
        if is_exit:
            found = name
        if within(name, plan.goals) if is_exit else name in plan.changeable:
            break
    return found if found is not None and profile.visits[found, 0.0] == 1 else None


def estimate_seconds(schedule: Schedule, runner: Runner) -> float:
    """From the speed of one large product on this device."""
    side = 1024 if runner.device.type == "cpu" else 4096
    matrix, timings = torch.ones(side, side, dtype=runner.arithmetic, device=runner.device), []
    for _ in range(4):
        start = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        timings.append(time.perf_counter() - start)
    return schedule.total * min(timings) / side**3
