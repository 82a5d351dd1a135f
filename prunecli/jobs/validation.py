"""`--val` on any command. torch is imported only once there is data."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

from prunecli.checkpoint.table import Checkpoint
from prunecli.checkpoint.tensor import Tensor
from prunecli.errors import PruneError, message_of, raise_if_exhausted
from prunecli.jobs.modelling import ModelFlags, model_settings
from prunecli.reporting.report import Check, Report
from prunecli.spec import DataSpec, ModelSpec, PathLike, Spec, override
from prunecli.usercode import load_code

if TYPE_CHECKING:
    import torch

    from prunecli.models.model import Model
    from prunecli.training.evaluation import Evaluator

Scores = Mapping[str, float] | Check  # or why there are none


class Flags(ModelFlags, total=False):
    """The keywords that describe the model and the data to score it on."""

    val: Any  # a data reference, a Dataset or a DataLoader
    classes: PathLike | Sequence[str] | None
    seq_len: int | None
    batch_size: int | None
    metric: str | Callable[..., Any] | None
    divide_by: float | None
    trust_data: bool | None


def settings_from(spec: Spec, flags: Flags) -> tuple[ModelSpec, DataSpec]:
    given: dict[str, Any] = dict(flags)
    data = {key: given.pop(key, None) for key in Flags.__annotations__.keys() - ModelFlags.__annotations__.keys()}
    return model_settings(spec.model, cast(ModelFlags, given)), override(spec.data, **data)


def scorable(checkpoint: Checkpoint, settings: DataSpec, flags: Flags) -> DataSpec:
    """The spec's validation data is for the PyTorch model, and must not stand in the way of its ONNX file."""
    return replace(settings, val=None) if checkpoint.is_onnx and flags.get("val") is None else settings


def make_evaluator(
    model: "Model", settings: DataSpec, resources: ExitStack, quiet: bool, fallback: Callable[..., Any] | None = None
) -> "Evaluator":
    from prunecli.data.reference import open_data
    from prunecli.data.source import own_randomness
    from prunecli.training.evaluation import Evaluator
    from prunecli.training.familiarity import require_familiar

    metric = load_code(settings.metric) if isinstance(settings.metric, str) else settings.metric
    with own_randomness():
        data = open_data(settings.val, model, settings, resources)
    require_familiar(model, data, settings, must_be_typical=False)
    return Evaluator(data, settings.batch_size, settings.task, metric or fallback, quiet)


@dataclass(frozen=True)
class Comparison:
    """A model's scores before a change. They come first, so that bad data is named before any work is done."""

    model: "Model"
    evaluator: "Evaluator"
    before: Mapping[str, float]

    def after(self, values: "Mapping[torch.Tensor, torch.Tensor]") -> Scores:
        """The scores with these new values."""
        from prunecli.models.resize import assigned

        return self._scores(assigned(self.model.module, values))

    def after_writing(self, targets: Mapping[str, Tensor]) -> Scores:
        """The same, for new tensors by their names in the checkpoint."""
        from prunecli.models.streaming import holding

        saved = self.model.copies[0].state_dict
        return self._scores(
            holding(self.model, {k: targets.get(saved.prefix + k, t) for k, t in saved.tensors.items()})
        )

    def _scores(self, change: AbstractContextManager[Any]) -> Scores:
        """A failure now must not cost the finished work, nor pass for a score."""
        try:
            with change:
                return self.evaluator(self.model.module)
        except PruneError as error:
            raise_if_exhausted(error)
            return Check("val", False, f"The result could not be evaluated. {message_of(error)}")


def with_scores(report: Report, comparison: Comparison | None, scores: Scores | None) -> Report:
    if comparison is None:
        return report
    notes = tuple(dict.fromkeys((*comparison.evaluator.data.notes, *report.notes)))
    report = replace(report, metrics_before=comparison.before, notes=notes)
    return replace(report, checks=(scores,)) if isinstance(scores, Check) else replace(report, metrics=scores)


def compare(model: "Model | None", settings: DataSpec, resources: ExitStack, quiet: bool) -> Comparison | None:
    if model is None or settings.val is None:
        return None
    from prunecli.models.streaming import streaming

    evaluator = make_evaluator(model, settings, resources, quiet)
    with streaming(model, {}):
        return Comparison(model, evaluator, evaluator(model.module))
