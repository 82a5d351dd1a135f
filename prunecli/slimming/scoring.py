"""Step 1, score: which channel groups may be cut, and what each channel is worth. It serves any target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from prunecli.calibrate.calibration import Context
from prunecli.calibrate.ranking import removal_errors
from prunecli.config.schema import SlimSpec
from prunecli.errors import InputError
from prunecli.graph.groups import Graph, Group
from prunecli.job import Job
from prunecli.models.model import Model
from prunecli.slimming.constraints import BySetting, apply_globs, config_widths, without_setting
from prunecli.slimming.cost import cost_function, widths_of
from prunecli.slimming.importance import Importance, Scores, ranked_axes, score

_NORMS = {"bn": "BatchNorm", "ln": "LayerNorm or GroupNorm"}


@dataclass(frozen=True)
class Ranking:
    eligible_by: Importance  # the channels that this criterion can score may go: for "bn", those behind a BatchNorm
    scores: Mapping[Group, Scores]  # of those groups, by their weights. They rank them, unless there are `errors`
    errors: Mapping[Group, Scores] | None  # with samples: the output error from removing each channel, in its turn
    pinned: Mapping[Group, str]  # the other groups, with the reason
    own_shares: Mapping[Group, float]  # from the spec's `layers`
    by_setting: BySetting

    @property
    def name(self) -> str:
        by_weights = self.eligible_by if isinstance(self.eligible_by, str) else "custom"
        return by_weights if self.errors is None else "reconstruction"


def rank_channels(
    job: Job[SlimSpec], model: Model, graph: Graph, importance: Importance, context: Context | None
) -> Ranking:
    """Given a `context`, the channels that `importance` reaches are ranked by measurement instead."""
    settings, seed = job.settings, job.settings.seed or 0
    left_alone, own_shares = apply_globs(graph, model, settings)
    by_setting = config_widths(graph, model, job.checkpoint, importance) if settings.scope != "global" else {}
    left_alone = without_setting(graph, by_setting) | left_alone
    if importance in _NORMS and not any(ranked_axes(group, importance) for group in graph.groups):
        raise InputError(
            f"The model has no {_NORMS[str(importance)]} scales to rank; they may have been fused away. "
            "Use --importance l2, l1, random or your own function."
        )
    pinned = {
        group: reason
        for group in graph.groups
        if (reason := group.pinned or left_alone.get(group) or _unranked(group, importance))
    }
    groups = [group for group in graph.groups if group not in pinned]
    errors = removal_errors(model, graph, context, groups, seed) if context else None
    scores = score(graph, "l2" if context else importance, seed, groups)
    return Ranking(importance, scores, errors, pinned, own_shares, by_setting)


def _unranked(group: Group, importance: Importance) -> str | None:
    return None if ranked_axes(group, importance) else f"no {_NORMS[str(importance)]} scale ranks them"


def priorities(graph: Graph, ranking: Ranking, measure: str) -> dict[Group, Scores]:
    """Higher ones stay. A measured error counts for each channel, MAC or parameter that it saves, as `measure` says."""
    if ranking.errors is None:
        return dict(ranking.scores)
    savings = _savings(graph, list(ranking.errors), measure)
    measured = {group: errors / saving for (group, errors), saving in zip(ranking.errors.items(), savings, strict=True)}
    # Channels that no sample reached cannot be repaired, so they are the last to go.
    top = max((own.max() for own in measured.values()), default=1.0)
    return {group: measured[group] if group in measured else top * (1 + own) for group, own in ranking.scores.items()}


def _savings(graph: Graph, groups: Sequence[Group], measure: str) -> list[float]:
    """What one channel of each group takes off the target."""
    if measure == "keep":
        return [1.0] * len(groups)
    cost, full = cost_function(graph, groups, measure), widths_of(groups)
    return [max(cost(full) - cost(full - (np.arange(len(groups)) == index)), 1e-9) for index in range(len(groups))]
