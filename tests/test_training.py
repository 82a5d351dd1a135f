"""Training and calibration where they once went wrong in silence, and the figures that they report."""

import re
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from oracles import Net, save
from test_calibration import both_ways, error, samples
from test_channels import Wired
from test_keeping import stepped
from test_loading import mlp
from torch import nn

import prunecli
from prunecli.errors import exit_code_of, message_of
from prunecli.pattern import Custom
from prunecli.training.evaluation import sample_count
from prunecli.usercode import load_code


@pytest.fixture
def data():
    x = samples(64, 16)
    np.savez("x.npz", x=x.numpy(), y=x[:, :8].argmax(1).numpy())
    return "x.npz"


def test_a_module_that_was_frozen_for_inference_trains(data):
    save(model := mlp().requires_grad_(False))

    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    prunecli.finetune("model.pt", trust_pickle=True, train=data, loss=loss, steps=2)
    assert not torch.equal(torch.load("model.tuned.pt", weights_only=False)[0].weight, model[0].weight)


@pytest.mark.parametrize("is_pruned", [False, True])
def test_only_pruned_weights_are_held(data, is_pruned):
    model = nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 32), nn.Linear(32, 8))
    nn.init.eye_(model[1].weight)
    save(model.state_dict())
    source = prunecli.sparsify("model.pt", include="0").output if is_pruned else "model.pt"
    report = prunecli.finetune(source, model=model, train=data, steps=2)
    assert torch.load(report.output)["1.weight"].all() and report.training.held == ("0.weight",) * is_pruned


def late_layer(m, x):
    m.calls += m.training
    return m.out(m.late(m.norm(x)) if m.calls > 6 else m.norm(x))


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_sgd_with_a_late_gradient_or_an_overflow_at_the_start(data, precision):
    model = Wired(late_layer, norm=nn.BatchNorm1d(16), late=nn.Linear(16, 16), out=nn.Linear(16, 8))
    model.calls, before = 0, model.late.weight.clone()
    model.out.weight.data *= 3000 if precision == "float16" else 1
    Path("prunecli.yaml").write_text(f"finetune: {{precision: {precision}}}")
    assert prunecli.finetune(model, train=data, steps=16).training.optimizer == "sgd"
    assert all(p.isfinite().all() for p in model.parameters()) and not torch.equal(before, model.late.weight)


@pytest.mark.parametrize("step", ["proof", "gradients", "autocast"])
def test_running_out_of_memory_is_never_worked_around(data, step):
    def forward(m, x):
        is_due = {
            "proof": m.body[0].out_features < 48,
            "gradients": torch.is_grad_enabled(),
            "autocast": torch.is_autocast_enabled("cpu"),
        }
        if is_due[step]:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return m.body(x)

    Path("prunecli.yaml").write_text("finetune: {precision: bfloat16}")
    job, options = {
        "proof": (prunecli.slim, {"keep": 0.5}),
        "gradients": (prunecli.sparsify, {"calibration": data}),
        "autocast": (prunecli.finetune, {"train": data}),
    }[step]
    with pytest.raises((prunecli.PruneError, torch.OutOfMemoryError)) as failure:
        job(Wired(forward, body=mlp()), input_shape=(1, 16), **options)
    assert exit_code_of(failure.value) == 3 and message_of(failure.value).startswith("Out of memory")


def test_a_result_that_cannot_be_scored_does_not_pass(data):
    def metric(model, batch):
        return 1 / bool(model[0].weight.all())

    report = prunecli.sparsify(mlp(), val=data, metric=metric)
    assert report.metrics is None and not report.passed


def test_wanda_has_a_threshold_for_each_row(data):
    layer = nn.Linear(16, 8)
    layer.weight.data *= torch.arange(1, 9)[:, None]
    prunecli.sparsify(layer, pattern="unstructured", density=0.25, importance="wanda", calibration=data)
    assert layer.weight.count_nonzero(1).tolist() == [4] * 8


def test_one_exact_zero_is_no_mask():
    dense = mlp()
    dense[2].weight.data[3, 1] = 0
    options = {"keep": 0.9, "importance": "l2", "input_shape": (1, 16)}
    _, repaired, report = both_ways(dense, samples(80, 16), prunecli.slim, **options)
    assert 1 in report.groups[0].kept and 3 in report.groups[1].kept and repaired[2].weight.all()


@pytest.mark.parametrize("seed", range(6))
def test_inputs_that_the_held_out_samples_leave_silent_get_bounded_steps(seed):
    torch.manual_seed(seed)
    dense = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 16))
    assert error(both_ways(dense, samples(5, 64), effort="default")[1], dense, samples(99, 64, seed=1)) < 1


