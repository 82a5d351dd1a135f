"""`--calibration` on `sparsify` and `slim`. torch is imported only once there is data."""

import time
from contextlib import ExitStack
from dataclasses import replace
from importlib.metadata import version
from typing import TYPE_CHECKING

from prunecli.checkpoint.table import Checkpoint
from prunecli.errors import InputError
from prunecli.jobs.validation import Comparison
from prunecli.reporting.report import Calibration
from prunecli.spec import DataSpec, ModelSpec, PruningSpec

if TYPE_CHECKING:
    from prunecli.models.model import Model
    from prunecli.recovery.calibration import Setting

_PROOF_SAMPLES = 2


def require_calibration(data: DataSpec, importance: object, given: dict[str, object]) -> None:
    """Name what does nothing without calibration data. `given` holds flags; the spec's values may lie unused."""
    needy = [f"--{name}" for name, value in given.items() if value is not None]
    needy += [f"--importance {importance}"] if importance in ("wanda", "reconstruction") else []
    if needy and data.calibration is None:
        raise InputError(
            f"{needy[0]} needs samples of the model's input. Add --calibration with some; labels are not needed."
        )


def prepare(
    model: "Model | None",
    model_settings: ModelSpec,
    data: DataSpec,
    pruning: PruningSpec,
    resources: ExitStack,
    quiet: bool,
) -> "Setting | None":
    if model is None or data.calibration is None:
        return None
    from prunecli.data.reference import open_data
    from prunecli.models.huggingface import is_hugging_face
    from prunecli.models.state import require_plain_weights
    from prunecli.recovery.agreement import prediction_of
    from prunecli.recovery.calibration import Setting, computing
    from prunecli.recovery.effort import EFFORTS
    from prunecli.recovery.isolation import require_isolated_passes
    from prunecli.recovery.samples import draw
    from prunecli.recovery.survey import affordable, take_survey
    from prunecli.training.familiarity import require_familiar

    require_plain_weights(model.module)
    effort, start = EFFORTS[pruning.effort], time.perf_counter()
    with computing(model):
        source = open_data(data.calibration, model, data, resources, is_labelled=False)
        require_familiar(model, source, data, must_be_typical=True)
        samples = draw(source, data.samples, data.batch_size, effort, pruning.seed or 0)
        survey = take_survey(model, samples, model_settings)
        if data.samples is None and (count := affordable(samples, survey)) < samples.count:
            samples = draw(source, count, data.batch_size, effort, pruning.seed or 0)
            survey = take_survey(model, samples, model_settings)
        if not is_hugging_face(model.module):  # those keep nothing, and may be too large to hold
            require_isolated_passes(model, survey.runner, samples)
        seconds, prediction = time.perf_counter() - start, prediction_of(model, source, data.task)
        return Setting(samples, survey, effort, quiet, seconds, tuple(source.notes), prediction)


def timed(calibration: Calibration | None, setting: "Setting | None", start: float) -> Calibration | None:
    """With the time of all that the samples were used for: reading, ranking or permuting, and repairing."""
    if calibration is None or setting is None:
        return None
    seconds = round(setting.seconds + time.perf_counter() - start, 3)
    if calibration.estimated_seconds is None:
        return replace(calibration, seconds=seconds)
    return replace(calibration, estimated_seconds=round(calibration.estimated_seconds + seconds, 1))


def with_samples(model: "Model", setting: "Setting | None", comparison: Comparison | None) -> "Model":
    """A proof runs on these as well as on noise, which may never take the branches that real data does."""
    from prunecli.data.source import in_order, own_randomness
    from prunecli.models.inputs import Inputs
    from prunecli.recovery.samples import first_samples, inputs_of
    from prunecli.recovery.survey import call_options
    from prunecli.training.evaluation import placement, to_device

    if setting:
        inputs = setting.samples.fit[0]
    elif comparison and comparison.evaluator.metric is None:  # only the user's metric knows how to read its batches
        with own_randomness():
            inputs = inputs_of(next(in_order(comparison.evaluator.data, _PROOF_SAMPLES)))
    else:
        return model
    args, kwargs = to_device(first_samples(inputs, _PROOF_SAMPLES).values, *placement(model.module))
    return replace(model, samples=Inputs(args, {**kwargs, **call_options(model)}))


def origin_of(checkpoint: Checkpoint, *settings: object) -> object:
    """What must be as it was for an interrupted run to go on."""
    states = [(str(file.path.resolve()), file.path.stat()) for file in checkpoint.files]
    files = [(name, state.st_size, state.st_mtime_ns) for name, state in states]
    return files, [state_dict.place for state_dict in checkpoint.state_dicts], version("prunecli"), settings
