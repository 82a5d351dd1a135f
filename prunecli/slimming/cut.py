"""Choosing a cut: score once, then allocate and verify, pinning what breaks the model until nothing does."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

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
from prunecli.slimming.cost import Cost, cost_function
from prunecli.slimming.depth import Allocation, allocate_with_depth
from prunecli.slimming.explanation import explanation
from prunecli.slimming.importance import Importance, Scores
from prunecli.slimming.removable import is_within
from prunecli.slimming.scoring import Ranking, priorities, rank_units
from prunecli.slimming.structure_check import culprits_in, structure_of
from prunecli.usercode import is_code_reference, load_code

_HIDDEN_FROM = 0.75  # of what the widths of the other kinds can save
T = TypeVar("T")


@dataclass(frozen=True)
class Quota:
    """How much of what may stay."""

    measure: str  # keep, macs, params or time
    share: float
    cost_of: Callable[[Sequence[Group]], Cost]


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

    allocation: Allocation

    def __bool__(self) -> bool:
        return bool(self.choice or self.structure.removed)

    @property
    def ranking_left(self) -> Ranking:
        """For another cut, which need not find out again what breaks."""
        ranking, errors = self.ranking, self.ranking.errors
        return Ranking(
            replace(ranking.limits, pinned=self.pinned),
            {group: ranking.scores[group] for group in self.scores},
            errors and {group: own for group, own in errors.items() if group in self.scores},
            {path: error for path, error in ranking.modules.items() if path not in self.kept_modules},
        )


class NothingToSlim(InputError):
    """Every group is pinned."""


def ranks_by_samples(job: Job[SlimSpec]) -> bool:
    return job.data.calibration is not None and job.settings.importance in (None, "reconstruction")


def kinds_to_cut(job: Job[SlimSpec], model: Model) -> Collection[str]:
    """Only samples can say whether a head or a block costs less than the channels that would go in its place."""
    settings = job.settings
    if settings.cut:
        return cut_kinds(settings.cut)
    if not (settings.macs or settings.params or settings.is_timed) or not ranks_by_samples(job) or _has_cfg(job, model):
        return ("channels",)
    # A token takes as many experts as before, and a block cannot keep a share of itself.
    return {"channels", "heads", *["experts"] * bool(settings.params), *["blocks"] * (settings.scope != "layer")}


def _has_cfg(job: Job[SlimSpec], model: Model) -> bool:
    """A network that is built from a cfg list must still fit its constructor."""
    is_listed = job.settings.cfg is not None or job.checkpoint.cfg or model.reference == "cfg"
    return bool(is_listed or "cfg" in vars(model.module))


def quota_of(settings: SlimSpec, graph: Graph) -> Quota:
    measure = "macs" if settings.macs else "params" if settings.params else "keep"
    return Quota(measure, getattr(settings, measure) or 1.0, partial(cost_function, graph, measure=measure))


def with_ranking(
    job: Job[SlimSpec], model: Model, graph: Graph, context: Context | None, choose: Callable[[Ranking], T]
) -> T:
    """What `choose` makes of the first ranking that can reach its target."""
    settings, asked, kinds = job.settings, job.settings.importance, kinds_to_cut(job, model)
    if settings.macs and graph.trace.uncounted:
        names = some_of([f"{name} ({operation})" for name, operation in graph.trace.uncounted.items()], 2)
        raise InputError(f"The MACs of {names} cannot be counted, so neither can a share. Use --params or --keep.")
    context = context if ranks_by_samples(job) else None

    def attempt(importance: Importance) -> T:
        """With a context, `importance` only says which channels are eligible, and the samples rank them."""
        limits = find_limits(graph, model, settings, importance, kinds)
        if "heads" in kinds and not settings.cut and _needs_hidden(graph, limits, settings):
            limits = find_limits(graph, model, settings, importance, [*kinds, "hidden"])
        return choose(rank_units(model, graph, limits, context, settings.seed or 0))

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
    cost = cost_function(graph, list(limits.counts), "params" if settings.params else "macs")
    least = cost.without(limits.removable)(np.array([counts[0] for counts in limits.counts.values()], np.int64))
    share = settings.macs or settings.params or 1 / (settings.speedup or 1)
    return (1 - share) * cost.dense > _HIDDEN_FROM * (cost.dense - least)


def allocated(ranking: Ranking, scores: Mapping[Group, Scores], settings: SlimSpec, quota: Quota) -> Allocation:
    """`scores` are the ranking's priorities, for the groups that are still free."""
    limits, per_layer, is_exact = ranking.limits, settings.scope == "layer", settings.round_to == 1
    target = Target(quota.measure, quota.share, limits.counts, per_layer, is_exact, limits.own_shares, limits.equal)
    return allocate_with_depth(quota.cost_of(list(scores)), scores, ranking, ranking.modules, target)


def verified_cut(model: Model, graph: Graph, ranking: Ranking, settings: SlimSpec, quota: Quota, quiet: bool) -> Cut:
    limits, scores = ranking.limits, priorities(ranking, None if quota.measure == "keep" else quota.cost_of)
    pinned, kept = dict(limits.pinned), dict[str, str]()
    verifier, absent = Verifier(model, graph, partial(config_for, limits.settings), limits.equal), model.absent
    tied = {group for equal in limits.equal for group in equal}

    def allocation_now() -> Allocation:
        if settings.cfg is not None:
            layers = cfg_layers(graph, limits.eligible_by)
            return Allocation(counts_for(graph, layers, cfg_list(settings.cfg), list(scores), pinned), [], 0)
        modules = {path: error for path, error in ranking.modules.items() if path not in kept}
        try:
            return allocated(replace(ranking, modules=modules), scores, settings, quota)
        except Unreachable as error:
            remedy = "Raise the target" + ", lower --round-to" * (settings.round_to != 1)
            raise Unreachable(f"{error}\n{explanation(graph, pinned, kept, quota.measure, remedy)}") from None

    with progress("Proving the cut", len(scores), quiet) as advance:
        while scores or len(kept) < len(ranking.modules):
            counts, removed, _ = allocation = allocation_now()
            choice = choice_of(scores, {g: n for g, n in counts.items() if g in tied or not is_within(g, removed)})
            indices = indices_for(graph, choice)
            sliced = {name: reindex(graph.trace.tensors[name], indices[name]) for name in indices.keys() - absent}
            if choice and (failure := verifier.check(choice, sliced)):
                sliced.clear()
                groups, modules = verifier.culprits(choice, failure), dict[str, str]()
            else:
                structure = structure_of(verifier, limits, choice, removed)
                groups, modules = culprits_in(verifier, limits, choice, sliced, structure)
                if not (groups or modules):
                    return Cut(ranking, choice, indices, structure, sliced, scores, pinned, kept, allocation)
            # A config has one value for all its layers, so what pins one pins them all.
            for setting in limits.settings:
                for reason in [groups[group] for group in setting.groups if group in groups][:1]:
                    groups = dict.fromkeys(setting.groups, reason) | groups
            pinned, kept = groups | pinned, kept | modules
            scores = {group: values for group, values in scores.items() if group not in pinned}
            advance(len(groups))
    reasons = explanation(graph, pinned, kept, "params", "Use `sparsify`")
    raise NothingToSlim(f"No channel of this model can be removed.\n{reasons}")
