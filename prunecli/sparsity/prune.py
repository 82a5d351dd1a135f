"""Masking one layer, piece by piece, and keeping its companions consistent."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from prunecli.checkpoint import dtypes
from prunecli.checkpoint.dtypes import Array
from prunecli.checkpoint.pieces import piece_work
from prunecli.checkpoint.tensor import Box, Tensor
from prunecli.sparsity.choosers import Chooser, checked_magnitudes
from prunecli.sparsity.effective import EffectiveWeight, slice_norms, slices_of
from prunecli.sparsity.measurement import count_nonzero
from prunecli.sparsity.weights import Role
from prunecli.workers import WorkItem


class Outlet(NamedTuple):
    """Where one tensor's new elements go, and where what changed in it is recorded. Ties have several."""

    targets: Sequence[Tensor]
    records: Sequence[Tensor]

    def emit(self, old: Array, new: Array, box: Box | None) -> None:
        for target in self.targets:
            target.write(new, box)
        for record in self.records:
            record.write(old ^ new, box)


class Tally(NamedTuple):
    nonzero_before: int
    nonzero: int
    magnitude_before: float
    magnitude: float
    companion_nonzero: Mapping[Role, int]


def prune_work(
    name: str, weight: EffectiveWeight, chooser: Chooser, values: Outlet, companions: Mapping[Role, Outlet]
) -> list[WorkItem[list[Tally]]]:
    emptied, gain_work = None, []
    if weight.scale is not None:
        emptied, tally = _shorten_gain(name, weight, chooser, companions["gain"])
        gain_work = [WorkItem(0, tally)]
    work = partial(_prune_piece, name, weight, chooser, values, companions, emptied)
    return piece_work(weight.values, work, chooser.steps, chooser.piece_bytes) + gain_work


def _prune_piece(
    name: str,
    weight: EffectiveWeight,
    chooser: Chooser,
    values: Outlet,
    companions: Mapping[Role, Outlet],
    emptied: Array | None,
    box: Box,
) -> Tally:
    bits = weight.values.read(box)
    magnitudes = weight.magnitudes(checked_magnitudes(name, weight, bits), box)
    keep = chooser.keep(magnitudes, box)
    # Where there is a mask, it does the pruning and the original values stay, as torch has it.
    spared = True if "mask" in companions else keep if emptied is None else keep | slices_of(emptied, box)
    masked = bits * spared
    values.emit(bits, masked, box)

    counts: dict[Role, int] = {}
    for role, outlet in companions.items():
        if role != "gain":
            tensor = weight.companions[role]
            old = tensor.read(box)
            new = _updated(role, old, keep, bits, magnitudes)
            outlet.emit(old, new, box)
            counts[role] = count_nonzero(new, tensor.dtype)

    has_zeros = magnitudes.min() == 0
    nonzero_before = int(np.count_nonzero(magnitudes != 0)) if has_zeros else magnitudes.size
    magnitude_before = dtypes.magnitude_sum(magnitudes, weight.dtype)
    magnitudes = magnitudes * keep if companions else dtypes.magnitudes(masked, weight.dtype)
    nonzero = int(np.count_nonzero(magnitudes != 0 if has_zeros else keep))
    return Tally(nonzero_before, nonzero, magnitude_before, dtypes.magnitude_sum(magnitudes, weight.dtype), counts)


def _updated(role: Role, old: Array, keep: Array, bits: Array, magnitudes: Array) -> Array:
    if role == "apex_removed":  # weight + removed stays the dense weight
        return np.where(~keep & (magnitudes != 0), bits, old)
    masked: Array = old * keep
    return masked


def _shorten_gain(
    name: str, weight: EffectiveWeight, chooser: Chooser, outlet: Outlet
) -> tuple[Array, "partial[list[Tally]]"]:
    """Shrink weight norm's g as v shrinks, so that the survivors keep their effective values.

    A slice that loses every weight keeps its v and gets g = 0, since a zero v would divide by zero.
    """

    def keep(stored: Array, box: Box) -> Array:
        return chooser.keep(weight.magnitudes(checked_magnitudes(name, weight, stored), box), box)

    gain = weight.companions["gain"]
    before = slice_norms(weight, None, chooser.steps, chooser.piece_bytes)
    after = slice_norms(weight, keep, chooser.steps, chooser.piece_bytes)
    ratio = np.divide(after, before, out=np.ones(before.shape), where=before > 0)
    old = gain.read()
    new = dtypes.from_float64(dtypes.to_float64(old, gain.dtype) * ratio, gain.dtype)
    return after == 0, partial(_write_gain, outlet, old, new, gain.dtype)


def _write_gain(outlet: Outlet, old: Array, new: Array, dtype: dtypes.DType) -> list[Tally]:
    outlet.emit(old, new, None)
    return [Tally(0, 0, 0.0, 0.0, {"gain": count_nonzero(new, dtype)})]
