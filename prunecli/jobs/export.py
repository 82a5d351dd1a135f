"""`export`: write a checkpoint in another form, for a runtime or to save room."""

from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Unpack

from prunecli.checkpoint.destination import Destination, choose_export
from prunecli.checkpoint.reader import Source, open_checkpoint
from prunecli.checkpoint.table import Checkpoint
from prunecli.errors import InputError
from prunecli.jobs.common import choose_source, find_spec, protect_inputs
from prunecli.jobs.converting import convert
from prunecli.jobs.modelling import ModelFlags, model_of, model_settings, names_its_model, optional_model, with_model
from prunecli.jobs.output import naming, with_left_out
from prunecli.jobs.report import describe
from prunecli.reporting.report import Report
from prunecli.spec import PathLike, ReportSpec, Section, Selection, inherit, override

if TYPE_CHECKING:
    from prunecli.models.model import Model


def export(
    checkpoint: "Source | None" = None,
    *,
    output: PathLike | None = None,
    pack: bool | None = None,
    apex_masks: bool | None = None,
    key: str | None = None,
    seed: int | None = None,
    config: PathLike | None = None,
    no_config: bool = False,
    force: bool = False,
    dry_run: bool = False,
    quiet: bool = False,
    **flags: Unpack[ModelFlags],
) -> Report:
    """Export a checkpoint, or a live module, which is left as it is. The keywords are the command's flags."""
    spec, spec_name = find_spec(config, no_config, quiet)
    settings = inherit(spec.export, spec, Section)
    if output is not None:  # the spec's options went with the spec's output
        settings = replace(settings, pack=False, apex_masks=False)
    settings = override(settings, output=output, pack=pack, apex_masks=apex_masks, key=key, seed=seed)
    if checkpoint is None and spec.export.checkpoint is None and spec.sections & {"sparsify", "slim"}:
        raise InputError("The spec's checkpoint is the dense one. Name the pruned one, or set export.checkpoint.")
    described = model_settings(replace(spec.model, dtype=None), flags)
    source = choose_source(checkpoint, settings, "export")
    selection = inherit(ReportSpec(), replace(spec.sparsify, checkpoint=None, key=None), Selection)

    with ExitStack() as resources:
        opened = open_checkpoint(source, settings.key, resources, quiet)
        if opened.is_onnx:
            raise InputError(f"{opened.source} is exported already. Export the PyTorch checkpoint that it came from.")
        opened = _without_twins(opened) if opened.path else _with_saved_config(opened, source)
        destination = choose_export(opened, settings.output, settings.pack, settings.apex_masks, force or dry_run)
        protect_inputs(destination, spec_name)
        _check_options(destination, settings.pack, settings.apex_masks, flags.get("dtype"))
        model: Model | None
        is_graph = destination.form in ("onnx", "pt2")
        if is_graph:
            model = model_of(opened, source, described, copies_live=True)
        else:  # ASP goes by the layers' classes
            model = optional_model(opened, source, described, settings.apex_masks and names_its_model(opened))
        opened, macs, macs_notes = with_model(opened, model)
        before = describe(opened, selection, quiet)
        assert before.totals
        totals = replace(before.totals, macs=macs)
        if is_graph:
            from prunecli.jobs.graphs import export_graph

            assert model
            size, exported, notes = export_graph(model, before, destination, dry_run, resources)
        else:
            size, exported, notes = convert(
                opened, model, before, selection, settings, destination, dry_run, resources, quiet
            )
    report = replace(
        before,
        command="export",
        output=str(destination.path),
        spec=spec_name,
        dry_run=dry_run,
        before=totals,
        totals=replace(totals, bytes=size),
        export=exported,
        notes=(*before.notes, *macs_notes, *notes),
    )
    if not (model and is_graph):
        return with_left_out(report, opened, destination)
    others = {d.place for d in (*opened.state_dicts, *opened.unchosen)} - {c.state_dict.place for c in model.copies}
    return naming(report, dict.fromkeys(sorted(others), "not part of the model that was exported"))


def _without_twins(checkpoint: Checkpoint) -> Checkpoint:
    """Many folders hold their model as safetensors and again as a `.bin`. The first is the one that loaders take."""
    first, *others = checkpoint.state_dicts
    twins = [d for d in others if checkpoint.folder and "/" not in d.place and first.tensors.keys() <= d.tensors.keys()]
    chosen = tuple(state_dict for state_dict in checkpoint.state_dicts if state_dict not in twins)
    return replace(checkpoint, state_dicts=chosen, unchosen=(*checkpoint.unchosen, *twins))


def _with_saved_config(checkpoint: Checkpoint, module: Any) -> Checkpoint:
    """A live module's settings as its library would save them."""
    from prunecli.models.huggingface import saved_config

    return replace(checkpoint, state_dicts=(replace(checkpoint.state_dicts[0], config=saved_config(module)),))


def _check_options(destination: Destination, pack: bool, apex_masks: bool, dtype: str | None) -> None:
    if pack and destination.form not in ("safetensors", "folder"):
        raise InputError(
            f"--pack writes safetensors, which {destination.path} is not. Name a .safetensors file or a folder."
        )
    if apex_masks and (pack or destination.form in ("onnx", "pt2")):
        raise InputError("--apex-masks is for a state dict that Apex ASP loads. Drop --pack, and name a .pt output.")
    if dtype == "bfloat16" and destination.form == "onnx":
        raise InputError("ONNX Runtime cannot check a bfloat16 model. Use --dtype float16 or float32.")
    if dtype and destination.form not in ("onnx", "pt2"):
        raise InputError("A converted checkpoint keeps its types. --dtype applies to .onnx and .pt2 outputs.")
