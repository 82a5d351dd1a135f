import copy
import json
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from oracles import Net, assert_pruned, command, n_of_m, randomised, same, save
from safetensors.torch import load_file, save_file
from torch import nn

import prunecli
from prunecli.usercode import load_code

NETS = """
import os, time, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

def plain():
    blocks = [nn.Sequential(nn.Linear(a, b), nn.ReLU()) for a, b in ((16, 32), (32, 16))]
    return nn.Sequential(*blocks, nn.Linear(16, 3))

def normed():
    return nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 3))

def oversized():
    return nn.Sequential(nn.Linear(16, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 3))

class Noisy(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.1 * torch.randn(16), y

def dataset():
    x = torch.randn(256, 16)
    return Noisy(x, x[:, :3].argmax(1))

def loader():
    return DataLoader(dataset(), 32, shuffle=True)

calls = 0
def loss(model, batch):
    global calls
    calls += model.training
    if calls == int(os.environ.get("STOP_AT", -1)):
        open("stopped", "w").close()
        time.sleep(60)
    return nn.functional.cross_entropy(model(batch[0]), batch[1])
"""
PLAIN, NORMED = ("--model", "tiny.py:plain"), ("--model", "tiny.py:normed")
DATA = ("--train", "train.npz")


@pytest.fixture(autouse=True)
def data(own_folder):
    Path("tiny.py").write_text(NETS)
    x = torch.randn(256, 16)
    np.savez("train.npz", x=x.double().numpy(), y=x[:, :3].argmax(1).numpy())
    return x, x[:, :3].argmax(1)


def network(name):
    model = randomised(load_code(f"tiny.py:{name}")())
    save(model.state_dict())
    return model


def spec(**settings):
    Path("prunecli.yaml").write_text(json.dumps({"finetune": settings}))


def assert_close(first, second, tolerance=1e-5):
    torch.testing.assert_close(dict(first), dict(second), atol=tolerance, rtol=0)


def test_one_step_is_plain_sgd_with_the_penalty_added_once(cli, data):
    model = nn.Sequential(nn.BatchNorm1d(16), nn.Linear(16, 3))
    model[0].weight.data.normal_()
    expected = copy.deepcopy(model)
    F.cross_entropy(expected(data[0]), data[1]).backward()
    expected[0].weight.grad += 0.3 * expected[0].weight.sign()
    torch.optim.SGD(expected.parameters(), 0.1).step()
    spec(momentum=0, weight_decay=0, schedule="constant", label_smoothing=0)
    prunecli.finetune(model, train="train.npz", steps=1, lr=0.1, batch_size=256, bn_l1=0.3)
    assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("accumulate", [1, 4])
def test_the_penalty_pulls_the_same_under_loss_scaling_and_accumulation(precision, accumulate):
    model = load_code("tiny.py:normed")()
    spec(optimizer="sgd", momentum=0, schedule="constant", precision=precision)
    options = {"steps": 3, "lr": 0.1, "batch_size": 16, "grad_accum": accumulate, "bn_l1": 0.5}
    prunecli.finetune(model, train="train.npz", loss=lambda model, batch: 0 * model(batch[0]).sum(), **options)
    torch.testing.assert_close(model[1].weight, torch.full((32,), 0.85))


def test_bn_penalty_in_the_users_loop():
    model = randomised(nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm2d(3), nn.BatchNorm3d(4), nn.SyncBatchNorm(5)))
    model[1].weight.data *= -1
    prunecli.bn_penalty(model.append(nn.BatchNorm1d(2, affine=False)), 1e-4).backward()
    assert all(torch.allclose(norm.weight.grad, 1e-4 * norm.weight.sign()) for norm in model[:4])
    with pytest.raises(prunecli.InputError, match="no BatchNorm"):
        prunecli.bn_penalty(nn.Linear(2, 2), 1e-4)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_the_automatic_penalty_separates_the_scales(cli, optimizer):
    spec(optimizer=optimizer)
    flags = (
        "finetune",
        "--model",
        "tiny.py:oversized",
        *DATA,
        "--val",
        "train.npz",
        "--from-scratch",
        "--steps",
        400,
        "-b",
        64,
        "--force",
    )
    assert cli.json(*flags)["scales"]["free"] == 0
    report = cli.json(*flags, "--bn-l1", "auto")
    scales = torch.load("model.tuned.pt")["1.weight"].abs()
    assert report["scales"]["free"] == (scales < 0.01 * scales.max()).float().mean() > 0.1
    assert report["metrics"]["top1"] > 90 and sum(report["scales"]["counts"]) == 128


