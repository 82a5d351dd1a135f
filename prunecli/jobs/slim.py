"""`slim`: remove channels, and write the smaller model."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Unpack

from prunecli.channels import summary
from prunecli.channels.constraints import BySetting, apply_globs, config_changes, config_widths, without_setting
from prunecli.channels.cut import Cut, NothingToSlim, default_importance, find_cut
from prunecli.channels.groups import Graph, Group, find_groups
from prunecli.channels.importance import Importance
from prunecli.channels.rewrite import Rewritten, rewrite
from prunecli.channels.selection import Target
from prunecli.channels.trace import trace
from prunecli.checkpoint.destination import choose_destination
from prunecli.checkpoint.manifest import Manifest
from prunecli.checkpoint.reader import Source, open_checkpoint
from prunecli.checkpoint.table import Checkpoint
from prunecli.errors import InputError, some_of
from prunecli.jobs import output as outputs
from prunecli.jobs.common import choose_source, find_spec, protect_inputs, recovery_advice
from prunecli.jobs.modelling import model_of
from prunecli.jobs.report import describe
from prunecli.jobs.validation import Flags, compare, settings_from
from prunecli.models.model import Model
from prunecli.pattern import parse_structured
from prunecli.reporting.report import Report
from prunecli.spec import SLIM_TARGETS, PathLike, ReportSpec, Section, SlimSpec, inherit, override
from prunecli.spec_values import cfg_list
from prunecli.usercode import is_code_reference, load_code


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
        include=include,
        exclude=exclude,
        key=key,
        seed=seed,
    )
    if not settings.layers and all(getattr(settings, name) is None for name in SLIM_TARGETS):
        raise InputError("Give a target: --keep 0.7, --macs 0.5, --params 0.5 or --cfg 4,A,11,A.")
    model_settings, data_settings = settings_from(spec, flags)
    source = choose_source(checkpoint, settings, "slim")

    with ExitStack() as resources:
        opened = open_checkpoint(source, settings.key, resources, quiet)
        destination = None
        if opened.path or settings.output:
            destination = choose_destination(opened, settings.output, "slim", force or dry_run)
        protect_inputs(destination, data_settings.val, spec_name)
        model = model_of(opened, source, model_settings)
        comparison = compare(model, data_settings, resources, quiet)
        graph = find_groups(trace(model), model)

        ranking = _ranking(settings, graph)
        try:
            cut, by_setting = _cut(opened, model, graph, ranking, settings, quiet)
        except NothingToSlim:
            if settings.importance is not None or ranking == "l2" or settings.include or settings.exclude:
                raise
            ranking = "l2"  # the proof pinned everything that BatchNorm ranks
            cut, by_setting = _cut(opened, model, graph, ranking, settings, quiet)

        dense = describe(opened, ReportSpec(), quiet)
        before = dense.totals
        is_global = settings.cfg is None and settings.scope != "layer" and not by_setting
        report = summary.describe_cut(model, graph, cut, ranking, is_global)
        macs_after = summary.macs_after(graph, cut)
        changes = config_changes(model, graph, cut, by_setting)
        notes = summary.notes_on(graph, cut, ranking, settings.keep, was_default=settings.importance is None)
        result = rewrite(opened, model, graph, cut, changes)
        after = describe(result.checkpoint, ReportSpec(), quiet)
        assert before and after.totals
        size = before.bytes - opened.tensor_bytes + result.checkpoint.tensor_bytes
        notes = (*result.notes, *notes, *_pattern_notes(dense, result))
        if destination and not dry_run:
            manifest = _manifest(opened, model, result, settings)
            size, written_notes = outputs.write(result.checkpoint, destination, manifest, resources, quiet)
            notes = (*written_notes, *_loading_notes(opened, bool(changes) or not cut.choice), *notes)
        metrics, scoring_notes = comparison.after(result.values) if comparison else (None, ())
        if opened.path is None and not dry_run:
            result.apply()

    advice = recovery_advice(opened, destination, model.record) if cut.choice else "No channel was removed."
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
        metrics=metrics,
        metrics_before=comparison.before if comparison else None,
        notes=(*notes, *scoring_notes, advice),
    )


def _ranking(settings: SlimSpec, graph: Graph) -> Importance:
    choice = settings.importance or default_importance(graph)
    return load_code(choice) if isinstance(choice, str) and is_code_reference(choice) else choice


def _cut(
    checkpoint: Checkpoint, model: Model, graph: Graph, ranking: Importance, settings: SlimSpec, quiet: bool
) -> tuple[Cut, BySetting]:
    left_alone, own_shares = apply_globs(graph, model, settings)
    by_setting = config_widths(graph, model, checkpoint, ranking) if settings.scope != "global" else {}
    left_alone = without_setting(graph, by_setting) | left_alone
    target = _target(settings, own_shares, list(by_setting.values()))
    return find_cut(model, graph, ranking, target, left_alone, settings.seed or 0, quiet), by_setting


def _target(
    settings: SlimSpec, own_shares: Mapping[Group, float], equal: Sequence[Sequence[Group]]
) -> Target | Sequence[int | str]:
    if settings.cfg is not None:
        return cfg_list(settings.cfg)
    measure = "macs" if settings.macs else "params" if settings.params else "keep"
    share = settings.macs or settings.params or settings.keep or 1.0
    return Target(measure, share, settings.scope == "layer", settings.round_to, own_shares, equal)


def _manifest(checkpoint: Checkpoint, model: Model, result: Rewritten, settings: SlimSpec) -> Manifest:
    earlier = checkpoint.manifest or Manifest()
    shared = ("keep", "macs", "params", "scope", "round_to", "seed", "include", "exclude", "layers")
    return Manifest(
        {name: entry for name, entry in earlier.tensors.items() if name not in result.shapes},
        spec={**earlier.spec, "slim": {name: getattr(settings, name) for name in shared if getattr(settings, name)}},
        model=model.record,
        slimmed={**earlier.slimmed, **result.shapes},
        groups={**earlier.groups, **result.groups},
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
    if checkpoint.path and checkpoint.path.is_dir() and not config_fits:
        return ("config.json cannot describe the new widths, so load the output with `prunecli.load`.",)
    return ()
