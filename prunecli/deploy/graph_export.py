"""The part of `export` that writes a whole model: ONNX, or a `torch.export` program."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch.nn.utils import prune

from prunecli.checkpoint.destination import publish_with_data, staging
from prunecli.checkpoint.formats.torch_zip import MANIFEST_RECORD
from prunecli.checkpoint.manifest import Manifest
from prunecli.checkpoint.output import stage_for
from prunecli.checkpoint.reader import open_checkpoint
from prunecli.config.schema import ExportSpec
from prunecli.deploy.failures import exporting
from prunecli.deploy.int8.quantizing import Quantizing, read_samples
from prunecli.deploy.onnx_model import check_survival, for_onnx, onnx_function, renamed, trtexec_line, write_onnx
from prunecli.deploy.onnx_module import OnnxModule
from prunecli.deploy.onnx_record import manifest_for
from prunecli.deploy.program import Program, capture, largest_error
from prunecli.job import Job
from prunecli.models.model import Model
from prunecli.pattern import parse_nm
from prunecli.reporting.describe import describe
from prunecli.results import Exported, Report
from prunecli.training.validation import compare, with_scores

_LONGEST_TEXT = 512  # that the TensorRT line provides for


def export_graph(job: Job[ExportSpec], model: Model, measured: Report) -> Report:
    """`measured` is the input's report, which comes back as the output's. A dry run does it all in scratch space."""
    destination, resources = job.destination, job.resources
    assert destination is not None
    _apply_masks(model.module)
    if job.dry_run:
        staged = Path(resources.enter_context(TemporaryDirectory()), destination.path.name)
    else:
        staged = stage_for(destination, resources)
    program, report = (_as_onnx if destination.form == "onnx" else _as_program)(job, model, staged, measured)
    size = sum(path.stat().st_size for path in staged.parent.iterdir())
    if not job.dry_run:
        publish_with_data(staged, destination)
    return report.with_size(size).noting(*_notes(job, model, program))


def _described(form: str, program: Program, error: float) -> Exported:
    inputs, outputs = tuple(program.input_names), tuple(program.output_names)
    return Exported(form, 0, inputs, program.is_dynamic, error, shapes=program.shapes, outputs=outputs)


def _as_program(job: Job[ExportSpec], model: Model, staged: Path, report: Report) -> tuple[Program, Report]:
    program = capture(model, False, job.settings)
    assert isinstance(program.exported, torch.export.ExportedProgram)
    if model.examples is not None:
        program.exported.example_inputs = None  # they may be the user's own data
    with exporting("torch.export"):
        torch.export.save(program.exported, staged, extra_files={MANIFEST_RECORD: Manifest().dumps()})
        loaded = torch.export.load(staged).module()
    error = largest_error(program.cases, loaded, "The saved program")
    return program, replace(report, export=_described("pt2", program, error))


def _as_onnx(job: Job[ExportSpec], model: Model, staged: Path, report: Report) -> tuple[Program, Report]:
    settings, destination = job.settings, job.destination
    assert destination is not None
    comparison = compare(job, model, limit=settings.max_drop)
    samples, notes = read_samples(job, model)
    program = capture(for_onnx(model), True, settings)
    manifest, program, exact = manifest_for(model, program), renamed(program, settings), staged
    if settings.int8:
        scratch = TemporaryDirectory() if job.dry_run else staging(destination.path)
        exact = Path(job.resources.enter_context(scratch), "float.onnx")  # type: ignore[arg-type]
    write_onnx(program, exact, settings.opset, manifest)
    exported = _described("onnx", program, largest_error(program.cases, onnx_function(exact), "ONNX Runtime"))
    prefix, metrics = model.copies[0].state_dict.prefix, None
    before = [row for row in report.tensors if row.name.startswith(prefix)]
    if settings.int8:
        is_sparse = any(_is_two_of_four(row.pattern) for row in before)
        done = Quantizing(job, model, program, manifest, samples, comparison, is_sparse).run(exact, staged)
        exported, metrics = replace(exported, largest_error=done.error, int8=done.quantized), done.metrics
        report = replace(report, budget=done.budget, latency=done.latency).noting(*notes, *done.notes)
    if comparison and not metrics:
        metrics = comparison.evaluator(OnnxModule(staged, manifest.model).standing_for(model.module))
    rows = describe(open_checkpoint(staged, None, job.resources), quiet=True).tensors
    check_survival(before, rows)
    sparse = sum(bool(parse_nm(row.pattern or "")) for row in rows)
    is_sparse = any(_is_two_of_four(row.pattern) for row in rows)
    limits = (model.config.get(key) for key in ("max_target_positions", "max_position_embeddings", "n_positions"))
    line = trtexec_line(destination.path, program, is_sparse, min([*filter(None, limits), _LONGEST_TEXT]))
    # TensorRT takes only symmetric QDQ nodes.
    suits_tensorrt = not exported.int8 or (is_sparse and exported.int8.method == "static")
    report = replace(report, export=replace(exported, sparse_tensors=sparse, trtexec=line if suits_tensorrt else None))
    if not sparse and any(parse_nm(row.pattern or "") for row in before):
        report = report.noting(
            "The graph computes the N:M weights, as weight norm does, so no runtime will see their pattern."
        )
    if is_sparse:
        report = report.noting(
            "2:4 gains nothing in ONNX Runtime or on a CPU. TensorRT uses it on NVIDIA GPUs from Ampere on, "
            "in a graph exported with --dtype float16 or --int8."
        )
    return program, with_scores(report, comparison, metrics)


def _is_two_of_four(pattern: str | None) -> bool:
    return (pattern or "").startswith(("m4n2", "m4n1"))


def _notes(job: Job[ExportSpec], model: Model, program: Program) -> Iterator[str]:
    if not (program.is_dynamic or job.settings.fixed_batch):
        yield "The model's own code runs at one batch size only, so the export's is fixed too."
    if program.has_fixed_length:
        yield "The model could be captured at one length of text only. --input-shape sets it."
    if len(model.copies) > 1 and not model.folder:
        yield f"{model.copies[0].label} was exported, not {model.other_copies}. --key picks another."


def _apply_masks(module: torch.nn.Module) -> None:
    """With torch's pruning hooks, the graph would hold the dense weight and multiply it by its mask."""
    for layer in module.modules():
        for hook in list(layer._forward_pre_hooks.values()):
            if isinstance(hook, prune.BasePruningMethod):
                prune.remove(layer, hook._tensor_name)
