"""The part of `export` that writes a whole model: ONNX, or a `torch.export` program."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch.nn.utils import prune

from prunecli.checkpoint.destination import publish_with_data
from prunecli.checkpoint.formats.torch_zip import MANIFEST_RECORD
from prunecli.checkpoint.manifest import Manifest
from prunecli.checkpoint.output import stage_for
from prunecli.checkpoint.reader import open_checkpoint
from prunecli.config.schema import ExportSpec
from prunecli.deploy.onnx_model import check_survival, for_onnx, onnx_function, trtexec_line, write_onnx
from prunecli.deploy.program import capture, exporting, largest_error
from prunecli.job import Job
from prunecli.models.model import Model
from prunecli.pattern import parse_nm
from prunecli.reporting.describe import describe
from prunecli.results import Exported, Report

_LONGEST_TEXT = 512  # that the TensorRT line provides for


def export_graph(job: Job[ExportSpec], model: Model, measured: Report) -> Report:
    """`measured` is the input's report, which comes back as the output's. A dry run does it all in scratch space."""
    destination, resources = job.destination, job.resources
    assert destination is not None
    _apply_masks(model.module)
    program, notes = capture(for_onnx(model) if destination.form == "onnx" else model), []
    if job.dry_run:
        staged = Path(resources.enter_context(TemporaryDirectory()), destination.path.name)
    else:
        staged = stage_for(destination, resources)
    exported = Exported(destination.form, 0, tuple(program.input_names), program.is_dynamic, shapes=program.shapes)
    if destination.form == "pt2":
        if model.examples is not None:
            program.exported.example_inputs = None  # they may be the user's own data
        with exporting("torch.export"):
            torch.export.save(program.exported, staged, extra_files={MANIFEST_RECORD: Manifest().dumps()})
            loaded = torch.export.load(staged).module()
        exported = replace(exported, largest_error=largest_error(program.cases, loaded, "The saved program"))
    else:
        write_onnx(program, staged)
        error = largest_error(program.cases, onnx_function(staged), "ONNX Runtime")
        rows = describe(open_checkpoint(staged, None, resources), quiet=True).tensors
        prefix = model.copies[0].state_dict.prefix
        check_survival([row for row in measured.tensors if row.name.startswith(prefix)], rows)
        sparse = sum(bool(parse_nm(row.pattern or "")) for row in rows)
        is_two_of_four = any((row.pattern or "").startswith(("m4n2", "m4n1")) for row in rows)
        limits = (model.config.get(key) for key in ("max_target_positions", "max_position_embeddings", "n_positions"))
        line = trtexec_line(destination.path, program, is_two_of_four, min([*filter(None, limits), _LONGEST_TEXT]))
        exported = replace(exported, largest_error=error, sparse_tensors=sparse, trtexec=line)
        if not sparse and any(parse_nm(row.pattern or "") for row in measured.tensors):
            notes.append(
                "The graph computes the N:M weights, as weight norm does, so no runtime will see their pattern."
            )
        if is_two_of_four:
            notes.append(
                "2:4 gains nothing in ONNX Runtime or on a CPU. TensorRT uses it on NVIDIA GPUs from Ampere on, "
                "in a graph exported with --dtype float16."
            )
    if not program.is_dynamic:
        notes.append("The model's own code runs at one batch size only, so the export's is fixed too.")
    if program.has_fixed_length:
        notes.append("The model could be captured at one length of text only. --input-shape sets it.")
    if len(model.copies) > 1 and not model.folder:
        notes.append(f"{model.copies[0].label} was exported, not {model.other_copies}. --key picks another.")
    size = sum(path.stat().st_size for path in staged.parent.iterdir())
    if not job.dry_run:
        publish_with_data(staged, destination)
    return replace(measured, export=exported).with_size(size).noting(*notes)


def _apply_masks(module: torch.nn.Module) -> None:
    """With torch's pruning hooks, the graph would hold the dense weight and multiply it by its mask."""
    for layer in module.modules():
        for hook in list(layer._forward_pre_hooks.values()):
            if isinstance(hook, prune.BasePruningMethod):
                prune.remove(layer, hook._tensor_name)
