"""What `sparsify` hands to its masking pass. Permuting and repairing each turn one of these into another."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from prunecli.checkpoint.table import Checkpoint
from prunecli.checkpoint.tensor import Tensor
from prunecli.reporting.report import Calibration, GroupReport, Permutation, Proof
from prunecli.sparsity.layer import Layer
from prunecli.sparsity.sweep import Outcome

if TYPE_CHECKING:
    from prunecli.models.model import Model


@dataclass(frozen=True)
class Prepared:
    checkpoint: Checkpoint
    model: "Model | None"  # bound to that checkpoint; its module still holds the input's weights
    layers: Sequence[Layer]  # which read the repaired values, if there are any
    moved: frozenset[str] = frozenset()  # the tensors that were permuted
    replaced: Mapping[str, Tensor] = field(default_factory=dict)  # by name, the dense values of those repaired
    unrepaired: Sequence[Outcome] = ()  # of masking those dense values
    groups: tuple[GroupReport, ...] = ()
    permutation: Permutation | None = None
    proof: Proof | None = None
    calibration: Calibration | None = None
    notes: tuple[str, ...] = ()
