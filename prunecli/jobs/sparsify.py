"""`sparsify`: mask a checkpoint's weights."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Unpack

from prunecli.checkpoint.destination import Destination, check_replaceable, choose_destination, publish
from prunecli.checkpoint.draft import memory_draft
from prunecli.checkpoint.manifest import Manifest, Pruned
from prunecli.checkpoint.reader import Source, open_checkpoint
from prunecli.checkpoint.table import Checkpoint
from prunecli.errors import InputError
from prunecli.jobs import output as outputs
from prunecli.jobs.calibrating import prepare, require_calibration
from prunecli.jobs.common import choose_source, find_spec, protect_inputs, recovery_advice
from prunecli.jobs.modelling import optional_model, with_model
from prunecli.jobs.repairing import Repaired, repair_sparse
from prunecli.jobs.restore import restored_copy
from prunecli.jobs.validation import Flags, compare, settings_from
from prunecli.pattern import MaskFunction, Pattern, Unstructured, parse_pattern
from prunecli.reporting import density as densities
from prunecli.reporting.report import Report
from prunecli.sparsity import sweep
from prunecli.sparsity.layer import Layer
from prunecli.sparsity.plan import plan, require_coverage
from prunecli.sparsity.removed import lay_out_removed, removed_path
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
        if settings.remask:
            opened = restored_copy(opened, settings.key, None if dry_run else destination, resources, quiet)
        calibrates = data_settings.calibration is not None
        model = optional_model(
            opened,
            source,
            model_settings,
            bool(calibrates or settings.permute or data_settings.val is not None),
            bool(calibrates or settings.permute),
        )
        opened, macs = with_model(opened, model)
        layers = plan(opened, settings, default_pattern, patterns)
        require_coverage(layers, opened.source)

        setting = prepare(model, model_settings, data_settings, settings, resources, quiet)
        comparison = compare(model, data_settings, resources, quiet)
        permuted = None
        if model and settings.permute:
            from prunecli.jobs.permuting import permuted_copy

            permuted = permuted_copy(
                opened, model, layers, setting, settings, None if dry_run else destination, resources, quiet
            )
            opened, model = permuted.checkpoint, permuted.model
            layers = plan(opened, settings, default_pattern, patterns)
        repaired = Repaired(layers)
        if model and setting:
            repaired = repair_sparse(opened, model, layers, setting, settings, destination, dry_run, resources)
        layers = repaired.layers
        changing, records = (
            _changing(opened, layers, settings) | repaired.replaced.keys() | (permuted.names if permuted else set()),
            {},
        )
        # A dry run keeps no weights, unless they are to be scored.
        draft = memory_draft({n: t for n, t in opened.named_tensors() if dry_run and comparison and n in changing})
        if not dry_run:
            roomiest = _manifest(opened, settings, layers, None)
            result = outputs.begin(opened, destination, changing, roomiest, resources)
            draft = result.draft
            if settings.keep_removed and destination and result.stage:
                handle = resources.enter_context((result.stage / "removed").open("x+b", buffering=0))
                records = lay_out_removed(layers, handle, destination.form != "same", repaired.replaced)
        random_seed = (settings.seed or 0) if settings.importance == "random" else None
        outcomes = sweep.prune(layers, draft, records, random_seed, quiet)
        outcomes = repaired.against_dense(outcomes)
        manifest = _manifest(opened, settings, layers, outcomes)

        size_before = size = opened.size
        notes = [*densities.unread_notes(opened), *(permuted.notes if permuted else ()), *repaired.notes, *draft.notes]
        if not dry_run:
            if settings.keep_removed and destination and result.stage:
                publish(result.stage / "removed", removed_path(destination.path), force)
                notes.append(f"The removed values are in {removed_path(destination.path)}, for `prunecli restore`.")
            size = outputs.commit(result, source, destination, manifest, resources) or size
        metrics, scoring_notes = (
            comparison.after_writing(draft.targets) if comparison and not (dry_run and setting) else (None, ())
        )

    measured = list(zip(layers, outcomes, strict=True))
    before, after = densities.totals(measured, size_before, before=True), densities.totals(measured, size)
    changed = any(outcome.tally and outcome.tally.nonzero < outcome.tally.nonzero_before for outcome in outcomes)
    advice = recovery_advice(opened, destination, manifest.model, repaired.report)
    return Report(
        "sparsify",
        opened.source,
        str(destination.path) if destination else None,
        spec_name,
        dry_run,
        totals=replace(after, macs=macs),
        before=replace(before, macs=macs),
        coverage=densities.coverage([pair for pair in measured if pair[0].pattern]),
        tensors=densities.tensor_reports(measured, manifest),
        groups=permuted.groups if permuted else (),
        permutation=permuted.report if permuted else None,
        calibration=repaired.report,
        metrics=metrics,
        metrics_before=comparison.before if comparison else None,
        notes=(*notes, *scoring_notes, advice if changed else "The weights already held the pattern; none changed."),
    )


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


def _destination(checkpoint: Checkpoint, settings: SparsifySpec, force: bool) -> Destination | None:
    if checkpoint.path is None and settings.output is None:
        if settings.keep_removed:
            raise InputError("keep_removed writes a file beside the output. Give an output too.")
        return None
    destination = choose_destination(checkpoint, settings.output, "sparse", force)
    if settings.keep_removed:
        check_replaceable(removed_path(destination.path), checkpoint, force)
    return destination


def _changing(checkpoint: Checkpoint, layers: Sequence[Layer], settings: SparsifySpec) -> set[str]:
    weights = [layer.weight for layer in layers if layer.pattern or settings.remask]
    return {name for weight in weights for name in (weight.name, *map(weight.companion_name, weight.companions))}


def _manifest(
    checkpoint: Checkpoint, settings: SparsifySpec, layers: Sequence[Layer], outcomes: Sequence[sweep.Outcome] | None
) -> Manifest:
    """Without outcomes, every figure is as long as it can get: safetensors needs the room in advance."""
    earlier = checkpoint.manifest.tensors if checkpoint.manifest else {}
    tensors = dict(earlier)
    for index, layer in enumerate(layers):
        if layer.pattern is None or layer.kind.axis is None:
            continue
        name, nonzero, retained = layer.weight.name, layer.weight.values.numel, 0.123456
        if outcomes and (tally := outcomes[index].tally):
            nonzero, retained = tally.nonzero, densities.share(tally.magnitude, tally.magnitude_before)
            if name in earlier and earlier[name].nonzero == tally.nonzero_before:
                retained *= earlier[name].retained
        tensors[name] = Pruned(layer.pattern.name, layer.kind.axis, nonzero, round(min(retained, 1.0), 6))
    # Paths and code stay out: the manifest goes wherever the checkpoint does.
    shared = "density scope importance seed include exclude parameters axes input_multiple output_multiple".split()
    spec = {name: getattr(settings, name) for name in shared if getattr(settings, name)}
    manifest = checkpoint.manifest or Manifest()
    return replace(
        manifest, tensors=tensors, removed_kept=settings.keep_removed, spec={**manifest.spec, "sparsify": spec}
    )
