"""The end of `finetune`: checking the trained weights as they will be stored, writing and reporting them."""

from dataclasses import replace

from prunecli.checkpoint import output as outputs
from prunecli.checkpoint.destination import check_replaceable, tagged
from prunecli.checkpoint.manifest import Manifest
from prunecli.checkpoint.revision import revised
from prunecli.checkpoint.table import Revision
from prunecli.config.schema import FinetuneSpec
from prunecli.errors import PruneError, some_of
from prunecli.job import Job
from prunecli.models.copies import owned_tensors
from prunecli.models.model import Model
from prunecli.models.on_demand import untouched_notes, without_strays
from prunecli.models.saving import replacements
from prunecli.models.state import changed_extra
from prunecli.reporting.checks import gain
from prunecli.reporting.describe import describe
from prunecli.results import Report, Training
from prunecli.training.loop import Outcome, Run
from prunecli.training.penalty import bn_scales, describe_scales
from prunecli.training.resume import set_weights


def describe_run(run: Run, outcome: Outcome | None, seconds: float) -> Training:
    recipe, standing = run.recipe, outcome.standing if outcome else None
    return Training(
        recipe.steps,
        recipe.steps / recipe.steps_per_epoch,
        recipe.batch_size * recipe.grad_accum,
        recipe.optimizer,
        recipe.lr,
        str(run.objective.autocast or run.objective.dtype).removeprefix("torch."),
        run.world.device.type,
        run.world.size,
        len(run.masked),
        standing.loss if standing else None,
        (standing.best_step or standing.step) if standing else None,
        round(seconds, 3),
        str(run.log_path) if run.log_path and outcome else None,
        tuple(run.masked),
    )


def finish(job: Job[FinetuneSpec], report: Report, model: Model, run: Run, outcome: Outcome) -> Report:
    if run.given and not (outcome.standing.best_metrics or outcome.diverged):
        if run.state_path:
            run.state_path.unlink(missing_ok=True)
        name, scores = next(iter(run.given)), outcome.standing.last_metrics
        raise PruneError(
            f"Training with the penalty took {name} from {run.given[name]:.4g} to {scores[name]:.4g}, so nothing was "
            "written. Give more --epochs or data, or a lower --lr; or slim with --calibration, which needs no penalty."
        )
    if not run.is_sharded:
        set_weights(model.module, outcome.weights)
    checkpoint, destination = without_strays(job.checkpoint, model, rivals_too=False), job.destination
    model = replace(model, copies=[model.copies[0], *model.following_copies])
    extra = {old: new for copy in model.copies for old, new in changed_extra(copy, outcome.weights).items()}
    revision = Revision(replacements(model, outcome.weights), owned_tensors(model.copies), is_trained=True, extra=extra)
    tuned = revised(checkpoint, revision, {})
    after = describe(tuned, run.quiet)
    binding = model.copies[0]
    limits = {binding.name(key): count for key, count in run.masked.items() if key in binding.keys}
    if grown := [row.name for row in after.tensors if row.nonzero > limits.get(row.name, row.nonzero)]:
        raise PruneError(f"Pruned weights came back in {some_of(grown)}, so nothing was written. Check the model.")

    earlier = checkpoint.manifest or Manifest()
    classes = {"classes": list(run.data.classes)} if run.data.classes else {}
    manifest = replace(earlier, model={**earlier.model, **model.record, **classes}, removed_kept=False)
    if outcome.diverged and destination:  # under another name, so that nothing takes it for a finished run
        path = tagged(destination.path, "last-good", is_folder=destination.form == "same" and bool(model.folder))
        check_replaceable(path, checkpoint, force=True)
        destination = replace(destination, path=path, force=True)
    totals = after.totals
    if destination and totals:
        totals = replace(totals, bytes=outputs.write(tuned, destination, manifest, job.resources, run.quiet))
    if run.state_path:
        run.state_path.unlink(missing_ok=True)
    if outcome.diverged:
        raise PruneError(
            f"The loss went NaN or infinite at step {outcome.standing.step + 1}. The last good weights are in "
            f"{destination.path if destination else 'the module'}. Lower --lr, and check the data."
        )

    metrics = outcome.standing.best_metrics or None
    notes = (*run.data.notes, *(run.evaluator.data.notes if run.evaluator else ()))
    if averages := [copy.label for copy in model.copies[1:] if not (model.folder and copy in model.duplicates)]:
        notes += (f"{some_of(averages)} now holds the trained weights too.",)
    notes += untouched_notes(tuned, model) if destination and destination.form == "same" else ()
    if metrics and report.metrics_before and gain(metrics, report.metrics_before) < 0 and not run.keeps_last:
        notes += ("The model scores worse than before training. Try a lower --lr, more data, or --teacher.",)
    scales = [outcome.weights[name] for name in bn_scales(model.module) if name in outcome.weights]
    report = replace(
        report,
        totals=totals,
        tensors=after.tensors,
        metrics=metrics,
        scales=describe_scales(scales, run.recipe.bn_l1) if scales else None,
        notes=notes,
    )
    return job.finished(report, tuned)
