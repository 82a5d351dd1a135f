"""Telling a slimmed checkpoint from one of another model."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import CodeType
from typing import Any

import torch
from torch import nn

from prunecli.checkpoint.manifest import Manifest
from prunecli.checkpoint.table import Checkpoint
from prunecli.errors import InputError
from prunecli.models.binding import Binding, bind, mismatch, resized, shape_problems, tensors_of
from prunecli.models.structure import Removal, Structure, is_inside, restructure, restructured

Loss = tuple[int, int]  # a size in the model, and in the checkpoint


def check_fit(module: nn.Module, binding: Binding, manifest: Manifest, source: str) -> set[int]:
    """A checkpoint may be narrower than the model where slimming can have made it so.

    Returns the model's widths that shrink without the manifest saying so.
    """
    tensors = tensors_of(module)
    keys = resized(tensors, binding)
    is_narrower = all(
        len(binding.shape(key)) == tensors[key].ndim
        and all(0 < saved <= own for saved, own in zip(binding.shape(key), tensors[key].shape, strict=True))
        for key in keys
    )
    is_recorded = all(binding.name(key) in manifest.slimmed for key in keys)
    if not is_narrower or not (is_recorded or _could_be_slimmed(module, tensors, binding)):
        raise mismatch(source, shape_problems(tensors, binding))
    sizes = (zip(tensors[key].shape, binding.shape(key), strict=True) for key in keys)
    return set() if is_recorded else {own for pairs in sizes for own, saved in pairs if own != saved}


def check_constants(module: nn.Module, widths: set[int], manifest: Manifest, source: str) -> None:
    """A slimmed model keeps its `self.d ** 0.5`, and one that was built narrower does not. The shapes cannot tell."""
    read = {name for kind in set(map(type, module.modules())) for name in names_read(kind)} if widths else set()
    for path, layer in (pair for pair in module.named_modules() if widths and pair[0] not in manifest.attributes):
        numbers = dict(_numbers(layer))
        parts = {1, *(value for value in numbers.values() if type(value) is int and value > 0)}
        sizes = {width // count for width in widths for count in parts if width % count == 0 and width > count}
        for name, value in numbers.items():
            is_derived = any(math.isclose(value, size**power) for size in sizes for power in (0.5, -0.5))
            is_derived |= value in widths or any(math.isclose(value, 1 / width) for width in widths)
            if is_derived and name.rpartition(".")[2] in read:
                raise InputError(
                    f"{source} is narrower than the model, whose forward uses {f'{path}.{name}'.lstrip('.')} = "
                    f"{value:g}. Give the sizes that it was built with in --model-arg, or add --slimmed if it was "
                    "slimmed from this model."
                )


def _numbers(layer: nn.Module) -> Iterator[tuple[str, Any]]:
    """Its attributes, and those of a config that it holds."""
    for name, value in vars(layer).items():
        inner = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        named = [(name, value), *((f"{name}.{key}", item) for key, item in inner.items())]
        yield from ((key, item) for key, item in named if type(item) in (int, float))


def names_read(kind: type) -> set[str]:
    """The names in the code of `forward` and of the methods that it names. torch's own layers are resized."""
    names: set[str] = set()
    pending: list[Any] = ["forward"]
    while pending:
        if isinstance(item := pending.pop(), CodeType):
            pending += [*item.co_names, *(part for part in item.co_consts if isinstance(part, CodeType | str))]
        elif item not in names:
            names.add(item)
            for method in (vars(base).get(item) for base in kind.__mro__ if not base.__module__.startswith("torch.")):
                method = getattr(method, "fget", None) or getattr(method, "__wrapped__", method)
                pending += filter(None, [getattr(method, "__code__", None)])
    return names