def test_a_mask_function_is_known_again_in_another_process():
    for name, limit in (("a", 1), ("b", 1), ("c", 2)):
        Path(f"{name}.py").write_text(f"def mask(weight):\n    return weight > {limit}\n")
    first, same, edited = (repr(Custom(load_code(f"{name}.py:mask"))) for name in "abc")
    assert first == same != edited


def test_a_dry_runs_size_is_the_outputs():
    save({"model": (model := Net()).state_dict(), "optimizer": stepped(model)})
    options = {"model": Net, "input_shape": (1, 3, 8, 8), "keep": 0.8}
    estimate = prunecli.slim("model.pt", dry_run=True, **options).totals.bytes
    assert estimate == pytest.approx(Path(prunecli.slim("model.pt", **options).output).stat().st_size, rel=0.2)


def test_the_time_taken_includes_the_ranking(data):
    def slow(weight):
        time.sleep(0.2)
        return weight.norm(dim=1)

    report = prunecli.slim(mlp(), keep=0.5, importance=slow, calibration=data, effort="fast", input_shape=(1, 16))
    assert report.calibration.seconds > 0.4


def test_a_dict_batch_counts_its_samples():
    inputs = {"a": torch.ones(5, 2), "b": torch.ones(5)}
    assert sample_count(inputs) == sample_count((inputs, torch.ones(5))) == sample_count({"x": inputs}) == 5


def test_a_page_holds_no_absolute_path(cli, tmp_path):
    for name in ("my runs/a", "my runs/b"):
        Path(name).mkdir(parents=True)
        save(Net().state_dict(), f"{name}/model.pt")
    paths = [tmp_path / "my runs" / name for name in ("a/model.pt", "b/model.pt", "b/missing.pt")]
    assert cli("report", *paths, "--html", "x.html", "--markdown", "x.md").code == 2
    for text in (Path("x.html").read_text(), Path("x.md").read_text()):
        assert not re.search(f"{tmp_path.name}|runs", text) and "a/model.pt" in text


def test_a_forward_that_keeps_values_on_its_module_is_not_calibrated_wrongly(data):
    def forward(m, x):
        m.skipped = x[:, :8]
        return m.body(x) + m.skipped

    with pytest.raises(prunecli.InputError, match="local variables"):
        prunecli.sparsify(Wired(forward, body=mlp()), calibration=data)
    noisy = Wired(lambda m, x: m.body(x) + 0.01 * torch.randn(len(x), 8), body=mlp())
    first = prunecli.sparsify(noisy, calibration=data, effort="fast").calibration.layers[0]
    assert first.error < first.before


@pytest.mark.parametrize("wrap", [tuple, lambda pair: dict(zip(("features", "pred"), pair, strict=True))])
def test_the_output_that_fits_the_labels_is_scored(wrap):
    model = Wired(lambda m, x: wrap([m.a(x), m.b(m.a(x))]), a=nn.Linear(16, 32), b=nn.Linear(32, 4))
    x = torch.randn(200, 16)
    np.savez("x.npz", x=x.numpy(), y=(y := model.b(model.a(x)).argmax(1)).numpy())
    assert prunecli.report(model, val="x.npz").metrics["top1"] == 100
    np.savez("x.npz", x=x[y < 3].numpy(), y=y[y < 3].numpy())
    with pytest.raises(prunecli.InputError, match=r"data\.output"):
        prunecli.report(model, val="x.npz")
    Path("prunecli.yaml").write_text(f"data: {{output: {1 if wrap is tuple else 'pred'}}}")
    assert prunecli.report(model, val="x.npz").metrics["top1"] == 100


def test_calibration_reports_its_worst_output():
    dense, x = Wired(lambda m, x: (m.a(x), m.b(x)), a=nn.Linear(16, 8), b=nn.Linear(16, 8)), torch.randn(300, 16)
    _, pruned, report = both_ways(dense, x, pattern="1:8", include="b")
    assert report.calibration.agreement is None
    assert report.calibration.output_error == pytest.approx(error(pruned.b, dense.b, x), rel=0.2)


def test_an_encoder_is_no_language_model_and_its_mask_is_not_ignored():
    sizes = {"vocab_size": 8, "dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2}
    model, x = transformers.DistilBertForMaskedLM(transformers.DistilBertConfig(**sizes)), np.ones((4, 6), np.int64)
    np.savez("x.npz", x=x)
    with pytest.raises(prunecli.InputError, match="no labels"):
        prunecli.report(model, val="x.npz")
    x, mask = torch.randint(8, (4, 6)), torch.ones(4, 6, dtype=torch.long).tril(2)
    np.savez("x.npz", x=x, y=x, attention_mask=mask)
    wanted = model.eval()(x, mask, labels=x).loss.item()
    assert prunecli.report(model, val="x.npz").metrics["loss"] == pytest.approx(wanted, rel=1e-5)
