"""The exported file: its options, int8, and `report` on it. The oracles are ONNX Runtime and torch on their own."""

import copy
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
import transformers
from onnx import numpy_helper
from oracles import holds, randomised, save
from test_calibration import MODEL, Residual, samples
from test_channels import Wired
from test_export import run_onnx
from texts import SIZES, save_bert, sentences, write_table
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import prunecli
from prunecli.deploy import timing


@pytest.fixture(autouse=True)
def brief_timings(monkeypatch):
    monkeypatch.setattr(timing, "_MOST_TURNS", 1)
    monkeypatch.setattr(timing, "_WARM_UP_S", 0)


def relative(actual, wanted):
    return float((actual - wanted.detach()).norm() / wanted.detach().norm())


def test_a_sparse_network_in_int8_keeps_its_zeros_and_is_gated(cli):
    save(randomised(Residual()).state_dict())
    x = samples(90, 3, 8, 8)
    cli.json("sparsify", "model.pt")
    sparse = prunecli.load("model.sparse.pt", model=Residual()).eval()
    np.savez("x.npz", x=x.numpy(), y=sparse(x).argmax(1).numpy())
    call = ("export", "model.sparse.pt", *MODEL, "--int8", "--fixed-batch", 4, "--opset", 19, "-o", "x.onnx")
    report = cli.json(*call, "--calibration", "x.npz", "--input-names", "image", "--output-names", "scores")
    assert report["export"]["int8"] == {"method": "static", "layers": 8, "float_layers": []}
    assert report["export"]["sparse_tensors"] == 7 and "--sparsity=enable" in report["export"]["trtexec"]
    model = onnx.load("x.onnx")
    weights = [torch.tensor(numpy_helper.to_array(own)) for own in model.graph.initializer if len(own.dims) > 1]
    assert {own.dtype for own in weights} == {torch.int8} and sum(
        holds(own) for own in weights if own.shape[1] > 3
    ) == 7
    assert (model.graph.input[0].name, model.graph.output[0].name, model.opset_import[0].version) == (
        "image",
        "scores",
        19,
    )
    outputs = torch.cat([run_onnx("x.onnx", part)[0] for part in torch.cat([x, x[:2]]).split(4)])[:90]
    assert relative(outputs, sparse(x)) < 0.05

    report = cli.json("report", "x.onnx", "--val", "x.npz", "--check", "2:4")
    assert report["metrics"]["loss"] == pytest.approx(float(F.cross_entropy(outputs, sparse(x).argmax(1))), 1e-4)
    with FlopCounterMode(display=False) as counter:
        sparse(x[:4])
    assert report["totals"]["macs"] == counter.get_total_flops() // 2
    gate = ("report", "x.onnx", *MODEL[:2], "--baseline", "model.pt", "--max-macs")
    cli.json(*gate, 1)
    assert "above 0.9" in cli.json(*gate, 0.9, code=1)["checks"][0]["detail"]
    cli.fails("report", "x.onnx", "--max-macs", 1, saying="--baseline")


def test_a_text_classifier_in_int8_is_scored_with_or_without_its_folder(cli):
    model, encode = save_bert(num_labels=3)
    texts = sentences(40)
    wanted = model(**encode(texts)).logits
    write_table("dev.csv", text=texts, label=wanted.argmax(1).tolist())
    Path("lines.txt").write_text("\n".join(texts))
    report = cli.json("export", "model", "--int8", "--val", "dev.csv", "-o", "out/x.onnx")
    assert report["export"]["int8"]["method"] == "dynamic" and report["metrics_before"]["top1"] == 100
    given = encode(texts)
    assert relative(run_onnx("out/x.onnx", *map(given.get, report["export"]["inputs"]))[0], wanted) < 0.25
    assert str(Path.cwd()).encode() not in Path("out/x.onnx").read_bytes()
    compared = cli.json("report", "out/x.onnx", "--baseline", "model", "--val", "lines.txt", "--max-drop", 20)
    assert 0 < compared["metrics"]["kl"] < 0.05 and compared["totals"]["macs"] == compared["before"]["macs"]
    Path("model").rename("gone")
    assert cli.json("report", "out/x.onnx", "--val", "dev.csv")["metrics"] == pytest.approx(report["metrics"])


def test_the_layer_that_8_bits_ruin_stays_float():
    model = nn.Sequential(
        *(own for _ in range(3) for own in (nn.Linear(32, 32), nn.ReLU())), nn.Linear(32, 8), nn.Softmax(1)
    )
    with torch.no_grad():  # one input of the third layer is huge, and is ignored
        model[2].bias[0], model[4].weight[:, 0] = 300, 0
        model[6].bias.zero_(), model[6].weight.mul_(30)
    x = samples(600, 32)
    report = prunecli.export(
        model, output="x.onnx", int8=True, val=[(row,) for row in x], max_drop=8, input_shape=(1, 32)
    )
    assert "4.weight" in report.budget.left_alone and report.export.int8.layers >= 2
    agreement = 100 * float((run_onnx("x.onnx", x)[0].argmax(1) == model(x).argmax(1)).float().mean())
    assert agreement > 92 and report.metrics["agreement"] == pytest.approx(agreement, abs=2)


