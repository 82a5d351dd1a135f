"""The model that runs is the user's. The oracles are `load_state_dict` and `from_pretrained`."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
import transformers
from oracles import Net, holds, randomised, same, save
from safetensors.torch import save_file
from test_calibration import error, samples
from test_channels import Wired
from test_export import run_onnx
from test_keeping import Scaled, llama
from torch import nn
from torch.ao import quantization
from torch.nn.utils import prune

import prunecli


def mlp(kind=nn.Sequential):
    return kind(nn.Linear(16, 48), nn.ReLU(), nn.Linear(48, 32), nn.ReLU(), nn.Linear(32, 8))


class Counting(Scaled):
    def forward(self, x):
        self.gain *= 1.01 if self.training and torch.is_grad_enabled() else 1
        return super().forward(x)


def test_extra_state_is_loaded_trained_and_exported():
    model, x = mlp(Counting).eval(), samples(64, 16)
    model.gain = 7.0
    save(model.state_dict())
    np.savez("x.npz", x=x.numpy(), y=model(x).argmax(1).numpy())
    given = {"model": mlp(Counting), "input_shape": (1, 16)}
    assert prunecli.report("model.pt", val="x.npz", **given).metrics["top1"] == 100
    prunecli.export("model.pt", output="x.onnx", **given)
    torch.testing.assert_close(run_onnx("x.onnx", x)[0], model(x), atol=1e-4, rtol=1e-4)
    prunecli.finetune("model.pt", train="x.npz", steps=3, **given)
    assert torch.load("model.tuned.pt")["_extra_state"]["gain"] == pytest.approx(7 * 1.01**3)


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_extra_state_runs_no_code():
    save(mlp(Scaled).state_dict() | {"_extra_state": {"gain": Trap()}})
    with pytest.raises(prunecli.InputError, match="--trust-pickle"):
        prunecli.load("model.pt", model=mlp(Scaled))
    assert not Path("ran").exists()


def test_calibration_keeps_the_order_of_channels():
    model, x = mlp(), samples(200, 16)
    features = model[:3](x).detach()
    report = prunecli.sparsify(model, calibration=[(row, 0) for row in x], effort="default")
    assert report.permutation is None and "--permute" in " ".join(report.notes)
    assert torch.dist(model[:3](x), features) < 0.3 * features.norm()


def two_branches(m, x):
    return m.out(torch.cat([m.a(x).relu(), m.b(x).relu()], 1).matmul(m.mix.weight.T).relu())


def with_idle_parts():
    widths = {"a": (16, 32), "b": (16, 48), "mix": (80, 64), "out": (64, 8), "head": (80, 3)}
    layers = {name: nn.Linear(*sizes, bias=name != "mix") for name, sizes in widths.items()}
    return Wired(two_branches, **layers)


@pytest.mark.parametrize("job", [(prunecli.slim, {"keep": 0.6}), (prunecli.sparsify, {"permute": True})])
@pytest.mark.parametrize("reader", ["head", "prototypes", "probe"])
def test_what_may_read_inner_channels_pins_them(job, reader):
    model = with_idle_parts() if reader == "head" else mlp()
    if reader == "prototypes":
        model.register_buffer("prototypes", torch.randn(5, 48))
    save({"model": model.state_dict()} | ({"probe": nn.Linear(48, 5).state_dict()} if reader == "probe" else {}))
    report = job[0]("model.pt", output="out.pt", model=model, input_shape=(1, 16), **job[1])
    key = "a.bias" if reader == "head" else "0.bias"
    assert same(torch.load("out.pt")["model"][key], model.state_dict()[key])
    assert any(reader in (group.pinned or "") for group in report.groups)


class WithMethod(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = mlp(), nn.Linear(48, 5)

    def forward(self, x):
        return self.body(x)

    def tag(self, x):
        return self.head(self.body[:2](x))


def test_examples_can_run_other_methods_and_the_proof_says_what_it_covered():
    def examples():
        yield torch.randn(2, 16)
        yield "tag", torch.randn(2, 16)

    model, x = WithMethod(), samples(40, 16)
    report = prunecli.slim(model, keep=0.6, example_inputs=examples, val=[(row, 0) for row in x])
    assert model.head.in_features < 48 and model.tag(x).shape == (40, 5)
    assert (report.proof.examples, report.proof.samples, report.proof.never_ran) == (2, 2, ())


def masked_attention():
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    prune.random_unstructured(layer.self_attn.out_proj, "weight", 0.3)
    return layer


def observed():
    model = nn.Sequential(quantization.QuantStub(), *mlp()).train()
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("build", "shape"), [(masked_attention, (4, 6, 32)), (observed, (4, 16))])
def test_layers_that_derive_or_resize_their_own_tensors(build, shape):
    model, x = build(), torch.randn(shape)
    model(x)
    save(model.state_dict())
    torch.manual_seed(1)
    assert error(prunecli.load("model.pt", model=f"{__file__}:{build.__name__}"), model, x) < 1e-5
    if build is masked_attention:
        np.savez("x.npz", x=samples(48, 6, 32).numpy())
        given = {"model": build, "input_shape": shape, "calibration": "x.npz", "effort": "fast"}
        assert error(prunecli.load(prunecli.slim("model.pt", keep=0.8, **given).output, model=build), model, x) < 0.1


class Wide(nn.Module):
    def __init__(self, d=64):
        super().__init__()
        self.d, self.a, self.b = d, nn.Linear(8, d), nn.Linear(d, 4)

    def forward(self, x):
        return self.b(self.a(x).relu() / self.d**0.5)


def test_a_narrower_model_is_not_taken_for_a_slimmed_one():
    save(Wide(16).state_dict())
    with pytest.raises(prunecli.InputError, match="--slimmed"):
        prunecli.load("model.pt", model=Wide)
    save(Wide().state_dict(), "wide.pt")
    slimmed = prunecli.load(prunecli.slim("wide.pt", model=Wide, input_shape=(1, 8), keep=0.25).output, model=Wide)
    save(slimmed.state_dict(), "again.pt")
    assert error(prunecli.load("again.pt", model=Wide, slimmed=True), slimmed, torch.randn(4, 8)) == 0


def test_a_config_that_names_its_own_class(cli):
    llama(0).save_pretrained("model")
    config = json.loads(Path("model/config.json").read_text())
    Path("model/config.json").write_text(json.dumps(config | {"auto_map": {"AutoModelForCausalLM": "own.Doubling"}}))
    Path("model/own.py").write_text("import transformers\nclass Doubling(transformers.LlamaForCausalLM): pass\n")
    cli.fails("slim", "model", "--keep", 0.5, saying="--model FILE.py:CLASS")
    cli.json("slim", "model", "--keep", 0.5, "--model", "model/own.py:Doubling")
    assert type(prunecli.load("model.slim", model="model/own.py:Doubling")).__name__ == "Doubling"


def test_an_adapter_must_be_merged_first(cli):
    Path("adapter").mkdir()
    factors = {"fc.lora_A.weight": torch.randn(16, 32), "fc.lora_B.weight": torch.randn(16, 16)}
    save_file({f"base_model.model.{key}": value for key, value in factors.items()}, "adapter/adapter_model.safetensors")
    save(Net().state_dict() | factors)
    for source in ("adapter", "model.pt"):
        cli.fails("sparsify", source, saying="Merge it")
        cli.fails("report", source, "--check", "2:4", saying="Merge it")


class Positioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.body = torch.randn(9, 16).half(), mlp()

    def forward(self, x):
        return self.body(x + self.table[: x.shape[1]])


def test_a_plain_half_tensor_does_not_pin_and_an_unreachable_target_names_what_does():
    model = Positioned().half()
    with pytest.raises(prunecli.InputError, match=r"body.0.weight: excluded") as failure:
        prunecli.slim(model, macs=0.05, importance="l2", exclude="body.0", input_shape=(1, 4, 16))
    assert "--importance" not in str(failure.value)
    assert prunecli.slim(model, macs=0.5, input_shape=(1, 4, 16)).channels.kept < 60


def test_an_embedding_without_a_name_is_skipped_or_marked(cli):
    save(nn.Sequential(nn.Embedding(64, 32), nn.Linear(32, 16)).state_dict())
    assert "embedding" in cli.json("sparsify", "model.pt")["by_name"]["0.weight"]["skipped"]
    save(nn.Sequential(nn.Embedding(32, 32), nn.Flatten(), nn.Linear(64, 16)).state_dict(), "square.pt")
    assert cli.json("sparsify", "square.pt")["by_name"]["0.weight"]["axis_assumed"]


def test_a_deformable_convolution_is_counted():
    def forward(m, x):
        return m.out(m.deform(m.stem(x).relu(), torch.zeros(len(x), 18, 8, 8)))

    layers = {"stem": nn.Conv2d(3, 16, 1), "deform": torchvision.ops.DeformConv2d(16, 16, 3, padding=1)}
    report = prunecli.report(Wired(forward, **layers, out=nn.Conv2d(16, 2, 1)), input_shape=(1, 3, 8, 8))
    assert report.totals.macs == 64 * (3 * 16 + 16 * 16 * 9 + 16 * 2)


def test_no_macs_are_claimed_for_an_operation_that_cannot_be_counted():
    model = Wired(lambda m, x: m.body(torch.cdist(x, m.centres.weight)), centres=nn.Linear(4, 16), body=mlp())
    report = prunecli.report(model, input_shape=(1, 4))
    assert report.totals.macs is None and "centres.weight" in report.notes[0]
    with pytest.raises(prunecli.InputError, match="cannot be counted"):
        prunecli.slim(model, macs=0.5, input_shape=(1, 4))


@pytest.mark.parametrize("is_pickled", [False, True])
def test_the_advice_works_when_followed(cli, is_pickled):
    model = randomised(Net())
    save({"net": model if is_pickled else model.state_dict(), "other": Net().state_dict()})
    np.savez("DATA.npz", x=samples(16, 3, 8, 8).numpy(), y=np.arange(16) % 10)
    flags = ("--trust-pickle",) if is_pickled else ("--model", "oracles:Net")
    advice = cli.json("sparsify", "model.pt", "--key", "net", *flags)["notes"][-3]
    cli.json(*shlex.split(advice.partition(": prunecli ")[2].replace("DATA", "DATA.npz")), "--steps", 1)
    tuned = torch.load("model.sparse.tuned.pt", weights_only=False)["net"]
    assert holds((tuned.state_dict() if is_pickled else tuned)["fc.weight"])


def test_no_advice_leads_nowhere(cli):
    prunecli.export(Net(), output="net.onnx", input_shape=(1, 3, 8, 8))
    assert "finetune" not in cli("sparsify", "net.onnx").out
    transformers.BertModel(
        transformers.BertConfig(**llama(0).config.to_diff_dict() | {"model_type": "bert"})
    ).save_pretrained("bert")
    assert "--teacher bert" in cli.json("sparsify", "bert")["notes"][-3]
    assert "\ncfg" not in cli("slim", "bert", "--keep", 0.5).out
    assert not any("ONNX file" in cli(name, "--help").out for name in ("slim", "finetune", "export"))
