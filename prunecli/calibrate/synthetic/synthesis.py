"""`--calibration synthetic`: which models it suits, and their samples as a data set."""

import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from prunecli.calibrate.effort import Effort
from prunecli.calibrate.forward.pair import make_pair
from prunecli.calibrate.forward.profile import profile_model
from prunecli.calibrate.forward.runner import Runner
from prunecli.calibrate.forward.spill import Spill
from prunecli.calibrate.samples import HELD_OUT_EVERY, Samples, usual_count
from prunecli.calibrate.synthetic.drawing import drawn
from prunecli.calibrate.synthetic.inversion import Inversion, Statistics, Tensors
from prunecli.calibrate.synthetic.writing import written
from prunecli.config.schema import Section
from prunecli.config.values import SYNTHETIC
from prunecli.data.preprocessing import preprocessing_for
from prunecli.data.request import Request
from prunecli.data.source import Data, Indices, batch_size_for
from prunecli.data.text import text_length
from prunecli.errors import InputError
from prunecli.job import Job
from prunecli.models.adapters import huggingface
from prunecli.models.info import trained_statistics
from prunecli.models.inputs import Inputs, map_tensors, tensors_in
from prunecli.models.model import Model
from prunecli.progress import progress
from prunecli.usercode import blame

_NAME = "the synthetic samples"
_SMALL_MACS = 50_000_000  # a sample; below this, time is no concern
_BATCH_ELEMENTS = 1 << 20


def is_synthetic(reference: Any) -> bool:
    return isinstance(reference, str) and reference == SYNTHETIC and not os.path.lexists(reference)


def synthesise(job: Job[Section], model: Model, effort: Effort, spill: Spill) -> tuple[Data, float]:
    """Also gives the seconds that a dry run left unspent."""
    if model.info.task == "language" and model.info.library == "transformers":
        return _text(job, model, effort, spill)
    statistics = _statistics(model.module, model)
    has_attention = any("Attention" in type(layer).__name__ for layer in model.module.modules())
    example = model.inputs(1) if statistics or (has_attention and model.can_run) else Inputs()
    tensors = list(tensors_in(example.values))
    is_plain = bool(tensors) and all(own.is_floating_point() and own.ndim > 1 for own in tensors)
    if not is_plain or not (statistics or (tensors[0].ndim == 4 and model.info.library != "diffusers")):
        raise InputError(
            "Samples can be made only for a network with trained BatchNorms, a vision transformer, or a Hugging Face "
            "causal language model. Give --calibration some real inputs; labels are not needed."
        )
    return _signals(job, model, effort, spill, example)


def _statistics(module: torch.nn.Module, model: Model) -> Statistics:
    """A converted checkpoint may count no updates of statistics that are trained all the same."""
    return trained_statistics(module, model.copies[0].keys) or trained_statistics(module, ())


def _runner(job: Job[Section], model: Model, spill: Spill, batch: Inputs) -> tuple[Runner, int]:
    """The fastest that suits the model, and its MACs for this batch."""
    profile = profile_model(model, Samples(_NAME, [batch], [batch], 1, 1, spill), job.model)
    return profile.runner, profile.macs


def _text(job: Job[Section], model: Model, effort: Effort, spill: Spill) -> tuple[Data, float]:
    length = text_length(Request(Path(), "calibration", model, job.data, job.resources))
    count, source = job.data.samples or usual_count(length) * effort.sample_multiple, job.data.tokenizer or model.folder
    tokenizer = huggingface.load_tokenizer(source) if huggingface.has_tokenizer(source) else None
    runner, _ = _runner(job, model, spill, Inputs((model.inputs().kwargs["input_ids"][:, :32],)))
    start, steps = time.perf_counter(), min(length, 16) if job.dry_run else length
    with progress("Writing samples", count * steps, job.quiet) as advance, blame("Generating text"):
        tokens = written(model, runner, tokenizer, (count, steps), job.settings.seed or 0, advance)
    tokens, unspent = (
        tokens.repeat(1, ceil(length / steps))[:, :length],
        (time.perf_counter() - start) * (length / steps - 1),
    )
    return Data(_NAME, count, lambda at, seed: (tokens[at.copy()], None), is_windows=True, model=model.info), unspent


