"""Finding the state dicts in whatever `torch.save` was given."""

import re
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from prunecli.checkpoint import extra_state
from prunecli.checkpoint.formats.pickles import KEY, PART, Node, children, class_of, pairs_of, value_of, walk
from prunecli.checkpoint.formats.torch_pickle import StorageId, storage_id, tensor_of
from prunecli.checkpoint.modules import MAX_ENTRIES, MAX_NAME_LENGTH, ObjectReader, flatten_module
from prunecli.checkpoint.storage import Storage
from prunecli.checkpoint.table import OptimizerState, StateDict
from prunecli.checkpoint.tensor import Tensor
from prunecli.checkpoint.training_state import may_be_bookkeeping, mirrored, names_optimizer
from prunecli.errors import InputError

_MAX_STEPS = 1_500_000
_MODEL_PLACES = re.compile(r"(\w*_)?(state_?dict|model|net(work)?|ema|weights|params|module)(_ema)?", re.IGNORECASE)


@dataclass
class Contents:
    state_dicts: list[StateDict] = field(default_factory=list)
    loose: dict[Tensor, str | None] = field(default_factory=dict)
    optimizers: list[OptimizerState] = field(default_factory=list)
    entries: list[str] = field(default_factory=list)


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
    suspects: list[tuple[str, Any]] = []  # containers that are named like optimizers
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
            contents.loose.setdefault(tensor, place)
            continue
        if place and names_optimizer(place.rpartition(".")[2]):
            suspects.append((place, value))
        if place is not None and value_of(value, "param_groups") is not None:
            contents.optimizers.append(_optimizer(place, value, as_tensor))
            place = None
        elif place is not None and (state_dict := _state_dict(value, place, reader)):
            contents.state_dicts.append(state_dict)
            entry_count += len(state_dict.tensors) + len(state_dict.modules)
            if entry_count > MAX_ENTRIES:
                raise InputError(f"it holds more than {MAX_ENTRIES:,} tensors. Save fewer in one file")
            place = None if state_dict.modules else place
        elif place and place.endswith("shadow_params") and type(value) is list:
            unnamed.append((place, [item for item in map(as_tensor, value) if isinstance(item, Tensor)]))
        for key, child in children(value):
            spend(1)
            inner = _extend(None if tensor is not None else place, key)
            (hidden if inner is None else pending).append((child, inner))

    _set_bookkeeping_aside(contents, suspects, as_tensor)
    contents.entries = list(_entries(root, "", [state_dict.place for state_dict in contents.state_dicts]))
    contents.state_dicts += [copy for place, shadow in unnamed if (copy := _named(place, shadow, contents))]
    named = {tensor for state_dict in contents.state_dicts for tensor in state_dict.tensors.values()}
    contents.loose = {tensor: place for tensor, place in contents.loose.items() if tensor not in named}
    return contents


def _optimizer(place: str, value: Node, as_tensor: Callable[[Any], Tensor | str | None]) -> OptimizerState:
    state = value_of(value, "state")
    moments = ([as_tensor(moment) for _, moment in pairs_of(own)] for _, own in pairs_of(state))
    largest = (max((t for t in own if isinstance(t, Tensor)), key=lambda t: t.numel, default=None) for own in moments)
    return OptimizerState(place, Counter(tensor.shape for tensor in largest if tensor and tensor.shape), state)


def _set_bookkeeping_aside(
    contents: Contents, suspects: list[tuple[str, Any]], as_tensor: Callable[[Any], Tensor | str | None]
) -> None:
    """Dicts of gradients or masks look like state dicts, and a hand-written optimizer has no `param_groups`."""
    networks = [state_dict for state_dict in contents.state_dicts if not may_be_bookkeeping(state_dict.place)]
    shadows: dict[StateDict, dict[str, list[Tensor]]] = {}
    for candidate in [state_dict for state_dict in contents.state_dicts if may_be_bookkeeping(state_dict.place)]:
        if not candidate.modules and (found := mirrored(candidate, networks[:16])):
            contents.state_dicts.remove(candidate)
            contents.loose.update(dict.fromkeys(candidate.tensors.values()))
            for key, own in found[1].items() if not any(map(names_optimizer, candidate.place.split("."))) else ():
                shadows.setdefault(found[0], {}).setdefault(own, []).append(candidate.tensors[key])
    contents.state_dicts = [replace(d, shadows=shadows[d]) if d in shadows else d for d in contents.state_dicts]
    for place, node in suspects[:64]:
        known = [found.place for found in contents.state_dicts] + [found.place for found in contents.optimizers]
        if not any(_holds(place, other) for other in known) and not any(
            _holds(found.place, place) for found in contents.optimizers
        ):
            tensors = [tensor for tensor in map(as_tensor, walk(node)) if isinstance(tensor, Tensor)]
            contents.loose.update(dict.fromkeys(tensors))
            contents.optimizers += [OptimizerState(place, Counter({t.shape for t in tensors}), node)] * bool(tensors)


def _holds(outer: str, inner: str) -> bool:
    return not outer or f"{inner}.".startswith(f"{outer}.")


def _entries(value: Any, place: str, state_dicts: list[str]) -> Iterator[str]:
    """The outermost places that lead to no state dict."""
    if not any(_holds(place, other) for other in state_dicts[:64]):
        yield place
    elif place not in state_dicts and place.count(".") < 8:
        for key, item in (list(enumerate(value)) if type(value) in (list, tuple) else _fields(value))[:1000]:
            yield from _entries(item, _extend(place, key) or "?", state_dicts)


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
    extra = {
        key: extra_state.from_node(item, reader.tensor, (value, key))
        for key, (item, _) in items.items()
        if key not in tensors and extra_state.is_extra(key)
    }
    others = {key: kind or "not a tensor" for key, (_, kind) in items.items() if not (key in tensors or key in extra)}
    has_model_keys = any("." in key or "weight" in key for key in tensors)
    is_in_model_place = not others and (not place or _MODEL_PLACES.fullmatch(place.rpartition(".")[2]))
    if not tensors or not (has_model_keys or is_in_model_place):
        return None
    return StateDict(place, tensors, {key: str(kind) for key, kind in others.items()}, extra=extra)


def _extend(place: str | None, key: Any) -> str | None:
    if place is None or key is KEY or (type(key) is str and extra_state.is_extra(key)):
        return None
    if key is PART:
        return place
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
            return (
                replace(model, place=place, tensors=tensors, others={}, aliases=aliases, extra={}, shadows={})
                if shadow
                else None
            )
    return None
