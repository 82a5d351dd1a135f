"""Why a target is out of reach: what is pinned, and what would lift that."""

import re
from collections.abc import Mapping

from prunecli.graph.groups import Graph, Group
from prunecli.graph.trace import OUTPUT
from prunecli.slimming.constraints import NO_SETTING, NOT_ASKED
from prunecli.slimming.cost import removable

NO_RULE = "no rule follows such a layer's channels"
_REMEDIES = {
    "scale ranks them": "add --importance l2",
    "^(excluded|not included)$": "change the globs",
    "never ran": "run that layer in model.example_inputs in the spec",
    "stored beside": "list that tensor under model.unrelated in the spec if it reads nothing inside the model",
    NO_SETTING: "add --scope global",
}


def explanation(
    graph: Graph, pinned: Mapping[Group, str], modules: Mapping[str, str], measure: str, remedy: str
) -> str:
    """The reasons that pin the most come first."""
    by_reason: dict[str, list[Group]] = {}
    for group, reason in pinned.items():
        by_reason.setdefault(re.sub(r"\.\d+", ".*", reason), []).append(group)

    savings = {reason: removable(graph, groups, measure) for reason, groups in by_reason.items()}
    lines, remedies = [*_uncuttable(graph), *(f"  {path}: {why}" for path, why in list(modules.items())[:1])], [remedy]
    for reason in sorted(by_reason, key=lambda why: (why in (OUTPUT, NOT_ASKED["channels"]), -savings[why]))[
        : 4 - len(lines)
    ]:
        first, *rest = by_reason[reason]
        lines.append(f"  {first.first_layer.tensor}{f' and {len(rest)} more' * bool(rest)}: {pinned[first]}")
        remedies += [lifted for words, lifted in _REMEDIES.items() if re.search(words, reason)]
    unasked = {g.kind: None for g, reason in pinned.items() if reason == NOT_ASKED[g.kind] and not g.pinned}
    remedies += [f"let more go with --cut {','.join({'channels': None, **unasked})},blocks"] * bool(unasked)
    return "\n".join([*lines, ", or ".join(dict.fromkeys(remedies)) + "."])


def unfollowed(graph: Graph) -> list[str]:
    """The weight matrices whose outputs are in no group."""
    followed = {axis.tensor for group in graph.groups for axis in group.axes}
    return [name for name, tensor in graph.trace.tensors.items() if tensor.ndim > 1 and name not in followed]


def _uncuttable(graph: Graph) -> list[str]:
    """A line on those, if they are much of the model."""
    sizes = {name: tensor.numel() for name, tensor in graph.trace.tensors.items() if tensor.ndim > 1}
    names = sorted(unfollowed(graph), key=lambda name: (-sizes[name], name))
    if 4 * sum(sizes[name] for name in names) < sum(sizes.values()) or not names:
        return []
    return [f"  {names[0]}{f' and {len(names) - 1} more' * (len(names) > 1)}: {NO_RULE}"]
