"""`sparsify --max-drop`: the layers that lose the most for the least saving stay dense, as many as it takes."""

import glob
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from prunecli.budget.ladder import climb, plan_for
from prunecli.calibrate.calibration import Context, hurried
from prunecli.calibrate.mask_errors import mask_errors
from prunecli.calibrate.plan import Plan, make_plan
from prunecli.calibrate.repair import repair_masked
from prunecli.config.schema import SparsifySpec
from prunecli.errors import InputError
from prunecli.job import Job
from prunecli.models.binding import first_names
from prunecli.models.model import Model
from prunecli.reporting.advice import gate_advice
from prunecli.results import Budget
from prunecli.sparsity.masking import Masking, rehearse_masks
from prunecli.sparsity.plan import patterns_of, select_layers
from prunecli.training.validation import Comparison


@dataclass(frozen=True)
class Kept:
    """A masking that keeps to the budget, with the job whose `exclude` says so."""

    job: Job[SparsifySpec]
    masking: Masking
    metrics: Mapping[str, float]


@dataclass(frozen=True)
class DenseLayers:
    job: Job[SparsifySpec]
    masking: Masking
    model: Model
    context: Context | None
    comparison: Comparison

    @cached_property
    def _plan(self) -> Plan:
        return make_plan(self.model, self.masking.layers, refits_only=False)

    @cached_property
    def _ranked(self) -> list[tuple[str, float]]:
        """With each weight's error, the least for its saving first: its share of the weights plus that of the MACs."""
        names, macs, tensors = list(self._plan.goals), Counter[str](), first_names(self.model.module)
        if self.context:
            errors = mask_errors(self.model, self._plan, self.context)
            for (name, _), layer in self.context.profile.layers.items():
                macs[name] += layer.macs
        else:  # all that can be known is how much of its magnitude a layer loses
            pruned = rehearse_masks(replace(self.job, quiet=True), self.masking, False).manifest.tensors
            copy = self.model.copies[0]
            errors = {n: (1 - pruned[copy.state_dict.prefix + copy.saved_keys(n)[0]].retained) ** 2 for n in names}
        sizes = Counter({name: tensors[name].numel() for name in names})
        savings = {name: sizes[name] / sizes.total() + macs[name] / max(macs.total(), 1) for name in names}
        return sorted(((name, errors.get(name, 0)) for name in names), key=lambda own: own[1] / savings[own[0]])

    def _attempt(self, rung: int, is_quick: bool) -> tuple[Budget, Kept]:
        dense = dict(self._ranked[rung:]) if rung < len(self._plan.goals) else {}
        names = [name for name in self._plan.goals if name in dense]
        spared = list(dict.fromkeys(key for copy in self.model.copies for n in names for key in copy.saved_keys(n)))
        settings = replace(self.job.settings, exclude=(*self.job.settings.exclude, *map(glob.escape, spared)))
        job, masking = replace(self.job, settings=settings), self.masking
        masking = replace(masking, layers=select_layers(masking.checkpoint, settings, *patterns_of(settings)))
        if self.context:  # one trial of several saves no blocks to resume from
            context = hurried(self.context) if is_quick else self.context
            masking = repair_masked(replace(job, destination=None, dry_run=False), masking, self.model, context)
        with self.comparison.holding(rehearse_masks(job, masking, True).targets):
            metrics, budget = self.comparison.against(self.model.module, settings.max_drop or 0)
        report = replace(masking.report, budget=replace(budget, left_alone=tuple(spared)))
        return budget, Kept(job, replace(masking, report=report.noting(*gate_advice(job) if spared else ())), metrics)

    def search(self) -> Kept:
        def error_at(rung: int) -> float:
            return sum(error for _, error in self._ranked[:rung])

        top, passes = len(self._plan.goals), self.context.effort.passes if self.context else None
        kept, trials = climb(error_at, top, top, self._attempt, plan_for(passes, self.job.dry_run))
        if kept is None:
            nearest = min(trials, key=lambda trial: trial.budget.bound)
            raise InputError(_out_of_reach(nearest.budget, nearest.rung, self.context is not None))
        return kept


def _out_of_reach(budget: Budget, layers: int, is_calibrated: bool) -> str:
    remedy = "use `finetune`" if is_calibrated else "add --calibration"
    return (
        f"No choice of layers keeps to --max-drop {budget.limit:g}. Pruning only {layers} gives {budget}. "
        f"Raise --max-drop to {budget.bound:.2g} or more, or {remedy}."
    )
