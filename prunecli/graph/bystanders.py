"""Pinning the channels that a stored tensor may read although the trace never saw it run.

Only its sizes can tell. A size may be one width, a concatenation of several, or a flattened feature map.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from prunecli.graph.labels import Labels
from prunecli.graph.trace import OUTPUT, Trace
from prunecli.models.copies import Bystander
from prunecli.models.model import Model
from prunecli.sparsity.kinds import Kind

_LONGEST_SUM = 1 << 16


def bystander_pins(trace: Trace, model: Model) -> list[tuple[Labels, str]]:
    recorder = trace.recorder
    returned = {id(labels) for labels, reason in recorder.ledger.pins if reason == OUTPUT}
    widths = Counter(len(labels) for labels in recorder.widths if id(labels) not in returned)
    edges = {len(labels) for labels in recorder.widths if id(labels) in returned}  # any network may read these
    edges |= {factor.size for call in recorder.calls[:1] for factor in call.inputs or ()}

    reasons: dict[int, str] = {}
    for name in trace.unused:
        shape = tuple(trace.tensors[name].shape)
        kind = Kind((), 1) if name.endswith("weight") and len(shape) > 1 else Kind(())
        for width in _reach(Bystander(name, shape, kind), widths, edges):
            reasons.setdefault(width, f"{name} never ran and may use them")
    for network in (own for own in model.bystanders if not _is_self_contained(own, widths, edges)):
        for bystander in network:
            for width in _reach(bystander, widths, edges):
                reasons.setdefault(width, f"{bystander.name}, stored beside the model, may use them")
    return [(labels, reasons[len(labels)]) for labels in recorder.widths if len(labels) in reasons]


def _reach(bystander: Bystander, widths: Counter[int], edges: Collection[int]) -> set[int]:
    """The model's widths that it may depend on."""
    shape, kind = bystander.shape, bystander.kind
    if len(shape) == 4 and shape[:2] == (1, 1):  # an attention mask
        return set()
    read = shape if kind.axis is None else [shape[kind.axis]]
    # A layer's output may be added to the model's channels, as an adapter's is.
    made = set() if kind.axis is None else {shape[kind.output_axis]} & widths.keys()
    plain = {width for size in read for width in widths if size == width or _is_pair(size, width, widths)}
    if plain or any(size in edges for size in read):
        return plain | made
    return made | {width for size in read for width in _parts(size, widths)}


def _is_pair(size: int, width: int, widths: Counter[int]) -> bool:
    return widths[size - width] > (size == 2 * width)


def _parts(size: int, widths: Counter[int]) -> Iterator[int]:
    """The widths that can take part in making this size, by flattening or by concatenation."""
    for width in (width for width in widths if width < size):
        sums = 1  # bit n is set if the other widths can add up to n
        for other in (widths - Counter([width])).elements() if size < _LONGEST_SUM else ():
            sums |= (sums << other) & ((2 << size) - 1)
        if size % width == 0 or sums >> (size - width) & 1:
            yield width


def _is_self_contained(network: Sequence[Bystander], widths: Counter[int], edges: Collection[int]) -> bool:
    """Whether it has an entrance of its own, and all else in it reads what it makes, as in a discriminator."""
    layers = [member for member in network if member.kind.axis is not None]
    tables = [member.shape[1] for member in network if "Embedding" in member.kind.types]
    made = Counter([*tables, *(layer.shape[layer.kind.output_axis] for layer in layers)])
    has_entrance = bool(tables)
    for member in (member for member in network if "Embedding" not in member.kind.types):
        if member.kind.axis is None:
            is_explained = not made.keys().isdisjoint(member.shape)
        else:
            size, others = member.shape[member.kind.axis], made - Counter([member.shape[member.kind.output_axis]])
            is_grouped = len(member.shape) > 2 and size > 3 and any(width % size == 0 for width in others)
            is_explained = is_grouped or any(
                size % width == 0 or size - width in others for width in others if width > 1
            )
        if not is_explained:
            inputs = member.shape if member.kind.axis is None else (member.shape[member.kind.axis],)
            if _reach(Bystander(member.name, inputs, Kind(())), widths, edges):
                return False
            has_entrance |= member.kind.axis is not None
    return has_entrance
