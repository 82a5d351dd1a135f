import copy
import json
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
import torchvision
import transformers
from oracles import SIGNAL_NET, SignalNet, assert_pruned, n_of_m, parameter_count, randomised, same, save
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils import prune
from torch.utils.flop_counter import FlopCounterMode

import prunecli

MODEL = ("--model", SIGNAL_NET, "--input-shape", "1,1,60")
NORMS = ("feature.1", "feature.5")


@pytest.fixture
def net():
    model = randomised(SignalNet())
    model.feature[5].weight.data[::2] *= -1
    save(model.state_dict())
    return model


def assert_same_function(first, second, shape=(4, 1, 60)):
    x = torch.randn(shape)
    torch.testing.assert_close(first.eval()(x), second.eval()(x), atol=1e-4, rtol=1e-4)


def silenced(model, report):
    model = copy.deepcopy(model)
    for name, group in zip(NORMS, report["groups"], strict=False):
        scale = model.get_submodule(name).weight.data
        scale[[index for index in range(len(scale)) if index not in group["kept"]]] = 0
    return model


def test_the_reference_network(cli, net):
    Path("prunecli.yaml").write_text(f"checkpoint: model.pt\nmodel: {{ref: '{SIGNAL_NET}', input_shape: [1, 1, 60]}}")
    report = cli.json("slim", "--keep", 0.7)
    scales = [net.get_submodule(name).weight.abs() for name in NORMS]
    threshold = torch.cat(scales).sort(descending=True).values[14]
    kept = [(scale >= threshold).nonzero().flatten().tolist() for scale in scales]
    assert report["cfg"] == [len(kept[0]), "A", len(kept[1]), "A"] and len(kept[0] + kept[1]) == 15
    assert [group["kept"] for group in report["groups"][:2]] == kept and report["threshold"] == threshold.item()

    slim = SignalNet(cfg=report["cfg"])
    slim.load_state_dict(torch.load("model.slim.pt"), strict=True)
    assert same(slim.hidden[0].weight, net.hidden[0].weight.view(512, 16, 52)[:, kept[1]].flatten(1))
    assert_same_function(slim, silenced(net, report))
    assert_same_function(prunecli.load("model.slim.pt", model=SignalNet()), slim)
    for model, totals in ((net, report["before"]), (slim, report["totals"])):
        with FlopCounterMode(display=False) as counter:
            model(torch.randn(1, 1, 60))
        assert (totals["parameters"], totals["macs"]) == (parameter_count(model), counter.get_total_flops() // 2)
    assert report["totals"]["bytes"] == Path("model.slim.pt").stat().st_size
    text = cli("slim", "--keep", 0.7, "--dry-run").out
    assert json.dumps(report["cfg"]) in text and max(map(len, text.splitlines())) <= 80


def test_given_widths(cli, net):
    assert cli.json("slim", "model.pt", *MODEL, "--cfg", "4,A,11,A")["cfg"] == [4, "A", 11, "A"]
    cli.fails("slim", "model.pt", *MODEL, "--force", "--cfg", "4,A", saying="the model has 2: 6,A,16,A")
    cli.fails("slim", "model.pt", *MODEL, "--force", "--cfg", "7,A,11,A", saying="can only shrink")


@pytest.mark.parametrize(("first", "second", "cfg"), [(1e-9, 1, [1, 10]), (1, 1, [3, 8]), (0, 0, [3, 8])])
def test_no_layer_is_emptied_and_ties_are_spread(first, second, cfg):
    model = SignalNet()
    model.feature[1].weight.data.fill_(first), model.feature[5].weight.data.fill_(second)
    assert list(prunecli.slim(model, keep=0.5, input_shape=(1, 1, 60)).cfg[::2]) == cfg


def test_importances(cli, net):
    Path("ranks.py").write_text("def last(weight):\n    return list(range(len(weight)))\n")
    rows = net.hidden[3].weight
    expected = {"l1": rows.abs().sum(1), "l2": rows.norm(dim=1), "ranks.py:last": torch.arange(256)}
    flags = ("slim", "model.pt", *MODEL, "--keep", 0.5, "--scope", "layer", "--dry-run", "--importance")
    for name, scores in expected.items():
        report = cli.json(*flags, name)
        assert report["groups"][3]["kept"] == sorted(scores.topk(128).indices.tolist())
        assert report["cfg"] == [3, "A", 8, "A", 256, 128, 64]
    first, again, other = (cli.json(*flags, "random", "--seed", seed)["groups"] for seed in (1, 1, 2))
    assert first == again != other
    cli.fails(*flags, "ln", saying="no LayerNorm")


def test_norms_without_scales_are_not_ranked():
    layers = [nn.Linear(4, 8), nn.BatchNorm1d(8, affine=False), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 2)]
    model = randomised(nn.Sequential(*layers))
    with pytest.raises(prunecli.InputError, match="l2, l1, random"):
        prunecli.slim(model, keep=0.5, importance="bn", input_shape=(1, 4))
    strongest = sorted(model[3].weight.topk(4).indices.tolist())
    report = prunecli.slim(model, keep=0.5, importance="ln", input_shape=(1, 4))
    assert [list(group.kept) for group in report.groups[:2]] == [list(range(8)), strongest]


