"""`restore`: put back the values that `sparsify --keep-removed` or Apex ASP set aside."""

import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from prunecli.checkpoint.destination import Destination, choose_destination, staging
from prunecli.checkpoint.draft import Draft, memory_draft, start_draft
from prunecli.checkpoint.manifest import Manifest
from prunecli.checkpoint.reader import Source, open_checkpoint
from prunecli.checkpoint.table import Checkpoint
from prunecli.checkpoint.tensor import Tensor
from prunecli.jobs import output as outputs
from prunecli.jobs.common import choose_source, find_spec, protect_inputs
from prunecli.jobs.modelling import optional_model
from prunecli.jobs.report import describe
from prunecli.jobs.validation import Flags, compare, scorable, settings_from, with_scores
from prunecli.progress import progress
from prunecli.reporting.report import Report
from prunecli.sparsity.removed import Edit, restoring_edits
from prunecli.spec import PathLike, ReportSpec, Section, inherit, override
from prunecli.workers import run_tasks


def restore(
    checkpoint: "Source | None" = None,
    *,
    output: PathLike | None = None,
    removed: PathLike | None = None,
    key: str | None = None,
    seed: int | None = None,
    config: PathLike | None = None,
    no_config: bool = False,
    force: bool = False,
    dry_run: bool = False,
    quiet: bool = False,
    **flags: Unpack[Flags],
) -> Report:
    """Undo a `sparsify` into a new checkpoint, or in a live module. The keywords are the command's flags."""
    spec, spec_name = find_spec(config, no_config, quiet)
    settings = override(inherit(spec.restore, spec, Section), output=output, removed=removed, key=key, seed=seed)
    model_settings, data_settings = settings_from(spec, flags)
    source = choose_source(checkpoint, settings, "restore")

    with ExitStack() as resources:
        opened = open_checkpoint(source, settings.key, resources, quiet)
        destination = None
        if opened.path or settings.output:
            destination = choose_destination(opened, settings.output, "restored", force or dry_run)
        protect_inputs(destination, settings.removed, data_settings.val, spec_name)
        data_settings = scorable(opened, data_settings, flags)
        edits = restoring_edits(opened, Path(settings.removed) if settings.removed else None, resources)
        before = describe(opened, ReportSpec(), quiet)
        model = optional_model(opened, source, model_settings, is_needed=data_settings.val is not None)
        comparison = compare(model, data_settings, resources, quiet)
        if dry_run:
            restored = _copy_with(opened, edits, settings.key, None, resources, quiet)
            targets: Mapping[str, Tensor] = dict(restored.named_tensors())
        else:
            result = outputs.begin(opened, destination, edits, _unmasked(opened), resources)
            _write(opened, edits, result.draft, quiet)
            outputs.commit(result, source, destination, _unmasked(opened), resources)
            is_same_form = destination is not None and destination.form == "same"
            written = destination.path if destination else source
            restored = open_checkpoint(written, settings.key if is_same_form else None, resources)
            targets = result.draft.targets
        report = replace(
            describe(restored, ReportSpec(), quiet),
            command="restore",
            input=opened.source,
            output=str(destination.path) if destination else None,
            spec=spec_name,
            dry_run=dry_run,
            before=before.totals,
        )
        scores = comparison.after_writing(targets) if comparison else None
        return outputs.with_left_out(with_scores(report, comparison, scores), opened, destination)


def _unmasked(checkpoint: Checkpoint) -> Manifest:
    """What the manifest says of slimming still holds."""
    return replace(checkpoint.manifest or Manifest(), tensors={}, removed_kept=False)


def restored_copy(
    checkpoint: Checkpoint, key: str | None, beside: Destination | None, resources: ExitStack, quiet: bool
) -> Checkpoint:
    """The checkpoint as it was before pruning, in scratch space that lasts as long as `resources`."""
    return _copy_with(checkpoint, restoring_edits(checkpoint, None, resources), key, beside, resources, quiet)


def _copy_with(
    checkpoint: Checkpoint,
    edits: Mapping[str, Edit],
    key: str | None,
    beside: Destination | None,
    resources: ExitStack,
    quiet: bool,
) -> Checkpoint:
    if checkpoint.path is None:
        (state_dict,) = checkpoint.state_dicts
        draft = memory_draft({name: state_dict.tensors[name] for name in edits})
        _write(checkpoint, edits, draft, quiet)
        return replace(checkpoint, state_dicts=(replace(state_dict, tensors={**state_dict.tensors, **draft.targets}),))
    scratch = staging(beside.path) if beside else tempfile.TemporaryDirectory()
    path = Path(resources.enter_context(scratch)) / f"dense{checkpoint.path.suffix}"  # type: ignore[arg-type]
    draft = start_draft(checkpoint, path, "same", _unmasked(checkpoint), resources)
    _write(checkpoint, edits, draft, quiet)
    draft.finish(_unmasked(checkpoint))
    return replace(open_checkpoint(path, key, resources), source=checkpoint.source, left_out=checkpoint.left_out)


def _write(checkpoint: Checkpoint, edits: Mapping[str, Edit], draft: Draft, quiet: bool) -> None:
    edited = {name: target for name, target in draft.targets.items() if name in edits}
    first = draft.copy_tasks(checkpoint, except_for=edited)
    tasks = [task for name, target in edited.items() for task in edits[name](target)]
    with progress("Restoring", sum(task.size for task in (*first, *tasks)), quiet) as advance:
        run_tasks(first, advance)
        run_tasks(tasks, advance)
