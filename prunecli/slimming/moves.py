"""Taking blocks and experts out of a checkpoint. No key is renamed: later values move up, and the last keys go."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from prunecli.checkpoint.tensor import Tensor
from prunecli.graph.reindex import Indices, shape_after
from prunecli.models.binding import pieces_of, tensors_of
from prunecli.models.model import Model
from prunecli.models.structure import Structure, is_inside, renumbered


class Moved(NamedTuple):
    tensors: Mapping[Tensor, Tensor]  # old to new
    dropped: frozenset[Tensor]
    names: Mapping[str, str | None]  # in the checkpoint, old to new


def moved_tensors(model: Model, structure: Structure, indices: Indices, edited: Mapping[Tensor, Tensor]) -> Moved:
    tensors, new, dropped, names = tensors_of(model.module), dict(edited), set[Tensor](), dict[str, str | None]()
    for copy in model.copies:
        saved, prefix = copy.state_dict.tensors, copy.state_dict.prefix
        moves: dict[str, str | None] = {}
        for key in (*copy.keys, *copy.pieces):
            place = renumbered(key, structure.deleted)
            own, theirs = ([*copy.saved_keys(name), *copy.followers.get(name, ())] for name in (key, place))
            if is_inside(key, structure.removed):
                moves |= dict.fromkeys(own)
            elif place != key:
                moves |= zip(own, theirs, strict=True)
            if key in copy.pieces and key in indices:
                stack = torch.empty(shape_after(tensors[key].shape, indices[key]), device="meta")
                moves |= dict.fromkeys(set(own) - pieces_of(model.module, copy, key, stack).keys())
        filled = {there: edited.get(saved[here], saved[here]) for here, there in moves.items() if there}
        new |= {saved[there]: tensor for there, tensor in filled.items()}
        dropped.update(saved[key] for key in moves.keys() - filled.keys())
        names |= {prefix + here: there and prefix + there for here, there in moves.items()}
    return Moved({old: tensor for old, tensor in new.items() if old not in dropped}, frozenset(dropped), names)
