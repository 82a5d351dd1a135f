"""One description of a model, worked out as it is loaded. Its library's adapter refines it."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from prunecli.checkpoint.tensor import Shape
from prunecli.globs import Named, matching_any
from prunecli.models.pooling import Pooling

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_FEWEST_UPDATES = 10

# "language" predicts each next token, "generation" writes from an encoder's input, and "features" are embeddings.
TaskName = Literal["classification", "language", "generation", "regression", "features", "detection"]


Boxes = dict[str, torch.Tensor]  # of one image: `boxes` as corners in shares of the input, `labels`, perhaps `scores`


class Detector(NamedTuple):
    detect: Callable[[Any, Any], list[Boxes]]  # from the module and a batch's inputs
    loss: Callable[[Any, Any, Sequence[Boxes]], torch.Tensor]
    classes: Sequence[int]  # its labels, less any background


class Norm(NamedTuple):
    kind: Literal["bn", "ln"]  # with running statistics, or without
    is_handwritten: bool  # as plain arithmetic, like a frozen BatchNorm or an RMS norm, so no operation shows it


@dataclass(frozen=True)
class ModelInfo:
    library: Literal["torch", "timm", "torchvision", "transformers", "diffusers", "ultralytics", "torchscript"] = (
        "torch"
    )
    task: TaskName | None = None  # None if only the data can tell
    input_shape: Shape | None = None  # that it was made for
    input_name: str | None = None  # the keyword of its main input, if it takes keywords
    takes_tokens: bool = False
    has_decoder: bool = False  # which reads `decoder_input_ids`
    positions: int | None = None  # the longest text that it takes
    options: Mapping[str, Any] = field(default_factory=dict)  # passed with every batch
    labels: Mapping[str, int] = field(default_factory=dict)
    is_multi_label: bool = False
    pooling: Pooling | None = None  # of a sentence-transformers folder
    detector: Detector | None = None
    further_inputs: Mapping[str, torch.Tensor] = field(default_factory=dict)  # that it needs, for one sample
    blocks: Sequence[str] = ()  # the paths of the units that calibration streams, trains and saves
    norms: Mapping[str, Norm] = field(default_factory=dict)  # by path


def from_structure(module: nn.Module, block_globs: Sequence[str]) -> ModelInfo:
    config, classes = getattr(module, "config", None), getattr(module, "num_classes", None)
    return ModelInfo(
        task=None if classes is None else "classification" if classes else "features",
        takes_tokens=isinstance(first_layer(module), nn.Embedding | nn.EmbeddingBag),
        positions=getattr(config, "max_position_embeddings", None),
        labels={name: int(label) for label, name in (getattr(config, "id2label", None) or {}).items()},
        blocks=find_blocks(module, block_globs),
        norms={path: norm for path, layer in module.named_modules() if (norm := _norm(layer))},
    )


def unwrapped(module: Any) -> Any:
    """In training it may be inside DistributedDataParallel."""
    return module.module if isinstance(module, nn.parallel.DistributedDataParallel) else module


def first_layer(module: nn.Module) -> nn.Module | None:
    return next((layer for layer in module.modules() if layer._parameters and not layer._modules), None)


def _norm(layer: nn.Module) -> Norm | None:
    scale = layer._parameters.get("weight", layer._buffers.get("weight"))
    is_builtin = isinstance(layer, nn.modules.batchnorm._NormBase | nn.LayerNorm | nn.GroupNorm)
    if is_builtin or (scale is not None and scale.ndim == 1 and "Norm" in type(layer).__name__):
        return Norm("bn" if "running_var" in layer._buffers else "ln", not is_builtin)
    return None


def find_blocks(module: nn.Module, globs: Sequence[str]) -> list[str]:
    """The outermost modules that the globs name. Without any, the largest with no stack of blocks inside, so that a
    plain chain of layers is one block."""
    if not globs:
        return list(reversed({id(block): path for path, block in reversed(list(_blocks("", module)))}.values()))
    paths = [path for path, block in module.named_modules() if _matrices(block) and _is_callable(block)]
    matched = matching_any(globs, [Named((path,), ()) for path in paths], "model.blocks")
    named = [paths[index] for index in sorted(matched)]
    return [path for path in named if not any(within(outer, [path]) for outer in named if outer != path)]


def _is_callable(module: nn.Module) -> bool:
    return not isinstance(module, nn.ModuleList | nn.ModuleDict)


def _blocks(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    if _is_callable(module) and not any(_is_stack(name, inner) for name, inner in module.named_modules()):
        yield from [(path, module)] if _matrices(module) else []
        return
    for name, child in module.named_children():
        yield from _blocks(f"{path}.{name}".lstrip("."), child)


def _is_stack(path: str, module: nn.Module) -> bool:
    """Experts are parts of their block: each sees only some of the tokens."""
    return (
        isinstance(module, _CONTAINERS)
        and "expert" not in path
        and sum(_matrices(m) > 1 for m in module.children()) > 1
    )


def _matrices(module: nn.Module) -> int:
    return sum(parameter.ndim > 1 for parameter in module.parameters())


def within(block: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if not block or name.startswith(f"{block}.")]


def own_matrices(module: nn.Module, block_globs: Sequence[str]) -> dict[str, list[str]]:
    """For each block of several layers, the weight matrices that nothing else shares."""
    owners = Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))
    return {
        path: [name for name, p in block.named_parameters(path) if p.ndim > 1 and owners[id(p)] == 1]
        for path in find_blocks(module, block_globs)
        if path and _matrices(block := module.get_submodule(path)) > 1
    }


def trained_statistics(module: nn.Module, saved: Container[str]) -> dict[nn.Module, tuple[torch.Tensor, torch.Tensor]]:
    """By BatchNorm, the mean and variance of its input in training, for those that have seen enough of it."""
    statistics: dict[nn.Module, tuple[torch.Tensor, torch.Tensor]] = {}
    norms: Any = (pair for pair in module.named_modules() if isinstance(pair[1], nn.modules.batchnorm._BatchNorm))
    for path, layer in (pair for pair in norms if pair[1].running_var is not None):
        mean, variance = (tensor.detach().float().cpu() for tensor in (layer.running_mean, layer.running_var))
        is_counted = f"{path}.num_batches_tracked".lstrip(".") in saved  # not so in old checkpoints
        updates = int(layer.num_batches_tracked) if is_counted else 1 << 20
        # A running average still holds this share of the 0 and 1 that it started from.
        start = (1 - layer.momentum) ** updates if layer.momentum is not None else 0.0
        if updates >= _FEWEST_UPDATES and start < 0.5 and (variance != 1).any():
            statistics[layer] = mean / (1 - start), (variance - start) / (1 - start)
    return statistics
