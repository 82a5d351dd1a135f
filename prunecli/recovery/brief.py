"""What a calibration is asked to do, by the names that the module has for its tensors."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import nn

from prunecli.channels.reindex import Indices, reindex
from prunecli.checkpoint.draft import memory_draft
from prunecli.checkpoint.live import from_torch, to_torch
from prunecli.checkpoint.table import StateDict
from prunecli.models.binding import first_names
from prunecli.models.model import Model
from prunecli.pattern import Pattern, Unstructured
from prunecli.sparsity import sweep
from prunecli.sparsity.kinds import Kind, classify
from prunecli.sparsity.layer import Layer
from prunecli.sparsity.weights import find_weights

OutputIndices = Mapping[str, Sequence[Mapping[int, torch.Tensor]]]  # by module, for each tensor that it returns


@dataclass(frozen=True)
class Goal:
    kind: Kind
    pattern: Pattern | None  # None for a layer that is only refitted


@dataclass(frozen=True)
class Brief:
    goals: Mapping[str, Goal]
    biases: frozenset[str]  # that may change
    statistics: frozenset[str]  # BatchNorms' running means and variances that may
    companions: frozenset[str]  # the masks and weight-norm gains that pruning changes with a weight
    importance: str = "reconstruction"
    seed: int = 0
    indices: Indices = field(default_factory=dict)  # of the channels that stay
    output_indices: OutputIndices = field(default_factory=dict)
    given: Mapping[str, torch.Tensor] = field(default_factory=dict)  # what another calibration has settled

    @property
    def trainable(self) -> frozenset[str]:
        return self.biases.union(self.goals)

    @cached_property
    def changeable(self) -> frozenset[str]:
        return self.trainable | self.statistics | self.companions

    def first_cut(self, dense: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """What pruning does without data. It stands wherever the data cannot improve on it."""
        tensors = {name: from_torch(value) for name, value in dense.items()}
        layers = [
            Layer(weight, goal.kind, goal.pattern, None)
            for weight in find_weights(StateDict("", tensors))
            if (goal := self.goals.get(weight.key)) and goal.pattern
        ]
        keys = [key for layer in layers for key in (layer.weight.key, *layer.weight.companions.values())]
        draft = memory_draft({key: tensors[key] for key in keys})
        sweep.prune(layers, draft, {}, self.seed if self.importance == "random" else None, quiet=True)
        masked = {name: to_torch(tensor) for name, tensor in draft.targets.items()}
        cut = {name: reindex(dense[name], own) for name, own in self.indices.items() if name in dense}
        return masked | cut | {name: value for name, value in self.given.items() if name in dense}


def brief_for(model: Model, layers: Sequence[Layer], densities: Mapping[str, float], refits_all: bool) -> Brief:
    """`densities` are those that one threshold over all layers gave each, by its name in the checkpoint."""
    binding, tensors = model.copies[0], first_names(model.module)
    saved = {layer.weight.key: layer for layer in layers if layer.weight.state_dict.place == binding.state_dict.place}
    goals, fixed = {}, set()
    for name, tensor in tensors.items():
        own = [saved[key] for key in binding.saved_keys(name) if key in saved]
        if not own or any(layer.overlaps or layer.is_excluded for layer in own):
            fixed.add(name)
        elif all(layer.pattern for layer in own) and len({o.pattern for o in own}) == 1:
            pattern, kind = own[0].pattern, own[0].kind if name in binding.keys else _stacked_kind(name, tensors)
            if isinstance(pattern, Unstructured) and pattern.pooled:
                pattern = Unstructured(sum(densities[layer.weight.name] for layer in own) / len(own))
            goals[name] = Goal(kind, None if refits_all else pattern)
        elif tensor.ndim > 1 and not refits_all:
            fixed.add(name)
    following = {
        key for name in goals for own in binding.saved_keys(name) for key in saved[own].weight.companions.values()
    }
    companions = frozenset(name for name in tensors if binding.keys.get(name) in following)
    return Brief(goals, *_vectors(tensors, goals, fixed), companions)


def _stacked_kind(name: str, tensors: Mapping[str, torch.Tensor]) -> Kind:
    """Of a tensor that is stored in several pieces, as a stack of experts is."""
    parent = name.rpartition(".")[0]
    shapes = {key: tensor.shape for key, tensor in tensors.items() if key.startswith(parent)}
    empty = from_torch(torch.zeros(1))
    state_dict = StateDict(
        "", {key: empty._replace(shape=tuple(s), strides=(0,) * len(s)) for key, s in shapes.items()}
    )
    weights = list(find_weights(state_dict))
    return next(kind for weight, kind in zip(weights, classify(state_dict, weights), strict=True) if weight.key == name)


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
