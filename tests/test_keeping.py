"""Nothing is lost: each tensor and file is intact, changed as asked, or named as left out."""

import copy
import json
import os
import pickle
import resource
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import Net, command, holds, randomised, same, save
from safetensors.torch import load_file, save_file
from test_calibration import MODEL, Residual, error, samples
from test_folders import MODELS
from torch import nn

import prunecli
from prunecli.checkpoint import hub
from prunecli.checkpoint.destination import claimed

ODD_NAMES = ["masks", "moments", "optimizer", "encoder_momentum", "exp_avg", "ema", "grads", "state", "opt", "fc"]


class Scaled(nn.Sequential):
    gain = 1.0

    def get_extra_state(self):
        return {"gain": self.gain}

    def set_extra_state(self, state):
        self.gain = state["gain"]

    def forward(self, x):
        return super().forward(self.gain * x)


def network(names, has_extra=False):
    sizes = zip(names, (16, 48, 32), (48, 32, 8), strict=True)
    layers = OrderedDict((name, nn.Sequential(nn.Linear(a, b), nn.Tanh())) for name, a, b in sizes)
    return (Scaled if has_extra else nn.Sequential)(layers)


def stepped(model):
    optimizer = torch.optim.Adam(model.parameters())
    sum(parameter.square().sum() for parameter in model.parameters()).backward()
    optimizer.step()
    return optimizer.state_dict()


def leaves(value, place=""):
    if isinstance(value, dict):
        return {name: leaf for key, item in value.items() for name, leaf in leaves(item, f"{place}{key}.").items()}
    return {place[:-1]: value}


def contents(path):
    """Every tensor, value and other file, by a name that a report may give."""
    found = {}
    for file in [path] if path.is_file() else sorted(own for own in path.rglob("*") if own.is_file()):
        name = "" if path.is_file() else file.relative_to(path).as_posix()
        if file.suffix in (".pt", ".bin", ".safetensors") and not file.name.startswith("openvino"):
            values = leaves(load_file(file) if file.suffix == ".safetensors" else torch.load(file))
            found |= {f"{name}/{key}".lstrip("/"): value for key, value in values.items()}
        else:
            found[name] = file.read_bytes()
    return found


def is_same(first, second):
    return same(first, second) if torch.is_tensor(first) and torch.is_tensor(second) else first == second


SIDE_FILES = ["README.md", "train.py", "data/x.csv", ".git/HEAD", "model.engine", "openvino_model.bin", "m.onnx.data"]
JOBS = {
    "sparsify": (prunecli.sparsify, {}),
    "permute": (prunecli.sparsify, {"permute": True, "effort": "fast"}),
    "calibrate": (prunecli.sparsify, {"calibration": "x.npz", "effort": "fast"}),
    "slim": (prunecli.slim, {"keep": 0.6}),
    "finetune": (prunecli.finetune, {"train": "x.npz", "steps": 1}),
    "export": (prunecli.export, {"key": "state_dict"}),
}


