"""The checks that `report` makes on the weights themselves."""

import math
import re
from collections.abc import Mapping

from prunecli.errors import some_of
from prunecli.pattern import NM
from prunecli.reporting.density import Measured, coverage
from prunecli.results import Check, Latency, share

# As whole words, or as the end of one: `logloss` and `top1err`, but neither `glossary` nor `inferred`.
_LOWER_IS_BETTER = re.compile(
    r"(loss(es)?|err(ors?)?|perplexity|entropy|divergence|distance"
    r"|(?<![a-z])(nll|ppl|b?ce|r?msl?e|mae|s?mape|wer|cer|kl|fid))(?![a-z])",
    re.IGNORECASE,
)


def check_pattern(measured: Measured, pattern: NM, parameters: int) -> Check:
    eligible = [(layer, outcome) for layer, outcome in measured if layer.pattern]
    failing = [layer.weight.name for layer, outcome in eligible if not outcome.measurement.holds(pattern)]
    verdict = f"{len(failing)} break it: {some_of(failing, 3)}" if failing else "all hold it"
    return Check(pattern.name, not failing, f"{_covers(eligible, parameters)}; {verdict}")


def check_density(measured: Measured, limit: float, parameters: int) -> Check:
    """N:M pruning leaves out odd-shaped layers and unstructured pruning takes them in; either may pass."""
    fitting = [(layer, outcome) for layer, outcome in measured if layer.pattern]
    any_shape = [(layer, outcome) for layer, outcome in measured if layer.pattern or layer.misfit]
    eligible = min(fitting or any_shape, any_shape, key=lambda group: coverage(group).density)
    covered = coverage(eligible)
    # Each tensor's count was rounded to a whole weight.
    passed = covered.density <= limit + 0.5 * covered.tensors / covered.parameters
    verdict = f"density {covered.density:.4f} is {'within' if passed else 'above'} {limit:g}"
    return Check("max_density", passed, f"{_covers(eligible, parameters)}; {verdict}")


def gain(after: Mapping[str, float], before: Mapping[str, float]) -> float:
    """How much better the main metric, the first, has become."""
    name = next(iter(after))
    return (after[name] - before[name]) * (-1 if _LOWER_IS_BETTER.search(name) else 1)


def check_drop(metrics: Mapping[str, float], baseline: Mapping[str, float], limit: float) -> Check:
    name, drop = next(iter(metrics)), -gain(metrics, baseline)
    passed = drop <= limit + 1e-9
    verdict = f"a drop of {drop:.4g} is {'within' if passed else 'above'} {limit:g}" if drop > 0 else "no drop"
    verdict = "that cannot be compared" if math.isnan(drop) else verdict
    better = "lower" if _LOWER_IS_BETTER.search(name) else "higher"
    scores = f"{baseline[name]:.5g} -> {metrics[name]:.5g}"
    return Check("max_drop", passed, f"{name} ({better} is better) {scores}; {verdict}")


def check_latency(timed: Latency, limit: float) -> Check:
    passed = timed.milliseconds <= limit
    return Check(
        "max_latency",
        passed,
        f"the median of {timed.milliseconds:.4g} ms is {'within' if passed else 'above'} {limit:g}",
    )


def check_speedup(timed: Latency, limit: float) -> Check:
    passed = (timed.speedup or 0) >= limit
    verdict = f"{'at least' if passed else 'under'} {limit:g}"
    return Check("min_speedup", passed, f"it is {timed.speedup:.3f} times as fast as the baseline, {verdict}")


def check_macs(macs: int | None, baseline: int | None, limit: float) -> Check:
    if macs is None or not baseline:
        whose = "model" if macs is None else "baseline"
        return Check("max_macs", False, f"the {whose}'s MACs could not be counted; see the notes, or add --input-shape")
    passed = macs <= limit * baseline * (1 + 1e-9)
    verdict = f"{'within' if passed else 'above'} {limit:g}"
    return Check("max_macs", passed, f"it has {macs / baseline:.4f} of the baseline's MACs, {verdict}")


def _covers(eligible: Measured, parameters: int) -> str:
    covered = coverage(eligible)
    tensors = f"{covered.tensors} tensor{'s' * (covered.tensors != 1)}"
    return f"covers {tensors}, {share(covered.parameters, parameters):.1%} of the parameters"
