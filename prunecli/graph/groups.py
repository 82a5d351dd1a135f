"""From a trace's ties to channel groups: channels that occur in the same layers, and so compete."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from torch import nn

from prunecli.graph.attention_rules import ATTENTION
from prunecli.graph.bystanders import bystander_pins
from prunecli.graph.flow import Hints, Role
from prunecli.graph.labels import Axis, Labels, joined
from prunecli.graph.trace import OUTPUT, Trace, trace
from prunecli.models.attention import can_narrow
from prunecli.models.binding import tensors_of
from prunecli.models.model import Model

Kind = Literal["channels", "heads", "experts", "hidden"]


@dataclass(frozen=True, eq=False)
class Group:
    channels: Labels  # tied channels are one entry: they stay or go together
    axes: Mapping[Axis, int]  # each weight axis that holds them, and at how many indices each one
    roles: Mapping[Role, Sequence[Axis]]
    pinned: str | None
    is_mixed: bool  # a norm or a sum runs over them, in a way that verification cannot undo
    kind: Kind = "channels"  # what each of its `channels` is: a head, say
    fewest: int = 1

    @property
    def first_layer(self) -> Axis:
        return self.roles["output"][0]

    @property
    def multiplicity(self) -> int:
        return self.axes[self.first_layer]


@dataclass(frozen=True, eq=False)
class Graph:
    trace: Trace
    channel_of: Labels  # by label
    groups: Sequence[Group]  # in the order that their first layers run

    def channels(self, axis: Axis) -> Labels:
        """The channel at each index of a weight axis."""
        return self.channel_of[self.trace.recorder.ledger.axes[axis]]

    def marks(self, labels: Iterable[Labels]) -> NDArray[np.bool_]:
        """By channel, whether it has one of these labels."""
        marked = np.zeros(len(self.channel_of), bool)
        marked[self.channel_of[joined(list(labels))]] = True
        return marked

    def groups_with(self, labels: Iterable[Labels]) -> list[Group]:
        marked = self.marks(labels)
        return [group for group in self.groups if marked[group.channels].any()]


def slimming_graph(model: Model, follows_heads: bool) -> Graph:
    """A reshape or a GroupNorm must choose which way to shrink before the trace shows which is right. If one chose
    wrongly, a second trace knows."""
    graph = find_groups(first := trace(model), model)
    recorder = first.recorder
    tied = graph.marks(group.channels for group in graph.groups if len(group.channels) == 1)
    whole = frozenset(path for path, labels in recorder.group_norms.items() if tied[graph.channel_of[labels]].any())
    hints = Hints(recorder.head_strides if follows_heads and recorder.has_missed_heads else {}, whole)
    return find_groups(trace(model, hints=hints), model) if any(hints) else graph


def find_groups(trace: Trace, model: Model, only_reorders: bool = False) -> Graph:
    recorder, ledger = trace.recorder, trace.recorder.ledger
    graph = Graph(trace, ledger.classes(), ())
    kinds = _kinds(graph)
    pins = _pins(graph, model, kinds, only_reorders)
    reason_of = np.full(ledger.count, -1)
    for index, (labels, _) in reversed(list(enumerate(pins))):
        reason_of[graph.channel_of[labels]] = index
    mixed = graph.marks(labels for labels, _ in ledger.mixed)
    # Verification can run a norm module on the channels that stay, which makes it exact.
    special = kinds["hidden"] | graph.marks(recorder.recurrent)
    mixed &= ~special | graph.marks(labels for labels, path in ledger.mixed if path not in model.info.norms)
    mixed &= ~(kinds["heads"] | kinds["experts"])
    fewest = {int(graph.channel_of[labels].min()): count for labels, count in recorder.routers}

    # Channels that occur equally often on the same axes get the same sum of those axes' random keys.
    signature = (reason_of >= 0).astype(np.uint64)
    keys = np.random.default_rng(0).integers(1 << 63, size=len(ledger.axes), dtype=np.uint64) << np.uint64(1)
    sizes = [len(labels) for labels in ledger.axes.values()]
    np.add.at(signature, graph.channel_of[joined(list(ledger.axes.values()))], keys.repeat(sizes))

    produced = np.unique(joined([graph.channels(axis) for axis in recorder.roles["output"]]))
    _, membership, counts = np.unique(signature[produced], return_inverse=True, return_counts=True)
    members = np.split(produced[np.argsort(membership, kind="stable")], np.cumsum(counts)[:-1]) if counts.size else []
    leader_of = np.full(ledger.count, -1)
    leader_of[[channels[0] for channels in members]] = np.arange(len(members))
    axes: list[dict[Axis, int]] = [{} for _ in members]
    for axis in ledger.axes:
        leaders = leader_of[graph.channels(axis)]
        for index in leaders[leaders >= 0].tolist():
            axes[index][axis] = axes[index].get(axis, 0) + 1

    order = {role: {axis: i for i, axis in enumerate(known)} for role, known in recorder.roles.items()}
    groups = []
    for channels, own in zip(members, axes, strict=True):
        roles = {role: sorted(own.keys() & ranks.keys(), key=ranks.__getitem__) for role, ranks in order.items()}
        pinned = pins[reason_of[channels].min()][1] if reason_of[channels[0]] >= 0 else None
        if pinned is None and len(channels) == 1:
            pinned = "they are all tied together"
        kind: Kind = next((kind for kind, marks in kinds.items() if marks[channels].any()), "channels")
        groups.append(
            Group(channels, own, roles, pinned, bool(mixed[channels].any()), kind, fewest.get(channels[0], 1))
        )
    groups.sort(key=lambda group: (order["output"][group.first_layer], group.channels[0]))
    return Graph(trace, graph.channel_of, groups)


def _kinds(graph: Graph) -> dict[Kind, NDArray[np.bool_]]:
    """The hidden size is what a norm runs over and attention's projections read."""
    recorder, ledger = graph.trace.recorder, graph.trace.recorder.ledger
    attended, mixed = graph.marks(recorder.attention), graph.marks(labels for labels, _ in ledger.mixed)
    read = []
    for call in recorder.calls:
        inputs, outputs = ledger.flat(call.inputs), ledger.flat(call.outputs)
        if inputs is not None and outputs is not None and attended[graph.channel_of[outputs]].any():
            read.append(inputs)
    return {
        "heads": graph.marks(product.heads for product in recorder.products if product.heads is not None),
        "experts": graph.marks(labels for labels, _ in recorder.routers),
        "hidden": graph.marks(read) & mixed,
    }