def test_the_automatic_penalty_never_wrecks_its_input(cli):
    """However small the loss's own scale is, and however large the steps."""
    common = ("--model", "tiny.py:oversized", *DATA, "-b", 64, "--force")
    cli.json("finetune", *common, "--from-scratch", "--steps", 100, "-o", "model.pt")
    spec(optimizer="adamw", clip=1e-4)
    report = cli.json("finetune", "model.pt", *common, "--steps", 100, "--bn-l1", "auto")
    assert report["metrics"]["top1"] > 0.95 * report["metrics_before"]["top1"] > 80
    wild = ("--steps", 2, "--lr", 10, "--bn-l1", "auto", "-o", "wild.pt")
    cli.fails("finetune", "model.pt", *common, *wild, saying="nothing was written", code=3)
    assert not Path("wild.pt").exists()


def test_the_penalty_is_guarded_with_a_loader_and_a_loss_of_ones_own():
    def loss(model, batch):
        return nn.functional.mse_loss(model(batch[0]), batch[1])

    model, x = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Linear(16, 1)).eval(), torch.randn(64, 4)
    loader = torch.utils.data.DataLoader(list(zip(x, model(x).detach(), strict=True)), 16)
    with pytest.raises(prunecli.PruneError, match="nothing was written"):
        prunecli.finetune(model, train=loader, loss=loss, steps=2, lr=1, bn_l1="auto")


def test_accumulation_equals_a_larger_batch(cli):
    network("plain")
    cli.json("finetune", "model.pt", *PLAIN, *DATA, "--steps", 9, "-b", 48, "-o", "a.pt")
    cli.json("finetune", "model.pt", *PLAIN, *DATA, "--steps", 9, "-b", 16, "--grad-accum", 3, "-o", "b.pt")
    assert_close(torch.load("a.pt"), torch.load("b.pt"))


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "sgd", "weight_decay": 0.1, "grad_accum": 2},
        {"optimizer": "adamw", "precision": "bfloat16"},
        {"optimizer": "adam", "precision": "float16"},
        {"optimizer": "torch.optim:RMSprop"},
    ],
    ids=str,
)
@pytest.mark.parametrize("has_manifest", [True, False])
def test_pruned_weights_stay_zero(cli, settings, has_manifest):
    network("plain")
    cli.json("sparsify", "model.pt")
    sparse = torch.load("model.sparse.pt")
    if not has_manifest:
        save(sparse, "model.sparse.pt")
    spec(**settings)
    assert cli.json("finetune", "model.sparse.pt", *PLAIN, *DATA, "--epochs", 2)["training"]["masked_tensors"] == 2
    for name, tuned in torch.load("model.sparse.tuned.pt").items():
        assert torch.equal(tuned == 0, sparse[name] == 0) and not same(tuned, sparse[name])


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.Adafactor, torch.optim.LBFGS])
def test_keep_sparse_in_the_users_loop(optimizer):
    model = Net()
    model.stem.weight.data[0, 0, 0, 0] = 0  # a stray zero in a dense layer
    nn.init.zeros_(model.out.weight)
    optimizer = optimizer(model.parameters())

    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(torch.randn(4, 3, 8, 8)), torch.arange(4))
        loss.backward()
        return loss

    prunecli.sparsify(model)
    zeros = model.fc.weight == 0
    hold = prunecli.keep_sparse(model, optimizer)
    for _ in range(3):
        closure()
        optimizer.step(closure)
    assert torch.equal(model.fc.weight == 0, zeros) and model.stem.weight.all() and model.out.weight.any()
    hold.close()
    closure()
    torch.optim.SGD(model.parameters(), 1).step()
    assert not torch.equal(model.fc.weight == 0, zeros)


