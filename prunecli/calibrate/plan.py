"""What a calibration is asked to do, by the names that the module has for its tensors."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean

import torch
from torch import nn

from prunecli.checkpoint.writer import memory_writer
from prunecli.graph.reindex import Indices, reindex
from prunecli.models.binding import first_names
from prunecli.models.model import Model, read_weight
from prunecli.models.structure import Structure
from prunecli.pattern import Pattern, Unstructured
from prunecli.sparsity import sweep
from prunecli.sparsity.kinds import Kind
from prunecli.sparsity.layer import Layer

Values = Mapping[str, torch.Tensor]
OutputIndices = Mapping[str, Sequence[Mapping[int, torch.Tensor]]]  # by module, for each tensor that it returns


@dataclass(frozen=True)
class Goal:
    kind: Kind | None  # None for a tensor that is saved in pieces, as a stack of experts is
    pattern: Pattern | None  # None for a layer that is only refitted


@dataclass(frozen=True)
class Plan:
    goals: Mapping[str, Goal] = field(default_factory=dict)  # by weight
    biases: frozenset[str] = frozenset()  # that may change
    statistics: frozenset[str] = frozenset()  # BatchNorms' running means and variances that may
    companions: frozenset[str] = frozenset()  # the masks and weight-norm gains that pruning changes with a weight
    mask: Callable[[Collection[str]], Values] = (
        lambda names: {}
    )  # those of these tensors that masking without data changes
    importance: str = "reconstruction"
    seed: int = 0
    indices: Indices = field(default_factory=dict)  # of the channels that stay
    output_indices: OutputIndices = field(default_factory=dict)
    structure: Structure = field(default_factory=Structure)
    given: Values = field(default_factory=dict)  # what another calibration has settled
    origin: object = None  # whatever else made the dense weights what they are

    @property
    def is_slimming(self) -> bool:
        return bool(self.indices or self.structure.removed)

    @property
    def trainable(self) -> frozenset[str]:
        return self.biases.union(self.goals)

    @cached_property
    def changeable(self) -> frozenset[str]:
        return self.trainable | self.statistics | self.companions

    def baseline(self, dense: Values) -> Values:
        """What pruning without data makes of these tensors. The pruned model starts from that."""
        cut = {name: reindex(dense[name], own) for name, own in self.indices.items() if name in dense}
        return {**self.mask(dense), **cut, **{name: value for name, value in self.given.items() if name in dense}}


def make_plan(model: Model, layers: Sequence[Layer], refits_only: bool, mask_seed: int | None = None) -> Plan:
    """`layers` are the checkpoint's. With `refits_only`, their patterns only say that they qualify."""
    binding, tensors = model.copies[0], first_names(model.module)
    saved = {layer.weight.key: layer for layer in layers if layer.weight.state_dict.place == binding.state_dict.place}
    goals, fixed = {}, set()
    for name, tensor in tensors.items():
        own = [saved[key] for key in binding.saved_keys(name) if key in saved]
        if not own or any(layer.overlaps or layer.is_excluded for layer in own):
            fixed.add(name)
        elif pattern := _common_pattern(own):
            goals[name] = Goal(own[0].kind if name in binding.keys else None, None if refits_only else pattern)
        elif tensor.ndim > 1 and not refits_only:
            fixed.add(name)
    masked = {name: [saved[key] for key in binding.saved_keys(name)] for name, goal in goals.items() if goal.pattern}
    following = {
        key for name in goals for own in binding.saved_keys(name) for key in saved[own].weight.companions.values()
    }
    companions = frozenset(name for name in tensors if binding.keys.get(name) in following)

    def mask(names: Collection[str]) -> Values:
        own = [layer for name in names for layer in masked.get(name, ())]
        keys = [key for layer in own for key in (layer.weight.key, *layer.weight.companions.values())]
        prefix = binding.state_dict.prefix
        writer = memory_writer({prefix + key: binding.state_dict.tensors[key] for key in keys})
        sweep.prune(own, writer, {}, mask_seed, quiet=True)
        pruned = binding.with_tensors({key: writer.targets[prefix + key] for key in keys})
        changed = (name for name in names if name in masked or (masked and name in companions))
        return {name: read_weight(model.module, pruned, name, tensors[name]) for name in changed}

    return Plan(goals, *_vectors(tensors, goals, fixed), companions, mask)


def _common_pattern(pieces: Sequence[Layer]) -> Pattern | None:
    densities = [piece.pattern.density for piece in pieces if isinstance(piece.pattern, Unstructured)]
    if len(densities) == len(pieces):
        return Unstructured(fmean(densities))
    return pieces[0].pattern if len({piece.pattern for piece in pieces}) == 1 else None


def _vectors(
    tensors: Mapping[str, torch.Tensor], goals: Collection[str], fixed: Collection[str]
) -> tuple[frozenset[str], frozenset[str]]:
    """A layer that is skipped keeps its bias too."""
    skipped = {name.rpartition(".")[0] for name in fixed if tensors[name].ndim > 1} - {
        n.rpartition(".")[0] for n in goals
    }
    free = [n for n, t in tensors.items() if t.ndim == 1 and n not in fixed and n.rpartition(".")[0] not in skipped]
    biases = (name for name in free if name.endswith("bias") and isinstance(tensors[name], nn.Parameter))
    return frozenset(biases), frozenset(name for name in free if name.endswith(("running_mean", "running_var")))
