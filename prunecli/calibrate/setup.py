"""Opening the data of `sparsify` and `slim`. torch is imported only once there is some."""

import time
from dataclasses import replace
from typing import TYPE_CHECKING

from prunecli.config.resolve import Config
from prunecli.config.schema import PruningSpec
from prunecli.errors import InputError
from prunecli.job import Job
from prunecli.training.validation import Comparison, compare

if TYPE_CHECKING:
    from prunecli.calibrate.calibration import Context
    from prunecli.models.model import Model

_VERIFYING_SAMPLES = 2


def require_samples(config: Config[PruningSpec], importance: object, uses_effort: bool = False) -> None:
    """Name a flag that does nothing without calibration data. The spec's values may lie unused."""
    needy = [f"--{name}" for name in ("samples", *["effort"] * (not uses_effort)) if name in config.given]
    needy += [f"--importance {importance}"] if importance in ("wanda", "reconstruction") else []
    if needy and config.data.calibration is None:
        raise InputError(
            f"{needy[0]} needs samples of the model's input. Add --calibration with some; labels are not needed."
        )


def open_samples(
    job: Job[PruningSpec], model: "Model", verifies: bool
) -> "tuple[Model, Context | None, Comparison | None]":
    """The calibration samples and the scores on --val, where those were asked for.

    With `verifies` the model comes back holding a few samples, since noise may never take the branches that they do.
    """
    start, context = time.perf_counter(), None
    if job.data.calibration is not None:
        from prunecli.calibrate.calibration import make_context

        context = make_context(job, model)
    seconds, comparison = time.perf_counter() - start, compare(job, model, limit=job.settings.max_drop)
    # Scoring is no part of calibration's time.
    context = context and replace(context, started=time.perf_counter() - seconds)
    return _with_samples(model, context, comparison) if verifies else model, context, comparison


def _with_samples(model: "Model", context: "Context | None", comparison: Comparison | None) -> "Model":
    from prunecli.calibrate.samples import first_samples, inputs_of
    from prunecli.data.source import in_order, own_randomness
    from prunecli.models.inputs import Inputs, tensors_in
    from prunecli.training.evaluation import placement, to_device

    if context:
        inputs = context.samples.fit[0]
    elif comparison and comparison.evaluator.metric is None:  # only the user's metric knows how to read its batches
        with own_randomness():
            inputs = inputs_of(next(in_order(comparison.evaluator.data, _VERIFYING_SAMPLES)))
    else:
        return model
    args, kwargs = to_device(first_samples(inputs, _VERIFYING_SAMPLES).values, *placement(model.module))
    shapes = [(1, *tensor.shape[1:]) for tensor in tensors_in((args, kwargs))]
    if not model.can_run:  # the data says what --input-shape would
        model = replace(model, shapes=shapes, record={**model.record, "input_shape": shapes})
    return replace(model, samples=Inputs(args, {**kwargs, **model.info.options}))
