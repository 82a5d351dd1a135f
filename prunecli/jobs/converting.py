"""The part of `export` that writes weights: another format, packed, or with Apex's masks. It needs no torch."""

import json
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from prunecli.checkpoint import packed
from prunecli.checkpoint.destination import Destination
from prunecli.checkpoint.draft import only_state_dict, start_draft
from prunecli.checkpoint.manifest import Manifest
from prunecli.checkpoint.table import Checkpoint
from prunecli.errors import InputError
from prunecli.jobs import output as outputs
from prunecli.pattern import Structured
from prunecli.progress import progress
from prunecli.reporting.report import Exported, Report
from prunecli.sparsity.packing import apex_masks, pack_tasks, packed_parts, packings_for
from prunecli.sparsity.plan import plan, require_coverage
from prunecli.spec import ExportSpec, Selection
from prunecli.workers import run_tasks

if TYPE_CHECKING:
    from prunecli.models.model import Model


def convert(
    checkpoint: Checkpoint,
    model: "Model | None",
    measured: Report,
    selection: Selection,
    settings: ExportSpec,
    destination: Destination,
    dry_run: bool,
    resources: ExitStack,
    quiet: bool,
) -> tuple[int, Exported, tuple[str, ...]]:
    """Returns the size of the weights as written, what was written, and notes."""
    if settings.apex_masks and model:
        checkpoint = _with_tied_keys(checkpoint, model)
    layers = plan(checkpoint, selection, Structured(2, 4), {})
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
        if (
            destination.form == "folder"
            and "architecture" in config
            and checkpoint.manifest
            and checkpoint.manifest.slimmed
        ):
            notes.append("timm cannot load changed shapes, so load the folder with `prunecli.load`.")
        if destination.form == "folder" and not config:
            notes.append("The folder has no config.json, so loading it needs the model's class.")
    packings = packings if settings.pack else {}
    exported = Exported("folder" if destination.form == "same" else destination.form, len(packings))
    if packings:
        notes.append("prunecli reads the packed file as it is. For other loaders, `prunecli export` unpacks it.")
    if dry_run:
        return written.tensor_bytes, exported, tuple(notes)

    manifest = replace(checkpoint.manifest or Manifest(), removed_kept=False)
    staged = outputs.stage_for(destination, resources)
    draft = start_draft(written, staged, destination.form, manifest, resources, metadata)
    prefix = written.state_dicts[0].prefix
    parts = {key: [prefix + key + suffix for suffix in (packed.VALUES, packed.INDICES)] for key in packings}
    tasks: list[Any] = draft.copy_tasks(written, {name for names in parts.values() for name in names})
    for key, packing in packings.items():
        tasks += pack_tasks(
            checkpoint.state_dicts[0].tensors[key], packing, *(draft.targets[name] for name in parts[key])
        )
    with progress("Writing", sum(task.size for task in tasks), quiet) as advance:
        run_tasks(tasks, advance)
    return outputs.finish(draft, staged, destination, manifest), exported, tuple(notes)


def _with_tied_keys(checkpoint: Checkpoint, model: "Model") -> Checkpoint:
    """`save_pretrained` leaves out a tied head, which a strict `load_state_dict` wants."""
    from prunecli.models.binding import tensors_of

    state_dict, keys, tensors = only_state_dict(checkpoint), model.copies[0].keys, tensors_of(model.module)
    saved = {tensors[key]: state_dict.tensors[name] for key, name in keys.items()}
    tied = {key: saved[tensor] for key, tensor in tensors.items() if key not in keys and tensor in saved}
    return replace(checkpoint, state_dicts=(replace(state_dict, tensors={**state_dict.tensors, **tied}),))


def _timm_config(checkpoint: Checkpoint, model: "Model | None") -> Mapping[str, Any]:
    """What timm needs to load a folder, for a file that names a timm architecture."""
    record = checkpoint.manifest.model if checkpoint.manifest else {}
    library, _, name = str(record.get("ref")).partition(":")
    if library != "timm":
        return {}
    from prunecli.models.loader import open_model
    from prunecli.spec import ModelSpec

    model = model or open_model(checkpoint, ModelSpec())
    own: Any = model.module
    recorded = {
        key: own.pretrained_cfg[key]
        for key in ("input_size", "interpolation", "crop_pct", "mean", "std")
        if key in own.pretrained_cfg
    }
    config = {
        "architecture": name.partition(".")[0],
        "num_classes": own.num_classes,
        "model_args": model.record.get("args", {}),
    }
    result: dict[str, Any] = json.loads(json.dumps(config | {"pretrained_cfg": recorded}))
    return result
