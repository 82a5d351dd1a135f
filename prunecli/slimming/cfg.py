"""The cfg list: the widths of the ranked layers in order, with a chain network's pools."""

from collections.abc import Mapping, Sequence

from prunecli.errors import InputError
from prunecli.graph.groups import Graph, Group
from prunecli.graph.labels import Axis
from prunecli.graph.reindex import Indices
from prunecli.graph.trace import OUTPUT
from prunecli.slimming.importance import Importance, ranked_axes

Cfg = list[int | str]


def cfg_layers(graph: Graph, importance: Importance) -> list[Axis | str]:
    """Pinned layers are listed too, since a constructor needs every width; the output layer is not."""
    recorder = graph.trace.recorder
    is_norm = importance in ("bn", "ln")
    ranked = {
        axis for group in graph.groups if is_norm or group.pinned != OUTPUT for axis in ranked_axes(group, importance)
    }
    ranked |= set(recorder.roles["bn"]) if importance == "bn" else set()
    steps = recorder.sequence[: graph.trace.steps_in_eval]
    steps += [step for step in recorder.sequence[len(steps) :] if not isinstance(step, str)]
    return [step for step in steps if (recorder.is_chain if isinstance(step, str) else step in ranked)]


def width(graph: Graph, axis: Axis, indices: Indices) -> int:
    kept = indices.get(axis.tensor, {}).get(axis.dim)
    return graph.trace.tensors[axis.tensor].shape[axis.dim] if kept is None else len(kept)


def cfg_of(graph: Graph, layers: Sequence[Axis | str], indices: Indices) -> Cfg:
    return [step if isinstance(step, str) else width(graph, step, indices) for step in layers]


def updated_cfg(graph: Graph, saved: Sequence[int | str], indices: Indices) -> Cfg | None:
    """A checkpoint's own cfg with the new widths, if it lists every layer that changes, in order."""
    widths = [entry for entry in saved if not isinstance(entry, str)]
    for importance in ("bn", "l2"):
        layers = [step for step in cfg_layers(graph, importance) if not isinstance(step, str)]
        before, after = cfg_of(graph, layers, {}), cfg_of(graph, layers, indices)
        for start in range(len(layers) - len(widths) + 1):
            end = start + len(widths)
            if before[start:end] == widths and (before[:start], before[end:]) == (after[:start], after[end:]):
                new = iter(after[start:end])
                return [entry if isinstance(entry, str) else next(new) for entry in saved]
    return None


def counts_for(
    graph: Graph,
    layers: Sequence[Axis | str],
    wanted: Sequence[int | str],
    prunable: Sequence[Group],
    pinned: Mapping[Group, str],
) -> dict[Group, int]:
    """The count for each group that gives the wanted widths."""
    axes = [step for step in layers if not isinstance(step, str)]
    widths = [entry for entry in wanted if not isinstance(entry, str)]
    present = ",".join(map(str, cfg_of(graph, layers, {})))
    if len(widths) != len(axes):
        raise InputError(f"--cfg has {len(widths)} widths, but the model has {len(axes)}: {present}.")
    counts: dict[Group, int] = {}
    for axis, target in zip(axes, widths, strict=True):
        owners = [group for group in prunable if axis in group.axes]
        # In a concatenation, the parts that earlier layers have settled leave the rest to the last.
        unsettled = [group for group in owners if group not in counts]
        removed = width(graph, axis, {}) - target
        removed -= sum((len(g.channels) - counts[g]) * g.axes[axis] for g in owners if g in counts)
        for group in unsettled:
            cut = max(min(removed // group.axes[axis], len(group.channels) - 1), 0)
            counts[group], removed = len(group.channels) - cut, removed - cut * group.axes[axis]
        if removed:
            reason = next((why for group, why in pinned.items() if axis in group.axes), None)
            reason = reason or "widths can only shrink, and coupled layers and equal parts shrink together"
            raise InputError(f"--cfg cannot give {axis.tensor} width {target}: {reason}. The model has {present}.")
    return counts
