"""`--calibration`. The oracle is the dense model on samples that the run never saw."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st
from oracles import holds, measured_run, n_of_m, parameter_count, randomised, same, save
from safetensors.torch import load_file
from test_channels import INEXACT, SHAPE, TOPOLOGIES, Wired, unit, with_ends
from test_data import WORDS, save_text_model, write_images
from test_folders import MODELS
from torch import nn
from torch.nn.utils import prune

import prunecli
from prunecli.calibrate.forward.im2col import arranged, convolution_of, rows_of

MODEL = ("--model", f"{__file__}:Residual", "--input-shape", "1,3,8,8")


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = unit(3, 16, 3, padding=1)
        self.blocks = nn.Sequential(
            *(Wired(lambda m, x: x + m.b(m.a(x)), a=unit(16, 32, 3, padding=1), b=unit(32, 16)) for _ in range(3))
        )
        self.fc = nn.Linear(16, 8)

    def forward(self, x):
        return self.fc(self.blocks(self.stem(x)).mean((2, 3)))


def samples(count, *shape, seed=0):
    """Correlated, as real inputs are."""
    size = int(np.prod(shape))
    basis = torch.randn(6, size, generator=torch.Generator().manual_seed(99))
    generator = torch.Generator().manual_seed(seed)
    return (
        torch.randn(count, 6, generator=generator) @ basis / 2 + 0.1 * torch.randn(count, size, generator=generator)
    ).view(count, *shape)


@torch.no_grad()
def error(pruned, dense, x):
    actual, wanted = (getattr(output := model.eval()(x), "logits", output) for model in (pruned, dense))
    return float((actual - wanted).norm() / wanted.norm())


def both_ways(dense, x, job=prunecli.sparsify, **options):
    """A copy pruned without data, one pruned with, and the latter's report."""
    plain, repaired = copy.deepcopy(dense), copy.deepcopy(dense)
    job(plain, **{k: v for k, v in options.items() if k not in ("effort", "importance")})
    report = job(repaired, calibration=[(row, 0) for row in x], **{"effort": "fast"} | options)
    assert repaired.state_dict().keys() == plain.state_dict().keys()
    assert all(tensor.isfinite().all() for tensor in repaired.state_dict().values())
    return plain, repaired, report


@pytest.fixture
def dense():
    model = randomised(Residual())
    save(model.state_dict())
    np.savez("x.npz", x=samples(96, 3, 8, 8).numpy())
    return model


def test_a_forward_that_autograd_refuses_still_gets_its_closed_forms():
    def gated(m, x):
        left, right = m.a(x).chunk(2, 1)
        return m.b(left.relu_() * right)

    dense, x = Wired(gated, a=nn.Linear(16, 64), b=nn.Linear(32, 8)), samples(100, 16, seed=1)
    plain, repaired, _ = both_ways(dense, samples(96, 16), effort="default")
    assert error(repaired, dense, x) < error(plain, dense, x) / 2


def test_a_classifier_keeps_its_confidence():
    dense = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 200))
    dense.num_classes, dense[4].weight.data = 200, dense[4].weight.data * 60
    x = torch.randn(2000, 32)
    repaired = both_ways(dense, torch.randn(256, 32))[1]

    def divergence(gain):
        return F.kl_div((gain * repaired(x)).log_softmax(1), dense(x).softmax(1), reduction="batchmean").item()

    assert divergence(1) < min(divergence(0.85), divergence(1.15))


def test_errors_that_a_global_pool_adds_up_cost_more_than_those_it_averages_out():
    """Two branches carry signals of one size. The first's is the same at every position, and the second's is not."""
    dense = Wired(
        lambda m, x: (m.c(m.a(x[:, :16]).relu()) + m.d(m.b(x[:, 16:]).relu())).mean((2, 3)),
        **{name: nn.Conv2d(16, 16, 1) for name in "abcd"},
    )
    x = torch.cat([torch.randn(256, 16, 1, 1).expand(-1, -1, 16, 16), torch.randn(256, 16, 16, 16)], 1)
    prunecli.slim(dense, keep=0.6, calibration=[(row,) for row in x], effort="fast")
    assert dense.a.out_channels >= 14 > 6 >= dense.b.out_channels