def _pins(
    graph: Graph, model: Model, kinds: Mapping[Kind, NDArray[np.bool_]], only_reorders: bool
) -> list[tuple[Labels, str]]:
    """Every reason to keep channels; for each channel the first that applies is reported."""
    trace, recorder, ledger = graph.trace, graph.trace.recorder, graph.trace.recorder.ledger
    pins = [pin for pin in ledger.pins if pin[1] == OUTPUT]
    if only_reorders:
        pins += [(np.flatnonzero(kinds["heads"]), ATTENTION), *ledger.pins, *ledger.sliced]
    else:  # experts are picked by the router's own indices, and heads by their count; verification checks both
        pins += [(labels[~kinds["experts"][graph.channel_of[labels]]], reason) for labels, reason in ledger.pins]
        pins += [(labels[~kinds["heads"][graph.channel_of[labels]]], reason) for labels, reason in ledger.sliced]

    # MultiheadAttention checks its sizes in Python, where no operation shows it, and a pickle names its class.
    attention = (layer for layer in model.module.modules() if isinstance(layer, nn.MultiheadAttention))
    reasons = {
        recorder.names[id(p)]: ATTENTION
        for layer in attention
        for p in layer.parameters()
        if not only_reorders and (model.is_pickled or not can_narrow(layer))
    }
    saved = {id(tensor) for key, tensor in tensors_of(model.module).items() if model.copies[0].saved_keys(key)}
    pieces = model.copies[0].pieces if only_reorders else ()
    reasons |= {
        n: f"{n} is stored in another form" for n, t in trace.tensors.items() if id(t) not in saved or n in pieces
    }
    pins += [(labels, reasons[axis.tensor]) for axis, labels in ledger.axes.items() if axis.tensor in reasons]

    pins += [
        (labels[kinds["heads"][graph.channel_of[labels]]], f"{path} normalises all heads together")
        for labels, path in ledger.mixed
        if path in model.info.norms
    ]
    # Heads are as wide as the stream, but only a tensor that is stored with their attention can read them.
    idle = [*trace.unused, *(bystander.name for network in model.bystanders for bystander in network)]
    attention_paths = {product.module for product in recorder.products}
    is_near = any(f"{path}.".lstrip(".") in name for name in idle for path in attention_paths)
    safe = kinds["heads"] & (not is_near)
    return pins + [(labels[~safe[graph.channel_of[labels]]], why) for labels, why in bystander_pins(trace, model)]
