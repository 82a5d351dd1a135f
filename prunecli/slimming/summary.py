"""What the report and the manifest say about a cut."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from prunecli.checkpoint.manifest import Manifest
from prunecli.config.schema import SlimSpec
from prunecli.errors import some_of
from prunecli.graph.groups import Graph, Group
from prunecli.graph.labels import Axis
from prunecli.graph.macs import uncounted_notes
from prunecli.graph.reindex import Choice, reordered, survivors
from prunecli.graph.verification import exact_part
from prunecli.job import Job
from prunecli.models.inputs import tensors_in
from prunecli.models.model import Model
from prunecli.models.on_demand import untouched_notes
from prunecli.models.reference import takes
from prunecli.models.structure import is_inside, renumbered
from prunecli.pattern import parse_nm
from prunecli.reporting.advice import recovery_advice
from prunecli.reporting.describe import describe
from prunecli.reporting.pictures import baseline_figures
from prunecli.results import Channels, GroupReport, LayerWidth, Proof, Report, plain
from prunecli.slimming import cfg
from prunecli.slimming.apply import Edited
from prunecli.slimming.constraints import output_side
from prunecli.slimming.cost import cost_function, removable
from prunecli.slimming.cut import Cut
from prunecli.slimming.explanation import NO_RULE
from prunecli.slimming.removable import is_within


def describe_groups(
    model: Model,
    graph: Graph,
    choice: Choice,
    pinned: Mapping[Group, str],
    gains: Mapping[Group, float],
    removed: Sequence[str] = (),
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
            () if is_within(group, list(removed)) else tuple(index[stays[channels[index]]].tolist()),
            pinned.get(group),
            gains.get(group),
            group.kind,
        )

    return tuple(map(group_report, graph.groups))


def describe_proof(model: Model, graph: Graph, choice: Choice) -> Proof:
    exact = len(exact_part(choice))
    return Proof(
        0 if model.examples is None else 1 + len(model.further_examples),
        len(next(tensors_in(model.samples.values))) if model.samples else 0,
        exact,
        len(choice) - exact,
        tuple(map(model.name_on_disk, graph.trace.unused)),
    )


def _layer_name(model: Model, axis: Axis) -> str:
    return model.name_on_disk(axis.tensor).rpartition(".")[0] or axis.tensor


class Dense(NamedTuple):
    report: Report
    figures: Mapping[str, Any]  # that the manifest keeps, for a later HTML page


def describe_dense(job: Job[SlimSpec], graph: Graph) -> Dense:
    report = describe(job.checkpoint, job.quiet)
    macs = None if graph.trace.uncounted else graph.trace.macs
    report = replace(report, totals=report.totals and replace(report.totals, macs=macs))
    return Dense(report, baseline_figures(job.checkpoint, report))


def describe_slimmed(
    job: Job[SlimSpec], model: Model, graph: Graph, cut: Cut, dense: Report, edited: Edited, notes: Sequence[str]
) -> Report:
    settings, result, stays = job.settings, edited.checkpoint, survivors(graph, cut.choice)
    limits, gone = cut.ranking.limits, list(cut.structure.removed)
    left = {**cut.choice, **{group: group.channels[:0] for group in graph.groups if gone and is_within(group, gone)}}
    scores = {group: own for group, own in cut.scores.items() if group.kind in ("channels", "hidden")}
    ranked = np.sort(np.concatenate([np.empty(0), *scores.values()]))
    kept = sum(len(left.get(group, group.channels)) for group in scores)
    is_global = settings.cfg is None and settings.scope != "layer" and not limits.settings and kept > 0
    threshold = float(ranked[sum(int((~stays[group.channels]).sum()) for group in scores)]) if is_global else None
    after, counts = describe(result, job.quiet), np.array([len(own) for own in cut.choice.values()], np.int64)
    cost = cost_function(graph, list(cut.choice), "macs").without(gone)
    macs = None if graph.trace.uncounted else round(cost(counts))
    size = result.tensor_bytes if job.changes_form else result.size
    notes = [*notes, *_ranking_notes(graph, cut, settings), *uncounted_notes(graph.trace.uncounted)]
    notes += [*_pattern_notes(dense, edited), *(() if job.changes_form else untouched_notes(result, model))]
    return Report(
        "slim",
        None,
        model=model.summary,
        before=dense.totals,
        totals=after.totals and replace(after.totals, macs=macs, bytes=size),
        tensors=after.tensors,
        importance=cut.ranking.name,
        threshold=threshold,
        channels=Channels(len(ranked), kept),
        heads=_count(graph, left, gone, "heads"),
        experts=_count(graph, left, gone, "experts"),
        removed=tuple(path for path, _ in model.module.named_modules() if path in gone),
        cfg=edited.cfg or tuple(cfg.cfg_of(graph, cfg.cfg_layers(graph, limits.eligible_by), cut.indices)),
        layers=tuple(_layer_widths(model, graph, cut)),
        notes=(*notes, *(recovery_advice(job, model.record) if cut else ["No channel was removed."])),
        groups=describe_groups(model, graph, cut.choice, cut.pinned, {}, gone),
        proof=describe_proof(model, graph, cut.choice) if cut else None,
        takes_cfg=model.reference == "cfg" or takes(type(model.module), "cfg"),
    )


def _layer_widths(model: Model, graph: Graph, cut: Cut) -> Iterator[LayerWidth]:
    """Every layer with a weight matrix. One that is removed has no outputs left."""
    recorder, gone = graph.trace.recorder, cut.structure.removed
    reasons = {axis: cut.pinned.get(group) for group in graph.groups for axis in group.roles["output"]}
    for axis in recorder.roles["output"]:
        before = cfg.width(graph, axis, {})
        after = 0 if is_inside(axis.tensor, gone) else cfg.width(graph, axis, cut.indices)
        yield LayerWidth(_layer_name(model, axis), before, after, reasons.get(axis) if before == after else None)
    listed = {axis.tensor for axis in recorder.roles["output"]} | {
        n for n in graph.trace.tensors if n.endswith("_mask")
    }
    owners = {axis: group for group in graph.groups for axis in group.axes}
    for name, tensor in graph.trace.tensors.items():
        is_layer = "weight" in name.rpartition(".")[2] or (tensor.ndim == 3 and "experts" in name)
        if name not in listed and tensor.ndim > 1 and is_layer:
            axis = Axis(name, 0)
            after = 0 if is_inside(name, gone) else cfg.width(graph, axis, cut.indices)
            reason = cut.pinned.get(owners[axis]) if axis in owners else NO_RULE
            reason = (
                "it never ran" if name in graph.trace.unused else "it has one output" if len(tensor) == 1 else reason
            )
            yield LayerWidth(_layer_name(model, axis), len(tensor), after, reason if after == len(tensor) else None)


def _count(graph: Graph, left: Choice, gone: Sequence[str], kind: str) -> Channels | None:
    """Over all layers. Query heads that share a key head count singly."""
    stays = survivors(graph, left)
    if kind == "heads":
        sets = {product.module: product.heads for product in graph.trace.products if product.heads is not None}
    else:
        sets = {group.first_layer.tensor: group.channels for group in graph.groups if group.kind == kind}
    total = sum(map(len, sets.values()))
    kept = sum(int(stays[graph.channel_of[own]].sum()) for path, own in sets.items() if not is_inside(path, gone))
    return Channels(total, kept) if kept < total else None


def slim_manifest(job: Job[SlimSpec], model: Model, edited: Edited, dense: Dense, report: Report) -> Manifest:
    earlier, settings = job.checkpoint.manifest or Manifest(), job.settings
    shared = "keep macs params speedup max_drop cut scope round_to seed include exclude layers".split()
    threshold = report.threshold if report.importance == "bn" else None
    structure = edited.structure

    def by_tensor(entries: Mapping[str, Any]) -> dict[str, Any]:
        return {new: entry for name, entry in entries.items() if (new := edited.moves.get(name, name))}

    def by_module(entries: Mapping[str, Any]) -> dict[str, Any]:
        return {
            renumbered(p, structure.deleted): own for p, own in entries.items() if not is_inside(p, structure.removed)
        }

    attributes = {
        path: {name: n for name, n in {**earlier.attributes.get(path, {}), **own}.items() if type(n) is int}
        for path, own in {**earlier.attributes, **structure.attributes}.items()
    }
    replaced = {
        renumbered(p, structure.deleted): own for p, own in structure.removed.items() if p not in structure.deleted
    }
    return Manifest(
        by_tensor(earlier.tensors),
        spec={**earlier.spec, "slim": {name: getattr(settings, name) for name in shared if getattr(settings, name)}},
        model={key: value for key, value in earlier.model.items() if key == "classes"} | dict(model.record),
        slimmed=by_tensor({**earlier.slimmed, **edited.shapes}),
        groups=by_module({**earlier.groups, **edited.groups}),
        attributes=by_module({path: own for path, own in attributes.items() if own}),
        removed=by_module(earlier.removed) | replaced,
        origin={**dense.figures, "threshold": threshold, "frontier": plain(report.frontier)},
    )


def _ranking_notes(graph: Graph, cut: Cut, settings: SlimSpec) -> Iterator[str]:
    if cut.ranking.name == "l2" != settings.importance and any(group.roles["bn"] for group in cut.scores):
        yield "The channels that BatchNorm ranks are too few for the target, so weights ranked them all (l2)."
    elif cut.ranking.name == "l2" != settings.importance:
        yield "The model has no BatchNorm scales that can rank prunable channels, so weights ranked them (l2)."
    yield from (f"{path} stays: {reason}." for path, reason in list(cut.kept_modules.items())[:1])
    if cut.ranking.limits.eligible_by == "bn":
        free = [group for group in graph.groups if not group.pinned]
        ranked, reachable = (
            removable(graph, groups, "params") for groups in ([g for g in free if g.roles["bn"]], free)
        )
        if ranked < 0.5 * reachable:
            yield (
                f"BatchNorm ranks the channels of only {ranked / reachable:.0%} of the prunable weights. "
                "--importance l2 reaches them all."
            )
    prunable = sum(map(len, cut.scores.values())) or 1
    kept = 1 - sum(len(group.channels) - len(own) for group, own in cut.choice.items()) / prunable
    if settings.keep is not None and abs(kept - settings.keep) > max(0.03, 1 / prunable):
        yield f"{kept:.0%} of the channels were kept, the nearest that the rounding allows; see --round-to."


def _pattern_notes(dense: Report, edited: Edited) -> tuple[str, ...]:
    broken = [
        row.name
        for row in dense.tensors
        if parse_nm(row.pattern or "") and row.axis is not None
        if edited.shapes.get(row.name, row.shape)[row.axis] != row.shape[row.axis]
    ]
    return (f"Slimming broke the N:M pattern of {some_of(broken, 2)}. Slim first, then sparsify.",) if broken else ()
