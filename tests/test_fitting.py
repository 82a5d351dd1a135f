"""What calibration does beyond plain least squares, each on a model that needs it."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracles import randomised, save
from test_calibration import MODEL, Residual, both_ways, error, samples
from test_channels import Wired, unit
from torch import nn
from torchvision.models import VisionTransformer
from torchvision.ops import FrozenBatchNorm2d

import prunecli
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


@pytest.fixture(scope="module")
def trained():
    """A CNN large enough to be calibrated as real ones are, which tells gratings apart by their angle."""
    torch.manual_seed(0)
    labels, grid = torch.randint(8, (2600,)), torch.arange(16.0)
    angles = (labels * torch.pi / 8).view(-1, 1, 1, 1)
    x = (1.2 * (angles.cos() * grid + angles.sin() * grid[:, None]) + 7 * torch.rand(2600, 1, 1, 1)).sin()
    x = x + 3 * torch.randn(2600, 3, 16, 16)
    model = nn.Sequential(
        nn.Sequential(unit(3, 32, 3, padding=1), unit(32, 48, 3, padding=1)),
        nn.Sequential(unit(48, 48, 3, stride=2, padding=1), unit(48, 32, 3, padding=1)),
        nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 8)),
    )
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for batch in torch.arange(2048).split(32):
        optimizer.zero_grad()
        F.cross_entropy(model(x[batch]), labels[batch]).backward()
        optimizer.step()
    return model.eval(), x[:64], x[2048:], labels[2048:]


@pytest.mark.parametrize(
    ("job", "options"),
    [(prunecli.sparsify, {"pattern": "1:4"}), (prunecli.slim, {"macs": 0.4, "input_shape": (1, 3, 16, 16)})],
)
@torch.no_grad()
def test_a_trained_model_keeps_its_accuracy_in_bfloat16_and_channels_last(trained, monkeypatch, job, options):
    dense, x, unseen, labels = trained
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)  # any processor can emulate it
    layouts = set()
    with dense[1][1].register_forward_pre_hook(lambda layer, args: layouts.add((args[0].dtype, args[0].stride(1)))):
        plain, repaired, report = both_ways(dense, x, job, **options)
    assert report.calibration.precision == "bfloat16" and (torch.bfloat16, 1) in layouts
    before, without, after = ((model(unseen).argmax(1) == labels).float().mean() for model in (dense, plain, repaired))
    assert before > 0.8 and without < before - 0.25 and after > before - 0.07


def test_a_frozen_batchnorm_is_corrected_like_any_other():
    dense = randomised(nn.Sequential(nn.Conv2d(16, 16, 1, bias=False), nn.BatchNorm2d(16)))
    frozen = nn.Sequential(dense[0], FrozenBatchNorm2d(16))
    frozen.load_state_dict(dense.state_dict())
    usual, handwritten = (both_ways(model, samples(64, 16, 4, 4) + 1)[1][1] for model in (dense, frozen))
    assert not torch.equal(handwritten.running_mean, frozen[1].running_mean)
    torch.testing.assert_close(handwritten.running_mean, usual.running_mean, atol=1e-4, rtol=1e-3)


def test_the_model_is_described_and_the_spec_can_name_its_blocks(cli):
    save(randomised(Residual()).state_dict())
    np.savez("x.npz", x=samples(48, 3, 8, 8).numpy())
    assert "blocks.0, blocks.1, blocks.2" in cli("report", "model.pt", *MODEL, "-v").out
    Path("prunecli.yaml").write_text("model: {blocks: [blocks]}")
    report = cli.json("sparsify", "model.pt", *MODEL, "--calibration", "x.npz")
    assert report["model"]["batch_norms"] == 7 and report["model"]["blocks"] == ["blocks"]
    assert [block["name"] for block in report["calibration"]["blocks"]] == ["blocks"]


@pytest.mark.parametrize("effort", ["fast", "best"])
def test_a_head_that_only_training_runs_is_folded_as_without_samples(effort):
    def wiring(m, x):
        return m.head(m.body(x)) + (m.aux(m.body(x)) if m.training else 0)

    body = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU())
    stack = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.Linear(32, width)) for width in (32, 4)))
    dense = randomised(Wired(wiring, body=body, head=stack, aux=nn.Linear(32, 4)))
    plain, repaired = copy.deepcopy(dense), copy.deepcopy(dense)
    prunecli.slim(plain, **(options := {"keep": 0.5, "importance": "bn", "input_shape": (1, 16)}))
    prunecli.slim(repaired, calibration=list(samples(64, 16)), effort=effort, **options)
    assert torch.equal(repaired.aux.bias, plain.aux.bias) and not torch.equal(plain.aux.bias, dense.aux.bias)
