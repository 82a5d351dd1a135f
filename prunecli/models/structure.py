"""The changes to a module that its tensors' shapes do not show: head counts, config values, and missing blocks."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

_POSITIONS = ("layer_idx", "layer_id", "layer_number")  # by which transformers' layers find their cache


class Removal(NamedTuple):
    kind: Literal["block", "branch"]  # a block has the residual sum inside it, and a branch's output goes into one
    outputs: int  # the length of the tuple that it returns; 0 for a bare tensor


@dataclass(frozen=True)
class Structure:
    attributes: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # by module
    config: Mapping[str, Any] = field(default_factory=dict)  # of a Hugging Face model, by dotted key
    removed: Mapping[str, Removal] = field(default_factory=dict)
    deleted: frozenset[str] = frozenset()  # those of them whose list closes up. The others leave a `Removed`


class Removed(nn.Module):
    """In place of a block it returns its input, and in place of a branch zeros."""

    def __init__(self, removal: Removal) -> None:
        super().__init__()
        self.kind, self.outputs = removal

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = first_input(args, kwargs)
        result = x if self.kind == "block" or x is None else torch.zeros_like(x)
        return (result, *[None] * (self.outputs - 1)) if self.outputs else result

    def extra_repr(self) -> str:
        return self.kind


def first_input(args: Any, kwargs: Mapping[str, Any]) -> torch.Tensor | None:
    return next((value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)), None)


def is_inside(name: str, paths: Any) -> bool:
    """Whether a tensor or a module is one of these modules, or a part of one."""
    return f"{name}.".startswith(tuple(f"{path}." for path in paths))


def restructure(module: nn.Module, structure: Structure) -> None:
    for path, attributes in structure.attributes.items():
        vars(module.get_submodule(path)).update(attributes)
    for key, value in structure.config.items():
        *parents, name = key.split(".")
        setattr(reduce(getattr, parents, module.config), name, value)
    for path in structure.removed.keys() - structure.deleted:
        module.set_submodule(path, Removed(structure.removed[path]).train(module.training))
    for path in {path.rpartition(".")[0] for path in structure.deleted}:
        stack: Any = module.get_submodule(path)
        kept = [
            (int(name), block) for name, block in stack._modules.items() if f"{path}.{name}" not in structure.deleted
        ]
        stack._modules = {str(new): block for new, (_, block) in enumerate(kept)}
        for new, (old, block) in enumerate(kept):
            for layer in block.modules():
                vars(layer).update({name: new for name in _POSITIONS if vars(layer).get(name) == old})


@contextmanager
def restructured(module: nn.Module, structure: Structure) -> Iterator[None]:
    """The same for a while."""
    configs = [reduce(getattr, key.split(".")[:-1], module.config) for key in structure.config]
    tables = [*map(vars, configs), *(table for layer in module.modules() for table in (vars(layer), layer._modules))]
    saved = [(table, dict(table)) for table in tables] if structure != Structure() else []
    try:
        restructure(module, structure)
        yield
    finally:
        for table, contents in saved:
            table.clear()
            table.update(contents)


def silenced(module: nn.Module, removed: Mapping[str, Removal]) -> ExitStack:
    """These modules still run and hand on whatever else they return, but add nothing to the residual stream."""

    def silence(kind: str, layer: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        x: Any = first_input(args, kwargs)
        result = x.clone() if kind == "block" else torch.zeros_like(x)
        return (result, *output[1:]) if isinstance(output, tuple) else result

    hooks = ExitStack()
    for path, removal in removed.items():
        hook = partial(silence, removal.kind)
        hooks.enter_context(module.get_submodule(path).register_forward_hook(hook, prepend=True, with_kwargs=True))
    return hooks


def renumbered(name: str, deleted: Collection[str]) -> str:
    """What a tensor or a module is called once these blocks have left their lists."""
    for stack in {path.rpartition(".")[0] for path in deleted if is_inside(name, [path.rpartition(".")[0]])}:
        index, dot, rest = name[len(stack) + 1 :].partition(".")
        if index.isdigit():
            return f"{stack}.{sum(f'{stack}.{i}' not in deleted for i in range(int(index)))}{dot}{rest}"
    return name