def loaded(path):
    return prunecli.load(path, model=Residual())


def test_closed_forms_win_back_most_and_gradient_steps_more(cli, dense):
    unseen, errors = samples(200, 3, 8, 8, seed=1), []
    cli.json("sparsify", "model.pt", "-o", "plain.pt")
    for effort in ("fast", "default", "best"):
        flags = ("--calibration", "x.npz", "--effort", effort, "--no-permute", "-o", f"{effort}.pt")
        report = cli.json("sparsify", "model.pt", *MODEL, *flags)
        cli.json("report", f"{effort}.pt", "--check", "2:4")
        pruned, done = loaded(f"{effort}.pt"), report["calibration"]
        assert error(pruned, dense, unseen) < error(loaded("plain.pt"), dense, unseen) / 4
        assert done["output_error"] == pytest.approx(error(pruned, dense, unseen), rel=0.6)
        # Before the pooling: after it, the few samples that fit the last layer decide.
        errors.append(error(*(nn.Sequential(model.stem, model.blocks) for model in (pruned, dense)), unseen))
        assert {fit["name"] for fit in done["layers"]} == {row["name"] for row in report["tensors"] if row["pattern"]}
        assert bool(done["blocks"]) == (effort != "fast") and report["before"]["density"] == 1
    assert max(errors[1:]) < 0.8 * errors[0]
    assert sorted(path.name for path in Path().iterdir() if path.name.startswith(".")) == []


def test_a_layers_reported_errors_are_those_on_other_samples():
    layer, unseen = nn.Linear(32, 16, bias=False), samples(2000, 32, seed=1)
    plain, repaired, report = both_ways(layer, samples(256, 32))
    (fit,) = report.calibration.layers
    assert (fit.before, fit.error) == pytest.approx(
        [error(model, layer, unseen) for model in (plain, repaired)], rel=0.2
    )


@pytest.mark.parametrize("command", [("sparsify",), ("slim", "--macs", 0.5)])
def test_a_seed_gives_the_same_file_in_the_inputs_types(cli, dense, command):
    saved = save({"net": dense.half().state_dict(), "epoch": 3})
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        result = cli(*command, "model.pt", *MODEL, "--calibration", "x.npz", "--seed", seed, "-o", f"{name}.pt")
        assert result.code == 0 and "Agreement" not in result.out and " Error" in result.out
    assert Path("a.pt").read_bytes() == Path("b.pt").read_bytes() != Path("c.pt").read_bytes()
    result = torch.load("a.pt")
    assert result["epoch"] == 3 and [(k, t.dtype) for k, t in result["net"].items()] == [
        (k, t.dtype) for k, t in saved["net"].items()
    ]


@pytest.mark.parametrize("command", [("sparsify",), ("slim", "--keep", 0.6, "--effort", "fast")])
def test_an_interrupted_run_goes_on_from_its_last_block(cli, dense, command):
    if command[0] == "slim":  # then the layers before these lie in no block
        Path("prunecli.yaml").write_text("model: {blocks: [blocks.1, blocks.2]}")
    save(dense.half().state_dict())
    Path("net.py").write_text(
        "import os\nfrom test_calibration import Residual\n"
        "def build():\n"
        "    model = Residual()\n"
        "    def stop(*_):\n"
        "        if os.path.exists('stop') and os.path.exists('.b.pt.calibrating/0'):\n"
        "            raise KeyboardInterrupt\n"
        "    model.blocks[2].a.register_forward_hook(stop)\n"
        "    return model\n"
    )
    call = (*command, "model.pt", "--model", "net.py:build", *MODEL[2:], "--calibration", "x.npz")
    cli.json(*call, "-o", "a.pt")
    for seed, resumed in ((0, 1 if command[0] == "slim" else 3), (1, 0)):  # the second time, the first run was another
        Path("stop").touch()
        assert cli(*call, "-o", "b.pt", "--seed", seed).code == 130 and not Path("b.pt").exists()
        Path("stop").unlink()
        assert cli.json(*call, "-o", "b.pt")["calibration"]["resumed_blocks"] == resumed
        assert Path("a.pt").read_bytes() == Path("b.pt").read_bytes() and not Path(".b.pt.calibrating").exists()
        Path("b.pt").unlink()