@settings(max_examples=120)
@given(
    names=st.lists(st.sampled_from(ODD_NAMES), min_size=3, max_size=3, unique=True),
    has_extra=st.booleans(),
    parts=st.sets(st.sampled_from(["optimizer", "ema", "rival", "critic", "critic_optimizer", "epoch", "mean"])),
    side_files=st.none() | st.sets(st.sampled_from([*SIDE_FILES, "checkpoint-5/model.pt", "best.pt"])),
    job=st.sampled_from(list(JOBS)),
)
def test_everything_is_intact_changed_as_asked_or_named(names, has_extra, parts, side_files, job):
    os.chdir(tempfile.mkdtemp(dir=Path.cwd().parent))
    torch.manual_seed(0)
    np.savez("x.npz", x=samples(24, 16).numpy(), y=np.arange(24) % 8)
    model, critic = network(names, has_extra), nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 1))
    model.gain = 0.5
    others = {
        "optimizer": stepped(model),
        "ema": {k: t * 0.9 if torch.is_tensor(t) else t for k, t in model.state_dict().items()},
        "rival": network(names, has_extra).state_dict(),
        "critic_optimizer": stepped(critic),
        "critic": critic.state_dict(),
        "epoch": 3,
        "mean": torch.randn(3),
    }
    saved = {"state_dict": model.state_dict()} | {name: others[name] for name in sorted(parts)}
    source = Path("model.pt" if side_files is None else "model")
    inside = "" if side_files is None else "pytorch_model.bin"
    for name in [inside, *sorted(side_files or ())]:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        is_weights = name in (inside, "best.pt", "checkpoint-5/model.pt")
        torch.save(saved if name == inside else others["rival"], source / name) if is_weights else None
        (source / name).write_text(name) if not is_weights else None
    before = contents(source)

    function, options = JOBS[job]
    options = options | ({"key": f"{inside}.state_dict"} if inside and job == "export" else {})
    output = Path("out.pt" if not inside or job == "export" else "out")
    report = function(source, output=output, model=network(names, has_extra), input_shape=(1, 16), **options)

    assert all(is_same(value, before[name]) for name, value in contents(source).items())
    own = f"{inside}/state_dict.".lstrip("/")
    after = {own + k: v for k, v in contents(output).items()} if job == "export" else contents(output)
    named = tuple(
        entry.name.replace(f"{inside}.", f"{inside}/", 1) if inside else entry.name for entry in report.left_out
    )
    pruned = {row.name.rpartition("/")[2] for row in report.tensors if row.pattern}
    for name, value in before.items():
        is_models = name.startswith((own, own.replace("state_dict", "ema")))
        if name not in after:
            assert name.startswith(named) and not name.startswith(own), name
            assert "critic" not in name or job == "export"
        elif not is_same(value, after[name]):
            is_masked = name.endswith(tuple(pruned)) and holds(after[name])
            assert (is_models and job != "sparsify") or (is_masked and after[name].mul(after[name] - value).eq(0).all())
    if job != "slim":
        result = torch.load(output / inside if output.is_dir() else output)
        (fresh := network(names, has_extra)).load_state_dict(result.get("state_dict", result))
        assert not has_extra or fresh.gain == 0.5


def test_only_our_own_output_is_ever_replaced(cli):
    Path("src").mkdir()
    save_file(Net().state_dict(), "src/model.safetensors")
    Path("src/notes.txt").write_text("theirs")
    for _ in range(2):
        cli.json("sparsify", "src", "-o", "project", "--force")
    for name in ("train.py", ".git/HEAD", "notes.txt"):
        shutil.copytree("project", "changed", dirs_exist_ok=True)
        Path("changed", name).parent.mkdir(exist_ok=True)
        Path("changed", name).write_text("mine")
        for force in ((), ("--force",)):
            assert "--force" not in cli.fails("sparsify", "src", "-o", "changed", *force, saying=name).err
        assert Path("changed", name).read_text() == "mine"
        shutil.rmtree("changed")
    save(Net().state_dict(), "trained.pt")
    cli.fails("sparsify", "src", "-o", "trained.pt", "--force", saying="will not be replaced")
    for name in ("net.onnx", "net.pt2"):
        for _ in range(2):
            prunecli.export(Net(), output=name, input_shape=(1, 3, 8, 8), force=True)


def llama(seed):
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model("llama", **MODELS["llama"]))


