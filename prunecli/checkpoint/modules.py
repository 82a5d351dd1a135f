"""Flattening a module tree into a state dict, alike for live modules and for pickled ones."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from prunecli.checkpoint.table import ModuleInfo, StateDict
from prunecli.checkpoint.tensor import Tensor
from prunecli.errors import InputError

MAX_NAME_LENGTH = 1000
MAX_ENTRIES = 200_000


@dataclass(frozen=True)
class ObjectReader:
    """How to look into one kind of object graph."""

    fields: Callable[[Any], Mapping[str, Any]]  # an object's attributes, or a dict's items
    classes: Callable[[Any], tuple[str, ...]]
    tensor: Callable[[Any], Tensor | str | None]  # text says why a tensor has no plain elements
    members: Callable[[Any], list[Any]]  # of a set


def module_info(module: Any, fields: Mapping[str, Any], classes: tuple[str, ...]) -> ModuleInfo:
    attributes = {name: value if type(value) in (int, bool) else None for name, value in fields.items()}
    return ModuleInfo(classes, attributes, module)


def flatten_module(root: Any, place: str, reader: ObjectReader) -> StateDict:
    found: dict[str, Tensor | str | None] = {}
    modules: dict[str, ModuleInfo] = {}
    cached: set[str] = set()
    pending: list[tuple[str, Any, tuple[int, ...]]] = [("", root, ())]
    while pending:
        path, module, ancestors = pending.pop()
        fields = reader.fields(module)
        prefix = f"{path}." if path else ""
        if len(path) > MAX_NAME_LENGTH or len(found) + len(modules) + len(pending) > MAX_ENTRIES:
            raise InputError(f"its modules exceed {MAX_ENTRIES:,} entries or {MAX_NAME_LENGTH} characters a name")
        modules[path] = module_info(module, fields, reader.classes(module))
        if "_modules" in fields:
            own = {**reader.fields(fields.get("_parameters")), **reader.fields(fields.get("_buffers"))}
            for name in reader.members(fields.get("_non_persistent_buffers_set")):
                own.pop(name, None)
            # Pruning hooks, weight norm and spectral norm leave the last computed weight as an attribute.
            computed = [name for name in fields if f"{name}_orig" in own or f"{name}_v" in own]
            cached.update(prefix + name for name in computed)
            own |= {name: fields[name] for name in computed}
            children = reader.fields(fields["_modules"])
        else:  # TorchScript keeps tensors and submodules as plain attributes
            own = dict(fields)
            children = {name: value for name, value in fields.items() if reader.classes(value)}
        found.update((prefix + name, reader.tensor(value)) for name, value in own.items())
        lineage = (*ancestors, id(module))
        pending.extend(
            (prefix + name, child, lineage)
            for name, child in reversed(list(children.items()))
            if reader.classes(child) and id(child) not in lineage and reader.tensor(child) is None
        )
    tensors = {key: value for key, value in found.items() if isinstance(value, Tensor)}
    others = {key: value for key, value in found.items() if isinstance(value, str)}
    return StateDict(place, tensors, others, modules, frozenset(cached))