def test_wanda_changes_no_parameter_but_by_masking():
    layer, x = nn.Linear(32, 8), torch.randn(400, 32) * torch.logspace(-2, 2, 32)[torch.randperm(32)]
    _, masked, _ = both_ways(layer, x, importance="wanda")
    expected = n_of_m(layer.weight * x.norm(dim=0)) != 0
    assert same(masked.bias, layer.bias) and torch.equal(masked.weight, layer.weight * (masked.weight != 0))
    assert ((masked.weight != 0) == expected).float().mean() > 0.97


def test_skipped_and_excluded_layers_stay_as_they_are(cli, dense):
    cli.json(
        "sparsify",
        "model.pt",
        *MODEL,
        "--calibration",
        "x.npz",
        "--exclude",
        "blocks.1",
        "--exclude",
        "fc",
        "--no-permute",
    )
    result = torch.load("model.sparse.pt")
    for name, tensor in dense.state_dict().items():
        assert same(result[name], tensor) or not name.startswith(("stem.0", "blocks.1", "fc")), name


@pytest.mark.parametrize(
    "options",
    [
        {"pattern": "1:4"},
        {"pattern": "m4n2_2d_best"},
        {"pattern": "unstructured", "density": 0.3},
        {"pattern": "unstructured", "density": 0.3, "scope": "global"},
        {"pattern": lambda weight: torch.rand(weight.shape) < 0.5},
        {"importance": "magnitude", "permute": False},
    ],
)
def test_other_patterns(dense, options):
    plain, repaired, report = both_ways(dense, samples(64, 3, 8, 8), **options)
    unseen = samples(100, 3, 8, 8, seed=1)
    assert error(repaired, dense, unseen) < error(plain, dense, unseen) / 2
    assert report.coverage.density == pytest.approx(prunecli.report(plain).coverage.density, abs=0.02)
    if options.get("pattern") in ("1:4", "m4n2_2d_best"):
        assert prunecli.report(repaired, check=options["pattern"]).passed
    if "importance" in options:
        assert torch.equal(repaired.fc.weight != 0, plain.fc.weight != 0)


AWKWARD = {
    "fewer rows than columns": lambda x: x[:5],
    "one sample": lambda x: x[:1],
    "duplicate inputs": lambda x: x[:, :32].repeat(1, 2),
    "dead inputs": lambda x: x * (torch.arange(64) % 3 > 0),
    "all zero": lambda x: x * 0,
    "huge": lambda x: x * 1e12,
}


@pytest.mark.parametrize("effort", ["fast", "default"])
@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_samples_do_no_worse_than_magnitude(name, effort):
    dense = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 16))
    plain, repaired, _ = both_ways(dense, AWKWARD[name](samples(80, 64)), effort=effort)
    unseen = samples(200, 64, seed=1)
    unseen = unseen if name in ("fewer rows than columns", "one sample") else AWKWARD[name](unseen)
    assert error(repaired, dense, unseen) <= error(plain, dense, unseen) + 1e-6
    assert holds(repaired[0].weight) and repaired[0].weight.count_nonzero() == 32 * 32


@pytest.mark.parametrize("job", [prunecli.sparsify, prunecli.slim])
def test_zeros_stay_zero(job):
    dense = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 16))
    prunecli.sparsify(dense, pattern="unstructured", density=0.4)
    options = {"keep": 0.75, "input_shape": (1, 32)} if job is prunecli.slim else {}
    _, repaired, report = both_ways(dense, samples(80, 32), job, effort="best", **options)
    first, second = (list(group.kept) for group in report.groups[:2]) if report.groups else (slice(None),) * 2
    assert not repaired[2].weight[dense[2].weight[second][:, first] == 0].any()


def routed(m, x):
    choice = (m.router(x) + torch.tensor([0, 0, -1e9])).argmax(1)
    result = torch.zeros(len(x), 16)
    for index in choice.unique().tolist():
        result[choice == index] = m.experts[index](x[choice == index])
    return m.out(result)


