"""The calibration step of `sparsify`. It hands the usual pass weights that hold their pattern already."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

from prunecli.checkpoint.destination import Destination
from prunecli.checkpoint.draft import Draft
from prunecli.checkpoint.tensor import Tensor
from prunecli.errors import some_of
from prunecli.jobs.calibrating import origin_of
from prunecli.jobs.copies import repair_copies
from prunecli.jobs.preparing import Prepared
from prunecli.models.copies import owned_tensors
from prunecli.models.model import Model
from prunecli.pattern import Custom
from prunecli.recovery.brief import Brief, brief_for
from prunecli.recovery.calibration import Setting
from prunecli.sparsity import sweep
from prunecli.sparsity.layer import Layer
from prunecli.spec import SparsifySpec


def repaired(
    prepared: Prepared,
    setting: Setting,
    settings: SparsifySpec,
    destination: Destination | None,
    dry_run: bool,
    resources: ExitStack,
) -> Prepared:
    checkpoint, model, layers = prepared.checkpoint, prepared.model, prepared.layers
    assert model is not None
    # This also finds any NaN before the long work starts.
    plain = sweep.prune(layers, Draft({}), {}, None, setting.quiet)
    pruned = [(layer.weight, outcome.survey) for layer, outcome in zip(layers, plain, strict=True) if outcome.tally]
    densities = {weight.name: survey.nonzero / weight.values.numel for weight, survey in pruned}

    def brief_of(copy: Model) -> Brief:
        brief = brief_for(copy, layers, densities, refits_all=False)
        brief = replace(brief, importance=settings.importance or brief.importance, seed=settings.seed or 0)
        return replace(brief, biases=frozenset()) if brief.importance == "wanda" else brief

    output = destination.path if destination and checkpoint.path else None
    origin = origin_of(checkpoint, settings.remask, [group.kept for group in prepared.groups])
    new, report, notes = repair_copies(checkpoint, model, brief_of, setting, output, origin, dry_run, resources)
    owned = owned_tensors(model.copies)
    if others := [weight.name for weight, _ in pruned if weight.values not in owned]:
        notes += (f"Masked by magnitude alone, since the model does not run them: {some_of(others, 3)}.",)
    notes = (*prepared.notes, *notes)
    if dry_run:
        return replace(prepared, calibration=report, notes=notes)
    masks = {weight.companion_name(role) for weight, _ in pruned if weight.values in new for role in weight.companions}
    replaced = {name: tensor for name, tensor in checkpoint.named_tensors() if tensor in new or name in masks}
    return replace(
        prepared, layers=_reading(layers, new), replaced=replaced, unrepaired=plain, calibration=report, notes=notes
    )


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