def test_globs_and_shares_for_single_layers(cli, net):
    flags = ("slim", "model.pt", *MODEL, "--dry-run")
    assert cli.json(*flags, "--keep", 0.5, "--exclude", "feature.0")["cfg"] == [6, "A", 8, "A"]
    assert cli.json(*flags, "--keep", 0.5, "--include", "feature.1.*")["cfg"] == [3, "A", 16, "A"]
    cli.fails(*flags, "--keep", 0.5, "--exclude", "type:Conv1d", saying="No channel")
    cli.fails(*flags, "--keep", 0.5, "--exclude", "faeture", saying="matches nothing")
    Path("prunecli.yaml").write_text("slim: {macs: 0.9, layers: {feature.4: 0.25}}")
    assert cli.json(*flags, "--keep", 0.5)["cfg"] == [3, "A", 4, "A"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((*MODEL,), "Give a target"),
        ((*MODEL, "--keep", 70), "share kept"),
        ((*MODEL, "--keep", 0.5, "--macs", 0.5), "both targets"),
        ((*MODEL, "--keep", 0.01), "fewer than one"),
        ((*MODEL, "--params", 0.1, "--importance", "bn"), "cannot be reached"),
        (("--keep", 0.5), "Add --model"),
        (("--keep", 0.5, *MODEL[:2]), "Add --input-shape"),
        (("--keep", 0.5, *MODEL[:3], "1,1,50"), "Running the model"),
        (("--keep", 0.5, *MODEL, "--model-arg", "classes=3"), "out.weight: [2, 128] in the checkpoint, [3, 128] in"),
        (("--keep", 0.5, *MODEL, "--model-arg", "cfg=6,A"), "not in the model"),
        (("--keep", 0.5, *MODEL, "--model-arg", "clases=3"), "clases"),
        (("--keep", 0.5, "--model", "torchvision:resnet18"), "conv1.weight: missing from the checkpoint"),
        (("--keep", 0.5, "--model", "timm:resnt18"), "Did you mean 'resnet18'"),
    ],
)
def test_wrong_calls(cli, net, flags, message):
    cli.fails("slim", "model.pt", *flags, saying=message)
    assert not Path("model.slim.pt").exists()


@pytest.fixture(scope="module")
def resnet():
    return randomised(torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1], 10))


@pytest.mark.parametrize("scope", ["global", "layer"])
@pytest.mark.parametrize(("target", "total"), [("macs", "macs"), ("params", "parameters"), ("keep", None)])
def test_targets_are_met_at_rounded_widths(resnet, target, total, scope):
    model = copy.deepcopy(resnet)
    report = prunecli.slim(model, input_shape=(1, 3, 32, 32), scope=scope, **{target: 0.5})
    if total:
        assert 0.46 < getattr(report.totals, total) / getattr(report.before, total) <= 0.5
    else:
        assert abs(report.channels.kept - report.channels.prunable / 2) <= 4
    assert all(layer.after % (16 if layer.before >= 128 else 8) == 0 for layer in report.layers[:-1])


