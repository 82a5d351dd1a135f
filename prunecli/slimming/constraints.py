"""What may go at all: the limits that come from `--cut`, the user's globs and a Hugging Face config."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from prunecli.config.schema import SlimSpec
from prunecli.errors import InputError
from prunecli.globs import Named, matching, matching_any
from prunecli.graph.attention_rules import ATTENTION
from prunecli.graph.groups import Graph, Group
from prunecli.graph.labels import Axis
from prunecli.models.model import Model
from prunecli.models.structure import Removal
from prunecli.slimming.config_keys import Setting, depth_keys, find_settings, refused_counts
from prunecli.slimming.importance import Importance, ranked_axes
from prunecli.slimming.removable import removable_modules
from prunecli.slimming.widths import allowed_counts

NO_SETTING = "config.json has no setting for this width"
NOT_ASKED = {
    "channels": "--cut leaves out channels",
    "heads": ATTENTION,
    "experts": "they choose the experts",
    "hidden": "they are a transformer's residual stream",
}
_NORMS = {"bn": "BatchNorm", "ln": "LayerNorm or GroupNorm"}


@dataclass(frozen=True)
class Limits:
    eligible_by: Importance  # the channels that this criterion can score may go: for "bn", those behind a BatchNorm
    counts: Mapping[Group, Sequence[int]]  # for each group that may be cut, how many it may keep
    pinned: Mapping[Group, str]  # the other groups, with the reason
    own_shares: Mapping[Group, float]  # from the spec's `layers`
    equal: Sequence[Sequence[Group]]  # sets of groups that must keep one share
    settings: Sequence[Setting]
    removable: Mapping[str, Removal]  # blocks and branches
    depth_keys: Mapping[str, str]
    must_load: bool  # with plain `from_pretrained`


def find_limits(graph: Graph, model: Model, spec: SlimSpec, importance: Importance, kinds: Collection[str]) -> Limits:
    if importance in _NORMS and not any(ranked_axes(group, importance) for group in graph.groups):
        raise InputError(
            f"The model has no {_NORMS[str(importance)]} scales to rank; they may have been fused away. "
            "Use --importance l2, l1, random or your own function."
        )
    left_alone, own_shares, spared = _apply_globs(graph, model, spec)
    unasked = {group: NOT_ASKED[group.kind] for group in graph.groups if group.kind not in kinds}
    pinned = {group: why for group in graph.groups if (why := _reason(group, unasked, importance))}
    # A bare state dict has no config to change.
    is_hugging_face, stacks = model.info.library == "transformers" and bool(model.config), graph.trace.recorder.stacks

    # Experts are saved one by one, and only the config says how to stack them again.
    stacked = [group for group in graph.groups if group.kind != "hidden" and stacks & {a.tensor for a in group.axes}]
    wanted = graph.groups if spec.scope != "global" else stacked
    # Whether the output can load is decided by its MLPs, even if they are not to be cut.
    tried = [g for g in wanted if not g.pinned and (g not in pinned or pinned[g] == NOT_ASKED["channels"])]
    settings = find_settings(graph, model, tried) if is_hugging_face and tried else []
    must_load = spec.scope != "global" and bool(settings)
    for setting in (own for own in settings if any(g.kind == "hidden" and g not in pinned for g in own.groups)):
        pinned = {g: why for g, why in pinned.items() if g.pinned or g not in setting.groups}  # they cannot stay behind
    # A glob may set a layer apart, at the price of `from_pretrained`. Heads and experts go everywhere or nowhere.
    settings = [
        setting
        for setting in settings
        if all(group.kind == "channels" and group not in stacked for group in setting.groups)
        or not any(group in pinned or group in left_alone or group in own_shares for group in setting.groups)
    ]
    governed = {group: setting for setting in settings for group in setting.groups}
    bound = graph.groups if must_load else stacked if is_hugging_face else ()
    pinned = {group: NO_SETTING for group in bound if group not in governed} | left_alone | pinned

    quantizes = is_hugging_face and model.info.task == "language"
    counts = {g: allowed_counts(graph, g, spec.round_to, quantizes) for g in graph.groups if g not in pinned}
    for setting in settings:
        for group in [group for group in setting.groups if group in counts][:1]:
            refused = refused_counts(model, setting, group)
            counts[group] = [count for count in counts[group] if count not in refused]
    equal = [setting.groups for setting in settings] + list(map(graph.groups_with, graph.trace.recorder.equal.values()))
    depths = depth_keys(graph, model) if is_hugging_face and "blocks" in kinds else {}
    removable = removable_modules(graph, model, spared, depths, must_load) if "blocks" in kinds else {}
    return Limits(importance, counts, pinned, own_shares, equal, settings, removable, depths, must_load)


def _reason(group: Group, unasked: Mapping[Group, str], importance: Importance) -> str | None:
    if group.pinned or group in unasked:
        return group.pinned or unasked[group]
    is_ranked = group.kind != "channels" or ranked_axes(group, importance)
    return None if is_ranked else f"no {_NORMS[str(importance)]} scale ranks them"


def _apply_globs(graph: Graph, model: Model, spec: SlimSpec) -> tuple[dict[Group, str], dict[Group, float], set[str]]:
    """The groups to leave alone, those with a share of their own, and the weights whose block must stay.

    A glob names a layer's outputs.
    """
    if not (spec.include or spec.exclude or spec.layers):
        return {}, {}, set()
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

    everything = set(range(len(names)))
    included = matching_any(spec.include, items, "--include") if spec.include else everything
    excluded = matching_any(spec.exclude, items, "--exclude")
    left_alone = dict.fromkeys(set(graph.groups) - set(groups_of(included)), "not included")
    left_alone |= dict.fromkeys(groups_of(excluded), "excluded")
    named = {glob: matching(glob, items, "layers") for glob in spec.layers}
    shares = {group: share for glob, share in spec.layers.items() for group in groups_of(named[glob])}
    spared = excluded.union(
        *named.values(), {i for i in everything - included if graph.trace.tensors[names[i]].ndim > 1}
    )
    return left_alone, shares, {names[index] for index in spared}


def output_side(group: Group) -> list[Axis]:
    """The axes of the layers that make or rescale the channels, rather than read them."""
    return [axis for axis in group.axes if axis not in group.roles["input"] or axis in group.roles["output"]]
