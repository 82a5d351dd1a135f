"""The checks that `report` makes on the weights themselves."""

from prunecli.errors import some_of
from prunecli.pattern import Structured
from prunecli.reporting.density import Measured, coverage, share
from prunecli.reporting.report import Check


def check_pattern(measured: Measured, pattern: Structured, parameters: int) -> Check:
    eligible = [(layer, outcome) for layer, outcome in measured if layer.pattern]
    failing = [layer.weight.name for layer, outcome in eligible if not outcome.survey.holds(pattern)]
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


def _covers(eligible: Measured, parameters: int) -> str:
    covered = coverage(eligible)
    tensors = f"{covered.tensors} tensor{'s' * (covered.tensors != 1)}"
    return f"covers {tensors}, {share(covered.parameters, parameters):.1%} of the parameters"