def test_the_best_epoch_is_kept_and_logged(cli):
    network("plain")
    Path("scores.py").write_text(
        "import torch\nscores = [0, 1, 3, 2]\n"
        "def score(model, batches):\n"
        "    if scores[0] == 3:\n        torch.save(model.state_dict(), 'best.pt')\n"
        "    return scores.pop(0)\n"
    )
    report = cli.json(
        "finetune", "model.pt", *PLAIN, *DATA, "--val", "train.npz", "--metric", "scores.py:score", "--epochs", 3
    )
    assert (report["metrics_before"], report["metrics"]) == ({"score": 0}, {"score": 3})
    assert_pruned(torch.load("best.pt"), torch.load("model.tuned.pt"), {})
    log = [json.loads(line) for line in Path(report["training"]["log"]).read_text().splitlines()]
    assert [line["val"]["score"] for line in log if "val" in line] == [1, 3, 2]
    assert not list(Path().glob("*.resume"))


def test_regression_and_binary_labels(data):
    x, _ = data
    np.savez("values.npz", x=x.numpy(), y=x[:, 0].numpy() * 2)
    np.savez("binary.npz", x=x.numpy(), y=(x[:, 0] > 0).numpy())
    for name in ("values", "binary"):
        model = nn.Linear(16, 1)
        report = prunecli.finetune(model, train=f"{name}.npz", val=f"{name}.npz", epochs=15, lr=0.05)
        if name == "values":
            assert report.metrics["mse"] == pytest.approx(F.mse_loss(model(x)[:, 0], x[:, 0] * 2).item(), abs=1e-6)
            assert report.metrics["mse"] < 0.01
        else:
            assert report.metrics["top1"] == 100 * ((model(x)[:, 0] > 0) == (x[:, 0] > 0)).sum().item() / 256 > 95


def test_a_slimmed_model_learns_from_its_teacher_and_keeps_its_form(cli, data):
    teacher = network("normed")
    teacher[4].weight.data *= 10
    optimizer = torch.optim.SGD(teacher.parameters(), 0, 0.9)
    save({"cfg": [32], "state_dict": teacher.half().state_dict(), "epoch": 7, "optimizer": optimizer.state_dict()})
    cli.json("slim", "model.pt", *NORMED, "--input-shape", "1,16", "--keep", 0.5)
    spec(teacher_weight=1)
    agreement = []
    for flags in ((), ("--teacher", "model.pt")):
        cli.json("finetune", "model.slim.pt", *NORMED, *DATA, "--epochs", 15, "--force", *flags)
        student = prunecli.load("model.slim.tuned.pt", model="tiny.py:normed")
        agreement.append((student(data[0]).argmax(1) == teacher.float()(data[0]).argmax(1)).float().mean())
    assert agreement[1] > 0.85 > agreement[0]
    result = torch.load("model.slim.tuned.pt")
    assert (result["cfg"], result["epoch"], result["state_dict"]["0.weight"].dtype) == ([16], 7, torch.float16)


def test_from_scratch_with_a_checkpoint_keeps_only_its_shapes(cli):
    network("normed")
    cli.json("slim", "model.pt", *NORMED, "--input-shape", "1,16", "--keep", 0.5)
    cli.json("finetune", "model.slim.pt", *NORMED, *DATA, "--from-scratch", "--steps", 1, "--lr", 0)
    assert same(torch.load("model.slim.tuned.pt")["1.weight"], torch.ones(16))


