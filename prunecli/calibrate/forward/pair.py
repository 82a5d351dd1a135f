"""The dense model and the pruned one, side by side. The user's module is never touched."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from prunecli.calibrate.forward.events import Entry, Event, Exit
from prunecli.calibrate.forward.runner import Runner
from prunecli.calibrate.plan import Plan, Values
from prunecli.calibrate.resume import ResumeLog
from prunecli.checkpoint.tensor import Tensor
from prunecli.graph.reindex import Indices, shape_after
from prunecli.models.binding import first_names
from prunecli.models.loader import copy_of
from prunecli.models.model import Model, read_weight, stand_in
from prunecli.models.resize import assign
from prunecli.models.saving import as_stored, as_type
from prunecli.models.structure import Structure, restructure, silenced


def skeleton(model: Model, runner: Runner) -> nn.Module:
    """A copy whose weights take no room until they are assigned."""
    empty = {}
    for tensor in first_names(model.module).values():
        value = stand_in(tensor.shape, runner.placed(tensor.new_zeros(())))
        empty[id(tensor)] = nn.Parameter(value, requires_grad=False) if isinstance(tensor, nn.Parameter) else value
    module: nn.Module = copy_of(model.module, empty).to(runner.device).eval()
    for buffer in module.buffers():
        buffer.data = buffer.to(runner.dtype) if buffer.is_floating_point() else buffer
    if hasattr(module, "set_experts_implementation"):  # the fused kernel would hide each expert's product
        module.set_experts_implementation("eager")  # type: ignore[operator]
    return module


def read_values(
    model: Model, names: Iterable[str], changes: Mapping[str, Tensor], runner: Runner, indices: Indices
) -> Values:
    """`indices` are those that made the changes narrower."""
    binding, tensors = model.copies[0].with_tensors(changes), first_names(model.module)
    for name in binding.pieces.keys() & indices.keys():
        tensors[name] = stand_in(shape_after(tensors[name].shape, indices[name]), tensors[name])
    # What was repaired has its mask in it already.
    binding = replace(
        binding, masks={name: mask for name, mask in binding.masks.items() if binding.keys[name] not in changes}
    )
    return {
        name: runner.placed(read_weight(model.module, binding, name, tensors[name]), copy=not binding.saved_keys(name))
        for name in names
    }


@dataclass(frozen=True, eq=False)
class ModelPair:
    """Their weights are loaded and released by name, so that a large model need hold only one block's."""

    model: Model
    runner: Runner
    plan: Plan
    dense: nn.Module
    pruned: nn.Module
    dense_tensors: Values
    pruned_tensors: Values
    # By name, the stand-ins that loaded tensors displaced. New ones would settle between the heap's large
    # blocks and keep those from merging, so that memory would grow with the model's depth.
    loaded: dict[str, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)

    def load(self, names: Iterable[str], finished: Mapping[str, Tensor]) -> None:
        """`finished` holds what was repaired already, by its keys in the checkpoint."""
        names = [name for name in names if name not in self.loaded]
        if not names:
            return
        dense = read_values(self.model, names, {}, self.runner, {})
        done = [name for name in names if self.is_stored(name, finished)]
        changed = {
            **self.plan.baseline(dense),
            **read_values(self.model, done, finished, self.runner, self.plan.indices),
        }
        pruned = {
            n: self.runner.placed(changed.get(n, v)) if n in self.plan.changeable or n in changed else v
            for n, v in dense.items()
        }
        self.loaded.update({name: (self.dense_tensors[name].data, self.pruned_tensors[name].data) for name in names})
        assign(self.dense, {self.dense_tensors[name]: value for name, value in dense.items()})
        assign(self.pruned, {self.pruned_tensors[name]: value for name, value in pruned.items()})

    def follow(self, event: Event) -> None:
        """Hold a block's weights just while one batch is in it."""
        if isinstance(event, Entry):
            self.load(self.model.on_disk.get(event.name, ()), {})
        elif isinstance(event, Exit):
            self.release(self.model.on_disk.get(event.name, ()))

    def is_stored(self, name: str, finished: Mapping[str, Tensor]) -> bool:
        return any(key in finished for key in self.model.copies[0].saved_keys(name))

    def round(self, name: str, *tensors: torch.Tensor | None) -> None:
        """To the type that the checkpoint has for `name`, so that later layers see what will be written."""
        binding = self.model.copies[0]
        for tensor in (tensor for tensor in tensors if tensor is not None):
            tensor.copy_(as_type(tensor, binding.state_dict.tensors[binding.saved_keys(name)[0]]))

    def store(self, names: Sequence[str], log: ResumeLog, entry: object) -> None:
        """Write these to the log, and go on with the values as the checkpoint's types round them."""
        log.add(as_stored(self.model, {name: self.pruned_tensors[name] for name in names}), entry)
        for name in names:
            self.pruned_tensors[name].copy_(
                read_values(self.model, [name], log.tensors, self.runner, self.plan.indices)[name]
            )

    def release(self, names: Iterable[str]) -> None:
        for name in self.loaded.keys() & names:
            self.dense_tensors[name].data, self.pruned_tensors[name].data = self.loaded.pop(name)


def make_pair(model: Model, runner: Runner, plan: Plan | None = None) -> ModelPair:
    """Without a plan, both are dense."""
    dense, pruned, plan = skeleton(model, runner), skeleton(model, runner), plan or Plan()
    # Removed blocks still run, to no effect, so that the two models reach every layer together.
    restructure(pruned, Structure(plan.structure.attributes, plan.structure.config))
    silenced(pruned, plan.structure.removed)
    return ModelPair(model, runner, plan, dense, pruned, first_names(dense), first_names(pruned))
