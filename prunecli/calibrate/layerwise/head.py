"""A classifier's last layer, which gets one row from each sample.

With more classes than samples, undoing the error in its inputs would teach it those samples' classes alone. So it is
fitted on the dense model's features. What pruning took from every class's score alike is then given back by one factor.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from prunecli.calibrate.forward.activations import Activations
from prunecli.calibrate.forward.events import Use
from prunecli.calibrate.layerwise.fit import LayerTarget

_NEWTON_STEPS, _GAINS = 8, (0.8, 2.0)


def on_dense_features(batch: Activations, kept: torch.Tensor | None) -> Activations:
    """`kept` are the inputs that stay. The fit still makes up for the others."""
    if batch.dense is None:
        return batch
    x = batch.dense.x if kept is None else batch.dense.x.index_select(-1, kept)
    return batch._replace(pruned=batch.pruned._replace(x=x), dense=None if kept is None else batch.dense)


def restore_confidence(batches: Sequence[Activations], target: LayerTarget) -> None:
    """Give the scores their dense mean, and scale them by the t that minimises KL(dense ‖ softmax(t · scores)).
    That is convex, with the derivatives E[z] − E_dense[z] and Var[z] under softmax(t · z)."""
    pairs = [(batch.pruned, batch.dense) for batch in batches if batch.dense is not None]
    if not pairs:
        return
    use, (actual, wanted) = pairs[0][0], (torch.cat([_scores(own[side]) for own in pairs]) for side in (0, 1))
    bias = use.bias if target.bias else None
    shift = (wanted - actual).mean(0) * (bias is not None and target.lacks_classes)
    scores, expected, gain = actual + shift, (wanted.softmax(1) * (actual + shift)).sum(1), 1.0
    for _ in range(_NEWTON_STEPS if bias is not None or use.bias is None else 0):
        chances = (gain * scores).softmax(1)
        mean = (chances * scores).sum(1)
        step = (mean - expected).sum() / (chances * (scores - mean[:, None]).square()).sum()
        gain = min(max(gain - float(step.nan_to_num(0, 0, 0).clamp(-0.2, 0.2)), _GAINS[0]), _GAINS[1])
    if scores.isfinite().all():
        use.weight.mul_(gain)
        if bias is not None:
            bias.add_(shift).mul_(gain)


def _scores(use: Use) -> torch.Tensor:
    return F.linear(use.x.to(use.weight.dtype), use.weight, use.bias).float()
