"""Changing the inert objects of a `torch.save` pickle in place, to give its tensors new contents."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import count
from typing import Any

from prunecli.checkpoint import extra_state
from prunecli.checkpoint.formats.pickles import Node, arguments_of, class_of, pairs_of, value_of, walk
from prunecli.checkpoint.formats.torch_pickle import StorageId, tensor_node, tensor_of
from prunecli.checkpoint.state_dicts import storage_ids
from prunecli.checkpoint.storage import Storage
from prunecli.checkpoint.table import Revision
from prunecli.checkpoint.tensor import Tensor


def saved_cfg(root: Any) -> tuple[int | str, ...]:
    """The widths in a `{cfg, state_dict}` checkpoint."""
    cfg = value_of(root, "cfg")
    is_widths = type(cfg) in (list, tuple) and all(type(entry) in (int, str) for entry in cfg)
    return tuple(cfg) if is_widths and any(type(entry) is int for entry in cfg) else ()


def saved_classes(root: Any) -> tuple[str, ...]:
    """As torchvision's `ImageFolder` has them."""
    labels = {label: name for name, label in pairs_of(value_of(root, "class_to_idx")) if type(label) is int}
    names: Any = [labels.get(label) for label in range(len(labels))] or value_of(root, "classes")
    return tuple(names) if type(names) in (list, tuple) and all(type(name) is str for name in names) else ()


def saved_arguments(root: Any) -> dict[str, Any]:
    """Lightning's `hyper_parameters`, as far as they are plain data."""
    budget = iter(range(100_000))  # a pickle may hold one list many times over

    def plain(value: Any, depth: int) -> Any:
        if depth > 8 or next(budget, None) is None:
            raise ValueError
        if type(value) in (list, tuple):
            return type(value)(plain(item, depth + 1) for item in value)
        if type(value) is Node and value.pairs:
            return {plain(key, 8): plain(item, depth + 1) for key, item in pairs_of(value)}
        if value is not None and type(value) not in (bool, int, float, str):
            raise ValueError
        return value

    arguments = {}
    for name, value in pairs_of(value_of(root, "hyper_parameters")):
        with suppress(ValueError, TypeError):
            arguments[str(plain(name, 8))] = plain(value, 0)
    return {name: value for name, value in arguments.items() if not name.startswith("_")}


def revise(
    root: Any, revision: Revision, find_storage: Callable[[StorageId], Storage], is_legacy: bool = False
) -> dict[str, Storage]:
    """The storages that the pickle refers to afterwards, by key."""
    used_keys = storage_ids(root).keys()
    free_keys = (key for key in map(str, count()) if key not in used_keys)
    added = [*revision.tensors.values(), *(tensor for extra in revision.extra.values() for tensor in extra.tensors)]
    new_keys = {tensor.storage: next(free_keys) for tensor in added}
    # Read every tensor before changing any: a parameter's node wraps its data's.
    objects = {id(value): value for value in walk(root)}
    nodes = {node: tensor_of(node, find_storage) for node in objects.values() if type(node) is Node}

    for optimizer in (optimizer for optimizer in revision.emptied if id(optimizer.node) in objects):
        _empty(optimizer.node)  # it keeps its settings, so that it still loads
    for node, tensor in nodes.items():
        if isinstance(tensor, Tensor) and tensor in revision.tensors:
            _point_at(node, revision.tensors[tensor], new_keys[revision.tensors[tensor].storage])
        elif revision.dropped:
            kept = (p for p in pairs_of(node) if type(p[1]) is not Node or nodes.get(p[1]) not in revision.dropped)
            node.pairs[:] = [part for pair in kept for part in pair] if node.pairs else []
    for old, new in revision.extra.items():
        if old.entry and id(old.entry[0]) in objects:
            value = extra_state.to_node(new, lambda t: tensor_node(t, new_keys[t.storage], is_legacy))
            _update(old.entry[0], {old.entry[1]: value})
    for module, attributes in revision.attributes:
        _update(module.state, attributes)
    if revision.cfg and saved_cfg(root):
        _update(root, {"cfg": type(value_of(root, "cfg"))(revision.cfg)})

    fresh = {key: storage for storage, key in new_keys.items()}
    return {key: fresh.get(key) or find_storage(saved) for key, saved in storage_ids(root).items()}


def _empty(container: Any) -> None:
    for part in (container.pairs, container.items) if type(container) is Node else (container,):
        if type(part) is list:
            part.clear()
        else:  # a tuple
            for item in part:
                _empty(item) if type(item) in (Node, list) else None


def _update(mapping: Any, values: Mapping[str, Any]) -> None:
    for index in range(0, len(mapping.pairs) if type(mapping) is Node else 0, 2):
        if type(key := mapping.pairs[index]) is str and key in values:
            mapping.pairs[index + 1] = values[key]


def _point_at(node: Node, tensor: Tensor, key: str) -> None:
    """Swap the storage and geometry only; the device, `requires_grad` and any subclass stay."""
    maker, arguments = class_of(node), arguments_of(node)
    assert maker is not None
    is_subclass = maker.name.startswith("_rebuild_from_type")
    view = arguments[2] if is_subclass else arguments
    if len(view) < 4 or type(view[1]) is not int:
        return  # a wrapper, whose data has a node of its own
    tag, kind, _, device, _, *rest = view[0].operands[0]
    length = tensor.storage.size // (1 if kind.name == "UntypedStorage" else tensor.dtype.size)
    storage = Node(view[0].opcode, ((tag, kind, key, device, length, *[None] * len(rest)),))
    view = (storage, tensor.offset, tensor.shape, tensor.strides, *view[4:])
    node.operands = (maker, (*arguments[:2], view, *arguments[3:]) if is_subclass else view)
