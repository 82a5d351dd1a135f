"""Choosing the channels to keep and proving the choice, pinning what breaks until it holds."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from prunecli.channels.cfg import cfg_layers, counts_for
from prunecli.channels.groups import Graph, Group
from prunecli.channels.importance import Importance, Scorer, Scores, ranked_axes
from prunecli.channels.proof import Prover
from prunecli.channels.reindex import Choice, Indices, indices_for, reindex
from prunecli.channels.selection import Target, choose_counts, strongest
from prunecli.errors import InputError
from prunecli.models.model import Model
from prunecli.progress import progress

_SCALES = {"bn": "BatchNorm", "ln": "LayerNorm or GroupNorm"}


@dataclass(frozen=True)
class Cut:
    choice: Choice  # of the groups that lose channels
    indices: Indices
    sliced: Mapping[str, torch.Tensor]
    scores: Mapping[Group, Scores]  # of the prunable groups
    pinned: Mapping[Group, str]


class NothingToSlim(InputError):
    """Every group is pinned."""


def default_importance(graph: Graph) -> str:
    return "bn" if any(group.roles["bn"] and not group.pinned for group in graph.groups) else "l2"


def find_cut(
    model: Model,
    graph: Graph,
    importance: Importance,
    target: Target | Sequence[int | str],
    left_alone: Mapping[Group, str],
    scorer: Scorer,
    quiet: bool,
) -> Cut:
    """`importance` says which channels may go, and `scorer` ranks them. `target` is a share, or a list of widths."""
    if importance in _SCALES and not any(ranked_axes(group, importance) for group in graph.groups):
        raise InputError(
            f"The model has no {_SCALES[str(importance)]} scales to rank; they may have been fused away. "
            "Use --importance l2, l1, random or your own function."
        )
    pinned = {
        group: reason
        for group in graph.groups
        if (reason := group.pinned or left_alone.get(group) or _unranked(group, importance))
    }
    scores = scorer([group for group in graph.groups if group not in pinned])
    prover = Prover(model, graph)
    with progress("Proving the cut", len(scores), quiet) as advance:
        while scores:
            if isinstance(target, Target):
                counts = choose_counts(graph, scores, target)
            else:
                counts = counts_for(graph, cfg_layers(graph, importance), target, list(scores), pinned)
            choice = {
                group: group.channels[strongest(scores[group], count)]
                for group, count in counts.items()
                if count < len(group.channels)
            }
            indices = indices_for(graph, choice)
            sliced = {name: reindex(graph.trace.tensors[name], own) for name, own in indices.items()}
            failure = prover.check(choice, sliced) if choice else None
            if failure is None:
                return Cut(choice, indices, sliced, scores, pinned)
            del sliced
            culprits = prover.culprits(choice, failure)
            pinned |= culprits
            scores = {group: values for group, values in scores.items() if group not in pinned}
            advance(len(culprits))
    raise _nothing_to_slim(pinned)


def _unranked(group: Group, importance: Importance) -> str | None:
    return None if ranked_axes(group, importance) else f"no {_SCALES[str(importance)]} scale ranks them"


def _nothing_to_slim(pinned: Mapping[Group, str]) -> InputError:
    lines = ["No channel of this model can be removed."]
    for reason, count in Counter(pinned.values()).most_common(4):
        example = next(group for group, why in pinned.items() if why == reason).first_layer.tensor
        lines.append(f"  {example}{f' and {count - 1} more' if count > 1 else ''}: {reason}")
    return NothingToSlim("\n".join([*lines, "Check the globs, try --importance l2, or use `sparsify`."]))
