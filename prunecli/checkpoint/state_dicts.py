"""Finding the state dicts in whatever `torch.save` was given."""

import pickle
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from prunecli.checkpoint.media import Storage
from prunecli.checkpoint.modules import MAX_ENTRIES, MAX_NAME_LENGTH, ObjectReader, flatten_module
from prunecli.checkpoint.pickles import Node, class_of, pairs_of
from prunecli.checkpoint.table import StateDict
from prunecli.checkpoint.tensor import Tensor
from prunecli.checkpoint.torch_pickle import StorageId, storage_id, tensor_of
from prunecli.errors import InputError

_MAX_STEPS = 1_500_000
_TRAINING_STATE = re.compile(
    r"(\w*_)?(optim(izer)?s?(_?\d+|_state\w*|_[dg])?|exp_avg(_sq)?|momentum(_buffers?)?|opt_state\w*)"
    r"|moments|grad(ient)?s|masks|fisher",
    re.IGNORECASE,
)
_MODEL_PLACES = re.compile(r"(\w*_)?(state_?dict|model|net(work)?|ema|weights|params|module)(_ema)?", re.IGNORECASE)


def is_training_state(name: str) -> bool:
    """Whether one part of a key names per-weight bookkeeping, which has the weights' shapes and names."""
    return _TRAINING_STATE.fullmatch(name) is not None


@dataclass
class Contents:
    state_dicts: list[StateDict] = field(default_factory=list)
    loose: list[Tensor] = field(default_factory=list)
    has_extras: bool = False


def find_contents(root: Any, find_storage: Callable[[StorageId], Storage]) -> Contents:
    """Visit each object once, nearest the root first, so that a state dict gets its shortest name."""
    contents = Contents()
    tensors: dict[int, Tensor | str | None] = {}
    steps = 0

    def spend(count: int) -> None:
        nonlocal steps
        steps += count
        if steps > _MAX_STEPS:
            raise InputError(f"it holds more than {_MAX_STEPS:,} objects. Save the state dict alone")

    def as_tensor(value: Any) -> Tensor | str | None:
        if type(value) is not Node:
            return None
        if id(value) not in tensors:
            tensors[id(value)] = tensor_of(value, find_storage)
        return tensors[id(value)]

    def fields(value: Any) -> dict[str, Any]:
        pairs = _fields(value)
        spend(len(pairs))
        return {key: item for key, item in pairs if type(key) is str}

    reader = ObjectReader(fields, _classes, as_tensor, _members)
    unnamed: list[tuple[str, list[Tensor]]] = []
    seen: set[int] = set()
    entry_count = 0
    # The place is None inside whatever cannot hold a model: an optimizer, or a state dict already found.
    pending: deque[tuple[Any, str | None]] = deque([(root, "")])
    hidden: deque[tuple[Any, str | None]] = deque()
    while pending or hidden:
        value, place = (pending or hidden).popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(tensor := as_tensor(value), Tensor):
            contents.loose.append(tensor)
            continue
        if place is not None and (state_dict := _state_dict(value, place, reader)):
            contents.state_dicts.append(state_dict)
            entry_count += len(state_dict.tensors) + len(state_dict.modules)
            if entry_count > MAX_ENTRIES:
                raise InputError(f"it holds more than {MAX_ENTRIES:,} tensors. Save fewer in one file")
            place = None if state_dict.modules else place
        elif place and place.endswith("shadow_params") and type(value) is list:
            unnamed.append((place, [item for item in map(as_tensor, value) if isinstance(item, Tensor)]))
        for child in _children(value, None if tensor is not None else place):
            spend(1)
            (hidden if child[1] is None else pending).append(child)
    contents.has_extras = [state_dict.place for state_dict in contents.state_dicts] != [""]
    contents.state_dicts += [copy for place, shadow in unnamed if (copy := _named(place, shadow, contents))]
    named = {tensor for state_dict in contents.state_dicts for tensor in state_dict.tensors.values()}
    contents.loose = [tensor for tensor in contents.loose if tensor not in named]
    return contents


def walk(root: Any) -> Iterator[Any]:
    """Every object that may hold a tensor, once."""
    seen: set[int] = set()
    pending = [root]
    while pending:
        value = pending.pop()
        if id(value) not in seen:
            seen.add(id(value))
            yield value
            pending.extend(reversed([child for child, _ in _children(value, None)]))


