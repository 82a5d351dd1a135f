"""The `--permute` step of `sparsify`. It hands on a checkpoint that computes the same with its channels reordered."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

import torch

from prunecli.channels.groups import find_groups
from prunecli.channels.labels import Axis
from prunecli.channels.reindex import indices_for
from prunecli.channels.rewrite import reindexed_copy
from prunecli.channels.summary import describe_groups, describe_proof
from prunecli.channels.trace import trace
from prunecli.checkpoint.destination import Destination, staging
from prunecli.checkpoint.draft import Draft
from prunecli.checkpoint.live import from_torch
from prunecli.checkpoint.media import File, Storage
from prunecli.checkpoint.revision import revised
from prunecli.checkpoint.table import Revision
from prunecli.checkpoint.tensor import Tensor
from prunecli.errors import InputError
from prunecli.jobs.preparing import Prepared
from prunecli.models.binding import first_names
from prunecli.models.copies import owned_tensors
from prunecli.models.model import Model
from prunecli.models.state import require_plain_weights
from prunecli.pattern import Structured, parse_structured
from prunecli.permutation.reordering import find_reordering
from prunecli.recovery.calibration import Setting
from prunecli.recovery.energy import input_amplitudes
from prunecli.reporting import density
from prunecli.reporting.report import Permutation
from prunecli.sparsity import sweep
from prunecli.sparsity.layer import Layer
from prunecli.spec import SparsifySpec


def permuted(
    prepared: Prepared,
    setting: Setting | None,
    settings: SparsifySpec,
    destination: Destination | None,
    resources: ExitStack,
    quiet: bool,
) -> Prepared:
    """The caller plans the layers anew."""
    checkpoint, model, layers = prepared.checkpoint, prepared.model, prepared.layers
    assert model is not None
    plain = sweep.prune(layers, Draft({}), {}, None, quiet)
    patterns, fixed = _constraints(model, layers, plain)
    if not patterns:
        raise InputError(
            "--permute helps 1-D N:M patterns such as 2:4, and no layer gets one. Drop it, or change --pattern."
        )
    require_plain_weights(model.module)
    if model.samples and not model.can_run:
        model = replace(model, examples=model.samples.kwargs or model.samples.args)
    graph = find_groups(trace(model), model, only_reorders=True)
    amplitudes = input_amplitudes(model, setting.survey.runner, setting.samples) if setting else {}
    # The fit that follows moves the weights anyway, and wants the time.
    effort = "light" if setting and settings.effort == "default" else settings.effort
    found = find_reordering(model, graph, patterns, amplitudes, fixed, effort, settings.seed or 0, quiet)

    indices, new = indices_for(graph, found.choice), dict[Tensor, Tensor]()
    keep = _spooler(destination, resources) if model.on_disk else from_torch
    for copy in model.copies:
        new = reindexed_copy(model, graph, copy, indices, {}, {}, keep) | new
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
    report = Permutation(len(groups), len(found.choice), retained, round(found.seconds, 3))
    proof = describe_proof(model, graph, found.choice) if found.choice else None
    return Prepared(checkpoint, model, layers, frozenset(names), groups=groups, permutation=report, proof=proof)


def _constraints(
    model: Model, layers: Sequence[Layer], outcomes: Sequence[sweep.Outcome]
) -> tuple[Mapping[Axis, Structured], Mapping[Axis, str]]:
    """The axes that get a 1-D N:M mask, and those that must keep their order."""
    binding, patterns, fixed = model.copies[0], {}, dict[Axis, str]()
    names = {binding.name(key): key for key in first_names(model.module) if key in binding.keys}
    for layer, outcome in zip(layers, outcomes, strict=True):
        name, kind, pattern = names.get(layer.weight.name), layer.kind, layer.pattern
        if name is None:
            continue
        if isinstance(pattern, Structured) and not pattern.two_way and kind.axis is not None:
            patterns[Axis(name, kind.axis)] = pattern
        elif not pattern and kind.axis is not None:
            held = parse_structured(outcome.survey.pattern(layer.weight.values.numel) or "")
            dims = () if held is None else (kind.axis, kind.output_axis)[: 1 + held.two_way]
            fixed |= {Axis(name, dim): f"{layer.weight.name} holds a pattern along them already" for dim in dims}
    return patterns, fixed


def _spooler(destination: Destination | None, resources: ExitStack) -> Callable[[torch.Tensor], Tensor]:
    """Keeps tensors in a nameless file, for a model that must not be held in memory."""
    folder = resources.enter_context(staging(destination.path)) if destination else None
    file = File(resources.enter_context(tempfile.TemporaryFile(buffering=0, dir=folder)))  # noqa: SIM115

    def keep(value: torch.Tensor) -> Tensor:
        tensor, start = from_torch(value), file.size
        file.write(start, tensor.read())
        return tensor._replace(storage=Storage(file, start, tensor.nbytes))

    return keep
