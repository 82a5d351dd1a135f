"""`--permute`. The oracle: with the removed weights put back, the model computes what it did."""

import copy
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from oracles import holds, n_of_m, randomised, same, save
from test_calibration import MODEL, Residual, error
from test_channels import BLOCKS, INEXACT, SHAPE, TOPOLOGIES, Wired, head, unit, with_ends
from test_folders import MODELS
from torch import nn

import prunecli
from prunecli.permutation.search import quantised, search

ANY_SHAPE = "sparsify: {input_multiple: 1, output_multiple: 1}"


def kept(weight, n=2, m=4):
    return float(n_of_m(torch.as_tensor(weight), n, m).abs().sum())


def permuted(dense, shape=SHAPE, **options):
    """The report, once the sparse copy has been checked and made dense again."""
    Path("prunecli.yaml").write_text(ANY_SHAPE)
    save(randomised(dense).state_dict())
    report = prunecli.sparsify(
        "model.pt",
        model=dense,
        input_shape=shape,
        permute=True,
        effort="fast",
        keep_removed=True,
        force=True,
        **options,
    )
    assert prunecli.report(report.output, model=dense, check=options.get("pattern", "2:4")).passed
    restored = copy.deepcopy(dense)
    restored.load_state_dict(torch.load(prunecli.restore(report.output, force=True).output))
    assert error(restored, dense, torch.randn(3, *shape[1:])) < 1e-5
    assert report.coverage.retained >= report.permutation.retained_without
    return report


@pytest.mark.parametrize("name", [*TOPOLOGIES, *INEXACT])
def test_topology(name):
    report = permuted(with_ends((TOPOLOGIES | INEXACT)[name]()))
    assert not any("breaks" in (group.pinned or "") for group in report.groups)
    if name not in ("flatten", "pixel unshuffle", "pixel shuffle", "group norm", "transposed", "depthwise", "shuffle"):
        assert report.coverage.retained > report.permutation.retained_without


@given(st.lists(st.tuples(st.sampled_from(list(BLOCKS)), st.sampled_from([4, 8, 12, 20])), min_size=1, max_size=5))
def test_randomly_composed_networks(blocks):
    layers, width = [unit(3, 24), unit(24, 8)], 8
    for name, size in blocks:
        layer, width = BLOCKS[name](width, size)
        layers.append(layer)
    report = permuted(nn.Sequential(*layers, head(width)))
    assert report.groups[0].gain > 0 and all(len(set(group.kept)) == group.width for group in report.groups)


