"""Choosing a cut: score once, then allocate and verify, pinning the groups that break the model until none does."""

import re
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass

import torch

from prunecli.calibrate.calibration import Context
from prunecli.config.schema import SlimSpec
from prunecli.config.values import cfg_list
from prunecli.errors import InputError, some_of
from prunecli.graph.groups import Graph, Group
from prunecli.graph.reindex import Choice, Indices, indices_for, reindex
from prunecli.graph.trace import OUTPUT
from prunecli.graph.verification import Verifier
from prunecli.job import Job
from prunecli.models.model import Model
from prunecli.progress import progress
from prunecli.slimming.allocation import Target, Unreachable, allocate, choice_of
from prunecli.slimming.cfg import cfg_layers, counts_for
from prunecli.slimming.cost import removable
from prunecli.slimming.importance import Importance, Scores
from prunecli.slimming.scoring import Ranking, priorities, rank_channels
from prunecli.usercode import is_code_reference, load_code

_REMEDIES = {
    "scale ranks them": "add --importance l2",
    "^(excluded|not included)$": "change the globs",
    "never ran": "run that layer in model.example_inputs in the spec",
    "stored beside": "list that tensor under model.unrelated in the spec if it reads nothing inside the model",
    "config.json has no": "add --scope global",
}


@dataclass(frozen=True)
class Cut:
    ranking: Ranking
    choice: Choice  # of the groups that lose channels
    indices: Indices
    sliced: Mapping[str, torch.Tensor]  # the narrowed weights that were verified, which need not be made again
    scores: Mapping[Group, Scores]  # of the prunable groups
    pinned: Mapping[Group, str]


class NothingToSlim(InputError):
    """Every group is pinned."""


def choose_cut(job: Job[SlimSpec], model: Model, graph: Graph, context: Context | None) -> Cut:
    settings, asked = job.settings, job.settings.importance
    if settings.macs and graph.trace.uncounted:
        names = some_of([f"{name} ({operation})" for name, operation in graph.trace.uncounted.items()], 2)
        raise InputError(f"The MACs of {names} cannot be counted, so neither can a share. Use --params or --keep.")
    context = context if asked in (None, "reconstruction") else None

    def attempt(importance: Importance) -> Cut:
        """With a context, `importance` only says which channels are eligible, and the samples rank them."""
        return verified_cut(model, graph, rank_channels(job, model, graph, importance, context), settings, job.quiet)

    if asked is not None and not context:
        return attempt(load_code(asked) if isinstance(asked, str) and is_code_reference(asked) else asked)
    # A network that is built from a cfg list must still fit its constructor.
    has_cfg = settings.cfg is not None or job.checkpoint.cfg or model.reference == "cfg" or "cfg" in vars(model.module)
    if (has_cfg or not context) and any(group.roles["bn"] and not group.pinned for group in graph.groups):
        # Verification may pin everything that BatchNorm ranks.
        with nullcontext() if settings.include or settings.exclude else suppress(NothingToSlim):
            return attempt("bn")
    return attempt("l2")


def verified_cut(model: Model, graph: Graph, ranking: Ranking, settings: SlimSpec, quiet: bool) -> Cut:
    measure = "macs" if settings.macs else "params" if settings.params else "keep"
    share, equal = getattr(settings, measure) or 1.0, list(ranking.by_setting.values())
    target = Target(measure, share, settings.scope == "layer", settings.round_to, ranking.own_shares, equal)
    scores, pinned, verifier = priorities(graph, ranking, measure), dict(ranking.pinned), Verifier(model, graph)

    def counts() -> Mapping[Group, int]:
        if settings.cfg is not None:
            return counts_for(
                graph, cfg_layers(graph, ranking.eligible_by), cfg_list(settings.cfg), list(scores), pinned
            )
        try:
            return allocate(graph, scores, target)
        except Unreachable as error:
            remedy = "Raise the target" + ", lower --round-to" * (target.round_to != 1)
            raise InputError(f"{error}\n{_explanation(graph, pinned, measure, remedy)}") from None

    with progress("Proving the cut", len(scores), quiet) as advance:
        while scores:
            choice = choice_of(scores, counts())
            indices = indices_for(graph, choice)
            sliced = {name: reindex(graph.trace.tensors[name], own) for name, own in indices.items()}
            if not (choice and (failure := verifier.check(choice, sliced))):
                return Cut(ranking, choice, indices, sliced, scores, pinned)
            del sliced
            culprits = verifier.culprits(choice, failure)
            pinned |= culprits
            scores = {group: values for group, values in scores.items() if group not in pinned}
            advance(len(culprits))
    explanation = _explanation(graph, pinned, "params", "Use `sparsify`")
    raise NothingToSlim(f"No channel of this model can be removed.\n{explanation}")


def _explanation(graph: Graph, pinned: Mapping[Group, str], measure: str, remedy: str) -> str:
    """The reasons that pin the most, and what would lift them."""
    by_reason: dict[str, list[Group]] = {}
    for group, reason in pinned.items():
        by_reason.setdefault(re.sub(r"\.\d+", ".*", reason), []).append(group)

    savings = {reason: removable(graph, groups, measure) for reason, groups in by_reason.items()}
    lines, remedies = _uncuttable(graph), [remedy]
    for reason in sorted(by_reason, key=lambda reason: (reason == OUTPUT, -savings[reason]))[: 4 - len(lines)]:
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
