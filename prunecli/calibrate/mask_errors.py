"""The error that masking one layer alone would leave in the model's output, once that layer is refitted.

Removing the weight w of input j costs w² / (H⁻¹)ⱼⱼ of its output's squared error (Optimal Brain Surgeon), and
`sensitivity.py` says how much that output matters. Weights that go together cost a little more, in every layer alike.
"""

from collections import defaultdict
from dataclasses import replace

import torch

from prunecli.calibrate.calibration import Context, computing
from prunecli.calibrate.forward.pair import make_pair
from prunecli.calibrate.layerwise.projections import projection
from prunecli.calibrate.plan import Plan
from prunecli.calibrate.ranking import dense_layers
from prunecli.calibrate.sensitivity import sensitivities
from prunecli.models.model import Model
from prunecli.pattern import NM, Unstructured
from prunecli.progress import progress
from prunecli.usercode import blame


def mask_errors(model: Model, plan: Plan, context: Context) -> dict[str, float]:
    """By weight. One that no sample reaches has none."""
    names, errors, samples = set(plan.goals), defaultdict[str, float](float), context.samples
    context = replace(context, samples=replace(samples, fit=samples.fit[: len(samples.fit) // 3 + 1]))
    with computing(model, samples.spill), progress("Ranking layers", len(names), context.quiet) as advance:
        pair = make_pair(model, context.profile.runner)
        pair.load(pair.dense_tensors.keys() - model.absent, {})
        with blame(f"Running the model on {samples.name}"):
            probed = sensitivities(pair, samples.held, names, {}, None, plan.seed)
        for use, weights, hessian, *_ in dense_layers(pair, context, names, set(), plan.seed):
            costs, pattern = (weights * hessian.scale).square(), plan.goals[use.name].pattern
            if hessian.moments.gram.ndim == 3:
                costs /= torch.cholesky_inverse(hessian.factor(0.0)).diagonal(dim1=1, dim2=2)[:, None]
            # Other patterns lose about what a free choice of as many would.
            if not isinstance(pattern, Unstructured | NM) or (isinstance(pattern, NM) and pattern.two_way):
                pattern = Unstructured(0.5)
            choose = projection(pattern, "reconstruction", weights, weights)
            lost = (costs * ~choose(costs.clone())).sum(2).flatten() if choose else torch.zeros(())
            matters = probed.layers.get((use.name, use.start))
            errors[use.name] += float(lost @ matters) if matters is not None and matters.shape == lost.shape else 0
            advance(use.start == 0)
        pair.release(pair.dense_tensors)
    return dict(errors)
