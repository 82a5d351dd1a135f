"""From a float ONNX file to an int8 one that has been scored and timed against it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from prunecli.budget.ladder import climb
from prunecli.calibrate.calibration import calibration_data, computing, open_spill
from prunecli.calibrate.effort import EFFORTS
from prunecli.calibrate.samples import draw, inputs_of
from prunecli.checkpoint.manifest import Manifest
from prunecli.config.schema import ExportSpec
from prunecli.data.source import in_order, own_randomness, shuffled
from prunecli.deploy.int8.distance import harm, outputs_of, squared_error
from prunecli.deploy.int8.quantizer import CONVOLUTIONS, Layer, Recipe, layers_of, quantize
from prunecli.deploy.int8.sensitivity import layer_errors
from prunecli.deploy.latency import Stopwatch
from prunecli.deploy.onnx_model import save_marked
from prunecli.deploy.onnx_module import Feed, OnnxModule
from prunecli.deploy.program import Program
from prunecli.errors import InputError
from prunecli.job import Job
from prunecli.models.inputs import Inputs
from prunecli.models.model import Model
from prunecli.progress import progress
from prunecli.results import Budget, Latency, Quantized
from prunecli.training.validation import Comparison
from prunecli.workers import cores

_SAMPLES = 96  # every third batch is held out
# Without --max-drop, the limit on the outputs' relative error and on the root of their KL. Noise has large errors.
_MOST_ERROR, _MOST_ON_NOISE = 0.25, 0.75
_TRIALS = 5
_NEGLIGIBLE = 3e-4  # of both the MACs and the weights. Such a layer gains nothing, and is often a delicate one


class Outcome(NamedTuple):
    quantized: Quantized
    error: float  # of the outputs, relative to the float model's
    metrics: Mapping[str, float] | None
    budget: Budget | None
    latency: Latency | None = None
    notes: tuple[str, ...] = ()


def read_samples(job: Job[ExportSpec], model: Model) -> tuple[Sequence[Inputs], tuple[str, ...]]:
    if job.data.calibration is None:
        return (), ()
    effort, spill = EFFORTS["fast"], open_spill(job)
    with computing(model, spill):
        data, _ = calibration_data(job, model, effort, spill)
        drawn = draw(data, job.data.samples or _SAMPLES, job.data.batch_size, effort, job.settings.seed or 0, spill)
    return [*drawn.fit, *drawn.held], tuple(data.notes)


@dataclass(frozen=True)
class Quantizing:
    job: Job[ExportSpec]
    model: Model
    program: Program
    manifest: Manifest
    samples: Sequence[Inputs]
    comparison: Comparison | None
    is_sparse: bool

    def run(self, source: Path, target: Path) -> Outcome:
        """All layers are tried first. If that loses too much, the most sensitive for their work stay float."""
        recipe, every = self._recipe(layers_of(source, self.program.usual_shapes))
        macs, size = sum(own.macs for own in every), sum(own.size for own in every)
        layers = [own for own in every if own.macs > _NEGLIGIBLE * macs or own.size > _NEGLIGIBLE * size]
        exact, limit = OnnxModule(source, self.manifest.model), self.job.settings.max_drop
        real = self.samples[::3] or self._from_val()
        held = real or [Inputs(case.inputs) for case in self.program.cases]
        fit = [own for index, own in enumerate(self.samples) if index % 3] or self.samples

        def feeds(batches: Sequence[Inputs]) -> Iterator[Feed]:
            return (feed for own in batches for feed, _ in exact.feeds(own))

        wanted, info = outputs_of(exact.session, exact.output_keys, feeds(held)), self.model.info
        distance = partial(harm, are_scores=info.task in ("classification", "language") and not info.is_multi_label)

        @cache
        def ranked() -> list[tuple[Layer, float]]:
            errors = layer_errors(source, layers, exact.output_keys, list(feeds(held[:1])), distance, self.job.quiet)
            return sorted(zip(layers, errors, strict=True), key=lambda own: own[1] / (own[0].macs + 1))

        @cache
        def write(rung: int) -> Quantized:
            write.cache_clear()  # only the last is on disk
            chosen = {layer for layer, _ in ranked()[:rung]} if rung < len(layers) else set(layers)
            spared = [layer for layer in every if layer not in chosen]
            with progress("Quantizing", 1, self.job.quiet):
                graph = quantize(source, target, recipe, lambda: feeds(fit), [layer.node for layer in spared])
            save_marked(graph, target, self.manifest)
            return Quantized("static" if recipe.is_static else "dynamic", rung, tuple(own.weight for own in spared))

        def attempt(rung: int, is_quick: bool) -> tuple[Budget, Outcome]:
            quantized, module = write(rung), OnnxModule(target, self.manifest.model).standing_for(self.model.module)
            actual = outputs_of(module.session, exact.output_keys, feeds(held))
            error, most = squared_error(actual, wanted) ** 0.5, _MOST_ERROR if real else _MOST_ON_NOISE
            if limit is None or self.comparison is None:
                return Budget(most, distance(actual, wanted) ** 0.5, 0), Outcome(quantized, error, None, None)
            metrics, budget = self.comparison.against(module, limit)
            return budget, Outcome(quantized, error, metrics, replace(budget, left_alone=quantized.float_layers))

        def error_at(rung: int) -> float:
            return sum(error for _, error in ranked()[:rung])

        outcome, trials = climb(error_at, len(layers), len(layers), attempt, [False] * _TRIALS)
        if outcome is None:
            nearest = min((trial.budget for trial in trials), key=lambda budget: budget.bound)
            raise InputError(_out_of_reach(nearest, limit))
        write(outcome.quantized.layers)
        stopwatch = Stopwatch("onnxruntime", cores(), shapes=self.program.usual_shapes)
        latency = stopwatch.latency([stopwatch.ready(path, self.job.resources) for path in (target, source)], 0.5)
        is_guarded = limit is None and len(trials) > 1
        return outcome._replace(latency=latency, notes=tuple(_notes(is_guarded, recipe, latency)))

    def _from_val(self) -> list[Inputs]:
        if self.comparison is None or self.comparison.evaluator.metric:  # only that knows how to read its batches
            return []
        with own_randomness():
            return list(map(inputs_of, islice(in_order(shuffled(self.comparison.evaluator.data), 16), 2)))

    def _recipe(self, layers: Sequence[Layer]) -> tuple[Recipe, list[Layer]]:
        """A convolutional model's ranges are steady. A transformer's change from one input to the next."""
        total = sum(layer.macs for layer in layers)
        is_convolutional = 2 * sum(layer.macs for layer in layers if layer.operator in CONVOLUTIONS) > total
        if is_convolutional and not self.samples:
            raise InputError(
                "int8 convolutions need samples, for the ranges of their inputs. "
                "Add --calibration with some, or `synthetic` if you have none."
            )
        recipe = Recipe(is_convolutional or (self.is_sparse and bool(self.samples)), self.is_sparse, is_convolutional)
        if not (layers := [layer for layer in layers if layer.operator in recipe.operators]):
            raise InputError("The graph has no Linear layer or convolution with a stored weight. Drop --int8.")
        return recipe, layers


def _notes(is_guarded: bool, recipe: Recipe, latency: Latency) -> Iterator[str]:
    if is_guarded:
        yield "Some layers stay float, or the outputs would be far off. --max-drop sets a budget of your own."
    if recipe.is_sparse and not recipe.is_static:
        yield "TensorRT takes only static ranges. Add --calibration for those."
    if (latency.speedup or 1) < 1 and not recipe.is_sparse:
        yield "int8 is no faster than float here, so it only saves room."


def _out_of_reach(nearest: Budget, limit: float | None) -> str:
    if limit is None:
        return "In int8 the outputs are far off, even with most layers left float. Drop --int8."
    return (
        f"No int8 model keeps to --max-drop {limit:g}. The nearest has {nearest}. "
        f"Raise --max-drop to {nearest.bound:.2g} or more, or give --val more samples."
    )
