"""The last step of `sparsify`: one pass that masks the weights and writes the output."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from prunecli.checkpoint import output as outputs
from prunecli.checkpoint.destination import publish
from prunecli.checkpoint.manifest import Manifest, Pruned
from prunecli.checkpoint.storage import new_file
from prunecli.checkpoint.table import Checkpoint
from prunecli.checkpoint.tensor import Tensor
from prunecli.checkpoint.writer import Writer, memory_writer
from prunecli.config.schema import SparsifySpec
from prunecli.job import Job
from prunecli.results import Report, share
from prunecli.sparsity import sweep
from prunecli.sparsity.layer import Layer
from prunecli.sparsity.removed import lay_out_removed, removed_path


@dataclass(frozen=True)
class Masking:
    """What is to be masked. Permuting and repairing each turn one of these into another."""

    checkpoint: Checkpoint
    layers: Sequence[Layer]  # which read the repaired values, if there are any
    report: Report  # what those steps have to say
    moved: frozenset[str] = frozenset()  # the tensors that were permuted
    replaced: Mapping[str, Tensor] = field(default_factory=dict)  # by name, the dense values of those repaired
    dense: Sequence[sweep.Outcome] | None = None  # of masking those dense values, which the report compares with


@dataclass(frozen=True)
class Masked:
    outcomes: Sequence[sweep.Outcome]
    manifest: Manifest
    targets: Mapping[str, Tensor]  # the new tensors
    size: int  # of the files
    notes: tuple[str, ...] = ()


def rehearse_masks(job: Job[SparsifySpec], masking: Masking, keeps_weights: bool) -> Masked:
    changing = _changing(masking, job.settings) if keeps_weights else ()
    writer = memory_writer({name: tensor for name, tensor in masking.checkpoint.named_tensors() if name in changing})
    outcomes = _mask(job, masking, writer, {})
    size = job.checkpoint.tensor_bytes if job.changes_form else masking.checkpoint.size
    return Masked(outcomes, _manifest(masking, job.settings, outcomes), writer.targets, size)


def write_masks(job: Job[SparsifySpec], masking: Masking) -> Masked:
    settings, destination, resources = job.settings, job.destination, job.resources
    roomiest = _manifest(masking, settings, None)
    result = outputs.begin(masking.checkpoint, destination, _changing(masking, settings), roomiest, resources)
    removed = removed_path(result.staged) if settings.keep_removed and result.staged else None
    records, notes = {}, tuple[str, ...]()
    if removed:
        handle = new_file(removed, resources)
        records = lay_out_removed(masking.layers, handle, job.changes_form, masking.replaced)
    outcomes = _mask(job, masking, result.writer, records)
    manifest = _manifest(masking, settings, outcomes)
    if removed and destination:
        publish(removed, replace(destination, path=removed_path(destination.path)))
        notes += (f"The removed values are in {removed_path(destination.path)}, for `prunecli restore`.",)
    size = outputs.commit(result, job.source, destination, manifest, resources) or masking.checkpoint.size
    return Masked(outcomes, manifest, result.writer.targets, size, notes)


def random_seed(settings: SparsifySpec) -> int | None:
    """None unless the masks are random."""
    return (settings.seed or 0) if settings.importance == "random" else None


def _mask(
    job: Job[SparsifySpec], masking: Masking, writer: Writer, records: Mapping[str, Tensor]
) -> list[sweep.Outcome]:
    outcomes = sweep.prune(masking.layers, writer, records, random_seed(job.settings), job.quiet)
    return list(map(sweep.Outcome.since, outcomes, masking.dense)) if masking.dense else outcomes


def _changing(masking: Masking, settings: SparsifySpec) -> set[str]:
    weights = [layer.weight for layer in masking.layers if layer.pattern or settings.remask]
    masked = {name for weight in weights for name in (weight.name, *map(weight.companion_name, weight.companions))}
    return masked.union(masking.moved, masking.replaced)


def _manifest(masking: Masking, settings: SparsifySpec, outcomes: Sequence[sweep.Outcome] | None) -> Manifest:
    """Without outcomes, every figure is as long as it can get: safetensors needs the room in advance."""
    manifest = masking.checkpoint.manifest or Manifest()
    earlier, tensors = manifest.tensors, dict(manifest.tensors)
    for index, layer in enumerate(masking.layers):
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
