"""A module together with the checkpoint that it came from."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn

from prunecli.checkpoint.live import to_torch
from prunecli.checkpoint.tensor import Shape
from prunecli.errors import InputError, some_of
from prunecli.models.binding import Binding, pieces_of, tensors_of
from prunecli.models.copies import Bystander, is_average, is_duplicate
from prunecli.models.info import ModelInfo
from prunecli.models.inputs import Inputs, as_inputs, random_inputs
from prunecli.results import ModelSummary


@dataclass(frozen=True, eq=False)
class Model:
    module: nn.Module
    info: ModelInfo
    copies: Sequence[Binding]  # the module holds the first
    shapes: Sequence[Shape]  # of its inputs; empty if unknown
    examples: Any  # the user's own inputs, or code that makes them
    record: Mapping[str, Any]  # what a manifest may say about it
    reference: str | None = None
    has_given_shape: bool = False
    folder: Path | None = None  # with its tokenizer or image settings
    on_disk: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by block, weights that are only stand-ins

    rivals: Sequence[Binding] = ()  # other networks of its class in the checkpoint
    bystanders: Sequence[Sequence[Bystander]] = ()  # the checkpoint's other tensors, by network
    further_examples: Sequence[Inputs] = ()  # the user's, for other paths and methods
    samples: Inputs | None = None  # a few from the user's data
    classes: Sequence[str] = ()  # in output order, as the checkpoint records them
    was_slimmed: bool = False
    is_pickled: bool = False  # the checkpoint holds the modules themselves, and so will the output

    @property
    def absent(self) -> set[str]:
        return {key for keys in self.on_disk.values() for key in keys}

    @cached_property
    def duplicates(self) -> list[Binding]:
        """The copies that equal the first, as a folder's `.bin` equals its safetensors."""
        return [copy for copy in self.copies[1:] if is_duplicate(copy, self.copies[0])]

    @property
    def following_copies(self) -> list[Binding]:
        """Those that get the trained weights too: a loader that prefers the EMA or the other file format must not
        find the old ones, but a teacher or a snapshot stays as it is."""
        first, *others = self.copies
        return [copy for copy in others if is_average(copy, first) or (self.folder and copy in self.duplicates)]

    @property
    def config(self) -> Mapping[str, Any]:
        return self.copies[0].state_dict.config

    @property
    def labels(self) -> dict[str, int]:
        """The class names that the checkpoint or a Hugging Face model knows."""
        return {name: label for label, name in enumerate(self.classes)} or dict(self.info.labels)

    @property
    def other_copies(self) -> str:
        return some_of([other.label for other in self.copies[1:]])

    @property
    def device(self) -> torch.device:
        return next(chain(self.module.parameters(), self.module.buffers())).device

    @property
    def can_run(self) -> bool:
        return bool(self.shapes) or self.examples is not None

    @property
    def summary(self) -> ModelSummary:
        info, kinds = self.info, [norm.kind for norm in self.info.norms.values()]
        shapes = tuple(map(tuple, self.shapes))
        return ModelSummary(info.library, info.task, shapes, tuple(info.blocks), kinds.count("bn"), kinds.count("ln"))

    def name_on_disk(self, key: str) -> str:
        return self.copies[0].keys.get(key, key)

    def inputs(self, batch: int | None = None, seed: int = 0) -> Inputs:
        if self.examples is not None:
            return as_inputs(self.examples).copy_to(self.device)
        if not self.shapes:
            raise InputError("The model's input is unknown. Add --input-shape with the batch, such as 1,3,224,224.")
        shapes = [(batch or shape[0], *shape[1:]) for shape in self.shapes]
        return random_inputs(self.module, self.info, shapes, seed).copy_to(self.device)

    def all_inputs(self, batch: int | None = None) -> list[Inputs]:
        return [self.inputs(batch), *(inputs.copy_to(self.device) for inputs in self.further_examples)]


def saved_values(
    module: nn.Module, binding: Binding, only_resized: bool = False, absent: Collection[str] = ()
) -> dict[torch.Tensor, torch.Tensor]:
    tensors = tensors_of(module)
    values: dict[torch.Tensor, torch.Tensor] = {}
    for key in (*binding.keys, *binding.pieces):
        tensor = tensors[key]
        shape = binding.shape(key) if key in binding.keys else tensor.shape
        if key in absent:
            values[tensor] = stand_in(shape, tensor)
        elif tensor not in values and not (only_resized and tensor.shape == shape):
            values[tensor] = read_weight(module, binding, key, tensor).to(tensor.device, tensor.dtype)
    return values


def read_weight(module: nn.Module, binding: Binding, key: str, tensor: torch.Tensor) -> torch.Tensor:
    """The checkpoint's value for one of the module's tensors, or the tensor itself if it has none."""
    saved = binding.state_dict.tensors
    if key in binding.masks:
        return to_torch(saved[binding.keys[key]]).to(tensor.dtype) * to_torch(saved[binding.masks[key]]).to(
            tensor.dtype
        )
    if key not in binding.pieces:
        return to_torch(saved[binding.keys[key]]) if key in binding.keys else tensor.detach()
    kind = torch.int32 if tensor.numel() < 1 << 31 else torch.int64
    # Saving the elements' own indices shows where each piece belongs.
    indices = pieces_of(module, binding, key, torch.arange(tensor.numel(), dtype=kind).view(tensor.shape))
    whole = torch.empty(tensor.numel(), dtype=getattr(torch, saved[binding.pieces[key][0]].dtype.name))
    for piece, index in indices.items():
        whole[index] = to_torch(saved[piece]).to(whole.dtype)
    return whole.view(tensor.shape)


def stand_in(shape: Sequence[int], like: torch.Tensor) -> torch.Tensor:
    """Zeros that take no memory."""
    return torch.zeros((), dtype=like.dtype, device=like.device).expand(*shape) if shape else like.new_zeros(())
