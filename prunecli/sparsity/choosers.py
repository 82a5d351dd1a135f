"""For each layer, the function that picks the survivors of a piece, and how its pieces must be cut."""

import sys
import zlib
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from prunecli.checkpoint import dtypes
from prunecli.checkpoint.dtypes import Array, DType
from prunecli.checkpoint.tensor import Box
from prunecli.errors import InputError
from prunecli.pattern import NM, Custom, MaskFunction, Unstructured
from prunecli.progress import progress
from prunecli.sparsity import masks
from prunecli.sparsity.effective import EffectiveWeight
from prunecli.sparsity.layer import Layer
from prunecli.sparsity.unstructured import Scored, keep_share, pooled_masks
from prunecli.usercode import blame

# The 2-D kernels work on copies in 64 bits, so they take fewer elements at once.
_PIECE_ELEMENTS_2D = 1 << 16


class Chooser(NamedTuple):
    keep: Callable[[Array, Box], Array]  # from a piece's effective magnitudes to its mask
    piece_bytes: int
    steps: Sequence[int] | None = None


def checked_magnitudes(name: str, weight: EffectiveWeight, bits: Array) -> Array:
    dtype = weight.values.dtype
    stored = dtypes.magnitudes(bits, dtype)
    assert dtype.layout is not None
    if stored.max() >= dtype.layout.first_nonfinite or (
        weight.scale is not None and not np.isfinite(weight.scale).all()
    ):
        raise InputError(f"{name} contains NaN or infinity. Use an earlier checkpoint, or --exclude it.")
    return stored


