"""What a checkpoint's other weights are to the model: copies of it, other networks, or tensors that may read it."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from prunecli.checkpoint.live import to_torch
from prunecli.checkpoint.table import Checkpoint, StateDict
from prunecli.checkpoint.tensor import Shape, Tensor
from prunecli.checkpoint.training_state import flat_moments, similarity
from prunecli.models.binding import Binding
from prunecli.sparsity.kinds import Kind, classify
from prunecli.sparsity.weights import find_weights

_AVERAGE = re.compile(r"(?<![a-z])(ema|swa|shadow_params|averaged?_(model|weights))(?![a-z])", re.IGNORECASE)
_MAYBE_AVERAGE = re.compile(r"(?<![a-z])(avg|averaged?|shadow)(?![a-z])", re.IGNORECASE)
_NEAR, _RELATED = 0.5, 0.1  # cosines; that of two unrelated matrices is about 0


class Bystander(NamedTuple):
    """A stored tensor that the model does not run."""

    name: str
    shape: Shape
    kind: Kind


def find_copies(best: Binding, others: Sequence[Binding]) -> list[Binding]:
    """Another network of the same class, such as a GAN's second generator, is no copy. Nor is one in another folder."""
    # A partial copy, such as an EMA of the parameters only, counts if it is most of the model.
    alike = [
        other
        for other in others
        if other.state_dict.folder == best.state_dict.folder
        and 3 * len(other.keys) >= len(best.keys)
        and all(other.shape(key) == best.shape(key) for key in other.keys if key in best.keys)
    ]
    networks = [binding for binding in (best, *alike) if not _AVERAGE.search(binding.label)]

    def original(binding: Binding) -> Binding:
        """The network that an average is of."""
        return binding if binding in networks or not networks else max(networks, key=lambda n: _nearness(binding, n))

    return [other for other in alike if original(other) is original(best) or _nearness(other, best) > _NEAR]


def is_average(copy: Binding, of: Binding) -> bool:
    """Where its name says more than that, as `ema_teacher` does, the weights must bear it out."""
    if not (_AVERAGE.search(copy.label) or _MAYBE_AVERAGE.search(copy.label)):
        return False
    words = set(re.findall("[a-z]+", _AVERAGE.sub("", copy.label).lower()))
    return (
        words <= {"model", "module", "state", "dict", *re.findall("[a-z]+", of.label.lower())}
        or _nearness(copy, of) > _RELATED
    )


def _nearness(first: Binding, second: Binding) -> float:
    shared = [key for key in first.keys if key in second.keys and len(first.shape(key)) > 1]
    shared = sorted(shared or first.keys.keys() & second.keys.keys(), key=lambda key: -math.prod(first.shape(key)))[:3]
    cosines = [similarity(*(b.state_dict.tensors[b.keys[key]] for b in (first, second))) for key in shared]
    return sum(cosines) / max(len(cosines), 1)


def is_duplicate(copy: Binding, first: Binding) -> bool:
    """Whether it holds the same values, to the precision of the narrower type."""
    for key in (*copy.keys, *copy.pieces):
        for names in zip(copy.saved_keys(key), first.saved_keys(key), strict=False):
            saved = [binding.state_dict.tensors[name] for binding, name in zip((copy, first), names, strict=True)]
            if saved[0] != saved[1]:
                values = list(map(to_torch, saved))
                narrow = min((value.dtype for value in values), key=lambda dtype: dtype.itemsize)
                if not torch.equal(*(value.to(narrow).reshape(-1).view(torch.uint8) for value in values)):
                    return False
    return True


def owned_tensors(copies: Sequence[Binding]) -> frozenset[Tensor]:
    return frozenset(tensor for copy in copies for tensor in copy.tensors())


def stray_files(checkpoint: Checkpoint, copies: Sequence[Binding], rivals: Sequence[Binding]) -> set[Path]:
    """Files beside the model's that hold matrices like its own under other names, as `consolidated.safetensors`."""
    matrices = Counter(tensor.shape for tensor in set(copies[0].tensors()) if len(tensor.shape) > 1)
    size, known = _elements(matrices), {binding.state_dict.path for binding in (*copies, *rivals)}
    strays = set()
    for other in (*checkpoint.state_dicts, *checkpoint.unchosen):
        if other.path and other.folder == copies[0].state_dict.folder and other.path not in known:
            own = Counter(tensor.shape for tensor in set(other.tensors.values()) if len(tensor.shape) > 1)
            if 2 * _elements(own & matrices) > size or abs(_elements(own) - size) < 0.02 * size:
                strays.add(other.path)
    return strays


def _elements(shapes: Counter[Shape]) -> int:
    return sum(math.prod(shape) * count for shape, count in shapes.items())


def find_bystanders(
    checkpoint: Checkpoint, copies: Sequence[Binding], rivals: Sequence[Binding]
) -> list[list[Bystander]]:
    """Grouped by network. `rivals` are other networks of the model's class, which read only their own channels."""
    known, strays = owned_tensors([*copies, *rivals]), stray_files(checkpoint, copies, rivals)
    networks: dict[tuple[str, str], list[Bystander]] = {}
    for state_dict in (*checkpoint.state_dicts, *checkpoint.unchosen):
        is_own_model = state_dict.folder != copies[0].state_dict.folder and state_dict.config
        skipped = flat_moments(state_dict.tensors) | state_dict.cached
        rest = {key: t for key, t in state_dict.tensors.items() if t not in known and key not in skipped}
        if is_own_model or state_dict.path in strays:
            continue
        is_mixed = not known.isdisjoint(state_dict.tensors.values())
        for key, bystander in _described(replace(state_dict, tensors=rest)).items():
            networks.setdefault((state_dict.place, key.partition(".")[0] * is_mixed), []).append(bystander)
    loose = [
        (place, tensor)
        for file in checkpoint.files
        if file.path.parent == (copies[0].state_dict.folder or file.path.parent) and file.path not in strays
        for tensor, place in file.loose.items()
    ]
    loose += [(key, tensor) for key, extra in copies[0].state_dict.extra.items() for tensor in extra.tensors]
    alone = [[Bystander(place, t.shape, Kind(()))] for place, t in loose if place and t.dtype.layout and t not in known]
    return [*networks.values(), *alone]


def _described(state_dict: StateDict) -> dict[str, Bystander]:
    weights = list(find_weights(state_dict))
    return {
        weight.key: Bystander(weight.name, weight.values.shape, kind)
        for weight, kind in zip(weights, classify(state_dict, weights), strict=True)
        if weight.values.dtype.layout
    }
