"""Choosing the channels to keep and proving the choice, pinning what breaks until it holds."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from prunecli.channels.cfg import cfg_layers, counts_for
from prunecli.channels.cost import cost_function
from prunecli.channels.groups import Graph, Group
from prunecli.channels.importance import Importance, Scorer, Scores, ranked_axes
from prunecli.channels.proof import Prover
from prunecli.channels.reindex import Choice, Indices, indices_for, reindex
from prunecli.channels.selection import Target, Unreachable, choose_counts, strongest
from prunecli.channels.trace import OUTPUT
from prunecli.errors import InputError, some_of
from prunecli.models.model import Model
from prunecli.progress import progress

_SCALES = {"bn": "BatchNorm", "ln": "LayerNorm or GroupNorm"}
_REMEDIES = {
    "scale ranks them": "add --importance l2",
    "^(excluded|not included)$": "change the globs",
    "never ran": "run that layer in model.example_inputs in the spec",
    "stored beside": "list that tensor under model.unrelated in the spec if it reads nothing inside the model",
    "config.json has no": "add --scope global",
}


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
    if isinstance(target, Target) and target.measure == "macs" and graph.trace.uncounted:
        names = some_of([f"{name} ({operation})" for name, operation in graph.trace.uncounted.items()], 2)
        raise InputError(f"The MACs of {names} cannot be counted, so neither can a share. Use --params or --keep.")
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
                try:
                    counts = choose_counts(graph, scores, target)
                except Unreachable as error:
                    remedy = "Raise the target" + ", lower --round-to" * (target.round_to != 1)
                    raise InputError(f"{error}\n{_explanation(graph, pinned, target.measure, remedy)}") from None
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
    explanation = _explanation(graph, pinned, "params", "Use `sparsify`")
    raise NothingToSlim(f"No channel of this model can be removed.\n{explanation}")


def _unranked(group: Group, importance: Importance) -> str | None:
    return None if ranked_axes(group, importance) else f"no {_SCALES[str(importance)]} scale ranks them"


def _explanation(graph: Graph, pinned: Mapping[Group, str], measure: str, remedy: str) -> str:
    """The reasons that pin the most, and what would lift them."""
    by_reason: dict[str, list[Group]] = {}
    for group, reason in pinned.items():
        by_reason.setdefault(re.sub(r"\.\d+", ".*", reason), []).append(group)

    def saving(reason: str) -> float:
        cost = cost_function(graph, by_reason[reason], measure)
        full = np.array([len(group.channels) for group in by_reason[reason]], np.int64)
        return (cost(full) - cost(0 * full)) / max(cost(full), 1)

    lines, remedies = _uncuttable(graph), [remedy]
    for reason in sorted(by_reason, key=lambda reason: (reason == OUTPUT, -saving(reason)))[: 4 - len(lines)]:
        first, *rest = by_reason[reason]
        lines.append(f"  {first.first_layer.tensor}{f' and {len(rest)} more' * bool(rest)}: {pinned[first]}")
        remedies += [lifted for words, lifted in _REMEDIES.items() if re.search(words, reason)]
    return "\n".join([*lines, ", or ".join(dict.fromkeys(remedies)) + "."])


def _uncuttable(graph: Graph) -> list[str]:
    """A line on the weights whose outputs are in no group, such as an LSTM's, if they are much of the model."""
    cuttable = {axis.tensor for axis in graph.trace.recorder.roles["output"]}
    sizes = {name: tensor.numel() for name, tensor in graph.trace.tensors.items() if tensor.ndim > 1}
    names = sorted(sizes.keys() - cuttable, key=lambda name: (-sizes[name], name))
    if 4 * sum(sizes[name] for name in names) < sum(sizes.values()) or not names:
        return []
    return [f"  {names[0]}{f' and {len(names) - 1} more' * (len(names) > 1)}: no rule follows such a layer's channels"]
