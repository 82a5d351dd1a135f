"""`slim`: remove channels, and write the smaller model."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Unpack

from prunecli.channels import summary
from prunecli.channels.constraints import config_changes
from prunecli.channels.groups import find_groups
from prunecli.channels.rewrite import Rewritten, rewrite
from prunecli.channels.trace import trace
from prunecli.checkpoint.destination import choose_destination
from prunecli.checkpoint.manifest import Manifest
from prunecli.checkpoint.reader import Source, open_checkpoint
from prunecli.checkpoint.table import Checkpoint
from prunecli.errors import InputError, some_of
from prunecli.jobs import output as outputs
from prunecli.jobs.calibrating import prepare, require_calibration
from prunecli.jobs.common import choose_source, find_spec, protect_inputs, recovery_advice
from prunecli.jobs.cutting import choose_cut, repair_cut
from prunecli.jobs.modelling import model_of
from prunecli.jobs.report import describe
from prunecli.jobs.validation import Flags, compare, settings_from
from prunecli.models.model import Model
from prunecli.pattern import parse_structured
from prunecli.reporting.pictures import baseline_figures
from prunecli.reporting.report import Report
from prunecli.spec import SLIM_TARGETS, PathLike, ReportSpec, Section, SlimSpec, inherit, override


def slim(
    checkpoint: "Source | None" = None,
    *,
    output: PathLike | None = None,
    keep: float | None = None,
    macs: float | None = None,
    params: float | None = None,
    cfg: str | Sequence[int | str] | None = None,
    importance: str | Callable[..., Any] | None = None,
    scope: str | None = None,
    round_to: int | None = None,
    calibration: Any = None,
    samples: int | None = None,
    effort: str | None = None,
    include: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    key: str | None = None,
    seed: int | None = None,
    config: PathLike | None = None,
    no_config: bool = False,
    force: bool = False,
    dry_run: bool = False,
    quiet: bool = False,
    **flags: Unpack[Flags],
) -> Report:
    """Slim a checkpoint into a new one, or a live module in place. The keywords are the command's flags."""
    spec, spec_name = find_spec(config, no_config, quiet)
    settings = inherit(spec.slim, spec, Section)
    if (keep, macs, params, cfg) != (None,) * 4:
        settings = replace(settings, keep=None, macs=None, params=None, cfg=None)
    settings = override(
        settings,
        output=output,
        keep=keep,
        macs=macs,
        params=params,
        cfg=cfg,
        importance=importance,
        scope=scope,
        round_to=round_to,
        effort=effort,
        include=include,
        exclude=exclude,
        key=key,
        seed=seed,
    )
    if not settings.layers and all(getattr(settings, name) is None for name in SLIM_TARGETS):
        raise InputError("Give a target: --keep 0.7, --macs 0.5, --params 0.5 or --cfg 4,A,11,A.")
    model_settings, data_settings = settings_from(spec, flags)
    data_settings = override(data_settings, calibration=calibration, samples=samples)
    require_calibration(data_settings, settings.importance, {"samples": samples, "effort": effort})
    source = choose_source(checkpoint, settings, "slim")

    with ExitStack() as resources:
        opened = open_checkpoint(source, settings.key, resources, quiet)
        destination = None
        if opened.path or settings.output:
            destination = choose_destination(opened, settings.output, "slim", force or dry_run)
        protect_inputs(destination, data_settings.val, data_settings.calibration, spec_name)
        model = model_of(opened, source, model_settings)
        setting = prepare(model, model_settings, data_settings, settings, resources, quiet)
        comparison = compare(model, data_settings, resources, quiet)
        graph = find_groups(trace(model), model)
        cut, ranking, by_setting, ranked_by = choose_cut(opened, model, graph, settings, setting, quiet)
        repaired, calibrated = repair_cut(opened, model, graph, cut, settings, setting, destination, dry_run, resources)

        dense = describe(opened, ReportSpec(), quiet)
        before = dense.totals
        is_global = settings.cfg is None and settings.scope != "layer" and not by_setting
        report = summary.describe_cut(model, graph, cut, ranking, is_global)
        macs_after = summary.macs_after(graph, cut)
        changes = config_changes(model, graph, cut, by_setting)
        notes = summary.notes_on(
            graph, cut, ranking, settings.keep, was_default=ranked_by == ranking != settings.importance
        )
        assert before is not None
        origin = baseline_figures(opened, replace(dense, totals=replace(before, macs=graph.trace.macs)))
        origin["threshold"] = report.threshold if ranked_by == "bn" else None
        result = rewrite(opened, model, graph, cut, changes, repaired)
        after = describe(result.checkpoint, ReportSpec(), quiet)
        assert after.totals
        size = before.bytes - opened.tensor_bytes + result.checkpoint.tensor_bytes
        notes = (*result.notes, *notes, *_pattern_notes(dense, result))
        if destination and not dry_run:
            manifest = _manifest(opened, model, result, settings, origin)
            size, written_notes = outputs.write(result.checkpoint, destination, manifest, resources, quiet)
            notes = (*written_notes, *_loading_notes(opened, bool(changes) or not cut.choice), *notes)
        metrics, scoring_notes = (
            comparison.after(result.values) if comparison and not (dry_run and setting) else (None, ())
        )
        if opened.path is None and not dry_run:
            result.apply()

    advice = recovery_advice(opened, destination, model.record, calibrated) if cut.choice else "No channel was removed."
    return replace(
        report,
        input=opened.source,
        output=str(destination.path) if destination else None,
        spec=spec_name,
        dry_run=dry_run,
        before=replace(before, macs=graph.trace.macs),
        totals=replace(after.totals, macs=macs_after, bytes=size),
        tensors=after.tensors,
        cfg=result.cfg or report.cfg,
        importance=ranked_by,
        calibration=calibrated,
        metrics=metrics,
        metrics_before=comparison.before if comparison else None,
        notes=(*notes, *scoring_notes, advice),
    )


def _manifest(
    checkpoint: Checkpoint, model: Model, result: Rewritten, settings: SlimSpec, origin: Mapping[str, Any]
) -> Manifest:
    earlier = checkpoint.manifest or Manifest()
    shared = ("keep", "macs", "params", "scope", "round_to", "seed", "include", "exclude", "layers")
    return Manifest(
        {name: entry for name, entry in earlier.tensors.items() if name not in result.shapes},
        spec={**earlier.spec, "slim": {name: getattr(settings, name) for name in shared if getattr(settings, name)}},
        model=model.record,
        slimmed={**earlier.slimmed, **result.shapes},
        groups={**earlier.groups, **result.groups},
        origin=origin,
    )


def _pattern_notes(dense: Report, result: Rewritten) -> tuple[str, ...]:
    broken = [
        row.name
        for row in dense.tensors
        if parse_structured(row.pattern or "") and row.axis is not None
        if result.shapes.get(row.name, row.shape)[row.axis] != row.shape[row.axis]
    ]
    return (f"Slimming broke the N:M pattern of {some_of(broken, 2)}. Slim first, then sparsify.",) if broken else ()


def _loading_notes(checkpoint: Checkpoint, config_fits: bool) -> tuple[str, ...]:
    if checkpoint.folder and not config_fits:
        return ("config.json cannot describe the new widths, so load the output with `prunecli.load`.",)
    return ()
