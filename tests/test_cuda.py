"""What only a GPU can show. Where there is one, the other files' calibration and training run on it too."""

import copy

import numpy as np
import pytest
import torch
from oracles import Net, assert_pruned, randomised, save
from test_calibration import MODEL, SHAPE, Residual, both_ways, error, samples
from torch import nn

import prunecli

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def test_a_live_module_stays_on_its_device():
    model = Net()
    before = copy.deepcopy(model.state_dict())
    prunecli.sparsify(model.cuda())
    assert model.fc.weight.is_cuda
    assert_pruned(before, model.cpu().state_dict(), Net.AXES)


@pytest.mark.parametrize(
    ("job", "options"), [(prunecli.slim, {"keep": 0.6}), (prunecli.sparsify, {"permute": True, "effort": "fast"})]
)
def test_a_live_module_is_rewritten_as_on_the_cpu(job, options):
    here = randomised(Residual())
    there = copy.deepcopy(here).cuda()
    for model in (here, there):
        job(model, input_shape=SHAPE, **options)
    assert all(tensor.is_cuda for tensor in there.state_dict().values())
    torch.testing.assert_close(there.cpu().state_dict(), here.state_dict(), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("job", "options"), [(prunecli.sparsify, {}), (prunecli.slim, {"keep": 0.6, "input_shape": SHAPE})]
)
def test_calibration_takes_the_gpu_and_leaves_its_random_numbers(job, options):
    dense, x = randomised(Residual()), samples(100, 3, 8, 8, seed=1)
    state = torch.cuda.get_rng_state()
    plain, repaired, report = both_ways(dense, samples(96, 3, 8, 8), job, effort="best", **options)
    assert report.calibration.device == "cuda" and torch.equal(torch.cuda.get_rng_state(), state)
    assert error(repaired, dense, x) < error(plain, dense, x) / 2


def test_training_takes_the_gpu_with_mixed_precision(cli):
    save(randomised(Residual()).state_dict())
    np.savez("train.npz", x=samples(96, 3, 8, 8).numpy(), y=np.arange(96) % 8)
    cli.json("sparsify", "model.pt")
    training = cli.json("finetune", "model.sparse.pt", *MODEL, "--train", "train.npz", "--val", "train.npz")["training"]
    assert training["device"] == "cuda" and training["precision"].endswith("16")
    cli.json("report", "model.sparse.tuned.pt", "--check", "2:4")


def test_latency_and_export_on_the_gpu(cli):
    model = randomised(Residual()).eval()
    save(model.state_dict())
    assert cli.json("report", "model.pt", *MODEL, "--latency", "--device", "cuda")["latency"]["device"] == "cuda"
    cli.json("export", "model.pt", *MODEL, "--device", "cuda", "-o", "model.pt2")
    x = samples(3, 3, 8, 8)
    torch.testing.assert_close(torch.export.load("model.pt2").module()(x.cuda()).cpu(), model(x), atol=1e-2, rtol=1e-2)


@pytest.mark.filterwarnings("ignore:No layer was accelerated")
def test_accelerated_layers_give_the_same_outputs():
    def wide():
        return nn.Sequential(nn.Linear(8192, 8192)).half()

    prunecli.sparsify(model := wide(), output="model.pt")
    fast = prunecli.load("model.pt", model=wide(), accelerate=True, input_shape=(4096, 8192))
    for shape in ((64, 8192), (3, 5, 8192)):
        x = torch.randn(shape).half().cuda()
        torch.testing.assert_close(fast(x), model.cuda()(x), atol=2e-2, rtol=2e-2)