def _could_be_slimmed(module: nn.Module, tensors: Mapping[str, torch.Tensor], binding: Binding) -> bool:
    """Saving again drops the manifest. Then the outputs that a layer lost, another must have lost as inputs."""
    outputs: set[Loss] = set()
    inputs: set[Loss] = set()
    for key in resized(tensors, binding):
        own, saved = tensors[key].shape, binding.shape(key)
        if key.endswith("weight") and len(own) > 1:
            if own[2:] != saved[2:]:
                return False
            layer = module.get_submodule(key.rpartition(".")[0])
            is_turned = getattr(layer, "transposed", False) or hasattr(layer, "nf") or isinstance(layer, nn.Embedding)
            for axis, side in enumerate((inputs, outputs) if is_turned else (outputs, inputs)):
                side.update([(own[axis], saved[axis])] if own[axis] != saved[axis] else [])
    # A flatten or a chunk loses the same share; a concatenation is wider than its parts.
    joined = [loss for loss in inputs if not any(_is_same_share(loss, made) for made in outputs)]
    unread = [made for made in outputs if not any(_is_same_share(made, loss) for loss in inputs)]
    are_parts = all(any(made[0] < loss[0] for loss in joined) for made in unread)
    return are_parts and all(any(made[0] < loss[0] for made in outputs) for loss in joined)


def _is_same_share(first: Loss, second: Loss) -> bool:
    return first[0] * second[1] == first[1] * second[0]


def check_heads(module: nn.Module, binding: Binding, manifest: Manifest, is_slimmed: bool, source: str) -> None:
    """Before the module is resized. Narrower projections may be fewer heads or smaller ones, and shapes cannot tell."""
    tensors = tensors_of(module)
    lost = {
        key: sum(own != saved for own, saved in zip(tensors[key].shape, binding.shape(key), strict=True))
        for key in resized(tensors, binding)
        if tensors[key].ndim == 2 and binding.name(key) not in manifest.slimmed
    }
    for path, layer in (pair for pair in module.named_modules() if lost and pair[0] not in manifest.attributes):
        own = [f"{path}.{name}".lstrip(".") for name, p in layer.named_parameters() if p.ndim == 2]
        if isinstance(layer, nn.MultiheadAttention):
            is_unclear = not is_slimmed and any(lost.get(key, 0) > 1 for key in own)
        else:
            counts = {name for name, value in vars(layer).items() if name.endswith("heads") and type(value) is int}
            is_narrower = len(own) <= 4 and all(lost.get(key) == 1 for key in own)
            is_unclear = bool(own and is_narrower and counts & names_read(type(layer)))
        if is_unclear:
            raise InputError(
                f"{source} is narrower than the model, and nothing says how many heads {path or 'it'} has. Give its "
                "sizes with --model-arg, or pass slim's own output, from `prunecli.load`, as `model=`."
            )


def check_depth(module: nn.Module, binding: Binding, source: str) -> None:
    """transformers' own loading lets keys be missing, but a module that is given would keep its weights for them."""
    saved = {tensor for key, tensor in tensors_of(module).items() if binding.saved_keys(key)}
    if missing := [key for key, weight in module.named_parameters() if weight.ndim == 2 and weight not in saved]:
        raise mismatch(source, [f"{key}: missing from the checkpoint" for key in missing])


def restore_removals(module: nn.Module, checkpoint: Checkpoint) -> None:
    """Unless they are of another network than the one that --key chose."""
    recorded, paths = checkpoint.manifest.removed if checkpoint.manifest else {}, dict(module.named_modules())
    removed = {path: Removal(*removal) for path, removal in recorded.items() if path and path in paths}
    structure = Structure(
        removed={p: own for p, own in removed.items() if not is_inside(p.rpartition(".")[0], removed)}
    )
    with suppress(InputError):
        with restructured(module, structure):
            is_meant = removed and bind(module, checkpoint)
        restructure(module, structure if is_meant else Structure())


def restore_attributes(module: nn.Module, manifest: Manifest) -> None:
    """The manifest is untrusted, so it can only lower an integer that is there."""
    for path, layer in module.named_modules():
        for name, value in manifest.attributes.get(path, {}).items():
            if type(vars(layer).get(name)) is int and 0 < value < vars(layer)[name]:
                vars(layer)[name] = value


def restore_groups(module: nn.Module, manifest: Manifest) -> None:
    """A grouped convolution slimmed to one input a group, and slimmed again, has shed groups unseen."""
    for path, layer in module.named_modules():
        groups = manifest.groups.get(path)
        if groups and isinstance(layer, nn.modules.conv._ConvNd) and 0 < groups < layer.groups:
            side = "out_channels" if layer.transposed else "in_channels"
            vars(layer).update({"groups": groups, side: layer.weight.shape[1] * groups})
