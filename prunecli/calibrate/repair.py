"""The calibration step of `sparsify` and of `slim`: each makes its plan, and gets the repaired tensors back."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from prunecli.calibrate.calibration import Context
from prunecli.calibrate.copies import Repair, repair_copies
from prunecli.calibrate.plan import Plan, make_plan
from prunecli.checkpoint.tensor import Tensor
from prunecli.checkpoint.writer import Writer
from prunecli.config.schema import Selection, SlimSpec, SparsifySpec
from prunecli.errors import some_of
from prunecli.graph.groups import Graph
from prunecli.graph.reindex import Choice, indices_for, output_indices
from prunecli.job import Job
from prunecli.models.copies import owned_tensors
from prunecli.models.model import Model
from prunecli.models.on_demand import with_layer_kinds
from prunecli.models.structure import Structure, is_inside
from prunecli.pattern import Custom, Unstructured
from prunecli.sparsity import sweep
from prunecli.sparsity.layer import Layer
from prunecli.sparsity.masking import Masking, random_seed
from prunecli.sparsity.plan import select_layers


def repair_slimmed(
    job: Job[SlimSpec], model: Model, graph: Graph, choice: Choice, structure: Structure, context: Context | None
) -> Repair:
    """Every layer that `sparsify` would know is refitted, cut or not: each undoes some of the error before it."""
    if context is None or not (choice or structure.removed):
        return Repair({}, None)
    layers = select_layers(with_layer_kinds(job.checkpoint, model), Selection(), Unstructured(1.0), {})
    indices, outputs = (
        indices_for(graph, choice),
        {path: output_indices(graph, choice, path) for path in model.info.blocks},
    )

    def plan_of(copy: Model) -> Plan:
        own = make_plan(copy, layers, refits_only=True)
        goals = {name: goal for name, goal in own.goals.items() if not is_inside(name, structure.removed)}
        own = replace(own, goals=goals, indices=indices, output_indices=outputs, structure=structure)
        return replace(own, seed=job.settings.seed or 0)

    return repair_copies(job, model, plan_of, context)


def repair_masked(job: Job[SparsifySpec], masking: Masking, model: Model, context: Context) -> Masking:
    """The weights that it hands on hold their pattern already, so the masking pass only writes them."""
    checkpoint, layers, settings = masking.checkpoint, masking.layers, job.settings
    # This also finds any NaN before the long work starts.
    dense = sweep.prune(layers, Writer({}), {}, None, job.quiet)
    alone = list(map(_with_own_density, layers, dense))

    def plan_of(copy: Model) -> Plan:
        own = make_plan(copy, alone, refits_only=False, mask_seed=random_seed(settings))
        origin = settings.remask, [group.kept for group in masking.report.groups]
        own = replace(own, importance=settings.importance or own.importance, seed=settings.seed or 0, origin=origin)
        return replace(own, biases=frozenset()) if own.importance == "wanda" else own

    new, calibration, notes = repair_copies(job, model, plan_of, context)
    pruned, owned = [layer.weight for layer in layers if layer.pattern], owned_tensors(model.copies)
    if others := [weight.name for weight in pruned if weight.values not in owned]:
        notes += (f"Masked by magnitude alone, since the model does not run them: {some_of(others, 3)}.",)
    masks = {weight.companion_name(role) for weight in pruned if weight.values in new for role in weight.companions}
    replaced = {name: tensor for name, tensor in checkpoint.named_tensors() if tensor in new or name in masks}
    report = replace(masking.report, calibration=calibration).noting(*notes)
    if job.dry_run:
        return replace(masking, report=report)
    return replace(masking, layers=_reading(layers, new), report=report, replaced=replaced, dense=dense)


def _with_own_density(layer: Layer, outcome: sweep.Outcome) -> Layer:
    """Layers are fitted one by one, so each keeps the density that one threshold over all of them gave it."""
    if not (isinstance(layer.pattern, Unstructured) and layer.pattern.pooled):
        return layer
    return layer._replace(pattern=Unstructured(outcome.measurement.nonzero / layer.weight.values.numel))


def _reading(layers: Sequence[Layer], new: Mapping[Tensor, Tensor]) -> list[Layer]:
    state_dicts = {
        old: replace(old, tensors={key: new.get(tensor, tensor) for key, tensor in old.tensors.items()})
        for old in {layer.weight.state_dict for layer in layers}
    }
    # The user's function has had its say, and might now say something else.
    as_it_is = Custom(lambda weight: weight != 0)
    return [
        layer._replace(
            weight=layer.weight._replace(state_dict=state_dicts[layer.weight.state_dict]),
            pattern=as_it_is if isinstance(layer.pattern, Custom) and layer.weight.values in new else layer.pattern,
        )
        for layer in layers
    ]
