"""Rescaling a layer's candidate weights, and validating them: |XWᵀ + shift − X_dense W₀ᵀ| on held-out rows.

Least squares shrinks what it cannot predict. Layer after layer the signal fades, until units with a threshold stop
firing. A BatchNorm's statistics undo that; a layer without one has each output scaled back to its dense spread.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from prunecli.calibrate.forward.activations import Rows

_FEWEST_FOR_SPREAD = 256
_GAINS = 0.8, 1.5  # an output that has died must not have its noise magnified


class Candidate(NamedTuple):
    weights: torch.Tensor
    shift: torch.Tensor  # of the bias
    error: float  # relative to the dense layer's outputs


@dataclass(frozen=True)
class Validator:
    rows: Rows
    dense: torch.Tensor
    start: torch.Tensor  # the dense weights that stay
    shift_for: Callable[[torch.Tensor], torch.Tensor]
    is_centred: bool
    restores_spread: bool

    def __call__(self, weights: torch.Tensor) -> Candidate:
        change = _times(self.rows.pruned, weights - self.start)
        if self.restores_spread and change.shape[1] >= _FEWEST_FOR_SPREAD:
            outputs = self._unchanged + change
            gains = (self._spread(self._wanted) / self._spread(outputs)).nan_to_num(1, 1).sqrt().clamp(*_GAINS)
            weights, change = weights * gains.mT, change.addcmul_(outputs, gains - 1)
        shift = self.shift_for(weights)
        miss = change.addcmul_(shift, self.rows.row_weights).sub_(self._lacking)
        return Candidate(weights, shift, float(miss.norm() / self._wanted.norm().clamp_min(1e-30)))

    @cached_property
    def _unchanged(self) -> torch.Tensor:
        return _times(self.rows.pruned, self.start)

    @cached_property
    def _lacking(self) -> torch.Tensor:
        return torch.zeros(()) if self.rows.input_error is None else _times(self.rows.input_error, self.dense)

    @cached_property
    def _wanted(self) -> torch.Tensor:
        return self._unchanged + self._lacking

    def _spread(self, outputs: torch.Tensor) -> torch.Tensor:
        if self.is_centred:
            weights = self.rows.row_weights.float()
            outputs = outputs.addcmul(weights, weights.mT @ outputs / weights.square().sum(), value=-1)
        return outputs.square().sum(1, keepdim=True)


def _times(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return (x @ weights.to(x.dtype).mT).float()
