"""A live `nn.Module` as a checkpoint, and torch tensors to and from lazy ones. This imports torch."""

import io
import pickle
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from prunecli.checkpoint import dtypes
from prunecli.checkpoint.extra_state import KEY
from prunecli.checkpoint.manifest import Manifest
from prunecli.checkpoint.modules import ObjectReader, flatten_module, module_info
from prunecli.checkpoint.storage import Storage, in_memory
from prunecli.checkpoint.table import Checkpoint, Extra, ModuleInfo
from prunecli.checkpoint.tensor import Tensor, contiguous
from prunecli.errors import InputError, trying

# Set on a live parameter that was pruned, for training to hold its zeros however few or many they are.
PRUNED_MARK = "_prunecli_pruned"
STRUCTURE_MARK = "_prunecli_structure"  # on a slimmed module: see `mark_structure`


class Viewer:
    """Gives lazy views of torch tensors; those that share memory get one Storage, as they do in a file."""

    def __init__(self) -> None:
        self._storages: dict[tuple[torch.device, int], tuple[torch.UntypedStorage, Storage]] = {}

    def __call__(self, value: Any) -> Tensor | str | None:
        if not isinstance(value, torch.Tensor):
            return None
        dtype = dtypes.BY_NAME.get(str(value.dtype).removeprefix("torch."))
        is_plain = type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided
        if dtype is None or not is_plain or value.is_meta or value.is_quantized:
            return "a tensor without plain elements"
        memory = value.untyped_storage()
        key = (value.device, memory.data_ptr())
        if key not in self._storages:
            raw = torch.empty(0, dtype=torch.uint8, device=value.device).set_(memory)
            self._storages[key] = memory, in_memory(raw.cpu().numpy())
        offset = int(value.storage_offset()) if value.numel() else 0
        return Tensor(self._storages[key][1], dtype, tuple(value.shape), value.stride(), offset)


def read_module(module: nn.Module) -> Checkpoint:
    if not isinstance(module, nn.Module):
        raise InputError(f"Expected a path or an nn.Module, not {type(module).__name__}.")
    reader = ObjectReader(_fields, _classes, Viewer(), lambda members: list(members or ()))
    state_dict = flatten_module(module, "", reader)
    tensors, others, extra = dict(state_dict.tensors), dict(state_dict.others), {}
    for key, value in extra_states(module).items():
        if isinstance(view := reader.tensor(value), Tensor):
            tensors[key] = view
            continue
        others[key] = "state that cannot be pickled"
        with trying():
            extra[key] = packed_extra(value)
            del others[key]
    config = getattr(getattr(module, "config", None), "__dict__", {})
    state_dict = replace(state_dict, tensors=tensors, others=others, extra=extra, config=config)
    structure = vars(module).get(STRUCTURE_MARK)
    return Checkpoint(f"<{type(module).__name__}>", (state_dict,), manifest=structure and Manifest(**structure))


def mark_structure(module: nn.Module, manifest: Manifest) -> None:
    """So that a checkpoint which prunecli writes from this module later can be loaded too."""
    if manifest.attributes or manifest.removed:
        removed = {path: list(removal) for path, removal in manifest.removed.items()}
        vars(module)[STRUCTURE_MARK] = {"attributes": dict(manifest.attributes), "removed": removed}


def extra_states(module: nn.Module) -> dict[str, Any]:
    """By key in the module's state dict."""
    return {
        f"{path}.{KEY}".lstrip("."): layer.get_extra_state()
        for path, layer in module.named_modules(remove_duplicate=False)
        if getattr(type(layer), "get_extra_state", nn.Module.get_extra_state) is not nn.Module.get_extra_state
    }


def packed_extra(value: Any) -> Extra:
    tensors: list[Tensor] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            if not isinstance(item, torch.Tensor):
                return None
            tensors.append(from_torch(item.detach().clone()))
            return len(tensors) - 1

    Pickler(buffer := io.BytesIO(), protocol=2).dump(value)
    return Extra(buffer.getvalue(), tuple(tensors))


def describe_module(module: nn.Module) -> ModuleInfo:
    return module_info(module, vars(module), _classes(module))


def write_module(module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Copy new values into the module's own tensors, which keeps ties and optimizers' references."""
    with torch.no_grad():
        for key, tensor in ((key, tensor) for key, tensor in tensors.items() if not key.endswith(KEY)):
            path, _, name = key.rpartition(".")
            getattr(module.get_submodule(path), name).copy_(to_torch(tensor))


def mark_pruned(module: nn.Module, pruned: Collection[str]) -> None:
    """With none, no parameter stays marked."""
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if not pruned:
            vars(parameter).pop(PRUNED_MARK, None)
        elif name in pruned:
            setattr(parameter, PRUNED_MARK, True)


def to_torch(tensor: Tensor) -> torch.Tensor:
    """A contiguous copy on the CPU."""
    dtype = getattr(torch, tensor.dtype.name)
    if not tensor.numel:
        return torch.empty(tensor.shape, dtype=dtype)
    return torch.from_numpy(tensor.read().reshape(-1).view(np.uint8)).view(dtype).reshape(tensor.shape)


def from_torch(tensor: torch.Tensor) -> Tensor:
    """A lazy tensor over the same memory, if that is contiguous and on the CPU."""
    raw = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return contiguous(in_memory(raw), dtypes.BY_NAME[str(tensor.dtype).removeprefix("torch.")], tuple(tensor.shape))


def _fields(value: Any) -> Mapping[str, Any]:
    if isinstance(value, nn.Module):
        return vars(value)
    return dict(value.items()) if value is not None else {}


def _classes(value: Any) -> tuple[str, ...]:
    return tuple(base.__name__ for base in type(value).__mro__) if isinstance(value, nn.Module) else ()
