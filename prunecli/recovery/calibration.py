"""A whole calibration: from a model, samples and a brief to the repaired tensors and their report."""

import hashlib
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from prunecli.checkpoint.live import from_torch
from prunecli.checkpoint.tensor import Tensor
from prunecli.data.source import own_randomness, seed_everything
from prunecli.models.devices import require_room
from prunecli.models.inputs import tensors_in
from prunecli.models.model import Model
from prunecli.progress import progress
from prunecli.recovery.agreement import Prediction, compare_outputs
from prunecli.recovery.brief import Brief
from prunecli.recovery.distilling import distil
from prunecli.recovery.effort import Effort
from prunecli.recovery.engine import Pass
from prunecli.recovery.journal import Journal, journal_folder, open_journal
from prunecli.recovery.samples import Samples
from prunecli.recovery.survey import Survey
from prunecli.recovery.twins import Twins, make_twins
from prunecli.recovery.workload import Workload, estimate_seconds, plan_work
from prunecli.reporting.report import Calibration, Fit
from prunecli.training.allocator import reusing_memory

_LIBRARY_BYTES = 900_000_000  # torch and a model library, imported


@dataclass(frozen=True)
class Setting:
    """What every use of the calibration data needs."""

    samples: Samples
    survey: Survey
    effort: Effort
    quiet: bool
    seconds: float  # that reading and surveying the samples took
    notes: tuple[str, ...]
    prediction: Prediction


@contextmanager
def computing(model: Model) -> Iterator[None]:
    # cuDNN's recurrent layers have no gradients in eval mode.
    is_recurrent = any(isinstance(layer, torch.nn.RNNBase) for layer in model.module.modules())
    kernels = torch.backends.cudnn.flags(enabled=False) if is_recurrent else nullcontext()
    with torch.no_grad(), own_randomness(), reusing_memory(), kernels:
        seed_everything(0)  # some models draw numbers even in eval mode
        yield


def estimate(model: Model, brief: Brief, setting: Setting) -> Calibration:
    workload = plan_work(model, brief, setting.samples, setting.survey, setting.effort)
    seconds = round(estimate_seconds(workload, setting.survey.runner), 1)
    return replace(_outline(setting), estimated_seconds=seconds, estimated_bytes=workload.memory + _LIBRARY_BYTES)


def calibrate(
    model: Model, brief: Brief, setting: Setting, output: Path | None, origin: object, resources: ExitStack
) -> tuple[Mapping[str, Tensor], Calibration]:
    """The new tensors, by their keys in the checkpoint. They last as long as `resources`.

    Progress is kept beside `output`, and a later run takes it up if its `origin` and all else are the same.
    """
    start, samples, survey = time.perf_counter(), setting.samples, setting.survey
    workload = plan_work(model, brief, samples, survey, setting.effort)
    require_room(survey.runner.device, workload.memory)
    folder = resources.enter_context(journal_folder(output)) if output else None
    journal = open_journal(folder, _identity(brief, setting, origin) if folder else "", resources)
    resumed = sum(entry["block"] is not None for entry in journal.entries)
    with computing(model), progress("Calibrating", workload.total, setting.quiet) as advance:
        twins = make_twins(model, survey.runner, brief.first_cut, brief.changeable)
        outputs = Pass(twins, brief, samples, survey, setting.effort, workload, journal, advance).run()
        agreement, error = compare_outputs(outputs, samples, setting.prediction)
        if workload.distilling_steps:
            _distil(twins, brief, setting, workload, journal, advance)
            outputs = (tuple(survey.runner(m, inputs) for m in (twins.dense, twins.pruned)) for inputs in samples.held)
            agreement, error = compare_outputs(outputs, samples, setting.prediction)
    layers = [Fit(model.name_on_disk(name), *errors) for e in journal.entries for name, errors in e["layers"].items()]
    blocks = [Fit(entry["block"] or "(the model)", *entry["errors"]) for entry in journal.entries if entry["errors"]]
    return journal.tensors, replace(
        _outline(setting),
        agreement=agreement,
        output_error=error,
        layers=tuple(layers),
        blocks=tuple(blocks),
        resumed_blocks=resumed,
        seconds=round(time.perf_counter() - start, 3),
    )


def _outline(setting: Setting) -> Calibration:
    samples, runner = setting.samples, setting.survey.runner
    precision = str(runner.autocast or runner.dtype).removeprefix("torch.")
    return Calibration(setting.effort.name, samples.count, samples.held_count, runner.device.type, precision)


def _distil(
    twins: Twins, brief: Brief, setting: Setting, workload: Workload, journal: Journal, advance: Callable[[int], None]
) -> None:
    twins.load(twins.dense_tensors, journal.tensors)
    if journal.entries[-1].get("distilled"):
        return
    deep = [
        block for block in setting.survey.elements if sum(n.block == block for n in setting.survey.layers.values()) > 1
    ]
    hints = [block for block in deep[-1:] if block]
    steps, work = workload.distilling_steps, workload.distilling_step_work
    errors = distil(twins, brief, setting.samples, setting.prediction, hints, steps, lambda: advance(work))
    twins.store(sorted(brief.trainable), journal, {"block": None, "errors": errors, "layers": {}, "distilled": True})


def _identity(brief: Brief, setting: Setting, origin: object) -> str:
    survey, samples = setting.survey, setting.samples
    described = (origin, brief.goals, sorted(brief.changeable), brief.importance, brief.seed, setting.effort)
    digest = hashlib.blake2b(repr((*described, survey.runner, survey.layers, bool(samples.view))).encode())
    batches = [inputs.values for inputs in (*samples.fit, *samples.held)]
    for tensor in tensors_in((batches, brief.indices, brief.given, survey.outputs)):
        digest.update(from_torch(tensor).read().data)
    return digest.hexdigest()
