"""ADMM's projection: from scores [groups, outputs, columns] to the mask of a pattern that keeps the largest."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from prunecli.pattern import NM, Pattern, Unstructured
from prunecli.sparsity.masks import keep_n_of_m

Projection = Callable[[torch.Tensor], torch.Tensor]  # it may change the scores
_STRAY_ZEROS = 0.01  # a dense layer has the odd exact zero, which is no mask


def keep_pattern(pattern: NM, scores: torch.Tensor) -> torch.Tensor:
    if scores.is_cpu:  # ten times as fast as `topk`
        bits = scores.float().contiguous().numpy().view(np.uint32)
        return torch.from_numpy(keep_n_of_m(bits, scores.ndim - 1, pattern.n, pattern.m))
    groups = scores.reshape(-1, pattern.m)
    return (
        torch.zeros_like(groups, dtype=torch.bool).scatter_(1, groups.topk(pattern.n).indices, True).view(scores.shape)
    )


def keep_largest_of_rows(density: float, scores: torch.Tensor) -> torch.Tensor:
    """Wanda compares the weights of one output with each other."""
    count = round(density * scores.shape[-1])
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, scores.topk(count).indices, True)


def keep_largest(count: int, scores: torch.Tensor) -> torch.Tensor:
    """At most `count`: scores that tie at the threshold all go."""
    dropped = scores.numel() - count
    if not dropped:
        return torch.ones_like(scores, dtype=torch.bool)
    return scores > float(np.partition(scores.flatten().cpu().numpy(), dropped - 1)[dropped - 1])


def projection(
    pattern: Pattern | None, importance: str, start: torch.Tensor, baseline: torch.Tensor
) -> Projection | None:
    """Zeros that the model had already stay zeros. A pattern that is not ours to search keeps its first mask."""
    is_searched = importance in ("reconstruction", "wanda")
    if is_searched and isinstance(pattern, NM) and not pattern.two_way:
        choose = partial(keep_pattern, pattern)
    elif importance == "wanda" and isinstance(pattern, Unstructured):
        choose = partial(keep_largest_of_rows, pattern.density)
    elif is_searched and isinstance(pattern, Unstructured):
        choose = partial(keep_largest, round(pattern.density * start.numel()))
    elif pattern or start.count_nonzero() < (1 - _STRAY_ZEROS) * start.numel():
        mask = baseline != 0
        return lambda scores: mask
    else:
        return None
    allowed = start != 0
    return (lambda scores: choose(scores.mul_(allowed)) & allowed) if not allowed.all() else choose
