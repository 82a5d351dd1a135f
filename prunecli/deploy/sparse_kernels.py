"""Handing 2:4 Linear layers to the GPU's sparse kernels, where that measures faster."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from prunecli.deploy.timing import time_in_turns
from prunecli.errors import raise_if_exhausted
from prunecli.models.inputs import Inputs

Convert = Callable[[torch.Tensor], torch.Tensor]
_MULTIPLE = 16
_WORTHWHILE = 0.95  # of the dense time
_SECONDS = 0.02


def obstacles(module: nn.Module) -> dict[str, str | None]:
    """For each Linear layer, why it cannot be converted, or None. torch's own conversion checks no pattern."""
    owners = Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))
    return {path: _obstacle(layer, owners) for path, layer in module.named_modules() if isinstance(layer, nn.Linear)}


def _obstacle(layer: nn.Linear, owners: Mapping[int, int]) -> str | None:
    weight = layer.weight
    if type(layer).forward is not nn.Linear.forward or owners.get(id(weight)) != 1:
        return "its weight is shared or computed"
    if weight.dtype not in (torch.float16, torch.bfloat16):
        return "it is not float16 or bfloat16"
    if any(size % _MULTIPLE for size in weight.shape):
        return f"its sides are not multiples of {_MULTIPLE}"
    return "it is not 2:4" if ((weight != 0).reshape(-1, 4).sum(1) > 2).any() else None


@torch.no_grad()
def accelerate(module: nn.Module, inputs: Inputs, convert: Convert) -> dict[str, str | None]:
    """Each layer is timed on what reaches it from these inputs. Returns why each stayed dense, or None."""
    reasons, seen = obstacles(module), {}
    with ExitStack() as hooks:
        for path in (path for path, reason in reasons.items() if reason is None):
            note = partial(lambda path, layer, args: seen.update({path: args[0].shape} if args else {}), path)
            hooks.enter_context(module.get_submodule(path).register_forward_pre_hook(note))
        inputs.run(module)
    verdicts: dict[Any, str | None] = {}
    for path in (path for path, reason in reasons.items() if reason is None):
        layer: Any = module.get_submodule(path)
        # Such a layer's parent reads the weight itself, in ways that a sparse one may not support.
        if path not in seen or isinstance(module.get_submodule(path.rpartition(".")[0]), nn.TransformerEncoderLayer):
            reasons[path] = "its parent uses its weight directly"
            continue
        likeness = (seen[path], layer.weight.shape, layer.weight.dtype, layer.bias is None)
        if likeness not in verdicts:
            verdicts[likeness] = _trial(layer, seen[path], convert)
        reasons[path] = verdicts[likeness]
        if reasons[path] is None:
            layer.weight = nn.Parameter(convert(layer.weight.detach().contiguous()), requires_grad=False)
    return reasons


def _trial(layer: nn.Linear, shape: torch.Size, convert: Convert) -> str | None:
    dense = layer.weight.detach().contiguous()
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dense.device, dense.dtype)

    def run(weight: torch.Tensor) -> torch.Tensor:
        result = F.linear(x, weight, layer.bias)
        if result.is_cuda:
            torch.cuda.synchronize(result.device)
        return result

    try:
        sparse = convert(dense)
        actual, expected = run(sparse).float(), run(dense).float()
    except (RuntimeError, ValueError) as error:
        raise_if_exhausted(error)
        return "the sparse kernel refuses it"
    if not torch.dist(actual, expected) <= 0.02 * expected.norm():
        return "the sparse kernel gives other results"
    before, after = time_in_turns([partial(run, dense), partial(run, sparse)], _SECONDS)
    return None if after.median < _WORTHWHILE * before.median else "the sparse kernel is no faster"
