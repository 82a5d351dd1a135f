import argparse
import collections
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import ROOT, Net, assert_pruned, measured_run, n_of_m, same, save
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(("protocol", "key"), [(2, "state_dict"), (3, "model"), (4, "model_state_dict"), (5, "net")])
def test_training_checkpoints_keep_everything_else(cli, protocol, key, zipped):
    model = Net()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(2, 3, 8, 8)).sum().backward()
    optimizer.step()
    extras = {
        "args": argparse.Namespace(lr=0.1, tags={"a", "b"}, frozen=frozenset([1]), big=10**40),
        "best": np.float64(0.5),
        "path": Path("/data/é"),
        "counts": collections.Counter({(1, 2): 3}),
        "blob": b"\xff" * 70_000,
    }
    rest = {"optimizer": optimizer.state_dict(), "rng": torch.get_rng_state(), "curve": np.arange(5000.0)}
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": zipped}
    saved = save({key: model.state_dict(), **rest, **extras}, **options)
    report = cli.json("sparsify", "model.pt")
    result = torch.load("model.sparse.pt", weights_only=False)
    assert_pruned(saved[key], result[key], Net.AXES)
    assert {name: result[name] for name in extras} == extras
    torch.testing.assert_close(result["optimizer"]["state"], saved["optimizer"]["state"], rtol=0, atol=0)
    assert same(result["rng"], saved["rng"]) and (result["curve"] == saved["curve"]).all()
    assert result[key]._metadata == saved[key]._metadata
    assert zipfile.is_zipfile("model.sparse.pt") == zipped
    assert report["totals"]["parameters"] == sum(p.numel() for p in model.parameters())
    assert cli.json("report", "model.sparse.pt")["by_name"]["fc.weight"]["retained"] > 0.5


def test_output_loads_every_way_that_the_input_did(cli):
    state = save(Net().state_dict())
    cli.json("sparsify", "model.pt")
    for options in ({"weights_only": True}, {"mmap": True}):
        assert_pruned(state, torch.load("model.sparse.pt", **options), Net.AXES)
    with torch.utils.serialization.config.patch({"load.calculate_storage_offsets": True}):
        assert_pruned(state, torch.load("model.sparse.pt", mmap=True), Net.AXES)
    Net().load_state_dict(torch.load("model.sparse.pt"), strict=True)
    assert zipfile.ZipFile("model.sparse.pt").testzip() is None


class Trap:
    def __reduce__(self):
        return exec, ("open('ran', 'w')",)


def test_no_code_from_the_file_runs(cli):
    save({"model": Net().state_dict(), "hook": Trap()})
    cli.json("sparsify", "model.pt")
    cli.json("report", "model.sparse.pt", "--check", "2:4")
    assert not Path("ran").exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_a_whole_module_whose_class_is_not_importable(cli, monkeypatch, zipped):
    Path("private.py").write_text(
        "from torch import nn\nclass Up(nn.ConvTranspose2d): pass\nclass Table(nn.Embedding): pass\n"
    )
    with monkeypatch.context() as patch:
        patch.syspath_prepend(".")
        import private

        model = nn.Sequential(private.Table(16, 16), private.Up(16, 16, 2, bias=False), nn.Linear(16, 8))
        save(model, _use_new_zipfile_serialization=zipped)
    del sys.modules["private"]
    cli.json("sparsify", "model.pt", "--include", "type:Up", "--include", "type:Linear")
    assert "private" not in sys.modules
    monkeypatch.setitem(sys.modules, "private", private)
    result = torch.load("model.sparse.pt", weights_only=False)
    assert_pruned(model.state_dict(), result.state_dict(), {"1.weight": 0, "2.weight": 1})


@pytest.mark.filterwarnings("ignore")
def test_torchscript(cli):
    model = Net().eval()
    torch.jit.script(model).save("model.pt")
    cli.json("sparsify", "model.pt")
    assert_pruned(model.state_dict(), torch.jit.load("model.sparse.pt").state_dict(), Net.AXES)


def test_an_archive_that_was_zipped_again(cli):
    state = save(Net().state_dict(), "first.pt")
    with zipfile.ZipFile("first.pt") as old, zipfile.ZipFile("model.pt", "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    cli.json("sparsify", "model.pt")
    assert_pruned(state, torch.load("model.sparse.pt", mmap=True), Net.AXES)


def test_an_archive_without_checksums_gets_them(cli):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        save(Net().state_dict())
    cli.json("sparsify", "model.pt")
    assert zipfile.ZipFile("model.sparse.pt").testzip() is None


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "backbone.module."])
def test_prefixes_are_kept(cli, prefix):
    state = save({prefix + name: tensor for name, tensor in Net().state_dict().items()})
    cli.json("sparsify", "model.pt")
    assert_pruned(state, torch.load("model.sparse.pt"), {prefix + name: 1 for name in Net.AXES})