def test_a_spec_that_prunes_does_not_tune_the_dense_original(cli):
    network("plain")
    base = "checkpoint: model.pt\nmodel: {ref: 'tiny.py:plain'}\ndata: {train: train.npz}\n"
    Path("prunecli.yaml").write_text(base + "sparsify: {pattern: m4n2_1d}")
    cli.fails("finetune", saying="finetune.checkpoint")
    Path("prunecli.yaml").write_text(base)
    assert cli.json("finetune", "--dry-run")["training"]["steps"] and not list(Path().glob("*tuned*"))


def test_a_nan_stops_the_run_and_saves_the_last_good_weights(cli):
    before = network("plain").state_dict()
    spec(optimizer="sgd", schedule="constant")
    cli.fails("finetune", "model.pt", *PLAIN, *DATA, "--lr", 1e12, saying="model.tuned.last-good.pt", code=3)
    saved = torch.load("model.tuned.last-good.pt")
    assert saved.keys() == before.keys() and all(tensor.isfinite().all() for tensor in saved.values())
    assert not Path("model.tuned.pt").exists()


@pytest.mark.parametrize(("number", "source"), [(signal.SIGKILL, "dataset"), (signal.SIGINT, "loader")])
def test_resuming_gives_the_weights_of_an_unbroken_run(cli, monkeypatch, number, source):
    network("normed")
    flags = ("finetune", "model.pt", *NORMED, "--train", f"tiny.py:{source}", "--val", "train.npz", "--epochs", 3)
    flags += ("--loss", "tiny.py:loss", "-b", 32)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    cli.json(*flags, "-o", "unbroken.pt")
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", "15")
        process = subprocess.Popen(command(*flags), preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    while not Path("stopped").exists():
        assert process.poll() is None
        time.sleep(0.05)
    process.send_signal(number)
    process.wait()
    assert Path("model.tuned.pt.resume").exists() and not Path("model.tuned.pt").exists()
    cli.fails(*flags, saying="Add --resume")
    cli.fails(*flags, "--resume", "--lr", 0.5, saying="Cannot resume: lr was")
    assert "Epoch 1/3" not in cli(*flags, "--resume").err
    assert_pruned(torch.load("unbroken.pt"), torch.load("model.tuned.pt"), {})
    assert Path("model.tuned.pt.log.jsonl").read_text() == Path("unbroken.pt.log.jsonl").read_text()


@pytest.mark.parametrize("source", ["dataset", "loader"])
def test_batches_are_the_same_from_the_middle_of_an_epoch(source):
    from prunecli.config.schema import DataSpec, ModelSpec
    from prunecli.data.reference import open_data
    from prunecli.data.source import Order
    from prunecli.models.loader import fresh_model

    with ExitStack() as resources:
        model = fresh_model(ModelSpec("tiny.py:plain"))[1]
        data, order = open_data("train", model, DataSpec(train=f"tiny.py:{source}"), resources), Order(32, 2, seed=5)
    whole = [(torch.rand(3), step)[1] for step in order.steps(data, epoch=1, first=0)]
    torch.testing.assert_close(list(order.steps(data, epoch=1, first=2)), whole[2:], rtol=0, atol=0)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_processes_match_one(cli, monkeypatch, parallel):
    network("plain")
    cli.json("sparsify", "model.pt")
    spec(parallel=parallel, grad_accum=2)
    flags = ("finetune", "model.sparse.pt", *PLAIN, *DATA, "--val", "train.npz", "--epochs", 2, "-b", 15)
    alone = cli.json(*flags, "-o", "alone.pt")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    result = subprocess.run([*torchrun, *command(*flags, "--json")[1:]], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr[-3000:]
    report = json.loads(result.stdout)
    assert report["training"]["processes"] == 2 and report["metrics"] == pytest.approx(alone["metrics"], abs=1e-4)
    assert_close(torch.load("alone.pt"), torch.load("model.sparse.tuned.pt"))
    cli.json("report", "model.sparse.tuned.pt", "--check", "2:4")


def test_experts_are_written_back_as_they_were_stored(cli):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.MixtralConfig(**sizes, vocab_size=16, num_key_value_heads=2, num_local_experts=2)
    transformers.MixtralForCausalLM(config).bfloat16().save_pretrained("model")
    save_file({"x": torch.arange(16).repeat(32, 1)}, "tokens.safetensors")
    cli.json("sparsify", "model")
    data = ("--train", "tokens.safetensors", "--val", "tokens.safetensors")
    report = cli.json("finetune", "model.sparse", *data, "--steps", 20, "--lr", 0.01)
    assert report["metrics"]["perplexity"] < 0.5 * report["metrics_before"]["perplexity"]
    sparse = load_file("model.sparse/model.safetensors")
    for name, tuned in load_file("model.sparse.tuned/model.safetensors").items():
        assert tuned.dtype == torch.bfloat16 and torch.equal(tuned == 0, sparse[name] == 0)
        assert "norm" in name or not same(tuned, sparse[name]), name


def test_a_live_module_comes_back_in_its_own_mode_and_layout():
    model = Net().eval()
    np.savez("images.npz", x=np.random.rand(16, 3, 8, 8), y=np.arange(16) % 10)
    prunecli.sparsify(model)
    before, state = model.conv.weight.clone(), torch.get_rng_state()
    prunecli.finetune(model, train="images.npz", steps=2)
    assert not model.training and model.conv.weight.is_contiguous() and torch.equal(state, torch.get_rng_state())
    assert torch.equal(model.conv.weight, n_of_m(model.conv.weight)) and not same(model.conv.weight, before)


def test_under_the_penalty_the_last_epoch_is_kept(cli):
    network("normed")
    report = cli.json("finetune", "model.pt", *NORMED, *DATA, "--epochs", 3, "--bn-l1", 5, "--val", "train.npz")
    assert report["training"]["kept_step"] == report["training"]["steps"]


def test_key_reaches_the_baseline_and_only_an_ema_is_overwritten(cli):
    trained, other = load_code("tiny.py:plain")(), network("plain").state_dict()
    prunecli.finetune(trained, train="train.npz", epochs=20, lr=0.01)
    save({"model": other, "teacher": copy.deepcopy(other), "ema": trained.state_dict()})
    scored = cli.json("report", "model.pt", *PLAIN, "--key", "ema", "--baseline", "model.pt", "--val", "train.npz")
    assert scored["metrics"] == scored["metrics_before"] and scored["metrics"]["top1"] > 90
    cli.json("finetune", "model.pt", *PLAIN, *DATA, "--key", "model", "--steps", 2)
    result = torch.load("model.tuned.pt")
    assert_pruned(other, result["teacher"], {})
    assert_pruned(result["model"], result["ema"], {})


def test_the_data_and_the_teacher_are_never_replaced(cli):
    network("plain")
    cli.json("export", "model.pt", "-o", "teacher.pt")
    for name, reason in (("teacher.pt", "which is an input"), ("train.npz", "will not be replaced")):
        flags = ("--teacher", "teacher.pt", "-o", name, "--force")
        cli.fails("finetune", "model.pt", *PLAIN, *DATA, *flags, saying=reason)


def test_a_live_module_keeps_even_a_layer_that_was_emptied():
    model = load_code("tiny.py:plain")()
    model[2].weight.data *= 1e-6
    prunecli.sparsify(model, pattern="unstructured", density=0.5, scope="global")
    prunecli.finetune(model, train="train.npz", steps=3)
    assert not model[2].weight.any()


def test_keep_sparse_masks_the_gradients_of_a_closure(data):
    model = nn.Linear(16, 8)
    prunecli.sparsify(model)
    optimizer, densities = torch.optim.LBFGS(model.parameters()), []

    def closure():
        densities.append(float((model.weight != 0).float().mean()))
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(data[0]), data[1])).backward()
        return loss

    prunecli.keep_sparse(model, optimizer)
    optimizer.step(closure)
    assert len(densities) > 2 and set(densities) == {0.5}


def test_a_loader_whose_last_batch_is_one_sample(data):
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*data), 51)
    assert prunecli.finetune(load_code("tiny.py:normed")(), train=loader, epochs=2).training.steps == 10
