"""Removing channels greedily by Optimal Brain Surgeon (Hassibi and Stork 1993), a channel's columns at a time.

With K = H⁻¹ for a layer that reads the channels and W its weights, removing the columns S and refitting the rest costs
|K_SS^-½ W_Sᵀ|² of squared output error, after which K and W change by a Schur complement. Readers' costs add up.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

_ROUNDS = 40


class Reader(NamedTuple):
    """A layer that reads a group, with each channel's columns next to each other."""

    inverse: torch.Tensor  # (groups, columns, columns)
    weights: torch.Tensor  # (groups, columns, outputs), each output scaled by how much it matters


def removal_costs(readers: Sequence[Reader], count: int, fixed: torch.Tensor) -> NDArray[np.float64]:
    """By channel. The k-th one removed gets the k-th smallest cost, so that any threshold cuts in this order.

    `fixed` is what each costs in layers that are not refitted.
    """
    alive, order, costs = torch.arange(count, device=fixed.device), [], []
    while len(alive):
        alone = sum((_costs_alone(reader, len(alive)) for reader in readers), fixed[alive])
        batch = alone.argsort(stable=True)[: max(count // _ROUNDS, 1)]
        # Of two channels that say the same, each looks free until the other has gone.
        in_turn = sum((_costs_in_turn(reader, len(alive), batch) for reader in readers), fixed[alive[batch]])
        is_cheap = in_turn <= 1.5 * alone[batch[-1]]
        is_cheap[0] = True
        batch, stays = batch[is_cheap], torch.ones_like(alive, dtype=torch.bool)
        stays[batch] = False
        readers = [_without(reader, len(alive), batch, stays.nonzero()[:, 0]) for reader in readers]
        order.append(alive[batch])
        costs.append(in_turn[is_cheap])
        alive = alive[stays]
    scores = np.empty(count)
    rising = np.sort(torch.cat(costs).cpu().double().nan_to_num().numpy())
    scores[torch.cat(order).cpu().numpy()] = (rising + 1e-30) * (1 + 1e-9 * np.arange(count))
    return scores


def cheaper_half(reader: Reader, count: int) -> tuple[torch.Tensor, float]:
    """The columns of the half of the channels that cost least each alone, and what they cost together."""
    half = _costs_alone(reader, count).argsort(stable=True)[: max(count // 2, 1)]
    return _columns(reader, count, half), float(_costs_in_turn(reader, count, half).sum())


def _columns(reader: Reader, count: int, channels: torch.Tensor) -> torch.Tensor:
    each = reader.inverse.shape[1] // count
    return (channels[:, None] * each + torch.arange(each, device=channels.device)).flatten()


def _whitened(inverse: torch.Tensor, *others: torch.Tensor) -> list[torch.Tensor]:
    factor = torch.linalg.cholesky_ex(inverse).L
    return [torch.linalg.solve_triangular(factor, other, upper=False) for other in others]


def _costs_alone(reader: Reader, count: int) -> torch.Tensor:
    blocks = reader.inverse.unflatten(2, (count, -1)).unflatten(1, (count, -1)).diagonal(dim1=1, dim2=3).movedim(-1, 1)
    weights = reader.weights.unflatten(1, (count, -1))
    costs: torch.Tensor = torch.linalg.inv_ex(blocks).inverse * (weights @ weights.mT)
    return costs.sum((0, 2, 3))


def _costs_in_turn(reader: Reader, count: int, batch: torch.Tensor) -> torch.Tensor:
    gone = _columns(reader, count, batch)
    (weights,) = _whitened(reader.inverse[:, gone[:, None], gone], reader.weights[:, gone])
    return weights.square().sum((0, 2)).view(len(batch), -1).sum(1)


def _without(reader: Reader, count: int, batch: torch.Tensor, rest: torch.Tensor) -> Reader:
    gone, kept = _columns(reader, count, batch), _columns(reader, count, rest)
    rows = reader.inverse.index_select(1, gone)
    links, weights = _whitened(rows[..., gone], rows[..., kept], reader.weights[:, gone])
    return Reader(
        _square_part(reader.inverse, kept).baddbmm_(links.mT, links, alpha=-1),
        reader.weights.index_select(1, kept).baddbmm_(links.mT, weights, alpha=-1),
    )


def _square_part(matrices: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    rows = matrices.index_select(1, index)
    return rows.flatten(0, 1).index_select(1, index).view(len(rows), len(index), len(index))


def reader_of(inverse: torch.Tensor, weights: torch.Tensor, columns: torch.Tensor) -> Reader:
    return Reader(_square_part(inverse, columns), weights.mT.index_select(1, columns))