@pytest.mark.parametrize("job", [("slim", "--keep", 0.5), ("finetune", "--train", "x.npz", "--steps", 1)])
def test_other_models_in_a_folder_keep_their_weights_or_are_named(cli, job):
    np.savez("x.npz", x=np.random.randint(64, size=(8, 12)))
    (model := llama(0)).save_pretrained("model")
    for seed, name in enumerate(("checkpoint-500", "reward_model"), 1):
        llama(seed).save_pretrained(f"model/{name}")
    renamed = {f"w{index}": tensor.clone() for index, tensor in enumerate(model.parameters())}
    save_file(renamed, "model/consolidated.safetensors")
    torch.save(llama(3).state_dict(), "model/best.pth")
    torch.save(model.state_dict(), "model/pytorch_model.bin")
    report = cli.json(job[0], "model", *job[1:], "-o", "out")
    for name in ("checkpoint-500", "reward_model"):
        kept, original = (transformers.AutoModelForCausalLM.from_pretrained(f"{f}/{name}") for f in ("out", "model"))
        assert all(map(same, kept.parameters(), original.parameters()))
    gone = {path.name for path in Path("model").iterdir()} - {path.name for path in Path("out").iterdir()}
    assert gone == {entry["name"] for entry in report["left_out"]} and "consolidated.safetensors" in gone
    assert ("best.pth" in gone) == (job[0] == "slim")
    first, second = (type(model).from_pretrained("out", use_safetensors=choice) for choice in (True, False))
    assert all(map(same, first.parameters(), second.parameters()))
    assert not all(map(same, first.parameters(), model.parameters()))


def test_every_weight_file_of_a_folder_is_pruned_or_fails_the_check(cli):
    Path("model").mkdir()
    save_file(Net().state_dict(), "model/model.safetensors")
    for name in ("ema.pt", "best.pth", "last.ckpt", "snapshot"):
        save({"state_dict": Net().state_dict()}, f"model/{name}")
    for name in ("openvino_model.bin", "model.engine"):
        Path("model", name).write_bytes(b"\1" * 100)
    report = cli.json("sparsify", "model")
    assert {entry["name"] for entry in report["left_out"]} == {"openvino_model.bin", "model.engine"}
    for name in ("ema.pt", "best.pth", "last.ckpt", "snapshot"):
        assert holds(torch.load(f"model.sparse/{name}")["state_dict"]["fc.weight"])
    cli.json("report", "model.sparse", "--check", "2:4")
    shutil.copy("model/model.engine", "model.sparse")
    assert "model.engine" in cli.json("report", "model.sparse", "--check", "2:4", code=1)["checks"][0]["detail"]


@pytest.mark.parametrize("job", [("sparsify",), ("sparsify", "--permute"), ("slim", "--keep", 0.8)])
@pytest.mark.parametrize("is_whole", [True, False])
def test_each_copy_is_repaired_from_its_own_weights(cli, job, is_whole):
    model = randomised(Residual())
    with torch.no_grad():
        for parameter in (average := copy.deepcopy(model)).parameters():
            parameter.add_(0.3 * parameter.std() * torch.randn_like(parameter))
    kept = average.state_dict() if is_whole else {k: p.detach() for k, p in average.named_parameters()}
    save({"model": model.state_dict(), "ema": kept})
    np.savez("x.npz", x=samples(96, 3, 8, 8).numpy())
    cli.json(job[0], "model.pt", *job[1:], *MODEL, "--calibration", "x.npz", "--effort", "fast", "-o", "out.pt")
    result, x = torch.load("out.pt"), samples(100, 3, 8, 8, seed=1)
    save(result["model"] | result["ema"], "ema.pt")
    repaired = prunecli.load("ema.pt", model=Residual())
    assert error(repaired, average, x) < error(model, average, x) / 3


def test_a_hub_model_arrives_with_every_component(monkeypatch):
    import huggingface_hub

    files = ["pytorch_model.bin", "2_Dense/model.safetensors", "2_Dense/pytorch_model.bin", "onnx/model.onnx"]

    def snapshot_download(repository, allow_patterns, **options):
        for name in allow_patterns:
            Path("cache", name).parent.mkdir(parents=True, exist_ok=True)
            (save_file if name.endswith("safetensors") else torch.save)(Net().state_dict(), f"cache/{name}")
        return "cache"

    monkeypatch.setattr(hub, "_list_files", lambda *_: (files, True))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    assert {entry.name for entry in prunecli.sparsify("hf://team/tiny").left_out} == set(files[2:])
    assert holds(torch.load("tiny.sparse/pytorch_model.bin")["fc.weight"])
    assert holds(load_file("tiny.sparse/2_Dense/model.safetensors")["fc.weight"])
    prunecli.sparsify("hf://team/tiny/2_Dense")
    assert os.listdir("2_Dense.sparse") == ["model.safetensors"]


