"""What building the model adds to a command that could do without it: its layers' kinds, and its MACs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from prunecli.checkpoint.manifest import Manifest
from prunecli.checkpoint.table import Checkpoint
from prunecli.errors import some_of
from prunecli.models.on_demand import with_layer_kinds

if TYPE_CHECKING:
    from prunecli.models.model import Model


def with_model(checkpoint: Checkpoint, model: "Model | None") -> tuple[Checkpoint, int | None, tuple[str, ...]]:
    """The checkpoint with what the model says of it and of its layers, and the model's MACs or a note on why not."""
    if model is None:
        return checkpoint, None, ()
    from prunecli.graph.trace import trace

    can_trace = model.can_run and model.info.library != "torchscript"  # its layers take no hooks
    traced = trace(model, with_training=False) if can_trace else None
    notes = uncounted_notes(traced.uncounted) if traced else ()
    manifest = checkpoint.manifest or Manifest()
    manifest = replace(manifest, model={**manifest.model, **model.record})
    macs = traced.macs if traced and not notes else None
    return replace(with_layer_kinds(checkpoint, model), manifest=manifest), macs, notes


def uncounted_notes(uncounted: Mapping[str, str]) -> tuple[str, ...]:
    names = [f"{name} ({operation})" for name, operation in uncounted.items()]
    return (f"No MACs are given, since those of {some_of(names)} cannot be counted.",) if names else ()
