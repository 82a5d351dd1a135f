"""`export`: write a checkpoint in another form, for a runtime or to save room."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

from prunecli.checkpoint.destination import Destination, choose_export
from prunecli.checkpoint.reader import Source
from prunecli.checkpoint.table import Checkpoint
from prunecli.config.keywords import CalibratingKeywords
from prunecli.config.resolve import configure, with_selection
from prunecli.config.schema import GRAPH_OPTIONS, ONNX_OPTIONS, ExportSpec, ReportSpec
from prunecli.deploy.conversion import convert
from prunecli.errors import InputError
from prunecli.graph.macs import with_model
from prunecli.job import Job, open_job
from prunecli.models.on_demand import model_of, names_its_model, optional_model
from prunecli.reporting.describe import describe
from prunecli.results import Report
from prunecli.training.validation import require_val


def export(
    checkpoint: "Source | None" = None,
    *,
    pack: bool | None = None,
    apex_masks: bool | None = None,
    int8: bool | None = None,
    fixed_batch: int | None = None,
    dynamic_size: bool | None = None,
    opset: int | None = None,
    input_names: str | Sequence[str] | None = None,
    output_names: str | Sequence[str] | None = None,
    **keywords: Unpack[CalibratingKeywords],
) -> Report:
    """Export a checkpoint, or a live module, which is left as it is. The keywords are the command's flags."""
    with open_job(configure(ExportSpec, locals())) as job:
        opened, settings, selection = job.checkpoint, job.settings, with_selection(ReportSpec(), job.spec)
        if opened.is_onnx:
            raise InputError(f"{opened.source} is exported already. Export the PyTorch checkpoint that it came from.")
        opened = _without_duplicates(opened) if opened.path else _with_saved_config(opened, job.source)
        destination = choose_export(
            opened, settings.output, settings.pack, settings.apex_masks, job.force or job.dry_run
        )
        job = _with_used_data(replace(job, checkpoint=opened).with_destination(destination))
        _check_graph_options(job, destination)
        _check_options(destination, settings.pack, settings.apex_masks, job.model.dtype)

        is_graph = destination.form in ("onnx", "pt2")
        described = replace(job.model, dtype="float32") if settings.int8 else job.model
        needs_classes = settings.apex_masks and names_its_model(opened)  # ASP goes by the layers' classes
        model = (
            model_of(opened, job.source, described, copies_live=True)
            if is_graph
            else optional_model(job, needs_classes)
        )
        opened, macs, notes = with_model(opened, model)
        report = describe(opened, job.quiet, selection).noting(*notes)
        totals = report.totals and replace(report.totals, macs=macs)
        report = replace(report, before=totals, totals=totals, model=model.summary if model else None)
        if not (model and is_graph):
            return job.finished(convert(replace(job, checkpoint=opened), model, report, selection), opened)
        from prunecli.deploy.graph_export import export_graph

        others = {d.place for d in (*opened.state_dicts, *opened.unchosen)} - {c.state_dict.place for c in model.copies}
        left_out = dict.fromkeys(sorted(others), "not part of the model that was exported")
        return job.finished(export_graph(job, model, report), None, left_out)


def _with_used_data(job: Job[ExportSpec]) -> Job[ExportSpec]:
    """A spec's data is there for the other commands, unless this one quantizes."""
    if job.settings.int8:
        return job
    return replace(job, data=replace(job.data, calibration=None, val=job.data.val if "val" in job.given else None))


def _check_graph_options(job: Job[ExportSpec], destination: Destination) -> None:
    settings = job.settings
    asked = [name for name in (*ONNX_OPTIONS, *GRAPH_OPTIONS) if getattr(settings, name) not in (None, False)]
    for name in (*asked, *job.given & {"val"}):
        if destination.form != "onnx" and not (destination.form == "pt2" and name in GRAPH_OPTIONS):
            raise InputError(f"--{name.replace('_', '-')} applies to an ONNX graph. Name a .onnx file with -o.")
    needy = [*job.given & {"calibration", "samples"}, *["max-drop"] * (settings.max_drop is not None)]
    if needy and not settings.int8:
        raise InputError(f"--{min(needy)} does nothing in a float export. Add --int8.")
    if settings.int8 and job.model.dtype not in (None, "float32"):
        raise InputError("--int8 starts from float32. Drop --dtype.")
    if settings.int8 and (settings.opset or 13) < 13:
        raise InputError("--int8 has a scale for each channel, which needs --opset 13 or later.")
    require_val(job, settings.max_drop)


def _without_duplicates(checkpoint: Checkpoint) -> Checkpoint:
    """Many folders hold their model as safetensors and again as a `.bin`. The first is the one that loaders take."""
    first, *others = checkpoint.state_dicts
    duplicates = [
        d for d in others if checkpoint.folder and "/" not in d.place and first.tensors.keys() <= d.tensors.keys()
    ]
    chosen = tuple(state_dict for state_dict in checkpoint.state_dicts if state_dict not in duplicates)
    return replace(checkpoint, state_dicts=chosen, unchosen=(*checkpoint.unchosen, *duplicates))


def _with_saved_config(checkpoint: Checkpoint, module: Any) -> Checkpoint:
    """A live module's settings as its library would save them."""
    from prunecli.models.adapters.huggingface import saved_config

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
