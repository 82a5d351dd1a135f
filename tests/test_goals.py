"""`--speedup` and `--max-drop`. Time is that of a simulated machine, so no test depends on the real one's."""

import copy
import json
import shlex
from math import ceil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from oracles import holds, parameter_count, randomised, save
from test_calibration import Residual, samples
from texts import SIZES, save_tokenizer, sentences
from torch import nn
from torch.overrides import TorchFunctionMode

import prunecli
from prunecli.budget.allowance import Scored, budget_of, jackknife
from prunecli.budget.ladder import climb
from prunecli.deploy import timing
from prunecli.results import Budget


class Machine(TorchFunctionMode):
    """A layer takes as long for 9 outputs as for 16, and has a cost for being called."""

    milliseconds = 0.0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.__name__ in ("linear", "conv2d", "convolution"):
            weight = args[1]
            self.milliseconds += 1e-6 * (
                result.numel() / len(weight) * 16 * ceil(len(weight) / 16) * weight[0].numel() + 500
            )
        return result


def time_of(function):
    with torch.no_grad(), Machine() as machine:
        function()
    return machine.milliseconds


def speedup(model, dense, x):
    return time_of(lambda: dense(x)) / time_of(lambda: model(x))


@pytest.fixture(autouse=True)
def simulated(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name, value in {"_milliseconds": time_of, "_MOST_TURNS": 1, "_WARM_UP_S": 0, "_WARM_UP_RUNS": 0}.items():
        monkeypatch.setattr(timing, name, value)


def mlp():
    sizes = ((16, 256), (256, 128), (128, 256), (256, 6))
    layers = [nn.Linear(*own) for own in sizes]
    for layer in layers:
        nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(*(own for layer in layers for own in (layer, nn.ReLU())))[:-1].eval()


MLP = ("--model", f"{__file__}:mlp", "--input-shape", "4,16")


@pytest.fixture
def dense():
    save((model := mlp()).state_dict())
    for name, count, seed in (("x", 256, 0), ("val", 1500, 1)):
        np.savez(f"{name}.npz", x=samples(count, 16, seed=seed).numpy())
    return model


def disagreement(model, dense):
    x = samples(6000, 16, seed=2)
    return 100 * float((model(x).argmax(1) != dense(x).argmax(1)).float().mean())


def test_a_speedup_is_measured_and_its_table_is_cached(cli, dense):
    report = cli.json("slim", "model.pt", *MLP, "--speedup", 2, "--calibration", "x.npz", "--html", "page.html")
    slim = prunecli.load("model.slim.pt", model=mlp())
    assert 1.94 <= (measured := speedup(slim, dense, samples(4, 16))) <= 2.14
    assert report["latency"]["baseline_milliseconds"] / report["latency"]["milliseconds"] == pytest.approx(
        measured, 1e-2
    )
    (chosen,) = (point for point in report["frontier"] if point["chosen"])
    assert chosen["measured"] and chosen["parameters"] == parameter_count(slim) and chosen["metric"] == "output_error"
    scores = [point["score"] for point in report["frontier"]]
    assert scores == sorted(scores) and not all(point["measured"] for point in report["frontier"])
    assert Path("page.html").read_text().count("<circle") == len(scores)
    cli.json("report", "model.slim.pt", *MLP, "--baseline", "model.pt", "--min-speedup", 1.9, "--markdown", "page.md")
    assert "measured, chosen" in Path("page.md").read_text()
    cli.json("report", "model.slim.pt", *MLP, "--baseline", "model.pt", "--min-speedup", 2.2, code=1)

    (cache,) = Path("cache/prunecli").iterdir()
    written = cache.stat().st_mtime_ns
    out = cli("slim", "model.pt", *MLP, "--speedup", 3, "--dry-run").out
    assert cache.stat().st_mtime_ns == written and "times as fast" in out.splitlines()[2]
    cache.write_text("[damaged")
    cli.fails("slim", "model.pt", *MLP, "--speedup", 500, "--force", saying="the fastest cut measures")
    assert json.loads(cache.read_text())


def test_a_live_network_keeps_its_weights_until_the_end():
    model = randomised(Residual())
    dense, x = copy.deepcopy(model), samples(1, 3, 8, 8)
    prunecli.slim(model, speedup=1.3, input_shape=(1, 3, 8, 8), dry_run=True)
    assert torch.equal(model(x), dense(x))
    prunecli.slim(model, speedup=1.3, input_shape=(1, 3, 8, 8))
    assert speedup(model, dense, x) >= 1.26


def test_a_transformer_at_a_speedup_loads_in_its_library(cli):
    config = transformers.BertConfig(**SIZES | {"num_hidden_layers": 3, "intermediate_size": 256})
    (dense := transformers.BertForSequenceClassification(config).eval()).save_pretrained("model")
    save_tokenizer("model")
    Path("lines.txt").write_text("\n".join(sentences(60)))
    call = ("--speedup", 2, "--input-shape", "2,8", "--calibration", "lines.txt", "--effort", "fast")
    cli.json("slim", "model", *call, "-o", "out")
    slim = transformers.AutoModelForSequenceClassification.from_pretrained("out")
    assert 1.94 <= speedup(slim, dense, torch.ones(2, 8).long()) <= 2.2


@pytest.mark.parametrize("more", [("--calibration", "x.npz"), ()])
def test_a_budget_holds_on_data_that_the_search_never_saw(cli, dense, more):
    limit = 8 if more else 30
    report = cli.json("slim", "model.pt", *MLP, "--max-drop", limit, "--val", "val.npz", *more)
    slim, budget = prunecli.load("model.slim.pt", model=mlp()), report["budget"]
    assert limit / 3 < disagreement(slim, dense) <= limit and speedup(slim, dense, samples(4, 16)) > 1.03
    assert budget["drop"] == pytest.approx(100 - report["metrics"]["agreement"])
    assert budget["allowance"] > 0 and budget["drop"] + budget["allowance"] <= limit
    assert sum(point["measured"] for point in report["frontier"]) <= (5 if more else 8)


def test_a_dry_run_predicts_the_frontier(cli, dense):
    call = ("--max-drop", 8, "--val", "val.npz", "--calibration", "x.npz", "--dry-run")
    report = cli.json("slim", "model.pt", *MLP, *call)
    assert report["calibration"]["estimated_seconds"] and not Path("model.slim.pt").exists()
    assert all(0 <= point["score"] <= 100 for point in report["frontier"]) and len(report["frontier"]) > 4


def test_goals_that_cannot_be_met_or_told(cli, dense):
    slim = ("slim", "model.pt", *MLP)
    np.savez("few.npz", x=samples(100, 16).numpy())
    cli.fails(*slim, "--max-drop", 1, "--val", "few.npz", saying="too small")
    cli.fails(*slim, "--max-drop", 1, saying="Add --val")
    cli.fails(*slim, "--max-drop", 0, "--val", "val.npz", saying="some room")
    cli.fails(*slim, "--max-drop", 0.2, "--val", "val.npz", saying="Raise --max-drop to")
    cli.fails(*slim, "--max-drop", 1, "--val", "val.npz", "--macs", 0.2, saying="cannot both hold")
    cli.fails(*slim, "--speedup", 2, "--macs", 0.5, saying="both targets")
    cli.fails(*slim, "--speedup", 0.5, saying="1 or more")
    cli.fails(*slim, "--macs", 0.5, "--threads", 1, saying="--speedup")
    assert not Path("model.slim.pt").exists()
    assert cli.json(*slim, "--max-drop", 99, "--val", "val.npz", "--macs", 0.8)["budget"]["limit"] == 99


def test_sparsify_leaves_dense_what_the_budget_needs(cli, dense):
    call = ("sparsify", "model.pt", *MLP, "--val", "val.npz", "--calibration", "x.npz", "--effort", "fast", "--force")
    whole = cli.json(*call, "--max-drop", 50)
    assert not whole["budget"]["left_alone"]
    limit = whole["budget"]["drop"]
    report = cli.json(*call, "--max-drop", limit)
    sparse, spared = prunecli.load("model.sparse.pt", model=mlp()), report["budget"]["left_alone"]
    assert 0 < len(spared) < 3 and disagreement(sparse, dense) <= limit
    for name in ("0.weight", "2.weight", "4.weight"):
        weight = sparse.get_parameter(name)
        assert torch.equal(weight, dense.get_parameter(name)) if name in spared else holds(weight)
    (gate,) = (note for note in report["notes"] if note.startswith("prunecli report"))
    cli.json(*shlex.split(gate)[1:])
    cli.json("report", "model.sparse.pt", "--check", "2:4", code=1)


def test_a_metric_of_the_whole_set_has_an_allowance_too(dense):
    def closeness(model, batches):
        return 100 - float(torch.cat([(model(x) - original(x)).abs() for x, _ in batches]).mean())

    original = copy.deepcopy(dense)
    budget = prunecli.sparsify(dense, val="val.npz", metric=closeness, max_drop=50, input_shape=(1, 16)).budget
    assert 0 < budget.allowance < budget.drop / 5


def test_the_allowance_covers_a_fresh_set_nine_times_in_ten():
    generator, held = np.random.default_rng(0), []

    def changes():
        return generator.choice([-100, 0, 100], (32, 25), p=[0.03, 0.95, 0.02])

    def score(batches):
        return {"top1": float(np.mean(batches))}

    for _ in range(300):
        seen = list(changes())
        pruned = Scored(score(seen), jackknife(score, seen, 32), 800)
        budget = budget_of(Scored({"top1": 0}, [0] * 32, 800), pruned, 1)
        held.append(-changes().mean() <= budget.drop + budget.allowance)
    assert 0.88 < np.mean(held) < 0.97


@given(st.floats(0.4, 2), st.integers(2, 70), st.integers(1, 64))
def test_the_ladder_ends_near_the_highest_rung_that_passes(power, highest, first):
    def attempt(rung, is_quick):
        return Budget(1, (rung / (highest + 0.5)) ** power, 0), rung

    best, trials = climb(float, 64, first, attempt, [False] * 4)
    assert best <= highest and len({trial.rung for trial in trials}) == len(trials) <= 7
    assert best == 64 or attempt(best + 1, False)[0].drop > 0.8
