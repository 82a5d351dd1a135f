"""Telling optimizer state and other per-weight bookkeeping from weights, and whose it is.

A name only raises the question. Bookkeeping must also mirror a network that the checkpoint holds.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from prunecli.checkpoint import dtypes
from prunecli.checkpoint.dtypes import Array
from prunecli.checkpoint.table import OptimizerState, Revision, StateDict
from prunecli.checkpoint.tensor import Shape, Tensor, read_flat

_SLOT = r"(max_)?exp_(avg|inf)(_sq)?|momentum_buffers?|square_avg|acc_delta|grad_avg"  # torch.optim's own names
_IN_KEY = re.compile(rf"(?<![^.])({_SLOT})(\.|$)")
_OPTIMIZER = re.compile(rf"(\w*_)?opt(im(izer)?s?)?(_?\d+|_state\w*|_[a-z])?|{_SLOT}", re.IGNORECASE)
_BOOKKEEPING = re.compile(r"moments|momentum|grad(ient)?s|fisher|masks?", re.IGNORECASE)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]|\d+")
_GENERAL = re.compile(r"opt(im(izer)?)?s?|states?|dicts?|models?|net(work)?s?|module|pth?|bin|safetensors")
_SAMPLE = 1 << 16


def names_optimizer(name: str) -> bool:
    """For the key of a container, or the stem of a file."""
    return _OPTIMIZER.fullmatch(name) is not None


def flat_moments(tensors: Mapping[str, Tensor]) -> set[str]:
    """The keys of a flattened optimizer, as `optimizer.state.fc.weight.exp_avg` beside `fc.weight`."""
    slots = {key: _IN_KEY.sub("", key).rstrip(".") for key in tensors if _IN_KEY.search(key)}
    if not slots:
        return set()
    weights = {(*key.split(".")[-2:], tensor.shape) for key, tensor in tensors.items() if key not in slots}
    moments = {
        key
        for key, rest in slots.items()
        if (*rest.split(".")[-2:], tensors[key].shape) in weights or re.search(r"(?<![^.])state\.\d+$", rest)
    }
    return moments | (tensors.keys() & {f"{slots[key]}.step" for key in moments})


def mirrored(candidate: StateDict, networks: Iterable[StateDict]) -> tuple[StateDict, dict[str, str]] | None:
    """The network that these tensors are bookkeeping of, and its key for each. None if they are a network."""
    for network in networks:
        known = {key.removeprefix("module."): key for key in network.tensors}
        keys = {key: known.get(key.removeprefix("module."), "") for key in candidate.tensors}
        if not all(own and network.tensors[own].shape == candidate.tensors[key].shape for key, own in keys.items()):
            continue
        key = max(keys, key=lambda key: candidate.tensors[key].numel)
        if "mask" in candidate.place.lower():
            is_bookkeeping = bool(np.isin(_sample(candidate.tensors[key]), (0, 1)).all())
        else:  # a momentum encoder stays close to the weights, and a gradient does not
            is_bookkeeping = similarity(candidate.tensors[key], network.tensors[keys[key]]) < 0.9
        if is_bookkeeping:
            return network, keys
    return None


def may_be_bookkeeping(place: str) -> bool:
    return any(names_optimizer(part) or _BOOKKEEPING.fullmatch(part) for part in place.split("."))


def similarity(first: Tensor, second: Tensor) -> float:
    """The cosine of two tensors of one shape, from their first elements."""
    a, b = _sample(first), _sample(second)
    return float(a @ b / max(np.linalg.norm(a) * np.linalg.norm(b), 1e-300))


def _sample(tensor: Tensor) -> Array:
    bits = read_flat(tensor, 0, min(tensor.numel, _SAMPLE)) if tensor.numel else np.zeros(0, tensor.dtype.bits)
    if tensor.dtype.layout and tensor.dtype.size > 1:
        return np.nan_to_num(dtypes.to_float64(bits, tensor.dtype), posinf=0, neginf=0)
    return bits.astype(np.float64) if tensor.dtype.size < 16 else np.zeros(bits.size)


def stale_optimizers(
    optimizers: Sequence[OptimizerState], state_dicts: Sequence[StateDict], revision: Revision
) -> list[OptimizerState]:
    """Those that hold moments of weights which the revision changes. `state_dicts` were saved along with them."""
    changed = {
        old.shape
        for state_dict in state_dicts
        for old in state_dict.tensors.values()
        if old in revision.tensors and (revision.is_trained or revision.tensors[old].shape != old.shape)
    }
    networks = _networks(state_dicts, revision.owned)
    others = sum((shapes for (_, is_ours), shapes in networks.items() if not is_ours), Counter[Shape]())

    def is_stale(optimizer: OptimizerState) -> bool:
        # Vectors of one length occur in any network, so matrices decide where there are any.
        matrices = {shape for shape in optimizer.shapes if sum(size > 1 for size in shape) > 1}
        if changed.isdisjoint(matrices or optimizer.shapes):
            return False
        fitting = [network for network, shapes in networks.items() if optimizer.shapes <= shapes]
        if not optimizer.shapes <= others or not any(is_ours for _, is_ours in fitting):
            return not optimizer.shapes <= others
        return _owner(optimizer, [other for other in optimizers if other.shapes == optimizer.shapes], fitting)[1]

    return list(filter(is_stale, optimizers))


Network = tuple[str, bool]  # its name, and whether it is the model that changes


def _networks(state_dicts: Sequence[StateDict], owned: frozenset[Tensor]) -> dict[Network, Counter[Shape]]:
    """In the file's order. Lightning keeps several in one state dict, each under its own prefix."""
    networks: dict[Network, Counter[Shape]] = {}
    ours = None
    for state_dict in state_dicts:
        moments = flat_moments(state_dict.tensors)
        tensors = {key: tensor for key, tensor in state_dict.tensors.items() if key not in moments}
        is_mixed = len({tensor in owned for tensor in tensors.values()}) > 1
        for key, tensor in tensors.items():
            network = (f"{state_dict.place}.{key.partition('.')[0] * is_mixed}", tensor in owned)
            if tensor in owned:  # the model's copies count as one with it
                network = ours = ours or network
            networks.setdefault(network, Counter())[tensor.shape] += 1
    return networks


def _owner(optimizer: OptimizerState, alike: Sequence[OptimizerState], networks: Sequence[Network]) -> Network:
    """Among networks of the same shapes: by name, as `opt_d` and `discriminator`, else by order, else ours."""

    def words(name: str) -> list[str]:
        return [word for word in map(str.lower, _WORD.findall(name)) if not _GENERAL.fullmatch(word)]

    own = words(optimizer.place)
    shared = [sum(a.startswith(b) or b.startswith(a) for a in own for b in words(name)) for name, _ in networks]
    if max(shared) and shared.count(max(shared)) == 1:
        return networks[shared.index(max(shared))]
    return networks[alike.index(optimizer)] if len(alike) == len(networks) else ("", True)
