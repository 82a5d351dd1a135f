"""`sparsify`: mask a checkpoint's weights."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Unpack

from prunecli.checkpoint.destination import Destination, check_replaceable, choose_destination
from prunecli.checkpoint.reader import Source, open_checkpoint
from prunecli.checkpoint.table import Checkpoint
from prunecli.errors import InputError
from prunecli.jobs import masking
from prunecli.jobs.advice import recovery_advice
from prunecli.jobs.calibrating import prepare, require_calibration, timed, with_samples
from prunecli.jobs.common import choose_source, find_spec, protect_inputs
from prunecli.jobs.modelling import optional_model, with_model
from prunecli.jobs.output import with_left_out
from prunecli.jobs.preparing import Prepared
from prunecli.jobs.restore import restored_copy
from prunecli.jobs.validation import Flags, compare, scorable, settings_from, with_scores
from prunecli.pattern import MaskFunction, Pattern, Structured, Unstructured, parse_pattern
from prunecli.reporting import density as densities
from prunecli.reporting.report import Report
from prunecli.sparsity.plan import plan, require_coverage
from prunecli.sparsity.removed import removed_path
from prunecli.spec import PathLike, Section, SparsifySpec, inherit, override
from prunecli.spec_values import as_share


def sparsify(
    checkpoint: "Source | None" = None,
    *,
    output: PathLike | None = None,
    pattern: str | MaskFunction | None = None,
    density: float | None = None,
    scope: str | None = None,
    importance: str | None = None,
    include: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    permute: bool | None = None,
    calibration: Any = None,
    samples: int | None = None,
    effort: str | None = None,
    keep_removed: bool | None = None,
    remask: bool | None = None,
    key: str | None = None,
    seed: int | None = None,
    config: PathLike | None = None,
    no_config: bool = False,
    force: bool = False,
    dry_run: bool = False,
    quiet: bool = False,
    **flags: Unpack[Flags],
) -> Report:
    """Prune a checkpoint into a new one, or a live module in place. The keywords are the command's flags."""
    spec, spec_name = find_spec(config, no_config, quiet)
    settings = inherit(spec.sparsify, spec, Section)
    if pattern not in (None, "unstructured") and settings.pattern == "unstructured":
        settings = replace(settings, density=None, scope=None)  # they went with the pattern that is replaced
    settings = override(
        settings,
        output=output,
        pattern=pattern,
        density=density,
        scope=scope,
        importance=importance,
        include=include,
        exclude=exclude,
        permute=permute,
        effort=effort,
        keep_removed=keep_removed,
        remask=remask,
        key=key,
        seed=seed,
    )
    default_pattern, patterns = _patterns(settings)
    model_settings, data_settings = settings_from(spec, flags)
    data_settings = override(data_settings, calibration=calibration, samples=samples)
    require_calibration(
        data_settings, settings.importance, {"samples": samples, "effort": None if settings.permute else effort}
    )
    source = choose_source(checkpoint, settings, "sparsify")

    with ExitStack() as resources:
        opened = open_checkpoint(source, settings.key, resources, quiet)
        destination = _destination(opened, settings, force or dry_run)
        protect_inputs(destination, data_settings.val, data_settings.calibration, spec_name)
        data_settings = scorable(opened, data_settings, flags)
        if settings.remask:
            opened = restored_copy(opened, settings.key, None if dry_run else destination, resources, quiet)
        streams = data_settings.calibration is not None or settings.permute
        model = optional_model(opened, source, model_settings, streams or data_settings.val is not None, streams)
        opened, macs, notes = with_model(opened, model)
        prepared = Prepared(opened, model, plan(opened, settings, default_pattern, patterns))
        require_coverage(prepared.layers, opened)

        setting = prepare(model, model_settings, data_settings, settings, resources, quiet)
        comparison = compare(model, data_settings, resources, quiet)
        scratch, start = None if dry_run else destination, time.perf_counter()
        if model and settings.permute:
            from prunecli.jobs.permuting import permuted

            prepared = replace(prepared, model=with_samples(model, setting, comparison))

            prepared = permuted(prepared, setting, settings, scratch, resources, quiet)
            prepared = replace(prepared, layers=plan(prepared.checkpoint, settings, default_pattern, patterns))
        if setting:
            from prunecli.jobs.repairing import repaired

            prepared = repaired(prepared, setting, settings, scratch, dry_run, resources)

        calibrated = timed(prepared.calibration, setting, start)
        size_before, is_scored = opened.size, not (dry_run and setting)  # a dry run repairs nothing
        size = prepared.checkpoint.size if not destination or destination.form == "same" else opened.tensor_bytes
        if dry_run:
            masked = masking.rehearse(prepared, settings, bool(comparison and is_scored), quiet)
        else:
            masked = masking.write(prepared, settings, source, destination, resources, quiet)
        scores = comparison.after_writing(masked.targets) if comparison and is_scored else None

    measured = list(zip(prepared.layers, masked.outcomes, strict=True))
    changed = any(tally and tally.nonzero < tally.nonzero_before for *_, tally in masked.outcomes)
    notes = (*densities.unread_notes(opened), *notes, *prepared.notes, *masked.notes)
    if changed and _could_permute(prepared, settings):
        notes += ("--permute usually keeps more accuracy, if nothing outside the model depends on its channel order.",)
    advice = recovery_advice(opened, destination, masked.manifest.model, model_settings, settings.key, bool(setting))
    report = Report(
        "sparsify",
        opened.source,
        str(destination.path) if destination else None,
        spec_name,
        dry_run,
        totals=replace(densities.totals(measured, masked.size or size), macs=macs),
        before=replace(densities.totals(measured, size_before, before=True), macs=macs),
        coverage=densities.coverage([pair for pair in measured if pair[0].pattern]),
        tensors=densities.tensor_reports(measured, masked.manifest),
        groups=prepared.groups,
        permutation=prepared.permutation,
        proof=prepared.proof,
        calibration=calibrated,
        notes=(*notes, advice if changed else "The weights already held the pattern; none changed."),
    )
    return with_left_out(with_scores(report, comparison, scores), prepared.checkpoint, destination)


def _patterns(settings: SparsifySpec) -> tuple[Pattern, dict[str, Pattern]]:
    pooled = settings.scope == "global"
    default = parse_pattern(settings.pattern, settings.density, pooled)
    patterns = {
        glob: parse_pattern(str(choice), settings.density, pooled)
        if (share := as_share(choice)) is None
        else Unstructured(share)
        for glob, choice in settings.patterns.items()
    }
    uses_density = any(isinstance(pattern, Unstructured) for pattern in (default, *patterns.values()))
    if (settings.density is not None or settings.scope) and not uses_density:
        raise InputError(f"--density and --scope do not apply to {default.name}. Add --pattern unstructured.")
    return default, patterns


def _could_permute(prepared: Prepared, settings: SparsifySpec) -> bool:
    patterns = (layer.pattern for layer in prepared.layers)
    has_stripes = any(isinstance(pattern, Structured) and not pattern.two_way for pattern in patterns)
    return has_stripes and prepared.calibration is not None and not settings.permute


def _destination(checkpoint: Checkpoint, settings: SparsifySpec, force: bool) -> Destination | None:
    if checkpoint.path is None and settings.output is None:
        if settings.keep_removed:
            raise InputError("keep_removed writes a file beside the output. Give an output too.")
        return None
    destination = choose_destination(checkpoint, settings.output, "sparse", force)
    if settings.keep_removed:
        check_replaceable(removed_path(destination.path), checkpoint, force)
    return destination
