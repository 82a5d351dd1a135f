"""What the report says about a cut."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from prunecli.channels import cfg
from prunecli.channels.constraints import output_side
from prunecli.channels.cost import cost_function
from prunecli.channels.cut import Cut
from prunecli.channels.groups import Graph, Group
from prunecli.channels.importance import Importance
from prunecli.channels.labels import Axis
from prunecli.channels.reindex import Choice, is_reordering, reordered, survivors
from prunecli.models.inputs import tensors_in
from prunecli.models.model import Model
from prunecli.models.reference import takes
from prunecli.reporting.report import Channels, GroupReport, LayerWidth, Proof, Report


def describe_groups(
    model: Model, graph: Graph, choice: Choice, pinned: Mapping[Group, str], gains: Mapping[Group, float]
) -> tuple[GroupReport, ...]:
    stays, layer_name = survivors(graph, choice), partial(_layer_name, model)

    def group_report(group: Group) -> GroupReport:
        channels = graph.channels(group.first_layer)
        index = reordered(graph, choice, group.first_layer)[np.isin(channels, group.channels)]
        makers = [*group.roles["output"], *output_side(group)]
        return GroupReport(
            tuple(dict.fromkeys(map(layer_name, makers))),
            tuple(dict.fromkeys(map(layer_name, group.roles["input"]))),
            len(index),
            tuple(index[stays[channels[index]]].tolist()),
            pinned.get(group),
            gains.get(group),
        )

    return tuple(map(group_report, graph.groups))


def describe_proof(model: Model, graph: Graph, choice: Choice) -> Proof:
    exact = sum(not group.is_mixed or is_reordering(group, kept) for group, kept in choice.items())
    return Proof(
        0 if model.examples is None else 1 + len(model.further_examples),
        len(next(tensors_in(model.samples.values))) if model.samples else 0,
        exact,
        len(choice) - exact,
        tuple(map(model.name_on_disk, graph.trace.unused)),
    )


def _layer_name(model: Model, axis: Axis) -> str:
    return model.name_on_disk(axis.tensor).rpartition(".")[0] or axis.tensor


def describe_cut(model: Model, graph: Graph, cut: Cut, importance: Importance, is_global: bool) -> Report:
    stays = survivors(graph, cut.choice)
    reasons = {axis: cut.pinned.get(group) for group in graph.groups for axis in group.roles["output"]}
    layers = [
        LayerWidth(_layer_name(model, axis), before, after, reasons.get(axis) if before == after else None)
        for axis in graph.trace.recorder.roles["output"]
        for before, after in [(cfg.width(graph, axis, {}), cfg.width(graph, axis, cut.indices))]
    ]
    removed = [scores[~stays[group.channels]] for group, scores in cut.scores.items()]
    prunable, removed_count = sum(map(len, cut.scores.values())), sum(map(len, removed))
    ranked = np.sort(np.concatenate(list(cut.scores.values())))
    return Report(
        "slim",
        None,
        threshold=float(ranked[removed_count]) if is_global else None,
        channels=Channels(prunable, prunable - removed_count),
        cfg=tuple(cfg.cfg_of(graph, cfg.cfg_layers(graph, importance), cut.indices)),
        layers=tuple(layers),
        groups=describe_groups(model, graph, cut.choice, cut.pinned, {}),
        proof=describe_proof(model, graph, cut.choice) if cut.choice else None,
        takes_cfg=model.reference == "cfg" or takes(type(model.module), "cfg"),
    )


def macs_after(graph: Graph, cut: Cut) -> int:
    counts = np.array([len(kept) for kept in cut.choice.values()], np.int64)
    return round(cost_function(graph, list(cut.choice), "macs")(counts))


def notes_on(graph: Graph, cut: Cut, importance: Importance, keep: float | None, was_default: bool) -> tuple[str, ...]:
    notes = []
    if was_default and importance == "l2":
        notes.append("The model has no BatchNorm scales that can rank prunable channels, so weights ranked them (l2).")
    if importance == "bn":
        free = [group for group in graph.groups if not group.pinned]
        ranked, reachable = (_parameters_in(graph, groups) for groups in ([g for g in free if g.roles["bn"]], free))
        if ranked < 0.5 * reachable:
            notes.append(
                f"BatchNorm ranks the channels of only {ranked / reachable:.0%} of the prunable weights. "
                "--importance l2 reaches them all."
            )
    prunable = sum(map(len, cut.scores.values()))
    kept = 1 - sum(len(group.channels) - len(own) for group, own in cut.choice.items()) / prunable
    if keep is not None and abs(kept - keep) > max(0.03, 1 / prunable):
        notes.append(f"{kept:.0%} of the channels were kept, the nearest that the rounding allows; see --round-to.")
    return tuple(notes)


def _parameters_in(graph: Graph, groups: list[Group]) -> float:
    """The parameters that would go if these groups went entirely."""
    cost = cost_function(graph, groups, "params")
    full = np.array([len(group.channels) for group in groups], np.int64)
    return cost(full) - cost(0 * full)
