"""`--val` on any command. torch is imported only once there is data."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from tempfile import SpooledTemporaryFile
from typing import TYPE_CHECKING, Any

from prunecli.budget.allowance import FOLDS, Scored, budget_of, require_enough
from prunecli.checkpoint.tensor import Tensor
from prunecli.config.resolve import Config
from prunecli.config.schema import Section
from prunecli.errors import InputError, PruneError, message_of, raise_if_exhausted
from prunecli.job import Job
from prunecli.results import Budget, Check, Report
from prunecli.training.dense_outputs import DenseOutputs
from prunecli.usercode import load_code

if TYPE_CHECKING:
    from prunecli.models.model import Model
    from prunecli.training.evaluation import Evaluator

Scores = Mapping[str, float] | Check  # or why there are none


def make_evaluator(
    job: Job[Section], model: "Model", dense: "DenseOutputs | None", fallback: Callable[..., Any] | None = None
) -> "Evaluator":
    from prunecli.data.reference import open_data
    from prunecli.data.source import own_randomness
    from prunecli.training.evaluation import Evaluator
    from prunecli.training.familiarity import require_familiar

    settings = job.data
    metric = load_code(settings.metric) if isinstance(settings.metric, str) else settings.metric
    with own_randomness():
        data = open_data("val", model, settings, job.resources)
    require_familiar(model, data, settings, must_be_typical=False)
    return Evaluator(data, settings.batch_size, metric or fallback, job.quiet, dense)


def dense_outputs(job: Job[Section], has_text: bool = True) -> DenseOutputs:
    return DenseOutputs(job.resources.enter_context(SpooledTemporaryFile(16 << 20)), has_text)


@dataclass(frozen=True)
class Comparison:
    """A model's scores before a change. They come first, so that bad data is named before any work is done."""

    model: "Model"
    evaluator: "Evaluator"
    dense: Scored

    @property
    def before(self) -> Mapping[str, float]:
        return self.dense.metrics

    def after_writing(self, targets: Mapping[str, Tensor]) -> Scores:
        return self.under(self.holding(targets))

    @contextmanager
    def holding(self, targets: Mapping[str, Tensor]) -> Iterator[None]:
        """The model has these new tensors, by their names in the checkpoint."""
        from prunecli.checkpoint.live import to_torch
        from prunecli.models.resize import assigned
        from prunecli.models.streaming import holding

        saved, pooling = self.model.copies[0].state_dict, self.model.info.pooling
        pooled = {
            w: to_torch(targets[name]) for name, w in (pooling.weights if pooling else {}).items() if name in targets
        }
        changes = {key: targets.get(saved.prefix + key, tensor) for key, tensor in saved.tensors.items()}
        with assigned(self.model.module, pooled) if pooled else nullcontext(), holding(self.model, changes):
            yield

    def against(self, module: Any, limit: float) -> tuple[Mapping[str, float], Budget]:
        """The scores of a changed module, and how they stand to --max-drop."""
        scored = self.evaluator.scored(module)
        return scored.metrics, budget_of(self.dense, scored, limit)

    def under(self, change: AbstractContextManager[Any]) -> Scores:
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


def compare(
    job: Job[Section],
    model: "Model | None",
    dense: "Comparison | bool" = True,
    limit: float | None = None,
    module: Any = None,
) -> Comparison | None:
    """`dense` is the baseline's comparison, or whether this model is the one that later ones are held against.
    `limit` is the drop that those must keep to on other data too. `module` runs in place of the model's own."""
    if model is None or job.data.val is None:
        return None
    from prunecli.models.streaming import streaming

    outputs = dense.evaluator.dense if isinstance(dense, Comparison) else dense_outputs(job) if dense else None
    # Without labels both must get the very same batches, down to what a decoder reads.
    if isinstance(dense, Comparison) and outputs and outputs.is_needed:
        evaluator = dense.evaluator.describing(model.info)
    else:
        evaluator = make_evaluator(job, model, outputs)
    evaluator = evaluator if limit is None else evaluator.in_folds(FOLDS)
    with streaming(model, {}):
        scored = evaluator.scored(model.module if module is None else module)
    if limit is not None:
        require_enough(scored, limit, evaluator.data.name)
    return Comparison(model, evaluator, scored)


def require_val(config: Config[Section], limit: float | None) -> None:
    if limit is not None and config.data.val is None:
        raise InputError("--max-drop counts on validation data. Add --val DATA, which needs no labels.")