def test_every_copy_is_pruned_unless_key_picks_one(cli):
    moments = {"exp_avg": Net().state_dict(), "grads": Net().state_dict()}
    saved = save({"model": Net().state_dict(), "ema": {"momentum_encoder": Net().state_dict()}, **moments})
    for flags, model_axes in (((), Net.AXES), (("--key", "ema"), {})):
        cli.json("sparsify", "model.pt", "--force", *flags)
        result = torch.load("model.sparse.pt")
        assert_pruned(saved["model"], result["model"], model_axes)
        assert_pruned(saved["ema"]["momentum_encoder"], result["ema"]["momentum_encoder"], Net.AXES)
        for name in moments:
            assert_pruned(saved[name], result[name], {})
    cli.fails("report", "model.pt", "--key", "net", saying="It has model, ema.momentum_encoder")


def test_only_an_ema_module(cli):
    saved = save({"model": None, "ema": Net().half()})
    cli.json("sparsify", "model.pt")
    result = torch.load("model.sparse.pt", weights_only=False)
    assert_pruned(saved["ema"].state_dict(), result["ema"].state_dict(), Net.AXES)


def test_ema_copies_without_names(cli):
    shadow = [parameter.detach() for parameter in Net().parameters()]
    state = {f"model.{name}": tensor for name, tensor in Net().state_dict().items()}
    state["model_ema.fcweight"] = torch.randn(16, 32)
    save({"state_dict": state, "ema": {"decay": 0.9, "shadow_params": shadow}})
    cli.json("sparsify", "model.pt")
    result = torch.load("model.sparse.pt")
    assert_pruned(dict(enumerate(shadow)), dict(enumerate(result["ema"]["shadow_params"])), {4: 1, 6: 1})
    assert same(result["state_dict"]["model_ema.fcweight"], n_of_m(state["model_ema.fcweight"]))


def test_safetensors_keeps_its_metadata(cli):
    state = Net().bfloat16().state_dict()
    save_file(state, "model.safetensors", {"format": "pt", "note": 'é"'})
    cli.json("sparsify", "model.safetensors")
    assert_pruned(state, load_file("model.sparse.safetensors"), Net.AXES)
    with safe_open("model.sparse.safetensors", "pt") as file:
        assert file.metadata().items() >= {"format": "pt", "note": 'é"'}.items()


ANY_TYPE = [torch.bool, torch.int8, torch.int64, torch.uint16, torch.float16, torch.float8_e4m3fnuz, torch.complex64]


@given(
    st.lists(st.tuples(st.sampled_from(ANY_TYPE), st.lists(st.integers(0, 5), max_size=3)), max_size=5),
    st.sampled_from([".pt", ".safetensors"]),
    st.sampled_from([".pt", ".safetensors"]),
    st.text(st.characters(codec="utf-8", exclude_characters="."), min_size=1, max_size=8),
)
def test_any_tensor_survives_any_pair_of_formats(cli, extras, source, target, name):
    state = {f"extra.{i}": (torch.rand(shape) * 9).to(dtype) for i, (dtype, shape) in enumerate(extras)}
    state[f"x {name} x.weight"] = torch.randn(8, 16).to(torch.float8_e5m2)
    (torch.save if source == ".pt" else save_file)(state, f"in{source}")
    cli.json("sparsify", f"in{source}", "-o", f"out{target}", "--force")
    result = torch.load("out.pt", mmap=True) if target == ".pt" else load_file("out.safetensors")
    assert_pruned(state, result, {f"x {name} x.weight": 1})


def test_conversion_takes_one_state_dict_and_says_so(cli):
    saved = save({"model": Net().to(memory_format=torch.channels_last).state_dict(), "ema": Net().state_dict()})
    cli.fails("sparsify", "model.pt", "-o", "out.safetensors", saying="with --key")
    report = cli.json("sparsify", "model.pt", "-o", "out.safetensors", "--key", "model")
    assert "state dict alone" in report["notes"][0]
    assert_pruned(saved["model"], load_file("out.safetensors"), Net.AXES)
    assert cli.json("report", "out.safetensors")["by_name"]["fc.weight"]["retained"]