def make_choosers(
    layers: Sequence[Layer], weights: Sequence[EffectiveWeight], seed: int | None, quiet: bool
) -> list[Chooser]:
    """With a seed the scores are random; without, they are the magnitudes."""
    choosers: dict[int, Chooser] = {}
    pools: dict[Hashable, list[int]] = {}
    for index, (layer, weight) in enumerate(zip(layers, weights, strict=True)):
        pattern = layer.pattern
        if isinstance(pattern, NM):
            choosers[index] = _n_of_m(pattern, weight, _scorer(layer, weight, weight.dtype, seed), seed)
        elif isinstance(pattern, Custom):
            choosers[index] = Chooser(_custom(pattern.function, layer, weight), sys.maxsize)
        elif (
            pattern
            and not pattern.pooled
            and weight.values.geometry.span <= weight.piece_bytes // weight.values.dtype.size
        ):
            keep = partial(_keep_share, _scorer(layer, weight, weight.dtype, seed), pattern.density)
            choosers[index] = Chooser(keep, weight.piece_bytes)
        elif pattern:
            # A model and its EMA copy each get their own global threshold.
            pools.setdefault(layer.weight.state_dict if pattern.pooled else index, []).append(index)

    # A pool takes a pass for each 16 bits of its scores, and one more if the threshold ties.
    work = sum(weights[i].values.nbytes * (weights[i].dtype.size // 2 + 1) for pool in pools.values() for i in pool)
    with progress("Finding thresholds", work, quiet or not pools) as advance:
        for pool in pools.values():
            members = [(layers[index], weights[index]) for index in pool]
            choosers.update(zip(pool, _pooled(members, seed, advance), strict=True))
    return [choosers[index] for index in range(len(layers))]


Scorer = Callable[[Array, Box], Array]


def _scorer(layer: Layer, weight: EffectiveWeight, common: DType, seed: int | None) -> Scorer:
    """Scores are the bits of non-negative floats of the type `common`, or of float32 when random."""
    if seed is not None:
        return partial(_random_scores, (seed, zlib.crc32(layer.weight.layer_key.encode(errors="replace"))))
    if common is weight.dtype:
        return lambda magnitudes, box: magnitudes
    wide = f"f{common.size}"
    return lambda magnitudes, box: dtypes.widen(magnitudes, weight.dtype).astype(wide).view(common.bits)


def _random_scores(entropy: tuple[int, int], magnitudes: Array, box: Box) -> Array:
    generator = np.random.default_rng([*entropy, *(start for start, _ in box)])
    scores = np.float32(1) - generator.random(magnitudes.shape, dtype=np.float32)
    scores *= magnitudes != 0  # a zero that survived would waste a place
    return scores.view(np.uint32)


def _n_of_m(pattern: NM, weight: EffectiveWeight, score: Scorer, seed: int | None) -> Chooser:
    axis = weight.axis
    assert axis is not None
    axes = (weight.output_axis, axis)
    steps = [pattern.m if i == axis or (pattern.two_way and i in axes) else 1 for i in range(len(weight.order))]
    score_type = weight.dtype if seed is None else dtypes.FLOAT32

    def keep(magnitudes: Array, box: Box) -> Array:
        scores = score(magnitudes, box)
        if pattern.layout == "2d_best":
            return masks.keep_best_2d(dtypes.widen(scores, score_type), axes)
        if pattern.layout == "2d_greedy":
            return masks.keep_greedy_2d(scores, axes)
        return masks.keep_n_of_m(scores, axis, pattern.n, pattern.m)

    piece_bytes = _PIECE_ELEMENTS_2D * weight.values.dtype.size if pattern.two_way else weight.piece_bytes
    return Chooser(keep, piece_bytes, steps)


def _keep_share(score: Scorer, density: float, magnitudes: Array, box: Box) -> Array:
    return keep_share(score(magnitudes, box), density)


def _pooled(
    members: Sequence[tuple[Layer, EffectiveWeight]], seed: int | None, advance: Callable[[int], None]
) -> list[Chooser]:
    types = {weight.dtype for _, weight in members}
    common = dtypes.FLOAT64 if dtypes.FLOAT64 in types else dtypes.FLOAT32
    common = dtypes.FLOAT32 if seed is not None else types.pop() if len(types) == 1 else common
    scorers = [_scorer(layer, weight, common, seed) for layer, weight in members]

    def read_scores(name: str, weight: EffectiveWeight, score: Scorer, box: Box) -> Array:
        stored = checked_magnitudes(name, weight, weight.values.read(box))
        return score(weight.magnitudes(stored, box), box)

    def chain(score: Scorer, keep: Scorer, magnitudes: Array, box: Box) -> Array:
        return keep(score(magnitudes, box), box)

    pool = [
        Scored(weight.values, weight.piece_bytes, partial(read_scores, layer.weight.name, weight, score))
        for (layer, weight), score in zip(members, scorers, strict=True)
    ]
    pattern = members[0][0].pattern
    assert isinstance(pattern, Unstructured)
    keeps = pooled_masks(pool, 8 * common.size, pattern.density, advance)
    return [
        Chooser(partial(chain, score, keep), member.piece_bytes)
        for member, score, keep in zip(pool, scorers, keeps, strict=True)
    ]


def _custom(function: MaskFunction, layer: Layer, weight: EffectiveWeight) -> Callable[[Array, Box], Array]:
    import torch

    from prunecli.checkpoint.live import to_torch

    remembered: list[Array] = []

    def keep(magnitudes: Array, box: Box) -> Array:
        if remembered:
            return remembered.pop()
        tensor = to_torch(layer.weight.values)
        if (factor := weight.factor(box)) is not None:
            logical = factor.transpose(np.argsort(weight.order))
            tensor = (tensor.double() * torch.from_numpy(logical)).to(tensor.dtype)
        with blame(f"The mask function, on {layer.weight.name},"):
            mask = torch.as_tensor(function(tensor)).detach().cpu()
        if tuple(mask.shape) != layer.weight.values.shape or not ((mask == 0) | (mask == 1)).all():
            raise InputError(
                f"The mask function must return booleans, or zeros and ones, of shape {tuple(tensor.shape)} "
                f"for {layer.weight.name}; it returned {mask.dtype} of shape {tuple(mask.shape)}."
            )
        result: Array = np.ascontiguousarray(mask.bool().numpy().transpose(weight.order))
        if weight.scale is not None:  # weight norm asks twice, and the function may be random
            remembered.append(result)
        return result

    return keep
