"""The widths that run well."""

from math import gcd

from prunecli.graph.groups import Graph, Group


def allowed_counts(graph: Graph, group: Group, round_to: int | None, quantizes: bool) -> list[int]:
    """Odd widths can run slower than the dense layer, and 2:4 needs multiples of 16. With `quantizes`, they suit
    llama.cpp, which stores rows in blocks of 32, and of 256 for its K types."""
    full = len(group.channels)
    width = full * group.multiplicity
    if group.kind in ("heads", "experts"):
        return list(range(group.fewest, full + 1))
    multiple = round_to or (16 if width >= 128 else 8 if width >= 32 else 1)
    step = multiple // gcd(multiple, group.multiplicity)
    if not round_to and group.kind == "channels" and group.first_layer.tensor in graph.trace.recorder.stacks:
        step = 16 if full >= 128 else 8  # the experts' fused kernel needs rows of whole 16 bytes
    if quantizes and not round_to and full >= 128:
        step = 256 if full >= 4096 else 32
    return [*range(step, full, step), full]
