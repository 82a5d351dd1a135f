"""`slim`: remove channels, and write the smaller model."""

import time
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
from prunecli.jobs.advice import recovery_advice
from prunecli.jobs.calibrating import prepare, require_calibration, timed, with_samples
from prunecli.jobs.common import choose_source, find_spec, protect_inputs
from prunecli.jobs.cutting import choose_cut, repair_cut
from prunecli.jobs.modelling import model_of, uncounted_notes, untouched_notes, without_strays
from prunecli.jobs.report import describe
from prunecli.jobs.validation import Flags, compare, settings_from, with_scores
from prunecli.models.model import Model
from prunecli.models.state import require_plain_weights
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
        require_plain_weights(model.module)
        setting = prepare(model, model_settings, data_settings, settings, resources, quiet)
        comparison = compare(model, data_settings, resources, quiet)
        model, start = with_samples(model, setting, comparison), time.perf_counter()
        graph = find_groups(trace(model), model)
        cut, ranking, by_setting, ranked_by = choose_cut(opened, model, graph, settings, setting, quiet)
        repair = repair_cut(opened, model, graph, cut, settings, setting, destination, dry_run, resources)
        calibrated = timed(repair.calibration, setting, start)

        dense = describe(opened, ReportSpec(), quiet)
        before = dense.totals
        is_global = settings.cfg is None and settings.scope != "layer" and not by_setting
        report = summary.describe_cut(model, graph, cut, ranking, is_global)
        uncounted = uncounted_notes(graph.trace.uncounted)
        macs_before, macs_after = (None, None) if uncounted else (graph.trace.macs, summary.macs_after(graph, cut))
        changes = config_changes(model, graph, cut, by_setting)
        notes = summary.notes_on(
            graph, cut, ranking, settings.keep, was_default=ranked_by == ranking != settings.importance
        )
        assert before is not None
        origin = baseline_figures(opened, replace(dense, totals=replace(before, macs=macs_before)))
        origin["threshold"] = report.threshold if ranked_by == "bn" else None
        kept = without_strays(opened, model, rivals_too=True) if cut.choice else opened
        result = rewrite(kept, model, graph, cut, changes, repair.tensors)
        after = describe(result.checkpoint, ReportSpec(), quiet)
        assert after.totals
        is_converted = destination and destination.form != "same"
        size = result.checkpoint.tensor_bytes if is_converted else result.checkpoint.size
        notes = (*result.notes, *repair.notes, *notes, *uncounted, *_pattern_notes(dense, result))
        notes += () if is_converted else untouched_notes(kept, model)
        if destination and not dry_run:
            manifest = _manifest(opened, model, result, settings, origin)
            size = outputs.write(result.checkpoint, destination, manifest, resources, quiet)
            notes = (*_loading_notes(opened, bool(changes) or not cut.choice), *notes)
        scores = comparison.after(result.values) if comparison and not (dry_run and setting) else None
        if opened.path is None and not dry_run:
            result.apply()

    advice = recovery_advice(opened, destination, model.record, model_settings, settings.key, bool(setting))
    report = replace(
        report,
        input=opened.source,
        output=str(destination.path) if destination else None,
        spec=spec_name,
        dry_run=dry_run,
        before=replace(before, macs=macs_before),
        totals=replace(after.totals, macs=macs_after, bytes=size),
        tensors=after.tensors,
        cfg=result.cfg or report.cfg,
        importance=ranked_by,
        calibration=calibrated,
        notes=(*notes, advice if cut.choice else "No channel was removed."),
    )
    return outputs.with_left_out(with_scores(report, comparison, scores), result.checkpoint, destination)


def _manifest(
    checkpoint: Checkpoint, model: Model, result: Rewritten, settings: SlimSpec, origin: Mapping[str, Any]
) -> Manifest:
    earlier = checkpoint.manifest or Manifest()
    shared = ("keep", "macs", "params", "scope", "round_to", "seed", "include", "exclude", "layers")
    return Manifest(
        earlier.tensors,
        spec={**earlier.spec, "slim": {name: getattr(settings, name) for name in shared if getattr(settings, name)}},
        model={key: value for key, value in earlier.model.items() if key == "classes"} | dict(model.record),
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
