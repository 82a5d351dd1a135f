"""Moving the constant that a removed channel carried into the layers that read it."""

from collections import Counter

import torch

from prunecli.graph.groups import Graph
from prunecli.graph.reindex import Choice, survivors
from prunecli.graph.trace import Trace


def fold_constants(graph: Graph, trace: Trace, choice: Choice) -> tuple[dict[str, torch.Tensor], list[str]]:
    """What to add to biases and running means, at their full size, and the layers that have neither.

    `trace` may be of another copy of the weights than the graph's: the labels are the same.
    """
    recorder = trace.recorder
    # What a head or a recurrent unit puts out is no constant of its own, so those just fall silent.
    heads = [product.heads for product in recorder.products if product.heads is not None]
    stays = survivors(graph, choice) | graph.marks([*heads, *recorder.recurrent])
    in_eval = {call.tensor for call in trace.calls}
    calls = [*trace.calls, *(c for c in recorder.calls[len(trace.calls) :] if c.tensor not in in_eval)]
    # A layer that runs twice has one bias, which gets the mean of what each call needs.
    repeats = Counter(call.tensor for call in calls)
    shifts: dict[str, torch.Tensor] = {}
    unfolded: dict[str, None] = {}
    for call in calls:
        labels = recorder.ledger.flat(call.inputs)
        if call.constants is None or call.response is None or labels is None:
            continue
        is_removed = torch.from_numpy(~stays[graph.channel_of[labels]]).to(call.constants.device)
        removed = call.constants.nan_to_num(0, 0, 0) * is_removed
        if not removed.any():
            continue
        if not (call.bias or call.running_means):
            unfolded[str(call.tensor)] = None
            continue
        with torch.no_grad():
            lost = call.response(removed).float() / repeats[call.tensor]
        for name, start, sign in [(call.bias, 0, 1)] if call.bias else [(*at, -1) for at in call.running_means]:
            shift = shifts.setdefault(name, torch.zeros(trace.tensors[name].shape, device=lost.device))
            shift[start : start + len(lost)] += sign * lost
    return shifts, list(unfolded)
