"""`--calibration` on `sparsify` and `slim`. torch is imported only once there is data."""

from contextlib import ExitStack
from importlib.metadata import version
from typing import TYPE_CHECKING

from prunecli.checkpoint.table import Checkpoint
from prunecli.errors import InputError
from prunecli.spec import DataSpec, ModelSpec, PruningSpec

if TYPE_CHECKING:
    from prunecli.models.model import Model
    from prunecli.recovery.calibration import Setting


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
    from prunecli.recovery.calibration import Setting, computing
    from prunecli.recovery.effort import EFFORTS
    from prunecli.recovery.samples import draw
    from prunecli.recovery.survey import affordable, take_survey

    effort = EFFORTS[pruning.effort]
    with computing(model):
        source = open_data(data.calibration, model, data, resources, is_labelled=False)
        samples = draw(source, data.samples, data.batch_size, effort, pruning.seed or 0)
        survey = take_survey(model, samples, model_settings)
        if data.samples is None and (count := affordable(samples, survey)) < samples.count:
            samples = draw(source, count, data.batch_size, effort, pruning.seed or 0)
            survey = take_survey(model, samples, model_settings)
        return Setting(samples, survey, effort, quiet)


def origin_of(checkpoint: Checkpoint, *settings: object) -> object:
    """What must be as it was for an interrupted run to go on."""
    states = [(str(file.path.resolve()), file.path.stat()) for file in checkpoint.files]
    files = [(name, state.st_size, state.st_mtime_ns) for name, state in states]
    return files, [state_dict.place for state_dict in checkpoint.state_dicts], version("prunecli"), settings
