"""Telling a slimmed checkpoint from one of another model."""

from collections.abc import Mapping

import torch
from torch import nn

from prunecli.checkpoint.manifest import Manifest
from prunecli.models.binding import Binding, mismatch, resized, shape_problems, tensors_of

Loss = tuple[int, int]  # a size in the model, and in the checkpoint


def check_fit(module: nn.Module, binding: Binding, manifest: Manifest, source: str) -> None:
    """A checkpoint may be narrower than the model where slimming can have made it so."""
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


def restore_groups(module: nn.Module, manifest: Manifest) -> None:
    """A grouped convolution slimmed to one input a group, and slimmed again, has shed groups unseen."""
    for path, layer in module.named_modules():
        groups = manifest.groups.get(path)
        if groups and isinstance(layer, nn.modules.conv._ConvNd) and 0 < groups < layer.groups:
            side = "out_channels" if layer.transposed else "in_channels"
            vars(layer).update({"groups": groups, side: layer.weight.shape[1] * groups})