def storage_ids(root: Any) -> dict[str, StorageId]:
    """Every storage that a pickle refers to, by key."""
    return {reference.key: reference for reference in map(storage_id, walk(root)) if reference}


def _fields(value: Any) -> list[tuple[Any, Any]]:
    if type(value) is not Node:
        return []
    is_module = any(key == "_modules" for key, _ in pairs_of(value.state)[:40] if type(key) is str)
    return pairs_of(value.state) if is_module else pairs_of(value) or pairs_of(value.state)


def _classes(value: Any) -> tuple[str, ...]:
    maker = class_of(value)
    return (maker.name,) if maker else ()


def _members(value: Any) -> list[Any]:
    if type(value) is not Node:
        return []
    # Before protocol 4, a set is a call with a list.
    arguments = value.operands[1] if len(value.operands) == 2 else ()
    members = arguments[0] if type(arguments) is tuple and len(arguments) == 1 else value.items
    return [member for member in members[:1000] if type(member) is str] if type(members) is list else []


def _state_dict(value: Any, place: str, reader: ObjectReader) -> StateDict | None:
    maker = class_of(value)
    if maker and (maker.module.startswith("__torch__") or "_modules" in reader.fields(value)):
        module = flatten_module(value, place, reader)
        return module if module.tensors else None
    if not pairs_of(value):
        return None
    items = {key: (item, reader.tensor(item)) for key, item in reader.fields(value).items()}
    tensors = {key: tensor for key, (_, tensor) in items.items() if isinstance(tensor, Tensor)}
    others = {key: tensor or "not a tensor" for key, (_, tensor) in items.items() if key not in tensors}
    has_model_keys = any("." in key or "weight" in key for key in tensors)
    is_in_model_place = not others and (not place or _MODEL_PLACES.fullmatch(place.rpartition(".")[2]))
    if not tensors or not (has_model_keys or is_in_model_place):
        return None
    return StateDict(place, tensors, {key: str(kind) for key, kind in others.items()})


def _children(value: Any, place: str | None) -> Iterator[tuple[Any, str | None]]:
    named: Iterable[tuple[Any, Any]] = ()
    if type(value) in (list, tuple):
        named = enumerate(value)
    elif type(value) is Node and value.opcode != pickle.BINPERSID:
        keys = value.pairs[::2]
        if any(type(key) is str and key == "param_groups" for key in keys):
            place = None
        yield from ((part, place) for part in (value.state, *value.operands[1:2]) if _may_hold_tensors(part))
        yield from ((key, None) for key in keys if _may_hold_tensors(key))
        named = chain(pairs_of(value), enumerate(value.items))
    yield from ((item, _extend(place, key)) for key, item in named if _may_hold_tensors(item))


def _may_hold_tensors(value: Any) -> bool:
    if type(value) in (list, tuple):
        return len(value) > 8 or any(type(item) in (Node, list, tuple) for item in value)
    return type(value) is Node


def _extend(place: str | None, key: Any) -> str | None:
    if place is None or (type(key) is str and is_training_state(key[:MAX_NAME_LENGTH])):
        return None
    if len(place) > MAX_NAME_LENGTH:
        raise InputError(f"it is nested too deeply (a name is limited to {MAX_NAME_LENGTH} characters)")
    name = str(key) if type(key) in (str, int) else "?"
    return f"{place}.{name}" if place else name


def _named(place: str, shadow: list[Tensor], contents: Contents) -> StateDict | None:
    """Some EMA helpers keep a bare list in the order of `parameters()`; find whose names it borrows."""
    for model in contents.state_dicts[:16]:
        untied: dict[Tensor, str] = {}
        for name, tensor in model.tensors.items():
            untied.setdefault(tensor, name)
        keys = iter(untied.items())
        aliases = {}
        for index, tensor in enumerate(shadow):
            key = next((key for candidate, key in keys if candidate.shape == tensor.shape), None)
            if key is None:
                break
            aliases[str(index)] = key
        else:
            tensors = {str(index): tensor for index, tensor in enumerate(shadow)}
            return replace(model, place=place, tensors=tensors, others={}, aliases=aliases) if shadow else None
    return None
