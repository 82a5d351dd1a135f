"""How far a quantized graph's outputs are from the float one's."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from prunecli.deploy.failures import exporting
from prunecli.training.tasks.task import divergence

_DETECTIONS = 16


def outputs_of(session: Any, keys: Sequence[str], feeds: Iterable[Mapping[str, Any]]) -> list[Any]:
    """Those that can be compared. A detector's boxes come in no fixed number or order, but its best scores do."""
    with exporting("ONNX Runtime", "cannot run the model"):
        made = [pair for feed in feeds for pair in zip(keys, session.run(None, feed), strict=True)]
    if any(key.startswith("boxes") for key in keys) and any(key.startswith("scores") for key in keys):
        best = (-np.sort(-own, None)[:_DETECTIONS] for key, own in made if key.startswith("scores"))
        return [np.pad(own, (0, _DETECTIONS - len(own))) for own in best]
    return [own for _, own in made if own.dtype.kind == "f"]


def harm(actual: Sequence[Any], wanted: Sequence[Any], are_scores: bool) -> float:
    """A classifier's scores may share so large an offset that no relative error shows a changed prediction."""
    pairs = [
        (a, b) for a, b in zip(actual, wanted, strict=True) if are_scores and a.shape == b.shape and b.ndim in (2, 3)
    ]
    rows = [[torch.from_numpy(own).flatten(0, -2) for own in pair] for pair in pairs]
    divergences = [float(divergence(own, exact, 1.0)) for own, exact in rows]
    return max(squared_error(actual, wanted), float(np.nan_to_num(np.mean(divergences or [0]))))


def squared_error(actual: Sequence[Any], wanted: Sequence[Any]) -> float:
    """Relative, over all the outputs whose shapes agree."""
    pairs = [(a[np.isfinite(b)], b[np.isfinite(b)]) for a, b in zip(actual, wanted, strict=True) if a.shape == b.shape]
    lost = sum(np.square(a - b, dtype=float).sum() for a, b in pairs)
    whole = sum(np.square(b, dtype=float).sum() for _, b in pairs)
    return float(np.nan_to_num(lost / max(whole, 1e-30), nan=1e6, posinf=1e6))
