"""The blocks and branches that a model can do without, and a ranking of them that needs no samples."""

from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from prunecli.graph.groups import Graph, Group
from prunecli.graph.trace import inference
from prunecli.models.attention import NarrowAttention
from prunecli.models.binding import tensors_of
from prunecli.models.inputs import tensors_in
from prunecli.models.model import Model
from prunecli.models.resize import assigned
from prunecli.models.structure import Removal, first_input, is_inside


def removable_modules(
    graph: Graph, model: Model, spared: Collection[str], depth_keys: Mapping[str, str], must_load: bool
) -> dict[str, Removal]:
    recorder, module = graph.trace.recorder, model.module
    tensors, layers = tensors_of(module), dict(module.named_modules())
    names, used = Counter(tensors.values()), {call.tensor for call in graph.trace.calls}
    has_cache = model.info.library == "transformers" and model.info.task in ("language", "generation")

    def may_go(path: str, kind: str) -> bool:
        own = Counter(tensor for key, tensor in tensors.items() if is_inside(key, [path]))
        keys = {recorder.names[id(tensor)] for tensor in own}
        if not keys & used or not keys.isdisjoint(spared) or any(names[t] > count for t, count in own.items()):
            return False
        if is_deleted(path, kind, depth_keys):  # the blocks after it move up, under its keys
            stack, _, index = path.rpartition(".")
            later = list(layers[stack].children())[int(index) :]
            return len({tuple(block.state_dict()) for block in later}) == 1
        # A cache has a place for every attention layer, and an encoder layer's fused kernel reads its attention.
        attends = any(is_inside(product.module, [path]) for product in graph.trace.products)
        is_read = isinstance(layers[path], torch.nn.MultiheadAttention | NarrowAttention)
        is_part = list(model.info.blocks) == [""] or is_inside(path, model.info.blocks)
        return is_part and not (must_load or is_read or (has_cache and attends))

    found = {} if model.is_pickled else recorder.residuals.found
    return {
        path: removal
        for path, removal in found.items()
        if path and path not in recorder.residuals.repeated and may_go(path, removal.kind)
    }


def is_within(group: Group, paths: Collection[str]) -> bool:
    return all(is_inside(axis.tensor, paths) for axis in group.axes)


def is_deleted(path: str, kind: str, depth_keys: Mapping[str, str]) -> bool:
    """Whether it leaves its list, rather than a `Removed` in its place."""
    return kind == "block" and path.rpartition(".")[0] in depth_keys


def influence(model: Model, removable: Mapping[str, Removal]) -> dict[str, float]:
    """What each adds to the stream, relative to its input, on the example inputs (as in ShortGPT, Men et al. 2024)."""
    sizes = dict.fromkeys(removable, 0.0)

    def measure(path: str, layer: Any, args: Any, kwargs: Any, output: Any) -> None:
        x: Any = first_input(args, kwargs)
        added = next(tensors_in(output)).float() - (x if removable[path].kind == "block" else 0)
        sizes[path] = float((added.norm() / x.float().norm()).nan_to_num())

    with ExitStack() as hooks, assigned(model.module, {}), inference():
        for path in removable:
            hook = partial(measure, path)
            hooks.enter_context(model.module.get_submodule(path).register_forward_hook(hook, with_kwargs=True))
        model.inputs().run(model.module.eval()) if removable else None
    return sizes
