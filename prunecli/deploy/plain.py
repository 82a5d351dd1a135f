"""A model behind the plain call that exporters want."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from prunecli.models.inputs import Inputs, map_tensors, tensors_in
from prunecli.models.pooling import Pooling

WRAPPED = "wrapped_model."  # what `Plain` puts before the weights' names


class Plain(nn.Module):
    """Takes only tensors, by position, and returns them in builtin containers."""

    def __init__(self, model: nn.Module, example: Inputs, pooling: Pooling | None) -> None:
        super().__init__()
        self.pooling = pooling
        self.wrapped_model = model
        self.count, self.keys = len(example.args), list(example.kwargs)
        self.constants = [None if _has_tensors(value) else value for value in _flat(example)]
        self.layouts = [_layout(value) for value in _flat(example)]

    def forward(self, *tensors: torch.Tensor) -> Any:
        given = iter(tensors)
        values = [
            _filled(layout, given) if layout else constant
            for layout, constant in zip(self.layouts, self.constants, strict=True)
        ]
        keywords: dict[str, Any] = dict(zip(self.keys, values[self.count :], strict=True))
        output = as_builtins(self.wrapped_model(*values[: self.count], **keywords))
        if self.pooling and "attention_mask" in keywords:
            output["sentence_embedding"] = self.pooling(output["last_hidden_state"], keywords["attention_mask"])
        return output


def _flat(inputs: Inputs) -> list[Any]:
    return [*inputs.args, *inputs.kwargs.values()]


def _has_tensors(value: Any) -> bool:
    return next(tensors_in(value), None) is not None


def _layout(value: Any) -> Any:
    """The value with `...` for each tensor; None if it has none."""
    return map_tensors(value, lambda tensor: ...) if _has_tensors(value) else None  # type: ignore[arg-type, return-value]


def _filled(layout: Any, tensors: Iterator[torch.Tensor]) -> Any:
    if isinstance(layout, Mapping):
        return {key: _filled(item, tensors) for key, item in layout.items()}
    if type(layout) in (list, tuple):
        return type(layout)(_filled(item, tensors) for item in layout)
    return next(tensors) if layout is ... else layout


def as_builtins(output: Any) -> Any:
    if isinstance(output, Mapping):
        return {key: as_builtins(value) for key, value in output.items() if _has_tensors(value)}
    if isinstance(output, list | tuple):
        return (list if isinstance(output, list) else tuple)(
            as_builtins(value) for value in output if _has_tensors(value)
        )
    return output if isinstance(output, torch.Tensor) else tuple(tensors_in(output))
