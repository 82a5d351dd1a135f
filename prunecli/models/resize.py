"""Giving a module's tensors new contents and shapes, with the attributes that describe them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.weight_norm import WeightNorm

from prunecli.models.adapters.huggingface import is_hugging_face
from prunecli.models.attention import fit_attention

Attributes = Mapping[str, Mapping[str, Any]]


def assign(module: nn.Module, values: Mapping[torch.Tensor, torch.Tensor]) -> Attributes:
    """The tensors stay the same objects, so ties hold. Returns the attributes that changed, by module."""
    reshaped = {tensor for tensor, value in values.items() if tensor.shape != value.shape}
    for tensor, value in values.items():
        _set_data(tensor, value)
    changes: dict[str, dict[str, Any]] = {}
    for path, layer in module.named_modules() if reshaped else ():
        main = _main_tensor(layer)
        if main is not None and main in reshaped:
            changes[path] = {name: v for name, v in _sizes(layer, main.shape).items() if vars(layer)[name] != v}
            vars(layer).update(changes[path])
        elif isinstance(layer, nn.RNNBase | nn.RNNCellBase) and not reshaped.isdisjoint(layer.parameters()):
            inputs, hidden = [weight.shape[1] for weight in layer.parameters() if weight.ndim == 2][:2]
            changes[path] = {"input_size": inputs} | ({} if getattr(layer, "proj_size", 0) else {"hidden_size": hidden})
            vars(layer).update(changes[path])
    if any(isinstance(tensor, nn.Parameter) for tensor in values):
        refresh(module)
    if reshaped:
        fit_attention(module)
    return changes


@torch.no_grad()
def refresh(module: nn.Module) -> None:
    """Bring up to date what the module derives from its weights."""
    loads_itself = False
    for layer in module.modules():
        # These hooks run only when their layer is called, which MultiheadAttention never does to `out_proj`.
        for hook in layer._forward_pre_hooks.values():
            if isinstance(hook, BasePruningMethod | WeightNorm):
                hook(layer, None)
        methods = (type(layer).load_state_dict, type(layer)._load_from_state_dict)
        hooks = layer._load_state_dict_post_hooks.values()
        loads_itself |= any(not getattr(f, "__module__", "").startswith("torch") for f in (*methods, *hooks))
    if loads_itself and not is_hugging_face(module):  # `from_pretrained` runs none of that
        module.load_state_dict(module.state_dict())


@contextmanager
def assigned(module: nn.Module, values: Mapping[torch.Tensor, torch.Tensor]) -> Iterator[Attributes]:
    """Assign for a while. Modes, caches and statistics that a forward pass changes are put back too."""
    buffers = {buffer: buffer.clone() for buffer in module.buffers() if buffer.ndim < 2}
    values = buffers | dict(values)
    originals = [(tensor, tensor.data, tensor.grad if tensor.is_leaf else None) for tensor in values]
    attributes = [(vars(layer), dict(vars(layer))) for layer in module.modules()]
    containers = [
        (value, value.copy())
        for _, saved in attributes
        for name, value in saved.items()
        if type(value) in (dict, list) and name not in ("_parameters", "_modules")
    ]
    try:
        yield assign(module, values)
    finally:
        for tensor, data, grad in originals:
            _set_data(tensor, data)
            tensor.grad = grad
        for current, saved in (*attributes, *containers):
            current.clear()
            current.update(saved) if isinstance(current, dict) else current.extend(saved)
        if any(isinstance(tensor, nn.Parameter) for tensor in values):
            refresh(module)
        fit_attention(module)


def _set_data(tensor: torch.Tensor, value: torch.Tensor) -> None:
    if tensor.requires_grad and tensor.shape != value.shape:
        tensor.grad = None
        # While an old graph lives, autograd remembers the old shape; only a change of type makes it forget.
        tensor.data = value.new_empty(0, dtype=torch.half if value.dtype != torch.half else torch.float)
    tensor.data = value


def own_sizes(layer: nn.Module) -> dict[str, Any]:
    main = _main_tensor(layer)
    return {} if main is None else _sizes(layer, main.shape)


def _main_tensor(layer: nn.Module) -> torch.Tensor | None:
    own = {**layer._buffers, **layer._parameters}
    if (
        "parametrizations" in layer._modules
        and "weight" in (wrapped := layer.get_submodule("parametrizations"))._modules
    ):
        own |= wrapped.get_submodule("weight")._parameters
    names = ("weight", "weight_orig", "weight_v", "original", "original1", "running_mean")
    return next((own[name] for name in names if own.get(name) is not None), None)


def _sizes(layer: nn.Module, shape: torch.Size) -> dict[str, Any]:
    """By attribute rather than class, so that subclasses and look-alikes are covered."""
    known = vars(layer)
    sizes: dict[str, Any] = {}
    if len(shape) > 2 and {"in_channels", "out_channels", "groups"} <= known.keys():
        groups, transposed = known["groups"], known.get("transposed")
        if groups == known["in_channels"] > 1:  # depthwise: a group for each input
            groups = shape[0] if transposed else shape[0] * groups // known["out_channels"]
        first, second = shape[0], shape[1] * groups
        inputs, outputs = (first, second) if transposed else (second, first)
        sizes = {"in_channels": inputs, "out_channels": outputs, "groups": groups}
    elif len(shape) == 2:
        sizes = {"out_features": shape[0], "in_features": shape[1], "nx": shape[0], "nf": shape[1]}
        sizes["embedding_dim"] = shape[1]
    elif len(shape) == 1:
        sizes = dict.fromkeys(("num_features", "num_channels", "num_parameters"), shape[0])
        if "num_channels" in known and shape[0] < known.get("num_groups", 0):  # a GroupNorm has lost whole groups
            sizes["num_groups"] = shape[0] * known["num_groups"] // known["num_channels"]
    if "normalized_shape" in known:
        sizes["normalized_shape"] = shape[0] if isinstance(known["normalized_shape"], int) else tuple(shape)
    return {name: size for name, size in sizes.items() if name in known}
