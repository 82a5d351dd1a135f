"""How torch spells tensors and storages in a pickle."""

import pickle
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from prunecli.checkpoint import dtypes
from prunecli.checkpoint.formats.pickles import Global, Node, arguments_of, class_of
from prunecli.checkpoint.storage import Storage
from prunecli.checkpoint.tensor import Tensor
from prunecli.errors import DamagedError

_MAX_DIMENSIONS = 32
_VIEWS = frozenset({"_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_qtensor"})
_WRAPPERS = frozenset({"_rebuild_parameter", "_rebuild_parameter_with_state", "Parameter"})


class StorageId(NamedTuple):
    key: str
    dtype: dtypes.DType
    size: int  # bytes
    first: int  # the element where this view of it starts; not zero only in files from before torch 0.4


def storage_id(value: Any) -> StorageId | None:
    if type(value) is not Node or value.opcode != pickle.BINPERSID:
        return None
    match value.operands:
        case (("storage", Global(name=kind), str(key), _, int(count), *rest),) if count >= 0:
            if kind not in dtypes.BY_TORCH_STORAGE:
                raise DamagedError(f"it has an unknown storage type, {kind[:40]}")
            dtype = dtypes.BY_TORCH_STORAGE[kind]
            match rest:
                case [(_, int(first), _)] if first >= 0:
                    return StorageId(key, dtype, count * dtype.size, first)
            return StorageId(key, dtype, count * dtype.size, 0)
        case (("module", *_),):
            return None
    raise DamagedError("its pickle has a malformed storage reference")


def tensor_call(value: Any) -> tuple[str, tuple[Any, ...]] | None:
    """The name and arguments of the torch function that builds a tensor, seen through its wrappers."""
    for _ in range(4):
        maker = class_of(value)
        if maker is None or not maker.module.startswith("torch"):
            return None
        name, arguments = maker.name, arguments_of(value)
        match arguments:
            case (Global(name=inner), _, tuple(inner_arguments), _) if name.startswith("_rebuild_from_type"):
                name, arguments = inner, inner_arguments
        if name not in _WRAPPERS or not arguments:
            return (name, arguments) if name.startswith("_rebuild_") else None
        value = arguments[0]
    return None


def tensor_of(value: Any, find_storage: Callable[[StorageId], Storage]) -> Tensor | str | None:
    """The tensor that a node builds, or why it has no plain elements, or None if it is no tensor."""
    call = tensor_call(value)
    if call is None:
        return None
    name, arguments = call
    if name not in _VIEWS:
        return "a " + name.removeprefix("_rebuild_").replace("_", " ")
    reference = storage_id(arguments[0]) if len(arguments) >= 4 else None
    if reference is None:
        raise DamagedError("a tensor has no storage")
    dtype = reference.dtype
    if name == "_rebuild_tensor_v3":
        named = arguments[6] if len(arguments) > 6 else None
        if type(named) is not Global or named.name not in dtypes.BY_NAME:
            return "a tensor of an unknown element type"
        dtype = dtypes.BY_NAME[named.name]
    if dtype.name in ("quint4x2", "quint2x4"):
        return "a bit-packed quantized tensor"
    _, offset, shape, strides = arguments[:4]
    if not (_counts((offset,)) and _counts(shape) and _counts(strides) and len(shape) == len(strides)):
        raise DamagedError("a tensor has a malformed shape")
    tensor = Tensor(find_storage(reference), dtype, tuple(shape), tuple(strides), offset + reference.first)
    if 0 in shape:
        return tensor._replace(offset=0)
    if tensor.byte_range[1] > tensor.storage.size:
        raise DamagedError("a tensor reaches past the end of its storage")
    return tensor


def _counts(values: Any) -> bool:
    return (
        type(values) in (tuple, list)
        and len(values) <= _MAX_DIMENSIONS
        and all(type(value) is int and 0 <= value < 1 << 56 for value in values)
    )


def call(module: str, name: str, *arguments: Any) -> Node:
    return Node(pickle.REDUCE, (Global(module, name), arguments))


def tensor_node(tensor: Tensor, key: str, is_legacy: bool = False) -> Node:
    """The node that builds `tensor` from the storage saved under `key`."""
    dtype, size = tensor.dtype, tensor.storage.size
    view = (tensor.offset, tensor.shape, tensor.strides, False, call("collections", "OrderedDict"))
    ending = (None,) * is_legacy  # that format has a field for views of a storage
    if dtype.torch_storage:
        saved_id = ("storage", Global("torch", dtype.torch_storage), key, "cpu", size // dtype.size, *ending)
        return call("torch._utils", "_rebuild_tensor_v2", Node(pickle.BINPERSID, (saved_id,)), *view)
    saved_id = ("storage", Global("torch.storage", "UntypedStorage"), key, "cpu", size, *ending)
    storage = Node(pickle.BINPERSID, (saved_id,))
    return call("torch._utils", "_rebuild_tensor_v3", storage, *view, Global("torch", dtype.name))


def state_dict_node(tensors: Mapping[str, Any]) -> Node:
    node = call("collections", "OrderedDict")
    node.pairs = [part for pair in tensors.items() for part in pair]
    return node
