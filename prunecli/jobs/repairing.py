"""The calibration step of `sparsify`. It hands the usual pass weights that hold their pattern already."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from prunecli.checkpoint.destination import Destination
from prunecli.checkpoint.draft import Draft
from prunecli.checkpoint.table import Checkpoint
from prunecli.checkpoint.tensor import Tensor
from prunecli.jobs.calibrating import origin_of
from prunecli.pattern import Custom
from prunecli.reporting.report import Calibration
from prunecli.sparsity import sweep
from prunecli.sparsity.layer import Layer
from prunecli.spec import SparsifySpec

if TYPE_CHECKING:
    from prunecli.models.model import Model
    from prunecli.recovery.calibration import Setting


@dataclass(frozen=True)
class Repaired:
    layers: Sequence[Layer]  # reading the new values
    dense: Sequence[sweep.Outcome] = ()  # of pruning the input as it was
    replaced: Mapping[str, Tensor] = field(default_factory=dict)  # by name, the old values of those that have new
    report: Calibration | None = None
    notes: tuple[str, ...] = ()

    def against_dense(self, outcomes: Sequence[sweep.Outcome]) -> Sequence[sweep.Outcome]:
        """What the pass saw as "before" was repaired already."""
        return [
            new._replace(
                tally=new.tally._replace(
                    nonzero_before=old.tally.nonzero_before, magnitude_before=old.tally.magnitude_before
                )
            )
            if new.tally and old.tally
            else new
            for new, old in zip(outcomes, self.dense or outcomes, strict=True)
        ]


def repair_sparse(
    checkpoint: Checkpoint,
    model: "Model",
    layers: Sequence[Layer],
    setting: "Setting",
    settings: SparsifySpec,
    destination: Destination | None,
    dry_run: bool,
    resources: ExitStack,
) -> Repaired:
    from prunecli.models.saving import shared_with_copies
    from prunecli.recovery.brief import brief_for
    from prunecli.recovery.calibration import calibrate, estimate

    # This also finds any NaN before the long work starts.
    dense = sweep.prune(layers, Draft({}), {}, None, setting.quiet)
    densities = {
        n.weight.name: o.survey.nonzero / n.weight.values.numel for n, o in zip(layers, dense, strict=True) if o.tally
    }
    brief = brief_for(model, layers, densities, refits_all=False)
    brief = replace(brief, importance=settings.importance or brief.importance, seed=settings.seed or 0)
    if brief.importance == "wanda":
        brief = replace(brief, biases=frozenset())
    if dry_run:
        return Repaired(layers, report=estimate(model, brief, setting))

    output = destination.path if destination and checkpoint.path else None
    changes, report = calibrate(
        model, brief, setting, output, origin_of(checkpoint, settings.permute, settings.exclude), resources
    )
    chosen = {state_dict.place for state_dict in checkpoint.state_dicts}
    copies = [copy for copy in model.following_copies if copy.state_dict.place in chosen]
    new = shared_with_copies(model, changes, copies)
    notes = []
    if copies and not model.folder:
        notes.append(f"{copies[0].label} now holds the repaired weights too. --key picks one copy to repair alone.")
    masks = {
        w.companion_name(role) for w in (layer.weight for layer in layers) if w.values in new for role in w.companions
    }
    replaced = {name: tensor for name, tensor in checkpoint.named_tensors() if tensor in new or name in masks}
    return Repaired(_reading(layers, new), dense, replaced, report, tuple(notes))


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
