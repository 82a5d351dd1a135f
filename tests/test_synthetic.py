"""Calibration with no data, and with its activations on disk."""

import shlex
from pathlib import Path

import timm
import torch
from oracles import ROOT, SIGNAL_NET, holds, randomised, save
from texts import save_bert, save_llama
from torch import nn

import prunecli
from prunecli.calibrate.forward import spill

TUTORIAL = ("-c", f"{ROOT}/configs/tutorial.yaml")


def test_the_last_line_is_a_command_that_keeps_the_accuracy(cli):
    model = ("--model", SIGNAL_NET, "--input-shape", "1,1,60")
    cli.json("finetune", *TUTORIAL, "--from-scratch", "--steps", 80, "-o", "net.pt")
    command = cli("slim", "net.pt", *model, "--keep", 0.6, "-o", "small net.pt").out.splitlines()[-1]
    gate = ("report", "small net.pt", *model, "--val", f"{ROOT}/configs/signals.py:val_set", "--baseline", "net.pt")
    dense, ruined = map(cli.json(*gate).get, ("metrics_before", "metrics"))
    report = cli.json(*shlex.split(command)[1:], "--effort", "fast")
    assert report["calibration"]["synthetic"] and report["calibration"]["agreement"] is None
    repaired = cli.json(*gate)["metrics"]
    assert (
        dense["top1"] - repaired["top1"] < max(dense["top1"] - ruined["top1"], 4) / 2
        and repaired["loss"] < ruined["loss"]
    )


def test_the_scale_of_the_inputs_comes_from_the_first_batch_norm():
    model = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 32), nn.BatchNorm1d(32))
    x = 100 + 40 * torch.randn(512, 16)
    for _ in range(60):
        model(x)
    save(model.eval().state_dict())
    errors = []
    for options in ({}, {"calibration": "synthetic", "effort": "fast"}):
        prunecli.sparsify("model.pt", model=model, input_shape=(1, 16), force=True, **options)
        errors.append(torch.dist(torch.func.functional_call(model, torch.load("model.sparse.pt"), x), model(x)))
    assert errors[1] < errors[0] / 2


def test_a_language_model_writes_its_own_samples():
    dense, _ = save_llama()
    tokens = dense.generate(
        torch.full((16, 1), 3), do_sample=True, top_k=0, min_length=32, max_length=32, suppress_tokens=[0, 1, 2]
    )
    errors = []
    for options in ({}, {"calibration": "synthetic", "effort": "fast", "samples": 24}):
        prunecli.sparsify("model", force=True, **options)
        errors.append(torch.dist(type(dense).from_pretrained("model.sparse")(tokens).logits, dense(tokens).logits))
    assert errors[1] < 0.9 * errors[0]


def test_a_vision_transformer_gets_drawn_images_and_a_dry_run_an_estimate():
    save(timm.create_model("test_vit", depth=1).state_dict())
    options = {
        "model": "timm:test_vit",
        "model_arg": {"depth": 1},
        "calibration": "synthetic",
        "samples": 3,
        "effort": "fast",
    }
    assert prunecli.sparsify("model.pt", dry_run=True, **options).calibration.estimated_seconds > 0
    layers = prunecli.sparsify("model.pt", **options).calibration.layers
    assert holds(torch.load("model.sparse.pt")["blocks.0.mlp.fc1.weight"])
    assert sum(layer.error for layer in layers) < sum(layer.before for layer in layers)


def test_other_models_are_asked_for_samples_and_a_file_of_that_name_wins(cli):
    save_bert()
    assert cli("sparsify", "model").out.rstrip().endswith("--calibration SAMPLES")
    cli.fails("sparsify", "model", "--calibration", "synthetic", "--force", saying="real inputs")
    Path("synthetic").write_text("a b")
    cli.fails("sparsify", "model", "--calibration", "synthetic", "--force", saying="not a kind of data")


class InPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.norm, self.b, self.c = (
            nn.Conv2d(16, 32, 1),
            nn.BatchNorm2d(32),
            nn.Conv2d(16, 16, 3, padding=1),
            nn.Conv2d(32, 16, 1),
        )

    def forward(self, x):
        whole = self.norm(self.a(x.mul_(2)))
        first, second = whole[:, :16], whole[:, 16:].clone()
        first += self.b(second).relu_()  # changes `whole` through a view, after a pause
        return self.c(whole)


def test_activations_on_disk_give_the_same_file(monkeypatch):
    save(randomised(InPlace()).state_dict())
    options = {"model": InPlace, "calibration": [torch.randn(16, 8, 8) for _ in range(40)], "batch_size": 10}
    prunecli.sparsify("model.pt", output="memory.pt", **options)
    monkeypatch.setattr(spill, "BUDGET", 0)
    prunecli.sparsify("model.pt", output="disk.pt", **options)
    assert Path("memory.pt").read_bytes() == Path("disk.pt").read_bytes()
    assert sorted(path.name for path in Path().iterdir()) == ["disk.pt", "memory.pt", "model.pt"]