def test_an_expert_that_no_token_reaches_is_pruned_by_magnitude():
    experts = nn.ModuleList(nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 16)) for _ in range(3))
    dense = Wired(routed, router=nn.Linear(32, 3), experts=experts, out=nn.Linear(16, 8))
    plain, repaired, _ = both_ways(dense, samples(300, 32), effort="default", permute=False)
    assert all(map(same, repaired.experts[2].parameters(), plain.experts[2].parameters()))
    assert error(repaired, dense, x := samples(100, 32, seed=1)) < error(plain, dense, x) / 2


def test_slimming_behind_a_router():
    def wiring(m, x):
        order = x[:, 0].argsort()
        return m.head(x[order])[order.argsort()]

    dense = Wired(wiring, head=nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 16)))
    plain, repaired, _ = both_ways(dense, samples(300, 32), prunecli.slim, keep=0.5, input_shape=(1, 32))
    assert error(repaired, dense, x := samples(100, 32, seed=1)) < error(plain, dense, x) / 2


@pytest.mark.parametrize("command", [("sparsify",), ("slim", "--keep", 0.6)])
def test_a_checkpoint_with_torchs_masks(cli, dense, command):
    prune.l1_unstructured(dense.blocks[1].b[0], "weight", 0.2)
    save(dense.state_dict())
    call = (*command, "model.pt", *MODEL)
    cli.json(*call, "-o", "plain.pt")
    cli.json(*call, "-o", "repaired.pt", "--calibration", "x.npz", "--effort", "fast")
    assert (
        error(loaded("repaired.pt"), dense, x := samples(100, 3, 8, 8, seed=1))
        < error(loaded("plain.pt"), dense, x) / 2
    )


def test_a_weight_that_was_saved_under_two_names():
    dense = Wired(lambda m, x: m.b(x), a=(layer := nn.Linear(32, 16)), b=layer)
    save({key: tensor.clone() for key, tensor in dense.state_dict().items()})
    result = torch.load(prunecli.sparsify("model.pt", model=dense, calibration=list(samples(99, 32))).output)
    assert same(result["a.weight"], result["b.weight"]) and not same(result["a.weight"], n_of_m(layer.weight))


LAYERS = {
    "attention": lambda: (nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2), (6, 16)),
    "transposed": lambda: (
        nn.Sequential(nn.Conv1d(4, 32, 3), nn.ConvTranspose1d(32, 16, 3, 2, 1, 1, groups=2)),
        (4, 12),
    ),
    "3-D and grouped": lambda: (
        nn.Sequential(nn.Conv3d(2, 32, 1), nn.Conv3d(32, 16, 2, padding="same", groups=2)),
        (2, 3, 3, 3),
    ),
    "weight norm": lambda: (
        nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(32, 32)), nn.Linear(32, 8)),
        (32,),
    ),
    "only weight norm": lambda: (nn.utils.parametrizations.weight_norm(nn.Linear(32, 32)), (32,)),
    "called twice": lambda: (Wired(lambda m, x: m.a(m.a(x).tanh() + x), a=nn.Linear(32, 32)), (32,)),
    "in place": lambda: (
        nn.Sequential(
            *(
                Wired(lambda m, x: x.add_(m.b(m.a(x * 1).relu_())) * 1, a=nn.Linear(32, 32), b=nn.Linear(32, 32))
                for _ in range(2)
            )
        ),
        (32,),
    ),
    "float64": lambda: (nn.Linear(32, 8).double(), (32,)),
}


@pytest.mark.filterwarnings("ignore:Using padding")
@pytest.mark.parametrize("name", LAYERS)
def test_kinds_of_layer(name):
    dense, shape = LAYERS[name]()
    x, unseen = (samples(200, *shape, seed=seed).to(next(dense.parameters())) for seed in (0, 1))
    plain, repaired, _ = both_ways(dense.eval(), x, effort="default")
    errors = [
        error(model, Wired(lambda m, _: m.dense(unseen.clone()), dense=dense), unseen.clone())
        for model in (repaired, plain)
    ]
    assert errors[0] < 0.8 * errors[1] and prunecli.report(repaired, check="2:4").passed


