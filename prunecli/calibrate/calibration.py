"""A whole calibration: from a model, samples and a plan to the repaired tensors and their report."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

import torch

from prunecli.calibrate.agreement import Prediction, compare_outputs, prediction_of
from prunecli.calibrate.effort import EFFORTS, Effort
from prunecli.calibrate.forward.lockstep import Lockstep, require_isolated_passes
from prunecli.calibrate.forward.pair import ModelPair, make_pair
from prunecli.calibrate.forward.profile import Profile, affordable, profile_model, with_head
from prunecli.calibrate.forward.spill import Spill, spilling, trimming
from prunecli.calibrate.gradient.distillation import distil
from prunecli.calibrate.plan import Plan
from prunecli.calibrate.resume import ResumeLog, open_log, resume_folder
from prunecli.calibrate.samples import Samples, draw, lines_for
from prunecli.calibrate.schedule import Schedule, estimate_seconds, make_schedule
from prunecli.calibrate.sequential import SequentialPass
from prunecli.calibrate.synthetic.synthesis import is_synthetic, synthesise
from prunecli.checkpoint.live import from_torch
from prunecli.checkpoint.table import Checkpoint
from prunecli.checkpoint.tensor import Tensor
from prunecli.config.schema import PruningSpec, Section, SlimSpec
from prunecli.data.reference import open_data
from prunecli.data.source import Data, own_randomness, seed_everything
from prunecli.job import Job
from prunecli.models.devices import require_room
from prunecli.models.inputs import tensors_in
from prunecli.models.model import Model
from prunecli.models.state import require_plain_weights
from prunecli.progress import progress
from prunecli.results import Calibration, Fit
from prunecli.training.allocator import reusing_memory
from prunecli.training.familiarity import require_familiar

_LIBRARY_BYTES = 900_000_000  # torch and a model library, imported


@dataclass(frozen=True)
class Context:
    """What every use of the calibration data needs."""

    samples: Samples
    profile: Profile
    effort: Effort
    prediction: Prediction
    notes: tuple[str, ...]
    quiet: bool
    is_synthetic: bool = False
    unspent: float = 0.0  # the seconds of making samples that a dry run skipped
    started: float = 0.0  # by `time.perf_counter`; reading, ranking and permuting count as calibration too


@contextmanager
def computing(model: Model, spill: Spill) -> Iterator[None]:
    # cuDNN's recurrent layers have no gradients in eval mode.
    is_recurrent = any(isinstance(layer, torch.nn.RNNBase) for layer in model.module.modules())
    kernels = torch.backends.cudnn.flags(enabled=False) if is_recurrent else nullcontext()
    with torch.no_grad(), own_randomness(), reusing_memory(), trimming(spill), kernels:
        seed_everything(0)  # some models draw numbers even in eval mode
        yield


def open_spill(job: Job[Section]) -> Spill:
    beside = job.writes_to.path.absolute().parent if job.writes_to else None  # TMPDIR may itself be in memory
    return job.resources.enter_context(spilling(beside if beside and beside.is_dir() else None))


def calibration_data(job: Job[Section], model: Model, effort: Effort, spill: Spill) -> tuple[Data, float]:
    """Also gives the seconds that a dry run left unspent."""
    if is_synthetic(job.data.calibration):
        return synthesise(job, model, effort, spill)
    data = open_data("calibration", model, job.data, job.resources)
    require_familiar(model, data, job.data, must_be_typical=True)
    return data, 0.0


def make_context(job: Job[PruningSpec], model: Model) -> Context:
    require_plain_weights(model.module)
    effort, seed, spill = EFFORTS[job.settings.effort], job.settings.seed or 0, open_spill(job)
    is_made = is_synthetic(job.data.calibration)
    with computing(model, spill):
        data, unspent = calibration_data(job, model, effort, spill)
        samples = draw(data, job.data.samples, job.data.batch_size, effort, seed, spill)
        profile = profile_model(model, samples, job.model)
        count = samples.count
        if data.lengths and isinstance(job.settings, SlimSpec):
            tokens = next(tensors_in(samples.held[0].values)).numel()
            count = max(lines_for(data, profile.macs / tokens, effort), count)
        if job.data.samples is None and (count := min(count, affordable(samples, profile))) != samples.count:
            samples = draw(data, count, job.data.batch_size, effort, seed, spill)
            profile = profile_model(model, samples, job.model)
        if model.info.library != "transformers":  # those keep nothing, and may be too large to hold
            require_isolated_passes(model, profile, samples)
        prediction = prediction_of(model, data)
        profile = with_head(profile, samples) if prediction == "class" and not model.info.is_multi_label else profile
        return Context(samples, profile, effort, prediction, tuple(data.notes), job.quiet, is_made, unspent)


def hurried(context: Context) -> Context:
    """As at fast effort, for a search to learn what a cut costs."""
    samples = replace(context.samples, views=1)
    if samples.are_many_lines and context.effort.passes:
        samples = replace(samples, fit=samples.fit[: len(samples.fit) // 4 + 1])
    return replace(context, samples=samples, effort=EFFORTS["fast"])


def estimate(model: Model, plan: Plan, context: Context) -> Calibration:
    schedule = make_schedule(model, plan, context.samples, context.profile, context.effort)
    seconds = context.unspent + estimate_seconds(schedule, context.profile.runner)
    return replace(_outline(context), estimated_seconds=seconds, estimated_bytes=schedule.memory + _LIBRARY_BYTES)


def calibrate(
    job: Job[PruningSpec], model: Model, plan: Plan, context: Context, output: Path | None
) -> tuple[Mapping[str, Tensor], Calibration]:
    """The new tensors, by their keys in the checkpoint. They last as long as the job.

    Finished blocks are kept beside `output`, and the same job takes them up after an interruption.
    """
    samples, profile = context.samples, context.profile
    schedule = make_schedule(model, plan, samples, profile, context.effort)
    require_room(profile.runner.device, schedule.memory)
    folder = job.resources.enter_context(resume_folder(output)) if output else None
    log = open_log(folder, _identity(job.checkpoint, plan, context) if folder else "", job.resources)
    resumed = sum(entry["block"] is not None for entry in log.entries)
    with computing(model, samples.spill), progress("Calibrating", schedule.total, job.quiet) as advance:
        pair = make_pair(model, profile.runner, plan)
        outputs = SequentialPass(Lockstep(pair, profile, samples), context.effort, schedule, log, advance).run()
        agreement, error = compare_outputs(outputs, samples, context.prediction)
        if schedule.distilling_steps:
            _distil(pair, context, schedule, log, advance)
            outputs = (tuple(pair.runner(m, inputs) for m in (pair.dense, pair.pruned)) for inputs in samples.held)
            agreement, error = compare_outputs(outputs, samples, context.prediction)
    layers = [Fit(model.name_on_disk(name), *errors) for e in log.entries for name, errors in e["layers"].items()]
    blocks = [Fit(entry["block"] or "(the model)", *entry["errors"]) for entry in log.entries if entry["errors"]]
    agreement = None if context.is_synthetic else agreement  # it would pass for accuracy
    report = replace(_outline(context), agreement=agreement, output_error=error, resumed_blocks=resumed)
    return log.tensors, replace(report, layers=tuple(layers), blocks=tuple(blocks))


def _outline(context: Context) -> Calibration:
    samples, runner = context.samples, context.profile.runner
    precision = str(runner.autocast or runner.dtype).removeprefix("torch.")
    outline = Calibration(context.effort.name, samples.count, samples.held_count, runner.device.type, precision)
    return replace(outline, synthetic=context.is_synthetic)


def _distil(
    pair: ModelPair, context: Context, schedule: Schedule, log: ResumeLog, advance: Callable[[int], None]
) -> None:
    pair.load(pair.dense_tensors, log.tensors)
    if any(entry.get("distilled") for entry in log.entries):
        return
    hints = [block for block in context.profile.deep_blocks[-1:] if block]
    steps, work = schedule.distilling_steps, schedule.distilling_step_work
    errors = distil(pair, context.samples, context.prediction, hints, steps, lambda: advance(work))
    reached = sorted(name for name in pair.plan.trainable if pair.is_stored(name, log.tensors))
    pair.store(reached, log, {"block": None, "errors": errors, "layers": {}, "distilled": True})


def _identity(checkpoint: Checkpoint, plan: Plan, context: Context) -> str:
    """A digest of all that must be as it was for an interrupted run to go on."""
    profile, samples = context.profile, context.samples
    files = [(file.path.resolve(), (state := file.path.stat()).st_size, state.st_mtime_ns) for file in checkpoint.files]
    origin = (version("prunecli"), files, [state_dict.place for state_dict in checkpoint.state_dicts], plan.origin)
    asked = (
        plan.goals,
        sorted(plan.changeable),
        plan.importance,
        plan.seed,
        context.effort,
        bool(samples.augment),
        list(plan.structure.removed),
    )
    digest = hashlib.blake2b(repr((origin, asked, profile.runner, profile.layers)).encode())
    batches = [inputs.values for inputs in (*samples.fit, *samples.held)]
    for tensor in tensors_in((batches, plan.indices, plan.given, profile.outputs)):
        digest.update(from_torch(tensor).read().data)
    return digest.hexdigest()
