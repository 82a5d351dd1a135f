"""Which tensors are pruned, and along which axis, when only the file can tell."""

from pathlib import Path

import pytest
import torch
from oracles import Net, assert_pruned, n_of_m, same, save
from torch import nn


def prune_state(cli, state, axes, *flags):
    save(state)
    report = cli.json("sparsify", "model.pt", "--force", *flags)
    assert_pruned(state, torch.load("model.sparse.pt"), axes)
    for name, row in report["by_name"].items():
        assert (row["axis"] == axes[name] and row["pattern"]) if name in axes else row["skipped"], name
    return report["by_name"]


def random_state(**shapes):
    return {name.replace("__", "."): torch.randn(shape) for name, shape in shapes.items()}


def test_every_kind_of_torch_layer(cli):
    layers = nn.ModuleDict(
        {
            "conv1": nn.Conv1d(16, 8, 3),
            "conv2": nn.Conv2d(16, 8, 3),
            "conv3": nn.Conv3d(16, 8, 3),
            "grouped": nn.Conv2d(64, 64, 3, groups=2),
            "depthwise": nn.Conv2d(16, 16, 3, groups=16),
            "grow": nn.ConvTranspose2d(32, 8, 2),
            "grow_grouped": nn.ConvTranspose1d(64, 16, 2, groups=2),
            "generator": nn.Sequential(nn.ConvTranspose2d(32, 16, 2, bias=False), nn.BatchNorm2d(16)),
            "deconv": nn.ConvTranspose2d(16, 16, 2),
            "attention": nn.MultiheadAttention(16, 2),
            "cross": nn.MultiheadAttention(16, 2, kdim=32, vdim=48),
            "scale": nn.LayerNorm((8, 16)),
            "lstm": nn.LSTM(16, 16),
            "time_embed": nn.Linear(16, 16),
        }
    )
    axes = {f"{name}.weight": 1 for name in ("conv1", "conv2", "conv3", "grouped", "time_embed")}
    axes |= {f"{name}.weight": 0 for name in ("grow", "grow_grouped", "generator.0", "deconv")}
    axes |= {f"attention.{name}weight": 1 for name in ("in_proj_", "out_proj.")}
    axes |= {f"cross.{name}weight": 1 for name in ("q_proj_", "k_proj_", "v_proj_", "out_proj.")}
    rows = prune_state(cli, layers.state_dict(), axes)
    assert rows["deconv.weight"]["axis_assumed"] and not rows["grow.weight"]["axis_assumed"]
    assert rows["depthwise.weight"]["skipped"] == "inputs (1) are not a multiple of 16"


@pytest.mark.parametrize(("attention", "axis"), [((16, 48), 0), ((48, 16), 1)], ids=["gpt2", "nanogpt"])
def test_gpt2_names(cli, attention, axis):
    state = random_state(
        wte__weight=(64, 16),
        wpe__weight=(32, 16),
        h__0__attn__bias=(1, 1, 16, 16),
        h__0__attn__c_attn__weight=attention,
        h__0__attn__c_proj__weight=(16, 16),
        lm_head__weight=(64, 16),
    )
    prune_state(cli, state, {"h.0.attn.c_attn.weight": axis, "h.0.attn.c_proj.weight": axis})


@pytest.mark.parametrize(
    ("gate_up", "down", "axis"), [((8, 64, 16), (8, 16, 32), 2), ((8, 16, 64), (8, 32, 16), 1)], ids=["qwen", "oss"]
)
def test_stacked_experts(cli, gate_up, down, axis):
    state = random_state(
        mlp__experts__gate_up_proj=gate_up,
        mlp__experts__gate_up_proj_bias=(8, 64),
        mlp__experts__down_proj=down,
        mlp__gate__weight=(8, 16),
        mlp__router__weight=(8, 16),
        other__gate__weight=(8, 16),
    )
    prune_state(cli, state, {"mlp.experts.gate_up_proj": axis, "mlp.experts.down_proj": axis, "other.gate.weight": 1})


def test_what_stays_dense_and_why(cli):
    state = random_state(
        fc__weight=(8, 16),
        tok_embeddings__weight=(64, 16),
        output__weight=(64, 16),
        pos_embed=(8, 16),
        attn_mask=(16, 16),
        fp8__weight_scale_inv=(1,),
        optimizer__exp_avg__fc__weight=(8, 16),
    )
    state["fp8.weight"] = torch.randn(8, 16).to(torch.float8_e4m3fn)
    state["fnuz.weight"] = torch.randn(8, 16).to(torch.float8_e4m3fnuz)
    state["int.weight"] = torch.ones(8, 16, dtype=torch.int8)
    rows = prune_state(cli, state, {"fc.weight": 1})
    reasons = {
        "tok_embeddings.weight": "embedding",
        "output.weight": "output head",
        "pos_embed": "position",
        "attn_mask": "buffer",
        "fp8.weight": "scale",
        "fnuz.weight": "unsupported",
        "int.weight": "integer",
    }
    assert all(word in rows[name]["skipped"] for name, word in reasons.items())


@pytest.mark.parametrize(
    ("flags", "pruned"),
    [
        (["--include", "fc"], "fc"),
        (["--include", "c*.weight"], "conv"),
        (["--exclude", "type:Linear"], "conv"),
        (["--include", "type:Conv*", "--include", "fc", "--exclude", "conv"], "fc"),
    ],
)
def test_globs(cli, flags, pruned):
    prune_state(cli, Net().state_dict(), {f"{pruned}.weight": 1}, *flags)


def test_nothing_to_do_is_an_error(cli):
    save(Net().state_dict())
    cli.fails("sparsify", "model.pt", "--exclude", "fc.wieght", saying="Did you mean 'fc.weight'")
    cli.fails("sparsify", "model.pt", "--include", "stem", saying="No tensor of model.pt qualifies")
    cli.fails("report", "model.pt", "--check", "2:4", "--include", "norm", saying="No tensor")
    cli.fails("report", "model.pt", "--max-density", "1", "--include", "norm", saying="No tensor")


def test_the_spec_sets_axes_parameters_and_multiples(cli):
    Path("prunecli.yaml").write_text(
        "sparsify:\n  axes: {'decoder.*': 0, mix: -1}\n  parameters: rnn.weight_*\n  output_multiple: 1\n"
    )
    state = random_state(
        decoder__up__weight=(16, 16, 2, 2),
        decoder__embedding__weight=(16, 16),
        mix=(3, 8, 16),
        rnn__weight_ih_l0=(8, 16),
        out__weight=(10, 16),
    )
    prune_state(cli, state, {"decoder.up.weight": 0, "mix": 2, "rnn.weight_ih_l0": 1, "out.weight": 1})
    cli.json("report", "model.sparse.pt", "--check", "2:4")
    without_spec = cli.json("report", "model.sparse.pt", "--check", "2:4", "--no-config")
    assert without_spec["by_name"]["decoder.up.weight"]["axis"] == 0


def test_a_pattern_for_each_layer(cli):
    Path("prunecli.yaml").write_text("sparsify:\n  patterns:\n    conv: 1:4\n    out: 0.25\n")
    state = save(Net().state_dict())
    cli.json("sparsify", "model.pt")
    result = torch.load("model.sparse.pt")
    assert same(result["conv.weight"], n_of_m(state["conv.weight"], 1, 4))
    assert same(result["fc.weight"], n_of_m(state["fc.weight"]))
    assert (result["out.weight"] != 0).sum() == 40