@pytest.mark.parametrize(("n", "m"), [(2, 4), (1, 4), (3, 4), (1, 2)])
def test_a_small_search_finds_the_best_of_all_orders(n, m):
    scores = np.random.default_rng(n * m).integers(256, size=(20, 8)).astype(np.float32)
    scores[0, 0] = 255
    every = np.sort(scores[:, list(permutations(range(8)))].reshape(20, -1, 8 // m, m))[..., m - n :].sum((0, 2, 3))
    assert kept(scores[:, search(quantised(scores.T), n, m, "default", 0)], n, m) == every.max()


def test_the_search_on_apexs_matrix_and_on_tiles():
    scores = np.random.RandomState(1).rand(128, 64).astype(np.float32)
    order = search(quantised(scores.T), 2, 4, "default", 0)
    assert (kept(scores[:, order]) - kept(scores)) / (kept(scores, 32, 64) - kept(scores)) >= 0.38
    wide = np.random.RandomState(1).rand(2048, 1024).astype(np.float32) * (np.arange(1024) < 512)
    first, second = (search(quantised(wide.T), 2, 4, "fast", 0) for _ in range(2))
    assert sorted(first) == list(range(1024)) and (first == second).all() and kept(wide[:, first]) > 0.97 * wide.sum()


def test_the_report_gives_the_order_and_the_gain(cli):
    dense = randomised(Residual())
    optimizer = torch.optim.Adam(dense.parameters())
    dense(torch.randn(2, 3, 8, 8)).sum().backward()
    optimizer.step()
    save({"model": dense.state_dict(), "ema": copy.deepcopy(dense).state_dict(), "optimizer": optimizer.state_dict()})
    report = cli.json("sparsify", "model.pt", *MODEL, "--permute", "--pattern", "4:8")
    stream, inner = report["groups"][:2]
    result = torch.load("model.sparse.pt")
    weight = dense.blocks[0].b[0].weight.detach()
    assert same(result["model"]["blocks.0.b.0.weight"], n_of_m(weight[stream["kept"]][:, inner["kept"]], 4, 8))
    assert inner["gain"] == pytest.approx(kept(weight[:, inner["kept"]], 4, 8) / kept(weight, 4, 8) - 1, rel=1e-3)
    assert report["groups"][-1]["pinned"] == "they are the model's output" and len(stream["consumers"]) == 4
    assert (
        all(same(result["ema"][key], value) for key, value in result["model"].items())
        and not result["optimizer"]["state"]
    )
    assert "Not permuted" in cli("sparsify", "model.pt", *MODEL, "--permute", "--pattern", "4:8", "-o", "again.pt").out
    assert Path("again.pt").read_bytes() == Path("model.sparse.pt").read_bytes()


def test_errors(cli):
    save(Residual().state_dict())
    cli.fails("sparsify", "model.pt", "--permute", saying="Add --model")
    cli.fails("sparsify", "model.pt", *MODEL, "--permute", "--pattern", "m4n2_2d_best", saying="1-D N:M")


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_a_language_models_stream_and_mlps(cli, family):
    dense = randomised(
        transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **MODELS[family]))
    )
    dense.save_pretrained("model", max_shard_size="20KB")
    report = cli.json("sparsify", "model", "--permute", "--keep-removed")
    cli.json("restore", "model.sparse", "-o", "back")
    assert error(type(dense).from_pretrained("back"), dense, torch.randint(64, (2, 9))) < 1e-5
    assert report["permutation"]["reordered"] == (0 if family == "mixtral" else 3)


@pytest.mark.parametrize(
    "build",
    [
        lambda: timm.create_model("test_vit", img_size=32),
        lambda: nn.Sequential(
            nn.Conv2d(3, 16, 8, 8),
            nn.Flatten(2),
            nn.Linear(16, 32),
            nn.TransformerEncoderLayer(32, 2, 48),
            nn.Linear(32, 8),
        ),
    ],
)
def test_a_vision_transformers_stream(build):
    report = permuted(build(), (1, 3, 32, 32))
    assert any(group.gain and len(group.consumers) > 2 for group in report.groups)


def test_what_the_trace_cannot_see_fails_the_proof_and_is_left_alone():
    def wiring(m, x):
        y = m.a(m.stem(x))
        return m.out(y + torch.from_numpy(np.sort(y.detach().numpy(), 1))[:, :1] + y.tolist()[0][0][0][0])

    report = permuted(with_ends(Wired(wiring, a=unit(16, 16))))
    assert report.groups[0].gain and report.groups[1].pinned and report.groups[1].kept == tuple(range(16))


def test_a_pattern_that_a_skipped_layer_holds_is_not_broken():
    model = nn.Sequential(
        nn.Linear(16, 32), Wired(lambda m, x: m.a(x) + m.b(x), a=nn.Linear(32, 16), b=nn.Linear(32, 16))
    )
    prunecli.sparsify(model, include="1.a")
    prunecli.sparsify(model, include="1.b", permute=True, input_shape=(1, 16))
    assert holds(model[1].a.weight) and holds(model[1].b.weight)


def test_with_samples_the_busy_inputs_are_spread():
    """By the weights alone, all hidden channels are alike."""
    dense = nn.Sequential(nn.Linear(16, 32, bias=False), nn.Linear(32, 64, bias=False))
    dense[0].weight.data[16:] *= 1e-3
    x = torch.randn(200, 16)
    report = prunecli.sparsify(copy.deepcopy(dense), permute=True, calibration=list(x), importance="wanda", include="1")
    assert all(sum(index < 16 for index in report.groups[0].kept[start : start + 4]) == 2 for start in range(0, 32, 4))
    assert report.calibration.output_error < 0.01
