"""Choosing a cut: score once, then allocate and verify, pinning what breaks the model until nothing does."""

from collections.abc import Collection, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from prunecli.calibrate.calibration import Context
from prunecli.config.schema import SlimSpec
from prunecli.config.values import cfg_list, cut_kinds
from prunecli.errors import InputError, some_of
from prunecli.graph.groups import Graph, Group
from prunecli.graph.reindex import Choice, Indices, indices_for, reindex
from prunecli.graph.verification import Verifier
from prunecli.job import Job
from prunecli.models.model import Model
from prunecli.models.structure import Structure
from prunecli.progress import progress
from prunecli.slimming.allocation import Target, Unreachable, choice_of
from prunecli.slimming.cfg import cfg_layers, counts_for
from prunecli.slimming.config_keys import config_for
from prunecli.slimming.constraints import Limits, find_limits
from prunecli.slimming.cost import cost_function
from prunecli.slimming.depth import allocate_with_depth
from prunecli.slimming.explanation import explanation
from prunecli.slimming.importance import Importance, Scores
from prunecli.slimming.removable import is_within
from prunecli.slimming.scoring import Ranking, priorities, rank_units
from prunecli.slimming.structure_check import culprits_in, structure_of
from prunecli.usercode import is_code_reference, load_code

_HIDDEN_FROM = 0.75  # of what the widths of the other kinds can save


@dataclass(frozen=True)
class Cut:
    ranking: Ranking
    choice: Choice  # of the groups that lose channels
    indices: Indices
    structure: Structure
    sliced: Mapping[str, torch.Tensor]  # the narrowed weights that were verified, which need not be made again
    scores: Mapping[Group, Scores]  # of the prunable groups
    pinned: Mapping[Group, str]
    kept_modules: Mapping[str, str]  # the blocks and branches whose removal failed, with the reason

    def __bool__(self) -> bool:
        return bool(self.choice or self.structure.removed)


class NothingToSlim(InputError):
    """Every group is pinned."""


def ranks_by_samples(job: Job[SlimSpec]) -> bool:
    return job.data.calibration is not None and job.settings.importance in (None, "reconstruction")


def kinds_to_cut(job: Job[SlimSpec], model: Model) -> Collection[str]:
    """Only samples can say whether a head or a block costs less than the channels that would go in its place."""
    settings = job.settings
    if settings.cut:
        return cut_kinds(settings.cut)
    if not (settings.macs or settings.params) or not ranks_by_samples(job) or _has_cfg(job, model):
        return ("channels",)
    # A token takes as many experts as before, and a block cannot keep a share of itself.
    return {"channels", "heads", *["experts"] * bool(settings.params), *["blocks"] * (settings.scope != "layer")}


def _has_cfg(job: Job[SlimSpec], model: Model) -> bool:
    """A network that is built from a cfg list must still fit its constructor."""
    is_listed = job.settings.cfg is not None or job.checkpoint.cfg or model.reference == "cfg"
    return bool(is_listed or "cfg" in vars(model.module))


def choose_cut(job: Job[SlimSpec], model: Model, graph: Graph, context: Context | None) -> Cut:
    settings, asked, kinds = job.settings, job.settings.importance, kinds_to_cut(job, model)
    if settings.macs and graph.trace.uncounted:
        names = some_of([f"{name} ({operation})" for name, operation in graph.trace.uncounted.items()], 2)
        raise InputError(f"The MACs of {names} cannot be counted, so neither can a share. Use --params or --keep.")
    context = context if ranks_by_samples(job) else None

    def attempt(importance: Importance) -> Cut:
        """With a context, `importance` only says which channels are eligible, and the samples rank them."""
        limits = find_limits(graph, model, settings, importance, kinds)
        if "heads" in kinds and not settings.cut and _needs_hidden(graph, limits, settings):
            limits = find_limits(graph, model, settings, importance, [*kinds, "hidden"])
        ranking = rank_units(model, graph, limits, context, settings.seed or 0)
        return verified_cut(model, graph, ranking, settings, job.quiet)

    if asked is not None and not context:
        return attempt(load_code(asked) if isinstance(asked, str) and is_code_reference(asked) else asked)
    has_scales = "channels" in kinds and any(group.roles["bn"] and not group.pinned for group in graph.groups)
    if has_scales and (_has_cfg(job, model) or not context):
        # Verification may pin everything that BatchNorm ranks, or what it ranks may be too little.
        with suppress(Unreachable), nullcontext() if settings.include or settings.exclude else suppress(NothingToSlim):
            return attempt("bn")
    return attempt("l2")


