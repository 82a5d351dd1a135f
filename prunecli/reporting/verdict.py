"""The lines that say how much was gained and lost."""

import math

from prunecli.reporting.checks import gain
from prunecli.results import Report

IN_POINTS = ("top1", "miou", "f1", "map", "wer", "chrf", "spearman", "agreement", "cosine", "r2")
_AGAINST_DENSE = {
    "agreement": "of the predictions equal the dense model's",
    "cosine": "is the cosine with the dense model's embeddings",
    "r2": "of the variance of the dense model's outputs is kept",
}


def verdict(report: Report) -> str | None:
    after, before = report.metrics or {}, report.metrics_before or {}
    if (name := next(iter(after), "")) not in before:
        changes = report.command in ("sparsify", "slim", "finetune") or (report.export and report.export.int8)
        if not changes or report.dry_run or after:
            return None
        return "What was lost or won is not measured. Add --val DATA, which needs no labels."
    change = gain(after, before)
    if math.isnan(change):
        return f"The result is broken: its {name} is not a number."
    amount = f"{abs(change):.3g}" + " points" * (name in IN_POINTS)
    outcome = f"{'Lost' if change < 0 else 'Gained'} {amount} of" if change else "Lost nothing of the"
    if name in _AGAINST_DENSE and before[name] > 100 - 1e-3:
        return f"{outcome} {name}: {after[name]:.4g}% {_AGAINST_DENSE[name]}."
    return f"{outcome} {name}: {before[name]:.5g} -> {after[name]:.5g}."


def gains(report: Report) -> str | None:
    """What `slim` or `export --int8` won."""
    before, after, timed = report.before, report.totals, report.latency
    if not (before and after and (report.command == "slim" or (report.export and report.export.int8))):
        return None
    figures = {"MACs": (before.macs, after.macs), "parameters": (before.parameters, after.parameters)}
    figures = figures if report.command == "slim" else {"size": (before.bytes, after.bytes)}
    kept = " and ".join(f"{new / old:.0%} of the {name}" for name, (old, new) in figures.items() if old and new)
    if timed and timed.speedup:
        baseline = " as float" * (report.command != "slim")
        return (
            f"{timed.speedup:.2f} times as fast{baseline} on {timed.runtime} at batch {timed.batch_size}, with {kept}."
        )
    return f"Kept {kept}."
