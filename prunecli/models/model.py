"""A module together with the checkpoint that it came from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn

from prunecli.checkpoint.live import to_torch
from prunecli.checkpoint.tensor import Shape
from prunecli.errors import InputError, some_of
from prunecli.models.binding import Binding, tensors_of
from prunecli.models.inputs import Inputs, as_inputs, random_inputs


@dataclass(frozen=True, eq=False)
class Model:
    module: nn.Module
    copies: Sequence[Binding]  # the module holds the first
    shapes: Sequence[Shape]  # of its inputs; empty if unknown
    examples: Any  # the user's own inputs, or code that makes them
    record: Mapping[str, Any]  # what a manifest may say about it
    reference: str | None = None
    has_given_shape: bool = False
    folder: Path | None = None  # with its tokenizer or image settings

    @property
    def config(self) -> Mapping[str, Any]:
        return self.copies[0].state_dict.config

    @property
    def labels(self) -> dict[str, int]:
        """The class names that a Hugging Face model knows."""
        names = getattr(getattr(self.module, "config", None), "id2label", None) or {}
        return {name: int(label) for label, name in names.items()}

    @property
    def other_copies(self) -> str:
        return some_of([other.label for other in self.copies[1:]])

    @property
    def device(self) -> torch.device:
        return next(chain(self.module.parameters(), self.module.buffers())).device

    @property
    def can_run(self) -> bool:
        return bool(self.shapes) or self.examples is not None

    def name_on_disk(self, key: str) -> str:
        return self.copies[0].keys.get(key, key)

    def inputs(self, batch: int | None = None) -> Inputs:
        if self.examples is not None:
            return as_inputs(self.examples).copy_to(self.device)
        if not self.shapes:
            raise InputError("The model's input is unknown. Add --input-shape with the batch, such as 1,3,224,224.")
        shapes = [(batch or shape[0], *shape[1:]) for shape in self.shapes]
        return random_inputs(self.module, shapes).copy_to(self.device)


def saved_values(module: nn.Module, binding: Binding, only_resized: bool = False) -> dict[torch.Tensor, torch.Tensor]:
    tensors, saved = tensors_of(module), binding.state_dict.tensors
    values: dict[torch.Tensor, torch.Tensor] = {}
    for key, saved_key in binding.keys.items():
        tensor = tensors[key]
        if tensor not in values and not (only_resized and tensor.shape == binding.shape(key)):
            values[tensor] = to_torch(saved[saved_key]).to(tensor.device, tensor.dtype)
            if key in binding.masks:
                values[tensor] *= to_torch(saved[binding.masks[key]]).to(tensor.device, tensor.dtype)
    return values