def _needs_hidden(graph: Graph, limits: Limits, settings: SlimSpec) -> bool:
    """Every block reads the hidden size, so cutting it harms them all. It pays once the rest has little to give."""
    if not any(group.kind == "hidden" and not group.pinned for group in graph.groups):
        return False
    cost = cost_function(graph, list(limits.counts), "macs" if settings.macs else "params")
    least = cost.without(limits.removable)(np.array([counts[0] for counts in limits.counts.values()], np.int64))
    return (1 - (settings.macs or settings.params or 1)) * cost.dense > _HIDDEN_FROM * (cost.dense - least)


def verified_cut(model: Model, graph: Graph, ranking: Ranking, settings: SlimSpec, quiet: bool) -> Cut:
    measure, limits = "macs" if settings.macs else "params" if settings.params else "keep", ranking.limits
    share, per_layer = getattr(settings, measure) or 1.0, settings.scope == "layer"
    target = Target(measure, share, limits.counts, per_layer, settings.round_to == 1, limits.own_shares, limits.equal)
    scores, pinned, kept = priorities(graph, ranking, measure), dict(limits.pinned), dict[str, str]()
    verifier, absent = Verifier(model, graph, partial(config_for, limits.settings), limits.equal), model.absent

    def allocated() -> tuple[Mapping[Group, int], list[str]]:
        if settings.cfg is not None:
            layers = cfg_layers(graph, limits.eligible_by)
            return counts_for(graph, layers, cfg_list(settings.cfg), list(scores), pinned), []
        modules = {path: error for path, error in ranking.modules.items() if path not in kept}
        try:
            cost = cost_function(graph, list(scores), measure)
            counts, removed = allocate_with_depth(cost, scores, ranking, modules, target)
        except Unreachable as error:
            remedy = "Raise the target" + ", lower --round-to" * (settings.round_to != 1)
            raise Unreachable(f"{error}\n{explanation(graph, pinned, kept, measure, remedy)}") from None
        tied = {group for equal in limits.equal for group in equal}
        pairs = zip(scores, counts.tolist(), strict=True)
        return {group: count for group, count in pairs if group in tied or not is_within(group, removed)}, removed

    with progress("Proving the cut", len(scores), quiet) as advance:
        while scores or len(kept) < len(ranking.modules):
            counts, removed = allocated()
            choice = choice_of(scores, counts)
            indices = indices_for(graph, choice)
            sliced = {name: reindex(graph.trace.tensors[name], indices[name]) for name in indices.keys() - absent}
            if choice and (failure := verifier.check(choice, sliced)):
                sliced.clear()
                groups, modules = verifier.culprits(choice, failure), dict[str, str]()
            else:
                structure = structure_of(verifier, limits, choice, removed)
                groups, modules = culprits_in(verifier, limits, choice, sliced, structure)
                if not (groups or modules):
                    return Cut(ranking, choice, indices, structure, sliced, scores, pinned, kept)
            # A config has one value for all its layers, so what pins one pins them all.
            for setting in limits.settings:
                for reason in [groups[group] for group in setting.groups if group in groups][:1]:
                    groups = dict.fromkeys(setting.groups, reason) | groups
            pinned, kept = groups | pinned, kept | modules
            scores = {group: values for group, values in scores.items() if group not in pinned}
            advance(len(groups))
    reasons = explanation(graph, pinned, kept, "params", "Use `sparsify`")
    raise NothingToSlim(f"No channel of this model can be removed.\n{reasons}")
