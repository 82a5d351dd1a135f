"""The part of `export` that writes weights: another format, packed, or with Apex's masks. It needs no torch."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from prunecli.checkpoint import output as outputs
from prunecli.checkpoint.formats import packed
from prunecli.checkpoint.manifest import Manifest
from prunecli.checkpoint.table import Checkpoint
from prunecli.checkpoint.writer import only_state_dict, start_writer
from prunecli.config.schema import ExportSpec, ModelSpec, Selection
from prunecli.errors import InputError
from prunecli.job import Job
from prunecli.pattern import NM
from prunecli.progress import progress
from prunecli.results import Exported, Report
from prunecli.sparsity.packing import apex_masks, pack_work, packed_parts, packings_for
from prunecli.sparsity.plan import require_coverage, select_layers
from prunecli.workers import run_work

if TYPE_CHECKING:
    from prunecli.models.model import Model


def convert(job: Job[ExportSpec], model: "Model | None", measured: Report, selection: Selection) -> Report:
    """`measured` is the input's report, which comes back as the output's."""
    checkpoint, settings, destination = job.checkpoint, job.settings, job.destination
    assert destination is not None
    if settings.apex_masks and model:
        checkpoint = _with_tied_keys(checkpoint, model)
    layers = select_layers(checkpoint, selection, NM(2, 4), {})
    patterns = {row.name: row.pattern for row in measured.tensors}
    packings, notes = packings_for(layers, patterns), list[str]()
    if settings.pack and not packings:
        raise InputError(
            f"No weight of {checkpoint.source} holds an N:M pattern, so none can be packed. Run sparsify first."
        )
    written, metadata = checkpoint, packed.describe(packings) if settings.pack else {}
    if destination.form != "same":
        state_dict = only_state_dict(checkpoint)
        tensors = dict(state_dict.tensors)
        if settings.apex_masks:
            require_coverage(layers, checkpoint)
            tensors |= apex_masks(layers, packings, {name for name, pattern in patterns.items() if pattern})
        for key, packing in packings.items() if settings.pack else ():
            tensors |= packed_parts(key, tensors.pop(key), packing)
        config = state_dict.config or (_timm_config(checkpoint, model) if destination.form == "folder" else {})
        written = replace(checkpoint, state_dicts=(replace(state_dict, tensors=tensors, config=config),))
        is_slimmed = checkpoint.manifest and (checkpoint.manifest.slimmed or checkpoint.manifest.removed)
        if destination.form == "folder" and "architecture" in config and is_slimmed:
            notes.append("timm cannot load changed shapes, so load the folder with `prunecli.load`.")
        if destination.form == "folder" and not config:
            notes.append("The folder has no config.json, so loading it needs the model's class.")
    packings = packings if settings.pack else {}
    exported = Exported("folder" if destination.form == "same" else destination.form, len(packings))
    if packings:
        notes.append("prunecli reads the packed file as it is. For other loaders, `prunecli export` unpacks it.")
    report = replace(measured, export=exported).noting(*notes)
    if job.dry_run:
        return report.with_size(written.tensor_bytes)

    manifest = replace(checkpoint.manifest or Manifest(), removed_kept=False)
    staged = outputs.stage_for(destination, job.resources)
    writer = start_writer(written, staged, destination.form, manifest, job.resources, metadata)
    prefix = written.state_dicts[0].prefix
    parts = {key: [prefix + key + suffix for suffix in (packed.VALUES, packed.INDICES)] for key in packings}
    items: list[Any] = writer.copy_work(written, {name for names in parts.values() for name in names})
    for key, packing in packings.items():
        items += pack_work(
            checkpoint.state_dicts[0].tensors[key], packing, *(writer.targets[name] for name in parts[key])
        )
    with progress("Writing", sum(item.size for item in items), job.quiet) as advance:
        run_work(items, advance)
    return report.with_size(outputs.finish(writer, staged, destination, manifest))


def _with_tied_keys(checkpoint: Checkpoint, model: "Model") -> Checkpoint:
    """`save_pretrained` leaves out a tied head, which a strict `load_state_dict` wants."""
    from prunecli.models.binding import tensors_of

    state_dict, keys, tensors = only_state_dict(checkpoint), model.copies[0].keys, tensors_of(model.module)
    saved = {tensors[key]: state_dict.tensors[name] for key, name in keys.items()}
    tied = {key: saved[tensor] for key, tensor in tensors.items() if key not in keys and tensor in saved}
    return replace(checkpoint, state_dicts=(replace(state_dict, tensors={**state_dict.tensors, **tied}),))


def _timm_config(checkpoint: Checkpoint, model: "Model | None") -> Mapping[str, Any]:
    """For a file that names a timm architecture."""
    record = checkpoint.manifest.model if checkpoint.manifest else {}
    library, _, name = str(record.get("ref")).partition(":")
    if library != "timm":
        return {}
    from prunecli.models.adapters import timm
    from prunecli.models.loader import open_model

    model = model or open_model(checkpoint, ModelSpec())
    return timm.folder_config(model.module, name, model.record.get("args", {}))