@pytest.mark.parametrize("options", [{}, {"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}], ids=str)
def test_a_training_checkpoint_has_nothing_stale(cli, net, options):
    ema, optimizer = randomised(SignalNet()), torch.optim.Adam(net.parameters())
    net(torch.randn(2, 1, 60)).sum().backward()
    optimizer.step()
    saved = {
        "cfg": [6, "A", 16, "A"],
        "state_dict": {f"module.{key}": tensor for key, tensor in net.state_dict().items()},
        "ema": ema.state_dict(),
        "shadow_params": [parameter.detach().clone() for parameter in ema.parameters()],
        "optimizer": optimizer.state_dict(),
        "other": {
            "critic": nn.Linear(6, 6).state_dict(),
            "tags": {1.5, "x"},
            "path": Path("a"),
            "blob": b"\xff" * 9999,
        },
    }
    save(saved, **options)
    report = cli.json("slim", "model.pt", *MODEL, "--keep", 0.7)
    result = torch.load("model.slim.pt", weights_only=False)
    assert result["cfg"] == report["cfg"] and "Optimizer state was dropped" in report["notes"][0]
    slim = SignalNet(result["cfg"])
    for key, dense in (("state_dict", net), ("ema", ema)):
        slim.load_state_dict({name.removeprefix("module."): tensor for name, tensor in result[key].items()})
        assert list(result[key]) == list(saved[key])
        assert_same_function(slim, silenced(dense, report))
    assert [tensor.shape for tensor in result["shadow_params"]] == [p.shape for p in slim.parameters()]
    optimizer = torch.optim.Adam(slim.parameters())
    optimizer.load_state_dict(result["optimizer"])
    assert not optimizer.state
    assert_pruned(saved["other"].pop("critic"), result["other"].pop("critic"), {})
    assert result["other"] == saved["other"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_types_are_kept_whatever_it_computes_in(cli, net, dtype):
    state = {f"net._orig_mod.{key}": tensor for key, tensor in net.to(dtype).state_dict().items()}
    save_file(state | {"criterion.weight": torch.ones(2)}, "model.safetensors")
    kept = cli.json("slim", "model.safetensors", *MODEL, "--keep", 0.7, "--dtype", "bfloat16")["groups"][0]["kept"]
    result = load_file("model.slim.safetensors")
    assert same(result["net._orig_mod.feature.0.weight"], net.feature[0].weight[kept])
    assert all(result[key].dtype == tensor.dtype for key, tensor in state.items()) and "criterion.weight" in result


def test_masks_follow_their_weights(cli, net):
    prune.l1_unstructured(net.feature[4], "weight", 0.5)
    save(net.state_dict() | {"hidden.0.__weight_mma_mask": torch.ones(512, 832, dtype=torch.bool)})
    report = cli.json("slim", "model.pt", *MODEL, "--keep", 0.7)
    result = torch.load("model.slim.pt")
    assert result["hidden.0.__weight_mma_mask"].shape == result["hidden.0.weight"].shape
    prune.remove(net.feature[4], "weight")
    assert_same_function(prunecli.load("model.slim.pt", model=SignalNet), silenced(net, report))


def test_slim_train_slim_and_load_in_a_new_process(cli, net):
    cli.json("slim", "model.pt", *MODEL, "--keep", 0.8)
    model = prunecli.load("model.slim.pt", model=SIGNAL_NET).train()
    model(torch.randn(4, 1, 60)).sum().backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    save(model.state_dict(), "tuned.pt")
    report = cli.json("slim", "tuned.pt", *MODEL, "--keep", 0.6)
    program = f"import prunecli; print(prunecli.load('tuned.slim.pt', model='{SIGNAL_NET}').feature[4].out_channels)"
    assert int(subprocess.check_output([sys.executable, "-c", program])) == report["cfg"][2]
    assert report["channels"] == {"prunable": 18, "kept": 11}


def test_a_pickled_module_runs_only_when_trusted(cli):
    layers = [nn.Conv1d(1, 8, 3), nn.BatchNorm1d(8), nn.Conv1d(8, 8, 3, groups=8), nn.Conv1d(8, 2, 1)]
    model = save({"model": randomised(nn.Sequential(*layers))})["model"]
    flags = ("slim", "model.pt", "--keep", 0.5, "--input-shape", "1,1,60")
    cli.fails(*flags, saying="--trust-pickle")
    cli.json(*flags, "--trust-pickle")
    result = torch.load("model.slim.pt", weights_only=False)["model"]
    prunecli.slim(model, keep=0.5, input_shape="1,1,60")
    assert repr(result) == repr(model) and result[2].groups == 4 and isinstance(result[0].weight, nn.Parameter)
    assert_same_function(result, model)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_the_built_in_chain_rebuilds_itself(cli, rank):
    conv, norm, pool = (getattr(nn, f"{name}{rank}d") for name in ("Conv", "BatchNorm", "MaxPool"))
    blocks = [[conv(a, b, 3, padding=1, bias=False), norm(b), nn.ReLU(), pool(2)] for a, b in ((2, 8), (8, 12))]
    model = randomised(nn.Sequential(*blocks[0], *blocks[1], nn.Flatten(), nn.Linear(12 * 2**rank, 3)))
    save({"cfg": [8, "M", 12, "M"], "state_dict": model.state_dict()})
    shape = (1, 2, *[8] * rank)
    flags = ("--model", "cfg", "--model-arg", "padding=1", "--input-shape", "x".join(map(str, shape)))
    cli.json("slim", "model.pt", *flags, "--keep", 0.7)
    report = cli.json("slim", "model.slim.pt", "--keep", 0.7, "-o", "twice.pt")
    for _ in range(2):
        prunecli.slim(model, keep=0.7, input_shape=shape)
    assert_same_function(prunecli.load("twice.pt"), model, shape)
    assert torch.load("twice.pt")["cfg"] == report["cfg"]


def test_groups_that_shapes_do_not_show(cli):
    Path("grouped.py").write_text(
        "from torch import nn\n"
        "def net():\n    return nn.Sequential(nn.Conv1d(1, 8, 1), nn.Conv1d(8, 8, 1, groups=4), nn.Conv1d(8, 2, 1))"
    )
    from prunecli.usercode import load_code

    model = load_code("grouped.py:net")()
    save(model.state_dict())
    for _ in range(2):
        cli.json("slim", "model.pt", "--model", "grouped.py:net", "--input-shape", "1,1,60", "--keep", 0.5)
        prunecli.slim(model, keep=0.5, input_shape="1,1,60")
        Path("model.slim.pt").replace("model.pt")
    assert model[1].groups == 2
    assert_same_function(prunecli.load("model.pt", model="grouped.py:net"), model)


def test_a_timm_folder(cli):
    model = randomised(timm.create_model("test_efficientnet", num_classes=7))
    timm.models._hub.save_for_hf(model, "model", safe_serialization="both")
    assert "prunecli.load" in cli.json("slim", "model", "--macs", 0.6)["notes"][0]
    assert_pruned(load_file("model.slim/model.safetensors"), torch.load("model.slim/pytorch_model.bin"), {})
    prunecli.slim(model, macs=0.6)
    cli.json("sparsify", "model.slim", "--pattern", "unstructured", "--density", 1)
    assert_same_function(prunecli.load("model.slim.sparse"), model, (2, 3, 64, 64))


@pytest.mark.parametrize("ref", ["evil.py:run", "timm:local-dir:.", "os:system"])
def test_a_checkpoint_cannot_name_code(cli, net, ref):
    Path("evil.py").write_text("open('ran', 'w')")
    manifest = {"version": 1, "tensors": {}, "spec": {}, "model": {"ref": ref}}
    save_file(net.state_dict(), "model.safetensors", {"prunecli": json.dumps(manifest)})
    cli.fails("slim", "model.safetensors", "--keep", 0.5, saying="does not say which model")
    assert not Path("ran").exists()


SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 128}
TEXT = {"input_ids": torch.arange(12).view(2, 6)}
FOLDERS = {
    "llama": ("AutoModelForCausalLM", SMALL | {"vocab_size": 64, "tie_word_embeddings": True}, TEXT),
    "gpt2": ("AutoModelForCausalLM", {"vocab_size": 64, "n_embd": 32, "n_layer": 2, "n_head": 2}, TEXT),
    "phi3": ("AutoModelForCausalLM", SMALL | {"vocab_size": 64, "pad_token_id": 0}, TEXT),
    "bert": ("AutoModelForSequenceClassification", SMALL | {"vocab_size": 64}, TEXT),
    "vit": ("AutoModelForImageClassification", SMALL | {"image_size": 32}, {"pixel_values": torch.ones(1, 3, 32, 32)}),
}


@pytest.mark.parametrize("family", FOLDERS)
def test_transformers_stay_loadable_by_from_pretrained(cli, family):
    loader, config, inputs = FOLDERS[family]
    loader = getattr(transformers, loader)
    model = loader.from_config(transformers.AutoConfig.for_model(family, **config)).eval()
    model.save_pretrained("model", max_shard_size="50KB")
    report = cli.json("slim", "model", "--keep", 0.5)
    result, loading = loader.from_pretrained("model.slim", output_loading_info=True)
    assert not any(loading.values()) and parameter_count(result) == report["totals"]["parameters"]
    assert getattr(result.config, "n_inner" if family == "gpt2" else "intermediate_size") == 64
    assert {f"{layer['name']}.weight" for layer in report["layers"] if not layer["pinned"]} < report["by_name"].keys()
    index = json.loads(Path("model.slim/model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == 4 * parameter_count(result)

    cli.json("slim", "model", "--keep", 0.3, "--scope", "global", "--round-to", 1, "-o", "uneven")
    uneven = copy.deepcopy(model)
    prunecli.slim(model, keep=0.5), prunecli.slim(uneven, keep=0.3, scope="global", round_to=1)
    torch.testing.assert_close(result(**inputs).logits, model(**inputs).logits)
    torch.testing.assert_close(prunecli.load("uneven")(**inputs).logits, uneven(**inputs).logits)


def test_sparsify_takes_kinds_and_axes_from_the_model(cli):
    Path("nets.py").write_text(
        "from torch import nn\n"
        "def net():\n    return nn.Sequential(nn.Embedding(16, 16), nn.ConvTranspose1d(16, 16, 1), nn.LSTM(16, 8))"
    )
    from prunecli.usercode import load_code

    state = save({f"module.{key}": tensor for key, tensor in load_code("nets.py:net")().state_dict().items()})
    report = cli.json("sparsify", "model.pt", "--model", "nets.py:net", "--input-shape", "1,16")
    assert_pruned(state, torch.load("model.sparse.pt"), {"module.1.weight": 0})
    assert report["totals"]["macs"] == 16 * (16 * 16 + 4 * 8 * (16 + 8))
    assert not same(state["module.1.weight"], n_of_m(state["module.1.weight"], axis=0))


def test_another_network_of_the_same_class_is_left_alone(cli, net):
    other, critic = SignalNet().state_dict(), nn.Linear(6, 6)
    optimizer = torch.optim.Adam(critic.parameters())
    critic(torch.ones(6)).sum().backward()
    optimizer.step()
    best = {key: tensor * 1.01 if tensor.ndim else tensor for key, tensor in net.state_dict().items()}
    save({"first": other, "second": net.state_dict(), "best": best, "optimizer_d": optimizer.state_dict()})
    report = cli.json("slim", "model.pt", *MODEL, "--keep", 0.7, "--key", "second")
    result = torch.load("model.slim.pt")
    assert_pruned(other, result["first"], {})
    SignalNet(report["cfg"]).load_state_dict(result["best"])
    assert "best, a copy" in report["notes"][0] and len(result["optimizer_d"]["state"]) == 2


class Heads(nn.Module):
    """Declared in another order than it runs, with a lazy layer and a stem that the cfg does not set."""

    def __init__(self, cfg=(8, 8), classes=5):
        super().__init__()
        self.labels, self.boxes = nn.LazyLinear(classes), nn.Linear(cfg[1], 4)
        pairs = zip((1, 8, cfg[0]), (8, *cfg), strict=True)
        self.body = nn.Sequential(*(nn.Sequential(nn.Conv1d(a, b, 3), nn.BatchNorm1d(b)) for a, b in pairs))

    def forward(self, x):
        features = self.body(x).mean(2)
        return torch.cat([self.labels(features), self.boxes(features)], 1)


def test_loading_without_the_manifest_tells_slimming_from_a_wrong_model():
    model = Heads()
    model(torch.randn(2, 1, 60))
    save({"cfg": [8, 8], "state_dict": randomised(model).state_dict()})
    with pytest.raises(prunecli.InputError, match=r"boxes.weight"):
        prunecli.load("model.pt", model=nn.ModuleDict({**model._modules, "boxes": nn.Linear(8, 9)}))
    options = {"model": Heads, "input_shape": "1,1,60", "keep": 0.5, "scope": "layer", "force": True}
    assert prunecli.slim("model.pt", exclude="body.0", **options).cfg == (4, 4)
    assert "cannot describe" in prunecli.slim("model.pt", **options).notes[0]
    save(torch.load("model.slim.pt"), "saved_again.pt")
    prunecli.slim(model, input_shape="1,1,60", keep=0.5, scope="layer")
    assert_same_function(prunecli.load("saved_again.pt", model=Heads), model)


def test_a_live_module_changes_only_on_success_and_then_trains(net):
    loss = net(torch.randn(2, 1, 60)).sum()
    loss.backward()
    before, options = copy.deepcopy(net.state_dict()), {"input_shape": "1,1,60", "keep": 0.5}
    with pytest.raises(prunecli.PruneError):
        prunecli.slim(net, output="missing/../model.pt/x.pt", **options)
    prunecli.slim(net, dry_run=True, **options)
    prunecli.report(prunecli.slim("model.pt", model=net, **options).output, model=net)
    assert_pruned(before, net.state_dict(), {})
    prunecli.slim(net, **options)
    net(torch.randn(2, 1, 60)).sum().backward()
    assert net.hidden[0].weight.grad.shape == net.hidden[0].weight.shape != before["hidden.0.weight"].shape


def test_an_output_that_leaves_torch_keeps_its_size():
    class Policy(nn.Sequential):
        def forward(self, x):
            return super().forward(x).detach().tolist()

    model = Policy(nn.Linear(10, 16), nn.ReLU(), nn.Linear(16, 8), nn.Tanh())
    assert [layer.after for layer in prunecli.slim(model, input_shape="1,10", keep=0.5).layers] == [8, 8]


def test_what_slimming_cannot_keep_is_said():
    model = randomised(nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.Linear(64, 8, bias=False)))
    prunecli.sparsify(model)
    notes = " ".join(prunecli.slim(model, input_shape="1,16", keep=0.3, round_to=32).notes)
    assert all(words in notes for words in ("could not be folded", "broke the N:M pattern", "50% of the channels"))


def test_a_deep_half_precision_model_passes_the_proof():
    config = transformers.LlamaConfig(**SMALL | {"num_hidden_layers": 24}, vocab_size=64, initializer_range=0.3)
    report = prunecli.slim(transformers.LlamaForCausalLM(config).bfloat16(), keep=0.5, input_shape="1,8")
    assert report.channels.prunable == 24 * 128
