"""One weight with the decision about it."""

from typing import NamedTuple

from prunecli.pattern import Pattern
from prunecli.sparsity.kinds import Kind
from prunecli.sparsity.weights import Weight


class Layer(NamedTuple):
    weight: Weight
    kind: Kind
    pattern: Pattern | None  # None when it is skipped
    skipped: str | None
    misfit: bool = False  # skipped for its shape alone
    alias: bool = False  # its elements belong to an earlier or larger tensor too, and count there
    overlaps: bool = False  # it shares elements with a tensor that is not simply tied to it
    is_excluded: bool = False  # by the user
