"""Finding the modules that a residual connection leads around, so that the model can do without them.

Each activation is `born` at the layer that made it, and keeps that number through norms, activations, reshapes and
sums, in which the oldest operand wins. So a residual stream has one number throughout. A block puts out the number that
it took in. A branch puts out a new one, which is then added to the number that it took in.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from prunecli.models.structure import Removal


class _Entry(NamedTuple):
    step: int
    shape: torch.Size | None
    born: int


class Residuals:
    def __init__(self) -> None:
        self.step = 1  # of the operation being traced. The model's inputs were born at 0
        self.found: dict[str, Removal] = {}
        self.repeated: set[str] = set()  # modules that one pass calls twice
        self.called: set[str] = set()
        self._entries: list[_Entry] = []
        self._sums: dict[int, int] = {}  # by stream, the step of the last sum into it
        self._branches: dict[tuple[int, int], tuple[str, Removal]] = {}  # by what they took in and put out

    def enter(self, path: str, shape: torch.Size | None, born: int) -> None:
        self.repeated |= {path} & self.called
        self.called.add(path)
        self._entries.append(_Entry(self.step, shape, born))

    def leave(self, path: str, output: Any, born: int) -> None:
        """`born` is that of the output's first tensor."""
        entry, is_tuple = self._entries.pop(), type(output) is tuple and len(output) > 0
        first, length = (output[0], len(output)) if is_tuple else (output, 0)
        if not torch.is_tensor(first) or first.shape != entry.shape:
            return
        if born == entry.born and self._sums.get(born, 0) > entry.step:
            self.found[path] = Removal("block", length)
        elif born > entry.step:
            self._branches[entry.born, born] = path, Removal("branch", length)  # the outermost stays

    def add(self, operands: Sequence[int]) -> None:
        if len(set(operands)) == 2:
            self._sums[min(operands)] = self.step
            self.found.update(filter(None, [self._branches.get((min(operands), max(operands)))]))
