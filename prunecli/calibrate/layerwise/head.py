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

_NEWTON_STEPS, _GAINS = 8, (0.5, 2.0)
_FEWEST_HELD = 16


def on_dense_features(batch: Activations, kept: torch.Tensor | None) -> Activations:
    """`kept` are the inputs that stay. The fit still makes up for the others."""
    if batch.dense is None:
        return batch
    x = batch.dense.x if kept is None else batch.dense.x.index_select(-1, kept)
    return batch._replace(pruned=batch.pruned._replace(x=x), dense=None if kept is None else batch.dense)


def restore_confidence(fit: Sequence[Activations], held: Sequence[Activations], target: LayerTarget) -> None:
    """Give the scores their dense mean, and then the factor. The fitted samples have lost less than others will."""
    use, batches = fit[0].pruned, [*fit, *held]
    if any(batch.dense is None for batch in batches) or (use.bias is not None and not target.bias):
        return
    actual, wanted = (torch.cat([_scores(batch[side]) for batch in batches]) for side in (0, 1))  # type: ignore[arg-type]
    shift = (wanted - actual).mean(0) * (use.bias is not None and target.lacks_classes)
    count = sum(len(batch.pruned.x) for batch in held)
    rows = slice(-count if count >= _FEWEST_HELD else 0, None)
    if shift.isfinite().all():
        use.weight.mul_(gain := _best_gain((actual + shift)[rows], wanted[rows]))
        if use.bias is not None:
            use.bias.add_(shift).mul_(gain)


def _best_gain(scores: torch.Tensor, wanted: torch.Tensor) -> float:
    """The t that minimises KL(dense ‖ softmax(t · z)). Its derivatives are E[z] − E_dense[z] and Var[z]."""
    expected, gain = (wanted.softmax(1) * scores).sum(1), 1.0
    for _ in range(_NEWTON_STEPS):
        chances = (gain * scores).softmax(1)
        mean = (chances * scores).sum(1)
        step = (mean - expected).sum() / (chances * (scores - mean[:, None]).square()).sum()
        gain = min(max(gain - float(step.nan_to_num(0, 0, 0).clamp(-0.2, 0.2)), _GAINS[0]), _GAINS[1])
    return gain


def _scores(use: Use) -> torch.Tensor:
    return F.linear(use.x.to(use.weight.dtype), use.weight, use.bias).float()
