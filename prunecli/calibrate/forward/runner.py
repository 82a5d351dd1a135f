"""Running a module on calibration batches, in the fastest arithmetic that leaves its outputs alone."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from prunecli.models.inputs import Inputs, map_tensors


@dataclass(frozen=True)
class Runner:
    device: torch.device
    dtype: torch.dtype  # of the weights
    options: Mapping[str, Any] = field(default_factory=dict)  # passed to the model with every batch
    autocast: torch.dtype | None = None
    channels_last: bool = False
    changes_input: bool = True  # the model does, in place

    @property
    def arithmetic(self) -> torch.dtype:
        """Of the large matrix products."""
        return self.autocast or torch.float32

    def casting(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.autocast, enabled=self.autocast is not None, cache_enabled=False)

    def placed(self, tensor: torch.Tensor, copy: bool = True) -> torch.Tensor:
        layout = torch.channels_last if self.channels_last and tensor.ndim == 4 else torch.contiguous_format
        return tensor.to(
            self.device, self.dtype if tensor.is_floating_point() else None, copy=copy, memory_format=layout
        )

    def prepared(self, inputs: Inputs, copy: bool = False) -> Inputs:
        return Inputs(*map_tensors(inputs.values, lambda tensor: self.placed(tensor, copy)))

    def __call__(self, module: nn.Module, inputs: Inputs) -> Any:
        args, kwargs = self.prepared(inputs, self.changes_input).values
        with self.casting():
            return module(*args, **{**kwargs, **self.options})
