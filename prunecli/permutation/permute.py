"""The `--permute` step of `sparsify`. It hands on a checkpoint that computes the same with its channels reordered."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from prunecli.calibrate.calibration import Context
from prunecli.calibrate.forward.input_rms import input_rms
from prunecli.checkpoint.revision import revised
from prunecli.checkpoint.table import Revision
from prunecli.checkpoint.writer import Writer
from prunecli.config.schema import SparsifySpec
from prunecli.errors import InputError
from prunecli.graph.groups import find_groups
from prunecli.graph.labels import Axis
from prunecli.graph.reindex import indices_for
from prunecli.graph.trace import trace
from prunecli.job import Job
from prunecli.models.binding import first_names
from prunecli.models.copies import owned_tensors
from prunecli.models.model import Model
from prunecli.models.state import require_plain_weights
from prunecli.pattern import NM, parse_nm
from prunecli.permutation.reordering import find_reordering
from prunecli.reporting import density
from prunecli.results import Permutation
from prunecli.slimming.apply import edited_tensors, store_for
from prunecli.slimming.edits import keeping
from prunecli.slimming.summary import describe_groups, describe_proof
from prunecli.sparsity import sweep
from prunecli.sparsity.layer import Layer
from prunecli.sparsity.masking import Masking


def permuted(job: Job[SparsifySpec], masking: Masking, model: Model, context: Context | None) -> tuple[Masking, Model]:
    """With the model bound to the new checkpoint. The caller plans the layers anew."""
    checkpoint, layers, settings = masking.checkpoint, masking.layers, job.settings
    plain = sweep.prune(layers, Writer({}), {}, None, job.quiet)
    patterns, fixed = _constraints(model, layers, plain)
    if not patterns:
        raise InputError(
            "--permute helps 1-D N:M patterns such as 2:4, and no layer gets one. Drop it, or change --pattern."
        )
    require_plain_weights(model.module)
    if model.samples and not model.can_run:
        model = replace(model, examples=model.samples.kwargs or model.samples.args)
    graph = find_groups(trace(model), model, only_reorders=True)
    rms = input_rms(model, context.profile.runner, context.samples) if context else {}
    # The fit that follows moves the weights anyway, and wants the time.
    effort = "light" if context and settings.effort == "default" else settings.effort
    found = find_reordering(model, graph, patterns, rms, fixed, effort, settings.seed or 0, job.quiet)

    new = edited_tensors(model, keeping(indices_for(graph, found.choice)), {}, store_for(job, model))
    names = {name for name, tensor in checkpoint.named_tensors() if tensor in new}
    if new:
        checkpoint = revised(checkpoint, Revision(new, owned_tensors(model.copies), is_trained=True), {})
        copies = [
            copy.with_tensors({k: new[t] for k, t in copy.state_dict.tensors.items() if t in new})
            for copy in model.copies
        ]
        model = replace(model, copies=copies)
    groups = describe_groups(model, graph, found.choice, found.left_alone, found.gains)
    retained = density.coverage([pair for pair in zip(layers, plain, strict=True) if pair[0].pattern]).retained
    permutation = Permutation(len(groups), len(found.choice), retained, round(found.seconds, 3))
    proof = describe_proof(model, graph, found.choice) if found.choice else None
    report = replace(masking.report, groups=groups, permutation=permutation, proof=proof)
    return Masking(checkpoint, layers, report, frozenset(names)), model


def _constraints(
    model: Model, layers: Sequence[Layer], outcomes: Sequence[sweep.Outcome]
) -> tuple[Mapping[Axis, NM], Mapping[Axis, str]]:
    """The axes that get a 1-D N:M mask, and those that must keep their order."""
    binding, patterns, fixed = model.copies[0], {}, dict[Axis, str]()
    names = {binding.name(key): key for key in first_names(model.module) if key in binding.keys}
    for layer, outcome in zip(layers, outcomes, strict=True):
        name, kind, pattern = names.get(layer.weight.name), layer.kind, layer.pattern
        if name is None:
            continue
        if isinstance(pattern, NM) and not pattern.two_way and kind.axis is not None:
            patterns[Axis(name, kind.axis)] = pattern
        elif not pattern and kind.axis is not None:
            held = parse_nm(outcome.measurement.pattern(layer.weight.values.numel) or "")
            dims = () if held is None else (kind.axis, kind.output_axis)[: 1 + held.two_way]
            fixed |= {Axis(name, dim): f"{layer.weight.name} holds a pattern along them already" for dim in dims}
    return patterns, fixed