def test_an_offset_on_all_scores_hides_no_harm():
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8))
    model.num_classes, x = 8, samples(96, 32)
    with torch.no_grad():  # one input of the second layer is huge, and is ignored
        model[0].bias[0], model[2].weight[:, 0] = 1000, 0
        model[4].bias.fill_(-100), model[4].weight.mul_(20)
    prunecli.export(model, output="x.onnx", int8=True, calibration=[(row,) for row in x], input_shape=(1, 32))
    assert F.kl_div(run_onnx("x.onnx", x)[0].log_softmax(1), model(x).softmax(1), reduction="batchmean") < 0.06


def test_pixels_and_probabilities_in_one_output_both_survive():
    def decode(m, x):
        features = m.a(x).relu()
        return torch.cat([640 * m.boxes(features), m.scores(features).sigmoid()], 1)

    model = Wired(decode, a=nn.Conv2d(3, 16, 3), boxes=nn.Conv2d(16, 4, 1), scores=nn.Conv2d(16, 2, 1))
    x = samples(24, 3, 8, 8)
    prunecli.export(model, output="x.onnx", int8=True, calibration=[(row,) for row in x], input_shape=(1, 3, 8, 8))
    assert relative(run_onnx("x.onnx", x)[0][:, 4:], model(x)[:, 4:]) < 0.05


def test_options_that_do_not_apply(cli):
    save(Residual().state_dict())
    call = ("export", "model.pt", *MODEL, "-o")
    cli.fails(*call, "x.pt2", "--int8", saying=".onnx")
    cli.fails(*call, "x.safetensors", "--fixed-batch", 1, saying=".onnx")
    cli.fails(*call, "x.onnx", "--calibration", "x.npz", saying="--int8")
    cli.fails(*call, "x.onnx", "--int8", "--max-drop", 1, saying="--val")
    cli.fails(*call, "x.onnx", "--input-names", "a,a", saying="of its own")
    flat = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(16, 2))
    for options, words in (({"dynamic_size": True}, "other sizes"), ({"int8": True}, "--calibration")):
        with pytest.raises(prunecli.InputError, match=words):
            prunecli.export(flat, output="x.onnx", input_shape=(1, 3, 4, 4), **options)
    assert [path.name for path in Path().iterdir()] == ["model.pt"]


def test_any_image_size_and_attention_without_heads():
    def attend(m, x, step):
        tokens = (y := m.a(x) + step[:, None, None, None]).flatten(2).mT
        return y + F.scaled_dot_product_attention(tokens, tokens, tokens).mT.reshape(y.shape)

    class Denoising(nn.Module):
        forward = attend

    model = Denoising()
    model.a = nn.Conv2d(3, 4, 3, 2, 1)
    report = prunecli.export(model, output="x.onnx", input_shape=["1,3,8,8", "1"], dynamic_size=True)
    assert report.export.shapes == (("batch", 3, "height", "width"), ("batch",))
    inputs = torch.randn(3, 3, 14, 6), torch.randn(3)
    assert relative(run_onnx("x.onnx", *inputs)[0], model(*inputs)) < 1e-4


def test_a_two_stage_detector():
    from torchvision.models import detection

    backbone = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.ReLU())
    backbone.out_channels = 8
    anchors = detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
    head = {"box_head": detection.faster_rcnn.TwoMLPHead(8 * 49, 8)}
    head["box_predictor"] = detection.faster_rcnn.FastRCNNPredictor(8, 3)
    model = detection.FasterRCNN(backbone, None, 32, 32, rpn_anchor_generator=anchors, **head).eval()
    report = prunecli.export(copy.deepcopy(model), output="x.onnx", input_shape=(1, 3, 32, 32))
    x = torch.rand(1, 3, 32, 32)
    found = dict(zip(report.export.outputs, run_onnx("x.onnx", x), strict=True))
    torch.testing.assert_close(found, model(x)[0], atol=1e-3, rtol=1e-3)
    with pytest.raises(prunecli.InputError, match=r"Name a \.onnx"):
        prunecli.export(model, output="x.pt2", input_shape=(1, 3, 32, 32))


def test_routed_experts():
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "num_key_value_heads": 2}
    config = transformers.Qwen2MoeConfig(**SIZES, **sizes, shared_expert_intermediate_size=16)
    model, tokens = transformers.Qwen2MoeForCausalLM(config).eval(), torch.randint(12, (3, 7))
    prunecli.export(model, output="x.onnx", input_shape=(1, 16))
    assert relative(run_onnx("x.onnx", tokens)[0], model(tokens).logits) < 1e-4


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (lambda m, x: m.a(x) if x.sum() > 0 else m.a(-x), r"branches on a tensor's values.* at test_shipping\.py:\d+"),
        (lambda m, x: torch.special.zeta(m.a(x).abs() + 2, 2), r"ONNX has no operator for \S*zeta"),
    ],
)
def test_a_failure_names_its_cause(step, words):
    with pytest.raises(prunecli.InputError, match=words):
        prunecli.export(Wired(step, a=nn.Linear(4, 3)), output="x.onnx", input_shape=(1, 4))
