"""The integer attributes that repeat a width, such as `num_heads` or `inner_dim`, and must follow it.

An attribute is matched by its value, to the sizes that its module's code spelt out or that its layers have. Names only
break ties, as where there are 8 heads of size 8. A wrong match fails verification.
"""

import re
from collections.abc import Iterator, Mapping
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import nn

from prunecli.graph.groups import Graph
from prunecli.graph.labels import Axis, Labels, labels_in
from prunecli.models.fit import names_read
from prunecli.models.model import Model
from prunecli.models.resize import own_sizes

_SIZE = re.compile(r"dim|size|width|chan|feat|hidden|embd|inner|^d(_|$)")
_WIDTH = re.compile(r"(?<!head_)dim|width|chan|feat|hidden|inner|planes|filters|^ch?s?[_\d]?$|(^|_)chs?$")
_COUNT = re.compile(r"head|expert|^n?_?h$")
_STREAM = re.compile(r"hidden|embe?d|model|^dim$")
_UNRELATED = re.compile(r"^_|idx|index|layer|_id$|len|window|stride|kernel|patch|top_?k|per_tok|vocab|position|bucket")


class _Match(NamedTuple):
    size: int
    channels: Labels


Mirrors = Mapping[tuple[str, str], Labels]  # by module and attribute, the channels to whose count it is proportional


def find_mirrors(graph: Graph, model: Model) -> Mirrors:
    module, recorder = model.module, graph.trace.recorder
    kinds = {kind: graph.marks(g.channels for g in graph.groups if g.kind == kind) for kind in ("channels", "hidden")}
    follows = ~kinds["channels"] | graph.marks([*recorder.recurrent, *_stacked_widths(graph)])
    kinds["hidden"] |= graph.marks(recorder.recurrent)
    spelt: dict[str, list[tuple[tuple[str, ...], _Match]]] = {}
    for site, path, dim in recorder.sized:
        for labels in labels_in(dim):
            sizes = {len(labels), prod(factor.size for factor in dim or ())}
            spelt.setdefault(path, []).extend((site.code.co_names, _Match(n, graph.channel_of[labels])) for n in sizes)
    head_sizes = {(product.module, product.head_size) for product in recorder.products}
    counts = _counts(graph)

    mirrors = {
        (path, "num_groups"): graph.channel_of[recorder.group_norms[path]] for path in recorder.hints.whole_groups
    }
    for path, layer in module.named_modules():
        for name, value in vars(layer).items() if not type(layer).__module__.startswith("torch.") else ():
            if type(value) is not int or value < 2 or _UNRELATED.search(name) or name in own_sizes(layer):
                continue
            is_size = _SIZE.search(name)
            is_count = not is_size and (_COUNT.search(name) or "value_groups" in name)
            is_counted = any(match.size == value for match in counts.get(path, ()))
            if ((path, value) in head_sizes and not is_count) or (is_size and is_counted):
                continue
            found = [match for names, match in spelt.get(path, ()) if name in names and match.size == value]
            if not found and (is_size or is_count):
                found = list(counts.get(path, ()) if is_count else _widths(graph, layer))
                found = [match for match in found if match.size == value]
            if "value_groups" in name:  # query heads for each key head: it changes only if there is one key head
                found = [match for match in found if len(np.unique(match.channels)) == value == len(match.channels)]
                found = found * all(len(match.channels) == value for match in counts.get(path, ()))
            # Where the heads together are as wide as the stream, the name says which of the two it means.
            found.sort(key=lambda match: kinds["hidden"][match.channels].any() != bool(_STREAM.search(name)))
            if found and follows[found[0].channels].all():
                mirrors[path, name] = found[0].channels
    return mirrors if model.info.library == "transformers" else _plain_mirrors(graph, model) | mirrors


def _plain_mirrors(graph: Graph, model: Model) -> dict[tuple[str, str], Labels]:
    """A width of plain channels that only other code reads, such as an exporter or a method that replaces the head.

    If `forward` reads it, it may be a scale, and a class that is built anew would have the old one, so it stays. A
    pickle keeps its attributes, so there the size of a split's parts follows too.
    """
    recorder, mirrors = graph.trace.recorder, {}
    for path, layer in model.module.named_modules():
        if type(layer).__module__.startswith("torch."):
            continue
        parts = [graph.channel_of[labels] for owner, labels in recorder.parts if owner == path]
        for name, value in vars(layer).items():
            if type(value) is not int or value < 2 or _UNRELATED.search(name) or name in own_sizes(layer):
                continue
            found = [channels for channels in parts if len(channels) == value]
            if not (found or _WIDTH.search(name)) or (
                name in names_read(type(layer)) and not (found and model.is_pickled)
            ):
                continue
            for depth in (1, 2):
                found = found or [match.channels for match in _widths(graph, layer, depth) if match.size == value]
            if found and all(np.array_equal(np.sort(channels), np.sort(found[0])) for channels in found):
                mirrors[path, name] = found[0]
    return mirrors


def _stacked_widths(graph: Graph) -> list[Labels]:
    recorder = graph.trace.recorder
    return [labels for axis, labels in recorder.ledger.axes.items() if axis.tensor in recorder.stacks]


def _counts(graph: Graph) -> dict[str, list[_Match]]:
    """By module, its heads or experts."""
    recorder, found = graph.trace.recorder, dict[str, list[_Match]]()
    for product in recorder.products:
        if product.heads is not None:
            channels = graph.channel_of[product.heads]
            sizes = len(channels), len(np.unique(channels))
            found.setdefault(product.module, []).extend(_Match(size, channels) for size in sizes)
    for group in (group for group in graph.groups if group.kind == "experts"):
        owners = {axis.tensor.rpartition(".")[0] for axis in group.axes}
        for path in owners | {owner.rpartition(".")[0] for owner in owners}:
            found.setdefault(path, []).append(_Match(len(group.channels), group.channels))
    return found


def _widths(graph: Graph, module: nn.Module, depth: int = 1) -> Iterator[_Match]:
    """Of the weights of the module and of those this far below it."""
    recorder = graph.trace.recorder
    for weight in (weight for name, weight in module.named_parameters() if name.count(".") <= depth):
        for axis in (Axis(recorder.names.get(id(weight), ""), dim) for dim in range(weight.ndim)):
            if axis in recorder.ledger.axes:
                yield _Match(weight.shape[axis.dim], graph.channels(axis))


def attributes_for(mirrors: Mirrors, module: nn.Module, stays: NDArray[np.bool_]) -> dict[str, dict[str, int]]:
    changed: dict[str, dict[str, int]] = {}
    for (path, name), channels in mirrors.items():
        if (kept := int(stays[channels].sum())) < len(channels):
            changed.setdefault(path, {})[name] = vars(module.get_submodule(path))[name] * kept // len(channels)
    return changed
