"""`export`, packed files and ONNX. The oracles are ONNX Runtime, safetensors and torch on their own."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from oracles import ROOT, Net, SignalNet, holds, measured_run, n_of_m, randomised, same, save
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from test_calibration import MODEL, Residual, error
from test_channels import Wired
from test_folders import MODELS
from torch import nn
from torch.nn.utils import prune

import prunecli


def run_onnx(path, *inputs):
    session = onnxruntime.InferenceSession(path)
    feed = {given.name: x.numpy() for given, x in zip(session.get_inputs(), inputs, strict=True)}
    return [torch.from_numpy(output) for output in session.run(None, feed)]


def test_slim_sparsify_tune_pack_export_report(cli):
    save(randomised(Residual()).state_dict())
    np.savez("x.npz", x=np.random.randn(32, 3, 8, 8).astype("f"), y=np.arange(32) % 8)
    cli.json("slim", "model.pt", *MODEL, "--keep", 0.7, "--round-to", 16, "-o", "a.pt")
    cli.json("sparsify", "a.pt", *MODEL, "--calibration", "x.npz", "--effort", "fast", "-o", "b.pt")
    cli.json("finetune", "b.pt", *MODEL, "--train", "x.npz", "--steps", 2, "-o", "c.pt")
    assert cli.json("export", "c.pt", "--pack")["export"]["packed_tensors"] == 7
    report = cli.json("export", "c.packed.safetensors", *MODEL, "-o", "x.onnx")
    cli.json("export", "c.packed.safetensors", *MODEL, "-o", "x.pt2")

    x = torch.randn(5, 3, 8, 8)
    expected = prunecli.load("c.pt", model=Residual())(x).detach()
    torch.testing.assert_close(run_onnx("x.onnx", x)[0], expected, atol=1e-4, rtol=1e-4)
    weights = [torch.tensor(numpy_helper.to_array(tensor)) for tensor in onnx.load("x.onnx").graph.initializer]
    assert (
        sum(holds(w) for w in weights if w.ndim > 1 and w.shape[1] % 4 == 0) == report["export"]["sparse_tensors"] == 7
    )
    assert (
        "--sparsity=enable" in report["export"]["trtexec"]
        and "--optShapes=input:8x3x8x8" in report["export"]["trtexec"]
    )
    cli.json("report", "x.onnx", "--check", "2:4")

    save((x, expected), "case.pt")
    alone = "import torch; x, y = torch.load('case.pt'); assert torch.export.load('x.pt2').module()(x).dist(y) < 1e-3"
    subprocess.run([sys.executable, "-I", "-c", alone], check=True)
    assert all(str(ROOT).encode() not in Path(name).read_bytes() for name in ("x.onnx", "x.pt2"))


@pytest.mark.parametrize("family", ["llama", "distilbert"])
def test_text_models_take_any_batch_and_length(cli, family):
    kind = transformers.AutoModelForCausalLM if family == "llama" else transformers.AutoModelForSequenceClassification
    sizes = (
        MODELS["llama"]
        if family == "llama"
        else {"vocab_size": 64, "dim": 32, "hidden_dim": 48, "n_layers": 1, "n_heads": 2}
    )
    kind.from_config(
        transformers.AutoConfig.for_model(family, **sizes | {"num_hidden_layers": 1})
    ).bfloat16().save_pretrained("model")
    cli.json("sparsify", "model")
    report = cli.json("export", "model.sparse", "-o", "x.onnx")["export"]
    inputs = [torch.randint(64, (4, 9)), (torch.arange(9) < 6).long().expand(4, 9).contiguous()][
        : len(report["inputs"])
    ]
    assert (
        report["inputs"] == ["input_ids", "attention_mask"][: 1 + (family != "llama")] and report["sparse_tensors"] >= 6
    )
    expected = kind.from_pretrained("model.sparse", dtype=torch.float32)(*inputs).logits
    torch.testing.assert_close(run_onnx("x.onnx", *inputs)[0], expected, atol=1e-4, rtol=1e-4)
    assert cli.json("report", "x.onnx", "--check", "2:4", "--latency", "-b", 2)["latency"]["runtime"] == "onnxruntime"


def test_an_encoder_and_its_decoder_take_different_lengths():
    sizes = {"vocab_size": 64, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)).eval()
    report = prunecli.export(model, output="x.onnx")
    inputs = torch.randint(64, (3, 9)), torch.ones(3, 9).long(), torch.randint(64, (3, 4))
    expected = model(**dict(zip(report.export.inputs, inputs, strict=True))).logits
    torch.testing.assert_close(run_onnx("x.onnx", *inputs)[0], expected, atol=1e-4, rtol=1e-4)


def test_a_live_module_with_several_inputs_and_outputs_is_left_as_it_is():
    model = Wired(lambda m, x, y: {"sum": m.a(x) + y, "both": (x, y * 2)}, a=nn.Linear(4, 3)).train()
    prunecli.export(model, output="x.pt2", input_shape=[(1, 4), (1, 3)])
    x, y = torch.randn(7, 4), torch.randn(7, 3)
    assert torch.allclose(torch.export.load("x.pt2").module()(x, y)["sum"], model(x, y)["sum"]) and model.training
    fixed = Wired(lambda m, x: m.a(x.view(4)), a=nn.Linear(4, 3))
    assert prunecli.export(fixed, output="fixed.pt2", input_shape=(1, 4)).export.dynamic_batch is False


def test_a_batch_size_that_is_taken_with_len(cli):
    save((model := SignalNet().eval()).state_dict())
    # With its name taken by another module, the file is imported under a name made from its path.
    code = Path(shutil.copy(ROOT / "configs/signals.py", "signal.py")).absolute()
    for output in ("x.onnx", "x.pt2"):
        cli.json("export", "model.pt", "--model", f"{code}:SignalNet", "--input-shape", "1,1,60", "-o", output)
    torch.testing.assert_close(run_onnx("x.onnx", x := torch.randn(40, 1, 60))[0], model(x), atol=1e-4, rtol=1e-4)
    assert str(code.parent).encode() not in Path("x.pt2").read_bytes() + Path("x.onnx").read_bytes()


def test_a_model_that_cannot_be_exported_leaves_nothing():
    branching = Wired(lambda m, x: m.a(x) if x.sum() > 0 else m.a(-x), a=nn.Linear(4, 3))
    with pytest.raises(prunecli.InputError, match="cannot capture") as raised:
        prunecli.export(branching, output="x.pt2", input_shape=(1, 4))
    assert len(str(raised.value)) < 600
    counting = Wired(lambda m, x: m.calls.append(0) or m.a(x) * len(m.calls), a=nn.Linear(4, 3), calls=[])
    with pytest.raises(prunecli.PruneError, match="differs from PyTorch"):
        prunecli.export(counting, output="x.pt2", input_shape=(1, 4))
    assert not list(Path().iterdir())


def unpack(path):
    """As the docs describe the layout."""
    with safe_open(path, "pt") as file:
        entries = json.loads(file.metadata()["prunecli_packed"])["tensors"]
    tensors = load_file(path)
    for name, entry in entries.items():
        values, indices = tensors.pop(f"{name}:values"), tensors.pop(f"{name}:indices")
        bits = np.unpackbits(indices.numpy(), count=np.prod(entry["shape"]), bitorder="little").astype(bool)
        tensors[name] = values.new_zeros(entry["shape"]).masked_scatter(
            torch.from_numpy(bits).view(entry["shape"]), values
        )
    return tensors, entries


@given(
    st.sampled_from([(1, 4), (2, 4), (4, 8), (1, 2), (3, 16)]),
    st.sampled_from([(8, 16), (24, 48, 3), (8, 32, 3, 3), (1200, 496)]),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.float64]),
    st.booleans(),
)
def test_packing_loses_no_bit(pattern, shape, dtype, is_strided):
    weight = torch.randn(shape).to(dtype)
    weight[0, :5] = 0
    weight = weight.transpose(0, 1).contiguous().transpose(0, 1) if is_strided else weight
    save({"a.weight": weight, "a.bias": torch.randn(shape[0]), "steps": torch.tensor(3)})
    sparse = torch.load(prunecli.sparsify("model.pt", pattern="{}:{}".format(*pattern), force=True).output)
    packed = prunecli.export("model.sparse.pt", pack=True, force=True).output
    by_the_docs, entries = unpack(packed)
    restored = torch.load(prunecli.export(packed, output="back.pt", force=True).output)
    assert list(entries) == ["a.weight"] and restored.keys() == sparse.keys() == by_the_docs.keys()
    assert all(same(restored[key], tensor) and same(by_the_docs[key], tensor) for key, tensor in sparse.items())


def test_packing_streams_and_takes_57_percent(cli):
    weight = n_of_m(torch.randn(512, 4096)).bfloat16().repeat(8, 1)
    save_file({f"{index}.weight": weight.clone() for index in range(6)}, "model.safetensors")
    for call in (("model.safetensors", "--pack"), ("model.packed.safetensors", "-o", "back.safetensors")):
        code, peak = measured_run("export", *call)
        assert code == 0 and peak < 120
    assert Path("model.packed.safetensors").stat().st_size <= 0.57 * Path("model.safetensors").stat().st_size
    assert same(load_file("back.safetensors")["5.weight"], weight)


def test_the_first_packed_layout_still_opens_and_damage_is_named(cli):
    fixture = ROOT / "tests/fixtures/packed-1.safetensors"
    cli.json("export", fixture, "-o", "back.pt")
    assert same(torch.load("back.pt")["fc.weight"], n_of_m(torch.arange(128.0).view(8, 16).sin().half()))
    tensors, metadata = load_file(fixture), safe_open(fixture, "pt").metadata()
    save_file(tensors | {"fc.weight:indices": tensors["fc.weight:indices"] | 1}, "bad.safetensors", metadata)
    cli.fails("report", "bad.safetensors", saying="more or fewer indices")
    save_file(tensors | {"fc.weight:values": torch.zeros(3)}, "bad.safetensors", metadata)
    cli.fails("report", "bad.safetensors", saying="do not fit together")
    save_file(tensors, "bad.safetensors", {"prunecli_packed": '{"version": 2}'})
    cli.fails("report", "bad.safetensors", saying="Upgrade prunecli")
    save(Net().state_dict())
    cli.fails("export", "model.pt", "--pack", saying="Run sparsify first")
    cli.fails("export", "back.pt", "--pack", "-o", "x.pt", saying="safetensors")
    cli.fails("export", "back.pt", saying="-o")
    cli.fails("export", "back.pt", "-o", "x.tflite", saying="cannot write")


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_a_folder_through_files_and_back(cli, family):
    kind = transformers.AutoModelForCausalLM
    kind.from_config(transformers.AutoConfig.for_model(family, **MODELS[family])).save_pretrained(
        "model", max_shard_size="20KB"
    )
    cli.json("sparsify", "model", "-o", "sparse")
    sparse, x = kind.from_pretrained("sparse"), torch.randint(64, (2, 7))
    cli.json("export", "sparse", "--pack")
    with pytest.raises(OSError):  # rather than fill in random weights
        kind.from_pretrained("sparse.packed")
    cli.json("export", "sparse.packed", "--pack", "-o", "one.safetensors")
    cli.json("export", "one.safetensors", "-o", "one.pt")
    cli.json("export", "one.pt", "-o", "back")
    cli.json("export", "sparse.packed", "-o", "unpacked")
    cli.json("sparsify", "sparse.packed", "-o", "again")
    loaded = [
        *map(prunecli.load, ("sparse.packed", "one.safetensors", "one.pt")),
        *map(kind.from_pretrained, ("back", "unpacked", "again")),
    ]
    assert all(error(model, sparse, x) == 0 for model in loaded)
    if family == "llama":
        cli.json("slim", "one.safetensors", "--keep", 0.5)
        cli.json("export", "one.slim.safetensors", "-o", "slim")
        assert kind.from_pretrained("slim").config.intermediate_size == 24


def test_a_timm_file_becomes_a_folder_that_timm_loads(cli):
    model = timm.create_model("test_resnet", num_classes=8).eval()
    save(model.state_dict())
    cli.json("export", "model.pt", "--model", "timm:test_resnet", "--model-arg", "num_classes=8", "-o", "folder/")
    assert error(timm.create_model("local-dir:folder", pretrained=True), model, torch.randn(1, 3, 64, 64)) == 0


def test_a_conversion_ships_one_state_dict_and_spares_other_files(cli):
    save({"state_dict": (state := Net().state_dict()), "args": {"data": "/private"}})
    cli.json("export", "model.pt", "-o", "dist/ship.pt")
    assert torch.load("dist/ship.pt").keys() == state.keys() and b"private" not in Path("dist/ship.pt").read_bytes()
    cli.json("export", "model.pt", "-o", "dist/other.safetensors")
    cli.fails("export", "model.pt", "-o", "dist/", "--force", saying="will not be replaced")


def test_live_models_with_a_config_or_pruning_hooks():
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model("llama", **MODELS["llama"]))
    prunecli.export(model.bfloat16(), output="folder")
    assert error(type(model).from_pretrained("folder", dtype=torch.bfloat16), model, torch.randint(64, (2, 7))) < 0.05
    layer = nn.Sequential(nn.Linear(128, 128))
    prune.custom_from_mask(layer[0], "weight", n_of_m(layer[0].weight) != 0)
    assert prunecli.export(layer, output="x.onnx", input_shape=(1, 128)).export.sparse_tensors == 1
    assert hasattr(layer[0], "weight_mask")


def test_apex_masks(cli):
    save(Net().state_dict())
    cli.json("sparsify", "model.pt", "--exclude", "fc")
    cli.json("export", "model.sparse.pt", "--apex-masks", "-o", "apex.pt")
    model = Net()
    for layer in (model.conv, model.fc):
        layer.register_buffer("__weight_mma_mask", torch.zeros_like(layer.weight).bool())
    model.load_state_dict(result := torch.load("apex.pt"))
    assert same(result["conv.__weight_mma_mask"], model.conv.weight != 0) and result["fc.__weight_mma_mask"].all()


def write_graph(path, **saving):
    """Returns each weight with its input axis."""
    shapes = {
        "conv": (16, 16, 3, 3),
        "up": (16, 32, 1, 1),
        "right": (32, 16),
        "gemm": (16, 16),
        "turned": (32, 16),
        "transposed": (8, 32),
        "table": (16, 16),
    }
    arrays = {name: np.random.randn(*shape).astype("f") for name, shape in shapes.items()}
    nodes = [
        helper.make_node("Conv", ["x", "conv"], ["a"], name="/stem/conv/Conv"),
        helper.make_node("ConvTranspose", ["a", "up"], ["b"]),
        helper.make_node("Flatten", ["b"], ["c"]),
        helper.make_node("MatMul", ["c", "right"], ["d"]),
        helper.make_node("Gemm", ["d", "gemm"], ["e"]),
        helper.make_node("Gemm", ["e", "turned"], ["f"], transB=1),
        helper.make_node("Transpose", ["transposed"], ["g"]),
        helper.make_node("MatMul", ["f", "g"], ["y"]),
        helper.make_node("Gather", ["table", "index"], ["z"]),
    ]
    tensors = [
        numpy_helper.from_array(array, name)
        for name, array in (arrays | {"index": np.arange(200) % 16}).items()
        if name != "gemm"
    ]
    tensors.append(helper.make_tensor("gemm", onnx.TensorProto.FLOAT, (16, 16), arrays["gemm"].ravel()))
    x, y, z = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
        for name, shape in (("x", ["n", 16, 3, 3]), ("y", ["n", 8]), ("z", [200, 16]))
    )
    graph = helper.make_graph(nodes, "test", [x], [y, z], tensors)
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)]), path, **saving)
    return arrays, {"conv": 1, "up": 0, "right": 0, "gemm": 0, "turned": 1, "transposed": 1}


@pytest.mark.parametrize(
    "saving",
    [
        {},
        {"save_as_external_data": True, "location": "weights.bin"},
        {"save_as_external_data": True, "all_tensors_to_one_file": False},
    ],
)
def test_onnx_files_are_pruned_along_the_graphs_axes(cli, saving):
    arrays, axes = write_graph("model.onnx", **saving)
    inputs = {path: path.read_bytes() for path in Path().iterdir()}
    cli.json("report", "model.onnx", "--check", "2:4", code=1)
    report = cli.json("sparsify", "model.onnx", "-o", "out/sparse.onnx", "--keep-removed")
    before, after = onnx.load("model.onnx"), onnx.load("out/sparse.onnx")
    result = {tensor.name: torch.tensor(numpy_helper.to_array(tensor)) for tensor in after.graph.initializer}
    for name, array in arrays.items():
        assert same(
            result[name], n_of_m(torch.tensor(array), axis=axes[name]) if name in axes else torch.tensor(array)
        ), name
    assert after.graph.node == before.graph.node and report["by_name"]["table"]["skipped"] == "an embedding table"
    assert Path("out/sparse.onnx.data").exists() == bool(saving) and all(
        path.read_bytes() == data for path, data in inputs.items()
    )
    assert cli.json("report", "out/sparse.onnx", "--check", "2:4")["totals"]["bytes"] == report["totals"]["bytes"]
    cli.json("restore", "out/sparse.onnx", "-o", "back.onnx")
    assert all(map(same, run_onnx("back.onnx", x := torch.randn(2, 16, 3, 3)), run_onnx("model.onnx", x)))
    assert cli.json("sparsify", "model.onnx", "--include", "stem", "--dry-run")["coverage"]["tensors"] == 1


def test_what_an_onnx_file_cannot_do(cli):
    write_graph("model.onnx", save_as_external_data=True, location="out.onnx.data")
    cli.fails("sparsify", "model.onnx", "-o", "out.onnx", "--force", saying="is the input")
    cli.fails("sparsify", "model.onnx", "-o", "out.pt", saying=".onnx")
    for call in (("slim", "--keep", 0.5), ("sparsify", "--permute"), ("export", "-o", "x.pt")):
        cli.fails(*call, "model.onnx", saying="PyTorch checkpoint")
    Path("inner").mkdir()
    Path("inner/model.onnx").write_bytes(Path("model.onnx").read_bytes())
    cli.fails("report", "inner/model.onnx", saying="is missing")
    Path("inner/out.onnx.data").symlink_to("../out.onnx.data")
    cli.fails("report", "inner/model.onnx", saying="outside its folder")
    Path("cut.onnx").write_bytes(Path("model.onnx").read_bytes()[:300])
    cli.fails("report", "cut.onnx", saying="damaged")
