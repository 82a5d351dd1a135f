"""Changing the inert objects of a `torch.save` pickle in place, to give its tensors new contents."""

from collections.abc import Callable, Iterator, Mapping
from itertools import count
from typing import Any

from prunecli.checkpoint.media import Storage
from prunecli.checkpoint.pickles import Node, arguments_of, class_of, pairs_of
from prunecli.checkpoint.state_dicts import is_training_state, storage_ids, walk
from prunecli.checkpoint.table import Revision
from prunecli.checkpoint.tensor import Tensor
from prunecli.checkpoint.torch_pickle import StorageId, tensor_of


def saved_cfg(root: Any) -> tuple[int | str, ...]:
    """The widths in a `{cfg, state_dict}` checkpoint."""
    cfg = _get(root, "cfg")
    is_widths = type(cfg) in (list, tuple) and all(type(entry) in (int, str) for entry in cfg)
    return tuple(cfg) if is_widths and any(type(entry) is int for entry in cfg) else ()


def revise(
    root: Any, revision: Revision, find_storage: Callable[[StorageId], Storage]
) -> tuple[dict[str, Storage], bool]:
    """The storages that the pickle refers to afterwards, by key, and whether training state was dropped."""
    used_keys = storage_ids(root).keys()
    free_keys = (key for key in map(str, count()) if key not in used_keys)
    new_keys = {tensor.storage: next(free_keys) for tensor in revision.tensors.values()}
    # Read every tensor before changing any: a parameter's node wraps its data's.
    nodes = {node: tensor_of(node, find_storage) for node in walk(root) if type(node) is Node}
    replaced = {old.shape for old, new in revision.tensors.items() if old.shape != new.shape or revision.is_trained}

    def is_stale(value: Any) -> bool:
        """Vectors of one length occur in any network, so matrices decide where there are any."""
        found = (nodes.get(node) for node in walk(value) if type(node) is Node)
        shapes = {tensor.shape for tensor in found if isinstance(tensor, Tensor) and tensor.shape}
        return not replaced.isdisjoint({shape for shape in shapes if len(shape) > 1} or shapes)

    optimizers = [node for node in nodes if _get(node, "param_groups") is not None]
    inner = {id(part) for optimizer in optimizers for part in walk(optimizer) if part is not optimizer}
    dropped = [_drop_training_state(node, is_stale) for node in nodes if id(node) not in inner or node in optimizers]
    for node, tensor in nodes.items():
        if isinstance(tensor, Tensor) and tensor in revision.tensors:
            _point_at(node, revision.tensors[tensor], new_keys[revision.tensors[tensor].storage])
    for module, attributes in revision.attributes:
        _update(module.state, attributes)
    if revision.cfg and saved_cfg(root):
        _update(root, {"cfg": type(_get(root, "cfg"))(revision.cfg)})
    fresh = {key: storage for storage, key in new_keys.items()}
    return {key: fresh.get(key) or find_storage(saved) for key, saved in storage_ids(root).items()}, any(dropped)


def _get(mapping: Any, wanted: str) -> Any:
    return next((value for key, value in pairs_of(mapping) if type(key) is str and key == wanted), None)


def _update(mapping: Any, values: Mapping[str, Any]) -> None:
    for index in range(0, len(mapping.pairs) if type(mapping) is Node else 0, 2):
        if type(key := mapping.pairs[index]) is str and key in values:
            mapping.pairs[index + 1] = values[key]


def _drop_training_state(node: Node, is_stale: Callable[[Any], bool]) -> bool:
    """An optimizer keeps its settings and loses its moments, so that it still loads."""
    if _get(node, "param_groups") is not None:
        state = _get(node, "state")
        if dropping := type(state) is Node and is_stale(state):
            state.pairs.clear()
        return dropping
    kept = list(_fresh_pairs(node, is_stale))
    if dropping := len(kept) < len(node.pairs):
        node.pairs[:] = kept
    return dropping


def _fresh_pairs(node: Node, is_stale: Callable[[Any], bool]) -> Iterator[Any]:
    for key, value in zip(node.pairs[::2], node.pairs[1::2], strict=True):
        is_bookkeeping = type(key) is str and any(map(is_training_state, key.split(".")))
        has_optimizer = is_bookkeeping and any(_get(inner, "param_groups") is not None for inner in walk(value))
        if not is_bookkeeping or has_optimizer or not is_stale(value):
            yield from (key, value)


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
