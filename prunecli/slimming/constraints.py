"""Limits on a cut that come from outside the graph: the user's globs, and a Hugging Face config."""

from collections.abc import Mapping, Sequence

from prunecli.checkpoint.table import Checkpoint
from prunecli.config.schema import SlimSpec
from prunecli.globs import Named, matching, matching_any
from prunecli.graph.groups import Graph, Group
from prunecli.graph.labels import Axis
from prunecli.models.adapters import huggingface
from prunecli.models.model import Model
from prunecli.slimming.importance import Importance, ranked_axes

BySetting = Mapping[tuple[str, ...], Sequence[Group]]  # config keys of one value, and the groups of that width


def apply_globs(graph: Graph, model: Model, settings: SlimSpec) -> tuple[dict[Group, str], dict[Group, float]]:
    """The groups to leave alone, and those with a share of their own. A glob names a layer's outputs."""
    if not (settings.include or settings.exclude or settings.layers):
        return {}, {}
    names = list(graph.trace.tensors)
    modules = dict(model.module.named_modules(remove_duplicate=False))
    items = [
        Named(
            (model.name_on_disk(name), name),
            tuple(base.__name__ for base in type(modules.get(name.rpartition(".")[0])).__mro__[:-2]),
        )
        for name in names
    ]

    def groups_of(indices: set[int]) -> list[Group]:
        matched = {names[index] for index in indices}
        return [group for group in graph.groups if any(axis.tensor in matched for axis in output_side(group))]

    included = groups_of(matching_any(settings.include, items, "--include")) if settings.include else graph.groups
    left_alone = dict.fromkeys(set(graph.groups) - set(included), "not included")
    left_alone |= dict.fromkeys(groups_of(matching_any(settings.exclude, items, "--exclude")), "excluded")
    shares = {
        group: share for glob, share in settings.layers.items() for group in groups_of(matching(glob, items, "layers"))
    }
    return left_alone, shares


def output_side(group: Group) -> list[Axis]:
    """The axes of the layers that make or rescale the channels, rather than read them."""
    return [axis for axis in group.axes if axis not in group.roles["input"] or axis in group.roles["output"]]


def config_widths(graph: Graph, model: Model, checkpoint: Checkpoint, importance: Importance) -> BySetting:
    """One number in config.json sets the width of every MLP, so `from_pretrained` needs them equal."""
    if model.info.library != "transformers":
        return {}
    settings = huggingface.width_settings(checkpoint.state_dicts[0].config)
    found: dict[tuple[str, ...], list[Group]] = {}
    for group in graph.groups:
        keys = tuple(key for key, value in settings.items() if value == len(group.channels))
        is_mlp = graph.trace.tensors[group.first_layer.tensor].ndim == 2
        if keys and is_mlp and not group.pinned and ranked_axes(group, importance):
            found.setdefault(keys, []).append(group)
    return found


def without_setting(graph: Graph, by_setting: BySetting) -> dict[Group, str]:
    governed = {group for groups in by_setting.values() for group in groups}
    others = (group for group in graph.groups if governed and group not in governed)
    return dict.fromkeys(others, "config.json has no setting for this width")
