"""What a Hugging Face config can say of a cut, so that plain `from_pretrained` loads the result.

Names only suggest keys. What each one governs is found by building the model with a lower value and comparing shapes.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from prunecli.graph.groups import Graph, Group
from prunecli.graph.reindex import Choice, Indices, indices_for, shape_after
from prunecli.models.adapters import huggingface_config as configs
from prunecli.models.model import Model
from prunecli.models.structure import is_inside

_KEYS = {
    "channels": re.compile(r"intermediate|ffn|ff_|_ff$|^dff$|n_inner|hidden_dim|mlp_dim|feedforward"),
    "heads": re.compile(r"heads?(_kv)?$"),
    "experts": re.compile(r"^(moe_)?(num|n)_(local_|routed_)?experts$"),
    "hidden": re.compile(r"^(hidden_size|d_model|n_embd|dim|embed_dim)$"),
}
_DEPTH = re.compile(r"layers?$|depth$")


@dataclass(frozen=True)
class Setting:
    """Keys whose values are all proportional to the widths of these groups."""

    values: Mapping[str, int]
    groups: Sequence[Group]
    held: Mapping[str, int] = field(default_factory=dict)  # a head size, which would otherwise be derived anew

    def changes(self, kept: int, of: int) -> dict[str, int]:
        return {**self.held, **{key: value * kept // of for key, value in self.values.items()}}


def config_for(settings: Sequence[Setting], choice: Choice) -> dict[str, int]:
    """Of the settings whose groups have all lost the same share."""
    changes: dict[str, int] = {}
    for setting in settings:
        (kept, of), *rest = [(len(choice.get(g, g.channels)), len(g.channels)) for g in setting.groups]
        if kept < of and all(own * of == kept * width for own, width in rest):
            changes |= setting.changes(kept, of)
    return changes


def find_settings(graph: Graph, model: Model, groups: Sequence[Group]) -> list[Setting]:
    """Those that govern some of these groups."""
    entries, found = dict(configs.entries(model.module.config)), list[Setting]()
    for trial, count in _trials(graph, entries, groups):
        if not any(setting.values.keys() & trial.values.keys() for setting in found):
            found += filter(None, [_tried(graph, model, trial, count)])
    return [setting for setting in found if not set(groups).isdisjoint(setting.groups)]


def _trials(graph: Graph, entries: Mapping[str, Any], groups: Sequence[Group]) -> Iterator[tuple[Setting, int]]:
    """Each with the number of steps in which its values can fall."""
    tensors, stacks = graph.trace.tensors, graph.trace.recorder.stacks
    groups = [
        g
        for g in groups
        if g.kind != "channels" or tensors[g.first_layer.tensor].ndim == 2 or g.first_layer.tensor in stacks
    ]
    widths = {kind: {len(group.channels) for group in groups if group.kind == kind} for kind in _KEYS}
    for prefix in dict.fromkeys(key[: key.rfind(".") + 1] for key in entries):
        own = {key: value for key, value in entries.items() if key[: key.rfind(".") + 1] == prefix}
        keys = {
            kind: {key: value for key, value in own.items() if names.search(key[len(prefix) :]) and type(value) is int}
            for kind, names in _KEYS.items()
        }
        if own.get(f"{prefix}n_inner", 0) is None and widths["channels"]:  # GPT-2 leaves it to a default
            keys["channels"][f"{prefix}n_inner"] = max(widths["channels"])
        size, heads = max(keys["hidden"].values(), default=0), {k: n for k, n in keys["heads"].items() if n > 1}
        has_size = f"{prefix}head_dim" in own and heads
        held = {f"{prefix}head_dim": own[f"{prefix}head_dim"] or size // max(heads.values())} if has_size else {}
        for kind in ("channels", "experts", "hidden"):
            for key, value in keys[kind].items():
                if value in widths[kind]:
                    yield Setting({key: value}, (), held if kind == "hidden" else {}), value
        if heads and widths["heads"]:
            yield Setting(heads, (), held), min(heads.values())
        if heads and size in widths["hidden"]:  # with no key for the head size, the two can only fall together
            yield Setting(heads | keys["hidden"], ()), min(heads.values())


def _tried(graph: Graph, model: Model, trial: Setting, count: int) -> Setting | None:
    module = model.module
    lower = sorted({count // 2, *range(max(count - 3, 1), count)} - {0}, key=lambda kept: kept != count // 2)
    kept = next((kept for kept in lower if configs.changed_config(module, trial.changes(kept, count))), None)
    if kept is None or (built := configs.rebuilt(module, trial.changes(kept, count))) is None:
        return None
    shapes, tensors = configs.shapes_in(built), graph.trace.tensors
    groups = [
        group
        for group in graph.groups
        for name, axis in [group.first_layer]
        if name in shapes and shapes[name][axis] < tensors[name].shape[axis]
    ]
    indices = indices_for(graph, {group: group.channels[: len(group.channels) * kept // count] for group in groups})
    # A scalar buffer, such as √width for the embeddings, is computed anew too.
    has_scale = any(b.numel() == 1 and b.is_floating_point() for b in module.buffers())
    # Smaller heads give the same shapes as fewer do.
    is_miscounted = any(g.kind == "heads" for g in groups) and not any(map(_KEYS["heads"].search, trial.values))
    if not groups or is_miscounted or not has_shapes(graph, shapes, indices) or configs.other_constant(module, built):
        return None
    return None if has_scale and any(g.kind == "hidden" for g in groups) else Setting(trial.values, groups, trial.held)


def has_shapes(graph: Graph, shapes: Mapping[str, tuple[int, ...]], indices: Indices) -> bool:
    expected = {name: shape_after(tensor.shape, indices.get(name, {})) for name, tensor in graph.trace.tensors.items()}
    return all(shapes.get(name) == shape for name, shape in expected.items())


def refused_counts(model: Model, setting: Setting, group: Group) -> set[int]:
    """Some configs insist that the head count divides the hidden size."""
    width = len(group.channels)
    tried = range(1, width) if group.kind == "heads" else range(8, width, 8) if group.kind == "hidden" else ()
    return {kept for kept in tried if not configs.changed_config(model.module, setting.changes(kept, width))}


def depth_keys(graph: Graph, model: Model) -> dict[str, str]:
    """By list of blocks, the key that says how many it has."""
    module, found = model.module, dict[str, str]()
    entries, names = dict(configs.entries(module.config)), configs.shapes_in(module).keys()
    stacks = {
        path.rpartition(".")[0] for path in graph.trace.recorder.residuals.found if path.rpartition(".")[2].isdigit()
    }
    depths = {stack: len(module.get_submodule(stack)._modules) for stack in sorted(stacks)}
    for key, depth in entries.items():
        if _DEPTH.search(key) and type(depth) is int and depth > 1 and depth in depths.values():
            built = configs.rebuilt(module, _shallower(entries, key, [depth - 1]))
            lost = built and names - configs.shapes_in(built).keys()
            last = {stack: {name for name in names if is_inside(name, [f"{stack}.{depth - 1}"])} for stack in depths}
            found |= {stack: key for stack in depths if lost and lost == last[stack]}
    return found


def depth_changes(model: Model, keys: Mapping[str, str], deleted: Collection[str]) -> dict[str, Any]:
    entries, changes = dict(configs.entries(model.module.config)) if deleted else {}, dict[str, Any]()
    for stack, key in keys.items():
        if gone := [int(path.rpartition(".")[2]) for path in deleted if path.rpartition(".")[0] == stack]:
            changes |= _shallower(entries, key, gone)
    return changes


def _shallower(entries: Mapping[str, Any], key: str, gone: Sequence[int]) -> dict[str, Any]:
    """A list with an entry for each layer, such as `layer_types`, loses those of the layers that go."""
    prefix, depth = key[: key.rfind(".") + 1], entries[key]
    lists = {
        name: [item for index, item in enumerate(value) if index not in gone]
        for name, value in entries.items()
        if isinstance(value, list) and len(value) == depth and re.fullmatch(rf"{re.escape(prefix)}\w*layer\w*", name)
    }
    return {key: depth - len(gone), **lists}
