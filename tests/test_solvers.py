"""Calibration's algorithms on problems small enough to solve by brute force."""

from itertools import combinations, product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from prunecli.calibrate.forward.activations import Activations, joined, sampled_rows
from prunecli.calibrate.forward.events import Use
from prunecli.calibrate.layerwise.admm import admm, ridge, shifted_inverses
from prunecli.calibrate.layerwise.hessian import Hessian, measure_inputs
from prunecli.calibrate.layerwise.obs import reader_of, removal_costs
from prunecli.calibrate.layerwise.projections import projection
from prunecli.pattern import NM


def use(x, columns=None):
    return Use("weight", 0.0, torch.empty(1, columns or x.shape[-1]), None, x, None, False)


def problem(seed, columns=8, outputs=16):
    """Correlated inputs with an error in them, and the objective that `hessian.py` states, in float64."""
    torch.manual_seed(seed)
    x = torch.rand(600, columns).sub(0.5) @ (torch.eye(columns) + 0.5 * torch.randn(columns, columns))
    dense_x, weights = x + 0.2 * x.roll(1, 1), torch.randn(1, outputs, columns)
    moments, _ = measure_inputs(
        [Activations(use(x), use(dense_x), None)], [], weights, None, False, 8, torch.float32, 0
    )
    hessian = Hessian(moments, torch.float32)
    # Damping as further rows of the regression, which ask for the dense weights.
    damping = hessian.damping[0].sqrt().diag()
    inputs = torch.cat([x / len(x) ** 0.5, damping]).double()
    targets = torch.cat([dense_x / len(x) ** 0.5, damping]).double() @ weights[0].double().T
    return hessian, weights, moments.cross_term(weights, torch.float32)[0], inputs, targets


def residuals(inputs, targets, columns):
    own = inputs[:, list(columns)]
    return (own @ torch.linalg.lstsq(own, targets).solution - targets).square().sum(0)


@given(st.integers(0, 1000))
def test_ridge_is_least_squares(seed):
    hessian, weights, cross, inputs, targets = problem(seed)
    expected = torch.linalg.lstsq(inputs, targets).solution.T.float()
    torch.testing.assert_close(ridge(hessian, weights, cross)[0], expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_admm_comes_close_to_the_best_of_all_masks(seed):
    hessian, weights, cross, inputs, targets = problem(seed)
    project = projection(NM(2, 4), "reconstruction", weights, weights)
    fitted = admm(hessian, shifted_inverses(hessian), weights, cross, project, 18)[0].double()
    assert ((fitted != 0).view(-1, 4).sum(1) == 2).all()
    masks = [(*a, *b) for a, b in product(combinations(range(4), 2), combinations(range(4, 8), 2))]
    errors = torch.stack([residuals(inputs, targets, mask) for mask in masks])

    def under_masks_of(rows):
        return torch.stack([errors[masks.index(tuple(row.nonzero()[:, 0].tolist())), i] for i, row in enumerate(rows)])

    reached = (inputs @ fitted.T - targets).square().sum(0)
    torch.testing.assert_close(reached, under_masks_of(fitted), atol=1e-6, rtol=1e-3)  # exact under its own mask
    best, by_magnitude = errors.amin(0).sum(), under_masks_of(project(weights.abs())[0]).sum()
    assert reached.sum() - best < 0.5 * (by_magnitude - best)


@given(st.integers(0, 1000), st.sampled_from([1, 2]))
def test_channels_go_in_the_order_that_refitting_each_time_gives(seed, columns_each):
    torch.manual_seed(seed)
    size = 6 * columns_each
    layers = [
        (torch.randn(50, size).double() @ torch.randn(size, size).double(), torch.randn(3, size).double()) for _ in "ab"
    ]
    layers = [(torch.cat([x, torch.eye(size)]), weights) for x, weights in layers]

    def error(channels):
        columns = [channel * columns_each + tap for channel in channels for tap in range(columns_each)]
        return sum(
            float(residuals(x, x @ w.T, columns).sum() if columns else (x @ w.T).square().sum()) for x, w in layers
        )

    alive, order, costs = set(range(6)), [], []
    while alive:
        order.append(min(alive, key=lambda channel: error(sorted(alive - {channel}))))
        costs.append(error(sorted(alive - {order[-1]})) - error(sorted(alive)))
        alive.remove(order[-1])
    readers = [reader_of((x.T @ x).inverse()[None], weights[None], torch.arange(size)) for x, weights in layers]
    scores = removal_costs(readers, 6, torch.zeros(6).double())
    assert scores.argsort().tolist() == order and scores[order] == pytest.approx(sorted(costs), rel=1e-5)


@given(st.integers(20, 400), st.booleans())
def test_sampled_rows_are_distinct_real_tokens_paired_with_their_dense_ones(limit, is_cut):
    # Each token says which it is, and its dense version differs by a known amount.
    numbers = 1000 + torch.arange(2 * 4 * 30.0).view(2, 4, 30, 1)
    real = torch.arange(30) < torch.tensor([30, 20, 10, 25])[:, None]
    kept = torch.tensor([0, 2]) if is_cut else None
    batches = [
        Activations(use(own.expand(-1, -1, 2 if is_cut else 3)), use(own * torch.tensor([1.5, 2, 3])), real)
        for own in numbers
    ]
    rows = joined(list(sampled_rows(batches, limit, kept, torch.float32, 0)))
    taken = rows.pruned[0, :, 0]
    assert len(set(taken.tolist())) == len(taken) and set(taken.tolist()) <= set(numbers[:, real].flatten().tolist())
    assert len(taken) == pytest.approx(min(limit, 2 * int(real.sum())), abs=2)
    assert (taken < 1120).sum() == len(taken) / 2  # from both batches alike
    torch.testing.assert_close(rows.input_error[0], taken[:, None] * torch.tensor([0.5, 2 if is_cut else 1, 2]))