@pytest.mark.filterwarnings("ignore")
def test_tensors_without_plain_elements_are_carried_and_named(cli):
    odd = {
        "graph.weight": torch.eye(16).to_sparse(),
        "quantized.weight": torch.quantize_per_tensor(torch.randn(8, 16), 0.1, 0, torch.qint8),
        "wide.weight": torch.randn(8, 16, dtype=torch.complex128),
    }
    save({"fc.weight": nn.Parameter(torch.randn(8, 16)), **odd})
    assert "graph.weight (a sparse tensor)" in cli.json("sparsify", "model.pt")["notes"][0]
    result = torch.load("model.sparse.pt")
    for name, tensor in odd.items():
        torch.testing.assert_close(result[name], tensor, rtol=0, atol=0)
    cli.fails("sparsify", "model.pt", "-o", "out.safetensors", saying="would lose it")


@pytest.mark.parametrize(
    ("name", "output"),
    [("best", "best.sparse"), ("a.pth.tar", "a.sparse.pth.tar"), ("x.safetensors", "x.sparse.safetensors")],
)
def test_a_torch_file_under_any_name(cli, name, output):
    state = save(Net().state_dict(), name)
    assert cli.json("sparsify", name)["output"] == output
    with Path(output).open("rb") as file:
        assert_pruned(state, torch.load(file), Net.AXES)


def test_an_archive_over_4_gb_in_little_memory():
    # Holes in the file stand for the zeros, so making it costs no time; the output is real.
    with torch.serialization.skip_data():
        save({"table": torch.empty(2**32 + 64, dtype=torch.uint8), "fc.weight": torch.empty(8, 16)})
    weight = torch.randn(8, 16)
    offset = torch.load("model.pt", map_location="meta")["fc.weight"].untyped_storage()._checkpoint_offset
    with Path("model.pt").open("r+b") as file:
        file.seek(offset)
        file.write(weight.numpy().tobytes())
    try:
        code, megabytes = measured_run("sparsify", "model.pt")
        assert code == 0 and megabytes < 150
        result = torch.load("model.sparse.pt", mmap=True)
        assert same(result["fc.weight"], n_of_m(weight)) and result["table"].numel() == 2**32 + 64
        assert zipfile.ZipFile("model.sparse.pt").read("model/data/1") == n_of_m(weight).numpy().tobytes()
        assert measured_run("report", "model.sparse.pt", "--check", "2:4")[0] == 0
    finally:
        Path("model.sparse.pt").unlink(missing_ok=True)


def test_torch_is_never_imported():
    save(Net().state_dict())
    Path("prunecli.yaml").write_text("sparsify: {pattern: unstructured, density: 0.5, scope: global}")
    program = "import prunecli, sys; prunecli.report(prunecli.sparsify('model.pt').output); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert "numpy" in modules.split() and "torch" not in modules.split()


def test_a_plain_pickle_is_named(cli):
    Path("model.pkl").write_bytes(pickle.dumps(Net().state_dict()))
    cli.fails("report", "model.pkl", saying="plain pickle")


@pytest.mark.parametrize("name", ["manifest-v1.pt", "manifest-v1.safetensors"])
def test_released_formats_still_open(cli, name):
    row = cli.json("report", ROOT / "tests/fixtures" / name, "--check", "2:4")["by_name"]["fc.weight"]
    assert (row["pattern"], row["retained"]) == ("m4n2_1d", pytest.approx(4192 / 8256))
    cli.json("restore", ROOT / "tests/fixtures" / name, "-o", "dense.safetensors")
    assert same(load_file("dense.safetensors")["fc.weight"], torch.arange(1.0, 129).reshape(8, 16))


def test_removed_values_of_a_calibrated_run_still_open(cli):
    cli.json("restore", ROOT / "tests/fixtures/removed-v2.safetensors", "-o", "dense.safetensors")
    assert same(load_file("dense.safetensors")["weight"], torch.arange(1.0, 129).reshape(8, 16))


@pytest.mark.parametrize(
    ("manifest", "code"),
    [('{"version": 99}', 2), ("[" * 100_000, 0), ('{"version":1,"spec":{},"tensors":{"fc.weight":[7]}}', 0)],
    ids=["newer", "deep", "malformed"],
)
def test_the_manifest_is_not_trusted(cli, manifest, code):
    save_file({"fc.weight": torch.randn(8, 16)}, "model.safetensors", {"prunecli": manifest})
    assert cli("report", "model.safetensors").code == code
