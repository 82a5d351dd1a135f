"""Cutting work on a tensor into items, and each item into pieces that stay in the processor's cache."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import TypeVar

from prunecli.checkpoint.tensor import Box, Tensor, split
from prunecli.workers import WorkItem

T = TypeVar("T")

PIECE_BYTES = 1 << 20
_TASK_BYTES = 4 << 20


def piece_work(
    tensor: Tensor, work: Callable[[Box], T], steps: Sequence[int] | None = None, piece_bytes: int = PIECE_BYTES
) -> list[WorkItem[list[T]]]:
    """Work items that call `work` on every piece of a tensor, whose axes must be in memory order."""
    whole = tensor.whole
    if max(tensor.geometry.span * tensor.dtype.size, tensor.nbytes) <= piece_bytes:
        return [WorkItem(tensor.nbytes, lambda: [work(whole)])] if tensor.numel else []
    axis_steps = steps or [1] * len(whole)

    def run(box: Box) -> list[T]:
        return [work(piece) for piece in split(tensor, box, piece_bytes, axis_steps)]

    return [
        WorkItem(prod([stop - start for start, stop in box]) * tensor.dtype.size, partial(run, box))
        for box in split(tensor, whole, _TASK_BYTES, axis_steps)
    ]
