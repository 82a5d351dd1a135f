"""The line that says how much was lost."""

import math

from prunecli.reporting.checks import gain
from prunecli.results import Report

_IN_POINTS = ("top1", "miou", "f1", "map", "wer", "chrf", "spearman", "agreement", "cosine", "r2")
_AGAINST_DENSE = {
    "agreement": "of the predictions equal the dense model's",
    "cosine": "is the cosine with the dense model's embeddings",
    "r2": "of the variance of the dense model's outputs is kept",
}


def verdict(report: Report) -> str | None:
    after, before = report.metrics or {}, report.metrics_before or {}
    if (name := next(iter(after), "")) not in before:
        if report.command not in ("sparsify", "slim", "finetune") or report.dry_run or after:
            return None
        return "What was lost or won is not measured. Add --val DATA, which needs no labels."
    change = gain(after, before)
    if math.isnan(change):
        return f"The result is broken: its {name} is not a number."
    amount = f"{abs(change):.3g}" + " points" * (name in _IN_POINTS)
    outcome = f"{'Lost' if change < 0 else 'Gained'} {amount} of" if change else "Lost nothing of the"
    if name in _AGAINST_DENSE and before[name] > 100 - 1e-3:
        return f"{outcome} {name}: {after[name]:.4g}% {_AGAINST_DENSE[name]}."
    return f"{outcome} {name}: {before[name]:.5g} -> {after[name]:.5g}."