def test_more_shards_than_a_process_may_hold_open():
    Path("model").mkdir()
    shards = {f"l{index}.proj.weight": f"model-{index:05}-of-00163.safetensors" for index in range(163)}
    for key, name in shards.items():
        save_file({key: torch.randn(8, 16)}, f"model/{name}")
    Path("model/model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))

    def limit_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))

    subprocess.run(command("sparsify", "model", "-q"), preexec_fn=limit_files, check=True)
    assert all(holds(load_file(f"model.sparse/{name}")[key]) for key, name in shards.items())


@pytest.mark.parametrize(
    "job",
    [
        ("export", "-o", "out.pt2"),
        ("export", "-o", "out.onnx"),
        ("finetune", "--train", "x.npz", "--epochs", 2),
        ("sparsify", "--calibration", "x.npz", "--effort", "fast"),
    ],
)
def test_a_full_disk_is_named(job):
    save(Net().state_dict())
    np.savez("x.npz", x=np.ones((16, 3, 8, 8), "f"), y=np.zeros(16, int))

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))

    arguments = command(job[0], "model.pt", *job[1:], "--model", "oracles:Net", "--input-shape", "1,3,8,8")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONDONTWRITEBYTECODE": "1"}
    result = subprocess.run(arguments, preexec_fn=limit_file_size, capture_output=True, text=True, env=environment)
    assert result.returncode == 3 and "Cannot write" in result.stderr, result.stderr
    assert {name for name in os.listdir() if not name.endswith(".log.jsonl")} == {"model.pt", "x.npz"}


def test_a_second_run_to_one_output_is_refused(cli):
    save(Residual().state_dict())
    np.savez("x.npz", x=np.ones((16, 3, 8, 8), "f"), y=np.zeros(16, int))
    with claimed(Path("model.tuned.pt")):
        cli.fails("finetune", "model.pt", *MODEL, "--train", "x.npz", saying="Another run")


def test_force_keeps_what_was_put_beside_an_output(cli):
    llama(0).save_pretrained("source")
    save_file(Net().state_dict(), "a.safetensors")
    cli.json("sparsify", "a.safetensors", "-o", "models/")
    save_file(Net().state_dict(), "models/mine.safetensors")
    cli.fails("sparsify", "source", "-o", "models", "--force", saying="mine.safetensors")


def test_side_files_without_layers_stand_in_no_ones_way(cli):
    llama(0).save_pretrained("model")
    torch.save({"logits": torch.randn(7, 5)}, "model/eval_logits.pt")
    Path("model/vocab.pt").write_bytes(pickle.dumps({"a": 1}))
    with zipfile.ZipFile("model/eval.zip", "w") as archive:
        archive.writestr("eval/data.csv", "a")
    assert not cli.json("sparsify", "model")["left_out"]
    for name in ("vocab.pt", "eval.zip"):
        assert Path("model.sparse", name).read_bytes() == Path("model", name).read_bytes()
    assert same(*(torch.load(f"{folder}/eval_logits.pt")["logits"] for folder in ("model", "model.sparse")))
    cli.json("report", "model.sparse", "--check", "2:4")
    assert cli.json("export", "model.sparse", "--pack")["export"]["packed_tensors"]


def test_training_replaces_no_unrelated_network_for_its_name():
    model, other = (network("abc") for _ in range(2))
    save({"model": model.state_dict(), "ema_teacher": other.state_dict()})
    report = prunecli.finetune("model.pt", model=model, key="model", train=[(torch.randn(16), 1)] * 8, steps=1)
    assert all(map(same, torch.load(report.output)["ema_teacher"].values(), other.state_dict().values()))
