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
from prunecli.pattern import parse_nm
from prunecli.reporting.advice import recovery_advice
from prunecli.reporting.describe import describe
from prunecli.reporting.pictures import baseline_figures
from prunecli.results import Channels, GroupReport, LayerWidth, Proof, Report
from prunecli.slimming import cfg
from prunecli.slimming.apply import Edited
from prunecli.slimming.constraints import output_side
from prunecli.slimming.cost import cost_function, removable
from prunecli.slimming.cut import Cut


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
    reasons = {axis: cut.pinned.get(group) for group in graph.groups for axis in group.roles["output"]}
    layers = [
        LayerWidth(_layer_name(model, axis), before, after, reasons.get(axis) if before == after else None)
        for axis in graph.trace.recorder.roles["output"]
        for before, after in [(cfg.width(graph, axis, {}), cfg.width(graph, axis, cut.indices))]
    ]
    removed = [scores[~stays[group.channels]] for group, scores in cut.scores.items()]
    prunable, removed_count = sum(map(len, cut.scores.values())), sum(map(len, removed))
    ranked = np.sort(np.concatenate(list(cut.scores.values())))
    is_global = settings.cfg is None and settings.scope != "layer" and not cut.ranking.by_setting
    after, counts = describe(result, job.quiet), np.array([len(kept) for kept in cut.choice.values()], np.int64)
    macs = None if graph.trace.uncounted else round(cost_function(graph, list(cut.choice), "macs")(counts))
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
        threshold=float(ranked[removed_count]) if is_global else None,
        channels=Channels(prunable, prunable - removed_count),
        cfg=edited.cfg or tuple(cfg.cfg_of(graph, cfg.cfg_layers(graph, cut.ranking.eligible_by), cut.indices)),
        layers=tuple(layers),
        notes=(*notes, recovery_advice(job, model.record) if cut.choice else "No channel was removed."),
        groups=describe_groups(model, graph, cut.choice, cut.pinned, {}),
        proof=describe_proof(model, graph, cut.choice) if cut.choice else None,
        takes_cfg=model.reference == "cfg" or takes(type(model.module), "cfg"),
    )


def slim_manifest(job: Job[SlimSpec], model: Model, edited: Edited, dense: Dense, report: Report) -> Manifest:
    earlier, settings = job.checkpoint.manifest or Manifest(), job.settings
    shared = ("keep", "macs", "params", "scope", "round_to", "seed", "include", "exclude", "layers")
    return Manifest(
        earlier.tensors,
        spec={**earlier.spec, "slim": {name: getattr(settings, name) for name in shared if getattr(settings, name)}},
        model={key: value for key, value in earlier.model.items() if key == "classes"} | dict(model.record),
        slimmed={**earlier.slimmed, **edited.shapes},
        groups={**earlier.groups, **edited.groups},
        origin={**dense.figures, "threshold": report.threshold if report.importance == "bn" else None},
    )


def _ranking_notes(graph: Graph, cut: Cut, settings: SlimSpec) -> Iterator[str]:
    if cut.ranking.name == "l2" != settings.importance:
        yield "The model has no BatchNorm scales that can rank prunable channels, so weights ranked them (l2)."
    if cut.ranking.eligible_by == "bn":
        free = [group for group in graph.groups if not group.pinned]
        ranked, reachable = (
            removable(graph, groups, "params") for groups in ([g for g in free if g.roles["bn"]], free)
        )
        if ranked < 0.5 * reachable:
            yield (
                f"BatchNorm ranks the channels of only {ranked / reachable:.0%} of the prunable weights. "
                "--importance l2 reaches them all."
            )
    prunable = sum(map(len, cut.scores.values()))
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
