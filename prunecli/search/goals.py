"""`slim --speedup` and `slim --max-drop`: the channels are ranked once, and only a few cuts are repaired."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from prunecli.budget.ladder import Trial, climb, plan_for
from prunecli.calibrate.calibration import Context, hurried
from prunecli.config.schema import SlimSpec
from prunecli.deploy.latency import stopwatch_for
from prunecli.errors import InputError
from prunecli.graph.groups import Graph
from prunecli.job import Job
from prunecli.models.model import Model
from prunecli.results import Budget, Candidate, Latency
from prunecli.search.frontier import OUTPUT_ERROR, Tried, frontier, predicted_error
from prunecli.search.timed_cuts import TimedCuts
from prunecli.slimming.allocation import Unreachable
from prunecli.slimming.cut import Cut, quota_of, verified_cut, with_ranking
from prunecli.slimming.explanation import explanation
from prunecli.slimming.result import Slimmed, slimmed
from prunecli.slimming.scoring import Ranking
from prunecli.training.validation import Comparison, Scores

_AIM, _CLOSE = 1.02, 0.03  # a little over, so that a gate at the same figure passes; and how near is near enough
_TIMINGS = 6
_RUNGS = 64
_FIRST_ERROR = 0.02  # of the narrowest model's


@dataclass(frozen=True)
class Found:
    slimmed: Slimmed
    scores: Scores | None = None  # if the search has scored it
    budget: Budget | None = None
    latency: Latency | None = None
    frontier: Sequence[Candidate] = ()


@dataclass(eq=False)
class Search:
    job: Job[SlimSpec]
    model: Model
    graph: Graph
    context: Context | None
    comparison: Comparison | None
    tried: list[Tried] = field(default_factory=list)

    def run(self) -> Found:
        job, model, settings = self.job, self.model, self.job.settings
        if not settings.is_timed:
            return self._kept_to_budget(with_ranking(job, model, self.graph, self.context, self._to_quota))
        stopwatch = stopwatch_for(settings, job.model.device)
        dense = stopwatch.ready(model, job.resources)

        def choose(ranking: Ranking) -> Found:
            cuts = TimedCuts(job, model, self.graph, ranking, stopwatch, dense)
            return self._to_speed(cuts, settings.speedup) if settings.speedup else self._to_drop(cuts)

        return self._kept_to_budget(with_ranking(job, model, self.graph, self.context, choose))

    def _to_quota(self, ranking: Ranking) -> Found:
        job, quota = self.job, quota_of(self.job.settings, self.graph)
        cut = verified_cut(self.model, self.graph, ranking, job.settings, quota, job.quiet)
        return Found(slimmed(job, self.model, self.graph, cut, self.context))

    def _kept_to_budget(self, found: Found) -> Found:
        """Beside a target, --max-drop is a condition."""
        limit = self.job.settings.max_drop
        if limit is None or (self.job.dry_run and self.context):
            return found
        found = found if found.budget else self._scored(found)
        if found.budget and not found.budget.bound <= limit:
            raise InputError(
                f"The target and --max-drop {limit:g} cannot both hold: the result has {found.budget}. "
                "Drop the target, and --max-drop finds what can be reached."
            )
        return found

    def _scored(self, found: Found) -> Found:
        if self.comparison is None:
            return found
        if (limit := self.job.settings.max_drop) is None:
            return replace(found, scores=self.comparison.under(found.slimmed.edited.trial()))
        with found.slimmed.edited.trial():
            scores, budget = self.comparison.against(self.model.module, limit)
        return replace(found, scores=scores, budget=budget)

    def _repaired(self, cut: Cut, latency: Latency, is_quick: bool, job: Job[SlimSpec] | None = None) -> Found:
        """Without a job of its own it is one trial of several, and saves no blocks to resume from."""
        job = job or replace(self.job, destination=None, dry_run=False)
        context = hurried(self.context) if self.context and is_quick else self.context
        found = self._scored(Found(slimmed(job, self.model, self.graph, cut, context), latency=latency))
        done = found.slimmed.calibration
        error = None if done is None or done.output_error is None else round(100 * done.output_error, 4)
        score = next(iter(found.scores.values())) if isinstance(found.scores, Mapping) else None
        self.tried.append(Tried(cut.allocation, latency, score if self.comparison else error))
        return found

    def _finished(self, cuts: TimedCuts, found: Found) -> Found:
        assert found.latency is not None
        allocation = found.slimmed.cut.allocation
        is_predicted = self.job.dry_run and self.context is not None
        own = [own for own in self.tried if own.allocation is allocation and not is_predicted]
        chosen = own[-1] if own else Tried(allocation._replace(), found.latency, None)
        dense = self.comparison.before if self.comparison else {OUTPUT_ERROR: 0.0} if self.context else {}
        return replace(found, frontier=frontier(cuts, self.tried, chosen, dense))

    def _rehearsed(self, cuts: TimedCuts, cut: Cut, latency: Latency) -> Found:
        return self._finished(
            cuts, Found(slimmed(self.job, self.model, self.graph, cut, self.context), latency=latency)
        )

    def _to_speed(self, cuts: TimedCuts, speedup: float) -> Found:
        cut, latency = _fast_enough(cuts, speedup)
        if self.job.dry_run and self.context:
            self._repaired(cut, latency, is_quick=True)
            return self._rehearsed(cuts, cut, latency)
        return self._finished(cuts, self._repaired(cut, latency, False, self.job))

    def _to_drop(self, cuts: TimedCuts) -> Found:
        def share_at(rung: int) -> float:
            return max(float(cuts.floor ** (rung / _RUNGS)), cuts.floor)

        def error_at(rung: int) -> float:
            return predicted_error(cuts, cuts.allocation_at(share_at(rung)))

        def attempt(rung: int, is_quick: bool) -> tuple[Budget, Found]:
            cut = cuts.cut_at(share_at(rung))
            found = self._repaired(cut, cuts.time(cut, is_goal=False), is_quick)
            assert found.budget is not None
            return found.budget, found

        first = bisect_left(range(_RUNGS), _FIRST_ERROR * error_at(_RUNGS), key=error_at)
        is_rehearsal = self.job.dry_run and self.context is not None
        plan = plan_for(self.context.effort.passes if self.context else None, self.job.dry_run)
        found, trials = climb(error_at, _RUNGS, max(first, 1), attempt, plan)
        if found is None or not found.slimmed.cut:
            raise InputError(_out_of_reach(trials, self.tried, self.context is not None))
        if is_rehearsal and found.latency:
            return self._rehearsed(cuts, found.slimmed.cut, found.latency)
        return self._finished(cuts, found)


def _fast_enough(cuts: TimedCuts, speedup: float) -> tuple[Cut, Latency]:
    """Allocate, measure, and correct by what the table missed. Of the cuts that are fast enough, the nearest wins."""
    wanted, most, timed = 1 / (speedup * _AIM), 1.0, list[tuple[Cut, Latency]]()

    def miss(latency: Latency) -> tuple[bool, float]:
        return (latency.speedup or 1) < speedup * (1 - _CLOSE), abs((latency.speedup or 1) * wanted - 1)

    for _ in range(3 * _TIMINGS):
        cut = cuts.cut_at(share := min(1 - (1 - wanted) / cuts.realised(wanted), most))
        # Widths move in steps, so the correction may lead to a cut that has been timed.
        earlier = next((own for known, own in timed if known.allocation[:2] == cut.allocation[:2]), None)
        if earlier is None:
            timed.append((cut, cuts.time(cut, is_goal=True)))
        elif miss(earlier)[0]:
            most = cuts.predicted(cut.allocation) - 1e-6
        cut, latency = min(timed, key=lambda own: miss(own[1]))
        is_slow, distance = miss(latency)
        is_spent = len(timed) >= _TIMINGS or (earlier is not None and not miss(earlier)[0])
        if distance <= _CLOSE or (share <= cuts.floor if is_slow else is_spent):
            break
    if is_slow:
        reasons = explanation(cuts.graph, cut.pinned, cut.kept_modules, "macs", "Lower the target")
        raise Unreachable(
            f"--speedup {speedup:g} cannot be reached: the fastest cut measures {latency.speedup:.2f} times as "
            f"fast, on {latency.runtime} at batch {latency.batch_size}.\n{reasons}"
        )
    return cut, latency


def _out_of_reach(trials: Sequence[Trial], tried: Sequence[Tried], is_calibrated: bool) -> str:
    pairs = [(trial, own) for trial, own in zip(trials, tried, strict=True) if not trial.passed]
    if not pairs:
        return "No cut makes this model any faster. Try a larger batch in --input-shape, or `export --int8`."
    trial, own = min(pairs, key=lambda pair: pair[0].budget.bound)
    remedy = "give --val more samples" if trial.budget.allowance > trial.budget.drop else "use `finetune`"
    return (
        f"No cut keeps to --max-drop {trial.budget.limit:g}. The nearest measures {own.latency.speedup:.2f} times as "
        f"fast, with {trial.budget}. Raise --max-drop to {trial.budget.bound:.2g} or more, or "
        f"{remedy if is_calibrated else 'add --calibration'}."
    )