def _signals(job: Job[Section], model: Model, effort: Effort, spill: Spill, example: Inputs) -> tuple[Data, float]:
    shapes, seed = [own.shape[1:] for own in tensors_in(example.values)], job.settings.seed or 0
    elements = sum(shape.numel() for shape in shapes)

    def as_inputs(tensors: Tensors) -> Inputs:

        given = iter(tensors)
        return Inputs(*map_tensors(example.values, lambda _: next(given)))

    def batch(indices: Indices) -> Tensors:
        generators = [np.random.default_rng([seed, index]) for index in indices.tolist()]
        return [torch.stack([drawn(shape, generator) for generator in generators]) for shape in shapes]

    runner, macs = _runner(job, model, spill, as_inputs(first := batch(np.arange(2))))
    runner, pair = replace(runner, changes_input=True), make_pair(model, runner)
    pair.load(pair.dense_tensors, {})
    statistics = _statistics(pair.dense, model)
    has_classes = (job.data.task or model.info.task) in ("classification", None)
    inversion = Inversion(lambda tensors: runner(pair.dense, as_inputs(tensors)), statistics, has_classes)
    is_small = macs < 2 * _SMALL_MACS
    is_image = len(shapes) == 1 and len(shapes[0]) == 3 and min(shapes[0][1:]) > 64
    augments = is_image and job.data.augment is not False
    total = job.data.samples or usual_count(0) * effort.sample_multiple
    count = (
        min(ceil(effort.drawn_share * total / HELD_OUT_EVERY) * HELD_OUT_EVERY, total)
        if augments and not is_small
        else total
    )
    steps = effort.inversion_steps * (2 if is_small else 1)
    parts = np.array_split(np.arange(count), ceil(count / min(max(_BATCH_ELEMENTS // elements, 4), 64)))
    classes = torch.from_numpy((np.random.default_rng(seed).permutation(count) + 0.5) / count)
    made, start, unspent = list[Tensors](), time.perf_counter(), 0.0
    with progress("Making samples", len(parts) * steps, job.quiet) as advance, blame("Making samples"):
        convert = _conversion(
            job, model, inversion, [own.to(runner.device) for own in (batch(parts[0]) if is_small else first)]
        )
        for index, part in enumerate(parts):
            own = [tensor.to(runner.device) for tensor in batch(part)]
            taken, generator = steps * (not (job.dry_run and index)), np.random.default_rng([seed, index, 1])
            made.append(
                [t.cpu() for t in inversion.refined(own, convert, classes[part], taken, generator, partial(advance, 1))]
            )
            unspent = unspent if index else (time.perf_counter() - start) * (len(parts) - 1) * job.dry_run
    pair.release(pair.dense_tensors)
    samples = list(map(torch.cat, zip(*made, strict=True)))

    def fetch(indices: Indices, seed: int | None) -> tuple[Any, None]:
        """The samples beyond those that were made are crops of them. A held-out one's crops are held out too."""
        rows = [own[indices % count] for own in samples]
        for row, at in enumerate(indices.tolist() if augments else ()):
            if seed is not None or at >= count:
                rows[0][row] = _cropped(rows[0][row], np.random.default_rng([seed or 0, at]))
        inputs = as_inputs(rows)
        tensors = {key: value for key, value in inputs.kwargs.items() if key not in model.info.options}
        return (rows[0] if len(rows) == 1 else inputs.args or tensors), None

    return Data(
        _NAME,
        total,
        fetch,
        batch_size=batch_size_for(elements),
        augments=augments,
        model=model.info,
        task=job.data.task,
    ), unspent


def _conversion(
    job: Job[Section], model: Model, inversion: Inversion, samples: Tensors
) -> Callable[[Tensors], Tensors]:
    """From the drawing's units to the model's: by its preprocessing if that is known, else by its first BatchNorm."""
    shape = samples[0].shape
    is_image = len(shape) == 4 and shape[1] in (1, 3) and all(own.shape == shape for own in samples)
    steps = preprocessing_for(replace(model, shapes=[tuple(shape)]), job.data) if is_image else None
    if steps and steps.is_recorded:
        ends = np.array([0, 255], np.uint8).reshape(2, 1, 1, 1) * np.ones((2, 8, 8, shape[1]), np.uint8)
        black, white = steps.normalise(ends)[..., :1, :1].to(samples[0].device)
        return lambda tensors: [black + (white - black) * own.clamp(0, 1) for own in tensors]
    if not inversion.statistics:
        raise InputError("Nothing says how this model's pixels are scaled. Set data.mean and data.std in the spec.")
    scales = inversion.scale(samples)
    return lambda tensors: [offset + gain * own for own, (offset, gain) in zip(tensors, scales, strict=True)]


def _cropped(image: torch.Tensor, generator: np.random.Generator) -> torch.Tensor:
    """A random part at the whole's size, flipped half of the time."""
    sides = [int(side * generator.uniform(0.7, 1)) for side in image.shape[1:]]
    top, left = (generator.integers(whole - side + 1) for whole, side in zip(image.shape[1:], sides, strict=True))
    part = F.interpolate(image[None, :, top : top + sides[0], left : left + sides[1]], image.shape[1:], mode="bicubic")
    return part[0].flip(2) if generator.random() < 0.5 else part[0]
