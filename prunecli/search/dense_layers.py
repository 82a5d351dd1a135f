"""`sparsify --max-drop`: the layers that lose the most for the least saving stay dense, as many as it takes."""

import glob
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from prunecli.budget.ladder import climb, plan_for
from prunecli.calibrate.calibration import Context, hurried
from prunecli.calibrate.mask_errors import mask_errors
from prunecli.calibrate.plan import make_plan
from prunecli.calibrate.repair import repair_masked
from prunecli.config.schema import SparsifySpec
from prunecli.errors import InputError
from prunecli.job import Job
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
    def _keys(self) -> list[str]:
        """Of the weights to prune, in the first copy. Another copy's layers go by the same keys."""
        place = self.model.copies[0].state_dict.place
        own = (layer for layer in self.masking.layers if layer.pattern and not layer.alias)
        return [layer.weight.key for layer in own if layer.weight.state_dict.place == place]

    @cached_property
    def _ranked(self) -> list[tuple[str, float]]:
        """With each one's error, the least for its saving first: its share of the weights plus that of the MACs."""
        binding, macs, errors = self.model.copies[0], Counter[str](), dict[str, float]()
        if self.context:
            plan = make_plan(self.model, self.masking.layers, refits_only=False)
            for name, error in mask_errors(self.model, plan, self.context).items():
                errors |= dict.fromkeys(binding.saved_keys(name), error / len(binding.saved_keys(name)))
            for (name, _), layer in self.context.profile.layers.items():
                macs.update(dict.fromkeys(binding.saved_keys(name)[:1], layer.macs))
        else:  # all that can be known is how much of its magnitude a layer loses
            tensors = rehearse_masks(replace(self.job, quiet=True), self.masking, False).manifest.tensors
            errors = {key: (1 - tensors[binding.state_dict.prefix + key].retained) ** 2 for key in self._keys}
        sizes = Counter({key: binding.state_dict.tensors[key].numel for key in self._keys})
        savings = {key: sizes[key] / sizes.total() + macs[key] / max(macs.total(), 1) for key in self._keys}
        return sorted(((key, errors.get(key, 0)) for key in self._keys), key=lambda own: own[1] / savings[own[0]])

    def _attempt(self, rung: int, is_quick: bool) -> tuple[Budget, Kept]:
        spared = [key for key, _ in self._ranked[rung:]] if rung < len(self._keys) else []
        spared = sorted(spared, key=self._keys.index)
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

        top, passes = len(self._keys), self.context.effort.passes if self.context else None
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
