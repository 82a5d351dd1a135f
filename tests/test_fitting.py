"""What calibration does beyond plain least squares, each on a model that needs it."""

import pytest
import torch
import torch.nn.functional as F
from test_calibration import both_ways, error, samples
from test_channels import Wired
from torch import nn
from torchvision.models import VisionTransformer

from prunecli.calibrate.gradient.losses import squared_error


@pytest.mark.parametrize("bias", [True, False])
@torch.no_grad()
def test_outputs_keep_their_spread(bias):
    """Independent inputs cannot stand in for each other, so least squares would leave 93% of it."""
    layer = nn.Linear(64, 32, bias=bias)
    plain, repaired, _ = both_ways(layer, torch.randn(96, 64, 64) + bias)
    x = torch.randn(20_000, 64) + bias
    assert (plain(x).std(0) / layer(x).std(0)).mean() < 0.95
    torch.testing.assert_close(repaired(x).std(0), layer(x).std(0), rtol=0.08, atol=0)
    torch.testing.assert_close(repaired(x).mean(0), layer(x).mean(0), rtol=0, atol=0.03)
    assert (repaired(x).std(0) / layer(x).std(0)).mean() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("axis", [1, 0])
@torch.no_grad()
def test_a_class_token_counts_for_more_than_another_token(axis):
    token, layer, errors = torch.randn(1, 1, 64), nn.Linear(64, 32, bias=False), []
    for place in (0, 99):

        def wiring(m, x, place=place):
            tokens = torch.cat([x[:, :place], token.expand(len(x), 1, -1), x[:, place:]], 1)
            return m.layer(tokens.movedim(1, axis)).select(axis, place)

        dense = Wired(wiring, layer=layer)
        _, repaired, _ = both_ways(dense, torch.randn(96, 199, 64))
        errors.append(error(repaired, dense, torch.randn(2, 199, 64)))
    assert errors[0] < errors[1] / 3


def test_a_token_that_only_the_pruned_model_enlarges_does_not_steer_the_steps():
    target = torch.randn(2, 100, 16)
    output = target + 0.1 * torch.randn_like(target)
    output[0, 7] *= 50
    (gradient,) = torch.autograd.grad(squared_error([output.requires_grad_()], [target], None), output)
    sizes = gradient.norm(dim=2)
    assert 0 < sizes[0, 7] < sizes.median()


@torch.no_grad()
def test_filters_that_the_samples_never_excite_still_answer_their_own_input():
    """The same weights in a Linear that reads signed inputs are not filters."""
    linear, convolution = nn.Linear(64, 32, bias=False), nn.Conv1d(64, 32, 1, bias=False)
    x = samples(200, 64) + 0.6 * torch.randn(200, 64)  # too noisy to be fitted exactly
    convolution.weight.copy_(linear.weight[..., None])
    faded, held = (
        F.linear(linear.weight, both_ways(layer, inputs)[1].weight.flatten(1)).trace() / linear.weight.square().sum()
        for layer, inputs in ((linear, x), (convolution, x[..., None]))
    )
    assert faded + 0.05 < held < 1


def test_a_vision_transformers_last_blocks_take_no_gradient_steps():
    dense = VisionTransformer(16, 4, 3, 2, 32, 64, num_classes=4).eval()
    nn.init.normal_(dense.heads.head.weight)
    plain, repaired, report = both_ways(dense, samples(96, 3, 16, 16), effort="default", permute=False)
    refined = [block.name[-1] for block in report.calibration.blocks if "encoder_layer" in block.name]
    assert refined == ["0", "1"]
    assert error(repaired, dense, x := samples(100, 3, 16, 16, seed=1)) < error(plain, dense, x) / 2


def test_the_best_effort_takes_more_samples_and_is_better():
    dense = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 16))
    x, unseen = samples(1500, 32), samples(1000, 32, seed=1)
    runs = [both_ways(dense, x, effort=effort)[1:] for effort in ("default", "best")]
    assert [report.calibration.samples for _, report in runs] == [256, 1024]
    usual, best = (error(model, dense, unseen) for model, _ in runs)
    assert best < 0.9 * usual
