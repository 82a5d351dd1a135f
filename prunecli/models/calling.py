"""Calling a module on a batch's inputs, and leaving it in the mode that it had."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn


def call(module: nn.Module, inputs: Any, options: Mapping[str, Any]) -> Any:
    if isinstance(inputs, Mapping):
        return module(**inputs, **options)
    return module(*inputs, **options) if isinstance(inputs, tuple) else module(inputs, **options)


@contextmanager
def keeping_modes(module: nn.Module) -> Iterator[None]:
    """Put each layer back in the train or eval mode that it had."""
    modes = [(layer, layer.training) for layer in module.modules()]
    try:
        yield
    finally:
        for layer, training in modes:
            layer.training = training