@given(st.integers(1, 3), st.booleans(), st.sampled_from([1, 2]), st.data())
def test_rows_times_the_matrix_are_the_convolution(rank, transposed, groups, data):
    kernel, stride, dilation, padding = (data.draw(st.tuples(*[st.integers(low, 2)] * rank)) for low in (1, 1, 1, 0))
    name = f"conv{'_transpose' * transposed}{rank}d"
    x, weight = torch.randn(2, 4, *[6] * rank), torch.randn(4, 3 if transposed else 4 // groups, *kernel)
    options = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
    *_, convolution = convolution_of(name, (x, weight), options)
    product = rows_of(x, convolution, None).flatten(2) @ arranged(weight, convolution).flatten(2).mT
    expected = getattr(F, name)(x, weight, **options).movedim(1, -1).flatten(0, -2)
    torch.testing.assert_close(product.transpose(0, 1).flatten(1), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", [*TOPOLOGIES, *INEXACT])
def test_slimming_each_topology(name):
    dense = randomised(with_ends((TOPOLOGIES | INEXACT)[name]()))
    options = {"keep": 0.5, "scope": "layer", "input_shape": SHAPE, "effort": "default"}
    plain, repaired, report = both_ways(dense, samples(200, 3, 8, 8), prunecli.slim, **options)
    assert report.importance == "reconstruction" and report.totals.parameters == parameter_count(repaired)
    assert error(repaired, dense, x := samples(100, 3, 8, 8, seed=1)) < error(plain, dense, x)


def test_redundant_channels_go_first_and_cost_nothing():
    """The second layer's channels come in equal pairs with large weights; the first layer's are all needed."""
    dense = nn.Sequential(nn.Linear(24, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))
    with torch.no_grad():
        for tensor in dense[2].parameters():
            tensor.copy_(3 * tensor[:8].repeat_interleave(2, 0))
    _, repaired, report = both_ways(dense, torch.randn(256, 24), prunecli.slim, keep=0.75, input_shape=(1, 24))
    assert report.cfg == (16, 8) and sorted(index // 2 for index in report.groups[1].kept) == list(range(8))
    assert error(repaired, dense, torch.randn(100, 24)) < 0.05


def test_bn_still_chooses_and_every_copy_is_repaired(cli, dense):
    save({"model": dense.state_dict(), "ema": copy.deepcopy(dense).state_dict()})
    call = ("slim", "model.pt", *MODEL, "--keep", 0.6, "--importance", "bn")
    plain, repaired = cli.json(*call, "-o", "plain.pt"), cli.json(*call, "--calibration", "x.npz")
    assert plain["groups"] == repaired["groups"] and repaired["importance"] == "bn"
    x = samples(100, 3, 8, 8, seed=1)
    assert error(loaded("model.slim.pt"), dense, x) < error(loaded("plain.pt"), dense, x) / 3
    cli.json("sparsify", "model.pt", *MODEL, "--calibration", "x.npz", "--effort", "fast")
    for result in map(torch.load, ("model.slim.pt", "model.sparse.pt")):
        assert all(same(result["ema"][key], tensor) for key, tensor in result["model"].items())


def test_restoring_undoes_the_repair_too(cli, dense):
    cli.json("sparsify", "model.pt", *MODEL, "--calibration", "x.npz", "--keep-removed", "--no-permute")
    cli.json("restore", "model.sparse.pt", "-o", "back.pt")
    assert all(same(torch.load("back.pt")[key], tensor) for key, tensor in dense.state_dict().items())
    save(torch.load("model.sparse.pt"), "trained.pt")
    cli.fails("restore", "trained.pt", "--removed", "model.sparse.pt.removed", saying="--calibration")


def test_a_dry_run_estimates_and_errors_name_the_cause(cli, dense):
    before = sorted(Path().iterdir())
    for command in (("sparsify",), ("slim", "--keep", 0.5)):
        call = (*command, "model.pt", *MODEL, "--calibration", "x.npz", "--dry-run", "--samples")
        few, many = (cli.json(*call, count)["calibration"] for count in (30, 90))
        # At the least, two models' float32 activations of 32 channels for each further sample.
        assert many["estimated_bytes"] - few["estimated_bytes"] > 2 * 4 * 32 * 64 * 30 and few["samples"] == 30
        assert few["seconds"] is None and not few["layers"] and isinstance(few["estimated_seconds"], float)
    cli.fails("sparsify", "model.pt", "--importance", "wanda", saying="--calibration")
    cli.fails("sparsify", "model.pt", "--effort", "best", saying="--calibration")
    cli.fails("sparsify", "model.pt", "--calibration", "x.npz", saying="--model")
    cli.fails("sparsify", "model.pt", *MODEL, "--calibration", "x.npz", "--samples", 0, saying="samples")
    assert sorted(Path().iterdir()) == before
    np.savez("wrong.npz", x=np.ones((4, 5, 8, 8), "f"))
    cli.fails("sparsify", "model.pt", *MODEL, "--calibration", "wrong.npz", saying="wrong.npz")
    cli.fails("sparsify", "model.pt", *MODEL, "--calibration", "x.npz", "-o", "x.npz", "--force", saying="not be")


def test_images_need_no_labels_and_a_loader_serves(cli, dense):
    write_images("photos", ["not a class", "nor this"], count=7, size=(120, 100))
    call = ("sparsify", "model.pt", "--model", MODEL[1], "--input-shape", "1,3,72,72", "--calibration", "photos")
    assert cli.json(*call)["calibration"]["samples"] == 14
    loader = torch.utils.data.DataLoader(samples(50, 3, 8, 8), 16)
    report = prunecli.sparsify(dense, calibration=loader, samples=40, effort="fast")
    assert (report.calibration.samples, report.calibration.held_out) == (40, 3)


def write_text(words=3000):
    Path("text.txt").write_text(
        "\n".join(" ".join(WORDS[i] for i in torch.randint(1, 8, (12,))) for _ in range(words // 12))
    )


@pytest.mark.parametrize("family", MODELS)
def test_language_models(cli, family):
    save_text_model(transformers.GPT2LMHeadModel)
    config = transformers.AutoConfig.for_model(family, **MODELS[family], initializer_range=0.1)
    dense = transformers.AutoModelForCausalLM.from_config(config).eval()
    dense.save_pretrained("model")
    write_text()
    cli.json("sparsify", "model", "-o", "plain")
    data = ("--calibration", "text.txt", "--val", "text.txt", "--seq-len", 32)
    report = cli.json("sparsify", "model", *data, "--samples", 64)
    plain, repaired = map(transformers.AutoModelForCausalLM.from_pretrained, ("plain", "model.sparse"))
    assert error(repaired, dense, x := torch.randint(1, 8, (16, 32))) < 0.7 * error(plain, dense, x)
    assert cli.json("report", "model.sparse", "--check", "2:4", "--baseline", "model", *data[2:])[
        "metrics"
    ] == pytest.approx(report["metrics"])
    assert load_file("model.sparse/model.safetensors").keys() == load_file("model/model.safetensors").keys()


def test_an_encoder_learns_from_padded_lines_and_its_mlps_slim(cli):
    save_text_model(transformers.GPT2LMHeadModel)
    sizes = {"vocab_size": 8, "dim": 32, "hidden_dim": 64, "n_layers": 2, "n_heads": 2, "initializer_range": 0.2}
    dense = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig(**sizes)).eval()
    dense.save_pretrained("model")
    lines = (" ".join(WORDS[i] for i in torch.randint(1, 8, (3 + n % 9,))) for n in range(200))
    Path("text.jsonl").write_text("\n".join(json.dumps({"text": line}) for line in lines))
    for command in (("sparsify",), ("slim", "--keep", 0.5)):
        cli.json(*command, "model", "-o", "plain", "--force")
        cli.json(*command, "model", "-o", "repaired", "--force", "--calibration", "text.jsonl")
        plain, repaired = map(type(dense).from_pretrained, ("plain", "repaired"))
        assert error(repaired, dense, x := torch.randint(1, 8, (64, 7))) < 0.7 * error(plain, dense, x)


def test_memory_does_not_grow_with_a_language_models_depth():
    save_text_model(transformers.GPT2LMHeadModel)
    write_text(200)
    sizes = {"vocab_size": 8, "hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 2}
    peaks = []
    for depth in (2, 62):  # 157 MB more
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=depth)).save_pretrained(
            "model"
        )
        code, peak = measured_run(
            "sparsify", "model", "--force", "--calibration", "text.txt", "--seq-len", 32, "--effort", "fast"
        )
        assert code == 0
        peaks.append(peak)
    assert peaks[1] < peaks[0] + 130  # unloading torch at exit moves a peak by up to 90 MB
