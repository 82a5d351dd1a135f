"""The calibration batches: some to fit on, and some held out.

The held-out ones choose between candidates and set each output's gain, so the errors reported on them are a little
optimistic. A view is the whole set to fit on, augmented once.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from math import ceil
from typing import Any

import numpy as np
import torch

from prunecli.calibrate.augmentation import varied_images, varied_text
from prunecli.calibrate.effort import Effort
from prunecli.calibrate.forward.spill import Spill, kept
from prunecli.data.source import Data, Indices, derive_seed, seed_everything
from prunecli.models.inputs import Inputs, as_inputs, map_tensors, tensors_in
from prunecli.training.batches import split
from prunecli.training.evaluation import sample_count
from prunecli.usercode import blame

_SAMPLES, _TOKENS = 256, 16_384  # taken by default
HELD_OUT_EVERY = 12
_BATCH_TOKENS = 512
_LINE_TOKENS, _LINE_MACS = 100_000, 2.5e12  # at most, in one pass over the lines


@dataclass(frozen=True)
class Samples:
    name: str
    fit: Sequence[Inputs]
    held: Sequence[Inputs]
    count: int
    held_count: int
    spill: Spill
    surplus: float = 1.0  # how many times the usual number of samples the effort got
    views: int = 1
    augment: Callable[[int], Iterator[Inputs]] | None = None  # makes the view of this number
    are_many_lines: bool = False  # so many that the whole model can be trained on them


def draw(data: Data, count: int | None, batch_size: int | None, effort: Effort, seed: int, spill: Spill) -> Samples:
    """Evenly spaced, since data is often sorted by class or source. Labels are dropped."""
    seed_everything(derive_seed(seed))
    if data.fetch is None:
        samples = _from_loader(data, count or _SAMPLES * effort.sample_multiple, spill)
        return replace(samples, surplus=_surplus(samples.count, _SAMPLES, effort))
    fetch = data.fetch
    first = next(tensors_in(inputs_of(fetch(np.zeros(1, np.int64), None)).values), torch.empty(0))
    window = first.numel() if data.is_windows else 0
    usual = usual_count(window)
    count = min(count or usual * effort.sample_multiple, data.count)
    chosen = np.arange(count) * data.count // count
    if data.prefetch:
        data.prefetch(chosen)
    is_held = np.arange(count) % HELD_OUT_EVERY == min(count, HELD_OUT_EVERY) - 1
    size = batch_size or (max(_BATCH_TOKENS // window, 1) if window else max(data.batch_size // 4, 1))
    # A single sample has to serve as both.
    fit, held = chosen[~is_held] if count > 1 else chosen, chosen[is_held]

    are_many_lines = data.lengths is not None and count > _SAMPLES * effort.sample_multiple

    def batches(indices: Any, size: int, view: int | None = None) -> Iterator[Inputs]:
        generator = np.random.default_rng([seed, view or 0])
        shuffled = generator.permutation(indices)
        parts = np.array_split(shuffled, ceil(len(indices) / size))
        if data.lengths and are_many_lines and not batch_size:
            parts = _by_length(shuffled, data.lengths(shuffled), generator)
        for part in parts:
            yield inputs_of(fetch(part, view and derive_seed(seed, view)))

    # Gradient steps want many small batches, and closed forms run faster on large ones.
    fit_size = size if effort.passes or batch_size or not window else 4 * size

    def augmented(view: int) -> Iterator[Inputs]:
        generator = np.random.default_rng([seed, view, 1])
        if window:
            return map(as_inputs, varied_text(fetch(fit, None)[0], generator).split(fit_size))
        return (as_inputs(varied_images(inputs.args[0], generator)) for inputs in batches(fit, size, view))

    view = augmented if window or data.augments else None
    surplus = _surplus(count, usual, effort)
    views = ceil((effort.text_views if window else effort.image_views if view else 1) / max(count / usual, 1))
    fit_batches, held_batches = (
        [kept(own, spill) for own in batches(*part)] for part in ((fit, fit_size), (held, size))
    )
    return Samples(data.name, fit_batches, held_batches, count, len(held), spill, surplus, views, view, are_many_lines)


def usual_count(window: int) -> int:
    """Of windows of this many tokens, or with 0 of other samples."""
    return max(_TOKENS // window, 8) if window else _SAMPLES


def _by_length(indices: Indices, lengths: Indices, generator: np.random.Generator) -> list[Indices]:
    """Batches of about as many tokens each and next to no padding, in random order."""
    order = np.argsort(lengths, kind="stable")
    parts = np.split(indices[order], np.flatnonzero(np.diff(lengths[order].cumsum() // _BATCH_TOKENS)) + 1)
    return [parts[index] for index in generator.permutation(len(parts))]


def lines_for(data: Data, macs_per_token: float, effort: Effort) -> int:
    """A line says far less than an image or a window does, so as many are taken as a fixed amount of work allows."""
    assert data.lengths is not None
    length = data.lengths(np.arange(min(data.count, _SAMPLES)) * data.count // min(data.count, _SAMPLES)).mean()
    tokens = min(_LINE_MACS / max(macs_per_token, 1), _LINE_TOKENS) / (1 if effort.passes else 4)
    return min(int(tokens / max(length, 1)), data.count)


def _surplus(count: int, usual: int, effort: Effort) -> float:
    return min(max(count / usual, 1), effort.sample_multiple)


def _from_loader(data: Data, count: int, spill: Spill) -> Samples:
    """Its first batches. If there are few, the first lends some samples to be held out."""
    batches, sizes = [], [0]
    with blame(f"Reading from {data.name}"):
        for batch in islice(data.loader or (), count):
            batches.append(kept(inputs_of(batch).copy_to(torch.device("cpu")), spill))  # the user's tensors stay theirs
            sizes.append(sample_count(batch))
            if sum(sizes) >= count:
                sizes[-1] -= sum(sizes) - count
                batches[-1] = _rows(batches[-1], sample_count(batch), slice(sizes[-1]))
                break
    held = len(batches) // HELD_OUT_EVERY or int(len(batches) > 1 and sizes[1] == 1)
    if held:
        return Samples(data.name, batches[held:], batches[:held], sum(sizes), sum(sizes[: held + 1]), spill)
    size, held = sizes[1], max(min(sum(sizes) // HELD_OUT_EVERY, sizes[1] - 1), 1)
    rest = _rows(batches[0], size, slice(held if size > 1 else 0, None))
    return Samples(data.name, [rest, *batches[1:]], [_rows(batches[0], size, slice(held))], sum(sizes), held, spill)


def _rows(inputs: Inputs, size: int, rows: slice) -> Inputs:
    def some(value: Any) -> Any:
        if isinstance(value, list) and len(value) == size:  # samples of different sizes
            return value[rows]
        return map_tensors(value, lambda tensor: tensor[rows] if tensor.shape[:1] == (size,) else tensor)

    return Inputs(tuple(map(some, inputs.args)), {key: some(value) for key, value in inputs.kwargs.items()})


def first_samples(inputs: Inputs, count: int) -> Inputs:
    return _rows(inputs, sample_count(inputs.args[0] if inputs.args else inputs.kwargs), slice(count))


def real_tokens(inputs: Inputs, device: torch.device, key: str = "attention_mask") -> torch.Tensor | None:
    """Which tokens of a batch are not padding, if it says."""
    mask = inputs.kwargs.get(key)
    return mask.to(device, torch.bool) if torch.is_tensor(mask) and mask.ndim == 2 else None


def size_of(inputs: Inputs) -> int:
    return len(next(tensors_in(inputs.values)))


def inputs_of(batch: Any) -> Inputs:
    return as_inputs(split(batch)[0])
