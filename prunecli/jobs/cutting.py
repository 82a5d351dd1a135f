"""The steps of `slim` that choose the channels and, given samples, repair the model without them."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from prunecli.channels.constraints import BySetting, apply_globs, config_widths, without_setting
from prunecli.channels.cut import Cut, NothingToSlim, default_importance, find_cut
from prunecli.channels.groups import Graph, Group
from prunecli.channels.importance import Importance, score
from prunecli.channels.reindex import output_indices
from prunecli.channels.selection import Target
from prunecli.checkpoint.destination import Destination
from prunecli.checkpoint.table import Checkpoint
from prunecli.jobs.calibrating import origin_of
from prunecli.jobs.copies import Repair, repair_copies
from prunecli.jobs.modelling import with_layer_kinds
from prunecli.models.blocks import find_blocks
from prunecli.models.model import Model
from prunecli.pattern import Unstructured
from prunecli.recovery.brief import Brief, brief_for
from prunecli.recovery.calibration import Setting
from prunecli.recovery.ranking import reconstruction_scores
from prunecli.sparsity.plan import plan
from prunecli.spec import Selection, SlimSpec
from prunecli.spec_values import cfg_list
from prunecli.usercode import is_code_reference, load_code


class Chosen(NamedTuple):
    cut: Cut
    ranking: Importance  # whose channels were prunable
    by_setting: BySetting
    ranked_by: str


def choose_cut(
    checkpoint: Checkpoint, model: Model, graph: Graph, settings: SlimSpec, setting: Setting | None, quiet: bool
) -> Chosen:
    asked, seed = settings.importance, settings.seed or 0
    is_measured = setting is not None and asked in (None, "reconstruction")
    measure = "macs" if settings.macs else "params" if settings.params else "keep"

    def attempt(ranking: Importance) -> Chosen:
        left_alone, own_shares = apply_globs(graph, model, settings)
        by_setting = config_widths(graph, model, checkpoint, ranking) if settings.scope != "global" else {}
        left_alone = without_setting(graph, by_setting) | left_alone
        target = _target(settings, measure, own_shares, list(by_setting.values()))
        scorer, name = partial(score, graph, ranking, seed), ranking if isinstance(ranking, str) else "custom"
        if setting and is_measured:
            scorer, name = partial(reconstruction_scores, model, graph, setting, measure, seed), "reconstruction"
        return Chosen(find_cut(model, graph, ranking, target, left_alone, scorer, quiet), ranking, by_setting, name)

    if asked is not None and not is_measured:
        return attempt(load_code(asked) if isinstance(asked, str) and is_code_reference(asked) else asked)
    # A network that is built from a cfg list must still fit its constructor.
    has_cfg = settings.cfg is not None or checkpoint.cfg or model.reference == "cfg" or "cfg" in vars(model.module)
    ranking = "l2" if is_measured and not has_cfg else default_importance(graph)
    try:
        return attempt(ranking)
    except NothingToSlim:
        if ranking == "l2" or settings.include or settings.exclude:
            raise
        return attempt("l2")  # the proof pinned everything that BatchNorm ranks


def _target(
    settings: SlimSpec, measure: str, own_shares: Mapping[Group, float], equal: Sequence[Sequence[Group]]
) -> Target | Sequence[int | str]:
    if settings.cfg is not None:
        return cfg_list(settings.cfg)
    share = settings.macs or settings.params or settings.keep or 1.0
    return Target(measure, share, settings.scope == "layer", settings.round_to, own_shares, equal)


def repair_cut(
    checkpoint: Checkpoint,
    model: Model,
    graph: Graph,
    cut: Cut,
    settings: SlimSpec,
    setting: Setting | None,
    destination: Destination | None,
    dry_run: bool,
    resources: ExitStack,
) -> Repair:
    """Every layer that `sparsify` would know is refitted, cut or not: each undoes some of the error before it."""
    if setting is None or not cut.choice:
        return Repair({}, None)
    layers = plan(with_layer_kinds(checkpoint, model), Selection(), Unstructured(1.0), {})
    outputs = {path: output_indices(graph, cut.choice, path) for path in find_blocks(model.module)}

    def brief_of(copy: Model) -> Brief:
        brief = brief_for(copy, layers, {}, refits_all=True)
        return replace(brief, seed=settings.seed or 0, indices=cut.indices, output_indices=outputs)

    output = destination.path if destination and checkpoint.path else None
    return repair_copies(checkpoint, model, brief_of, setting, output, origin_of(checkpoint), dry_run, resources)
