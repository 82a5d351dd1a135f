"""The last step of `sparsify`: one pass that masks the weights and writes the output."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from prunecli.checkpoint.destination import Destination, publish
from prunecli.checkpoint.draft import Draft, memory_draft
from prunecli.checkpoint.manifest import Manifest, Pruned
from prunecli.checkpoint.reader import Source
from prunecli.checkpoint.tensor import Tensor
from prunecli.jobs import output as outputs
from prunecli.jobs.preparing import Prepared
from prunecli.reporting.density import share
from prunecli.sparsity import sweep
from prunecli.sparsity.removed import lay_out_removed, removed_path
from prunecli.spec import SparsifySpec


@dataclass(frozen=True)
class Masked:
    outcomes: Sequence[sweep.Outcome]
    manifest: Manifest
    targets: Mapping[str, Tensor]  # the new tensors
    size: int | None = None  # of the files written
    notes: tuple[str, ...] = ()


def rehearse(prepared: Prepared, settings: SparsifySpec, keeps_weights: bool, quiet: bool) -> Masked:
    changing = _changing(prepared, settings) if keeps_weights else ()
    draft = memory_draft({name: tensor for name, tensor in prepared.checkpoint.named_tensors() if name in changing})
    outcomes = _mask(prepared, settings, draft, {}, quiet)
    return Masked(outcomes, _manifest(prepared, settings, outcomes), draft.targets)


def write(
    prepared: Prepared,
    settings: SparsifySpec,
    source: Source,
    destination: Destination | None,
    resources: ExitStack,
    quiet: bool,
) -> Masked:
    roomiest = _manifest(prepared, settings, None)
    result = outputs.begin(prepared.checkpoint, destination, _changing(prepared, settings), roomiest, resources)
    removed = removed_path(result.staged) if settings.keep_removed and result.staged else None
    records, notes = {}, tuple[str, ...]()
    if removed and destination:
        handle = resources.enter_context(removed.open("x+b", buffering=0))
        records = lay_out_removed(prepared.layers, handle, destination.form != "same", prepared.replaced)
    outcomes = _mask(prepared, settings, result.draft, records, quiet)
    manifest = _manifest(prepared, settings, outcomes)
    if removed and destination:
        publish(removed, replace(destination, path=removed_path(destination.path)))
        notes += (f"The removed values are in {removed_path(destination.path)}, for `prunecli restore`.",)
    size = outputs.commit(result, source, destination, manifest, resources)
    return Masked(outcomes, manifest, result.draft.targets, size, notes)


def _mask(
    prepared: Prepared, settings: SparsifySpec, draft: Draft, records: Mapping[str, Tensor], quiet: bool
) -> list[sweep.Outcome]:
    seed = (settings.seed or 0) if settings.importance == "random" else None
    outcomes = sweep.prune(prepared.layers, draft, records, seed, quiet)
    # What this pass takes for "before" may have been repaired already.
    for index, (new, old) in enumerate(zip(outcomes, prepared.unrepaired, strict=False)):
        if new.tally and old.tally:
            tally = new.tally._replace(
                nonzero_before=old.tally.nonzero_before, magnitude_before=old.tally.magnitude_before
            )
            outcomes[index] = new._replace(tally=tally)
    return outcomes


def _changing(prepared: Prepared, settings: SparsifySpec) -> set[str]:
    weights = [layer.weight for layer in prepared.layers if layer.pattern or settings.remask]
    masked = {name for weight in weights for name in (weight.name, *map(weight.companion_name, weight.companions))}
    return masked.union(prepared.moved, prepared.replaced)


def _manifest(prepared: Prepared, settings: SparsifySpec, outcomes: Sequence[sweep.Outcome] | None) -> Manifest:
    """Without outcomes, every figure is as long as it can get: safetensors needs the room in advance."""
    manifest = prepared.checkpoint.manifest or Manifest()
    earlier, tensors = manifest.tensors, dict(manifest.tensors)
    for index, layer in enumerate(prepared.layers):
        if layer.pattern is None or layer.kind.axis is None:
            continue
        name, nonzero, retained = layer.weight.name, layer.weight.values.numel, 0.123456
        if outcomes and (tally := outcomes[index].tally):
            nonzero, retained = tally.nonzero, share(tally.magnitude, tally.magnitude_before)
            if name in earlier and earlier[name].nonzero == tally.nonzero_before:
                retained *= earlier[name].retained
        tensors[name] = Pruned(layer.pattern.name, layer.kind.axis, nonzero, round(min(retained, 1.0), 6))
    # Paths and code stay out: the manifest goes wherever the checkpoint does.
    shared = "density scope importance seed include exclude parameters axes input_multiple output_multiple".split()
    spec = {name: getattr(settings, name) for name in shared if getattr(settings, name)}
    return replace(
        manifest, tensors=tensors, removed_kept=settings.keep_removed, spec={**manifest.spec, "sparsify": spec}
    )
