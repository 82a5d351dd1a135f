import json
import os
import subprocess
from pathlib import Path

import pytest
import timm
import torch
import transformers
from oracles import Net, assert_pruned, command, n_of_m, same, save
from safetensors.torch import load_file, save_file

SMALL = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = SMALL | {"intermediate_size": 48, "num_key_value_heads": 2, "pad_token_id": 0}
MODELS = {
    "llama": DECODER | {"tie_word_embeddings": True},
    "gpt2": {"vocab_size": 64, "n_embd": 32, "n_layer": 2, "n_head": 2},
    "mixtral": DECODER | {"num_local_experts": 8},
    "qwen3_moe": DECODER | {"num_experts": 8, "moe_intermediate_size": 16},
    "gpt_oss": DECODER | {"num_local_experts": 8, "head_dim": 16, "intermediate_size": 32},
}


def expected_axis(model, name):
    module = model.get_submodule(name.rpartition(".")[0])
    if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return 1 if model.config.model_type == "gpt_oss" else 2
    if not name.endswith(".weight") or "lm_head" in name:
        return None
    return {"Linear": 1, "Conv1D": 0}.get(type(module).__name__)


@pytest.mark.parametrize("family", MODELS)
def test_sharded_hugging_face_folders(cli, family):
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **MODELS[family]))
    model.save_pretrained("model", max_shard_size="20KB")
    assert len(list(Path("model").glob("*.safetensors"))) > 1
    report = cli.json("sparsify", "model/")
    result = transformers.AutoModelForCausalLM.from_pretrained("model.sparse")
    axes = {name: axis for name in model.state_dict() if (axis := expected_axis(model, name)) is not None}
    assert_pruned(model.state_dict(), result.state_dict(), axes)
    assert report["totals"]["parameters"] == model.num_parameters()
    assert Path("model.sparse/config.json").read_bytes() == Path("model/config.json").read_bytes()
    cli.json("report", "model.sparse", "--check", "2:4")


def test_a_timm_folder_keeps_no_dense_copy(cli):
    model = timm.create_model("test_resnet", num_classes=8)
    timm.models._hub.save_for_hf(model, "model", safe_serialization="both")
    Path("model/tf_model.h5").write_bytes(b"dense")
    save({"state": {}, "param_groups": []}, "model/optimizer.pt")
    assert "tf_model.h5" in cli.json("sparsify", "model", "-o", "out")["notes"][0]
    assert sorted(os.listdir("out")) == ["config.json", "model.safetensors", "optimizer.pt", "pytorch_model.bin"]
    result = timm.create_model("local-dir:out", pretrained=True)
    assert same(result.fc.weight, n_of_m(model.fc.weight))
    assert_pruned(load_file("out/model.safetensors"), torch.load("out/pytorch_model.bin"), {})


@pytest.fixture
def sharded():
    Path("model").mkdir()
    state = Net().state_dict()
    weight_map = {name: f"pytorch_model-0000{1 + i % 2}-of-00002.bin" for i, name in enumerate(state)}
    for shard in set(weight_map.values()):
        save({name: state[name] for name in state if weight_map[name] == shard}, f"model/{shard}")
    Path("model/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return state


def test_shards_to_one_file_and_back_to_dense(cli, sharded):
    cli.json("sparsify", "model", "-o", "one.safetensors")
    assert_pruned(sharded, load_file("one.safetensors"), Net.AXES)
    cli.json("sparsify", "model", "--keep-removed")
    cli.json("restore", "model.sparse", "-o", "dense.pt")
    assert_pruned(sharded, torch.load("dense.pt"), {})


@pytest.mark.parametrize(
    ("shard", "message"),
    [("gone.bin", "is missing"), ("../outside.bin", "outside its folder"), ("/tmp/x.bin", "outside its folder")],
)
def test_a_wrong_index(cli, sharded, shard, message):
    save(sharded, "outside.bin")
    Path("model/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": {"fc.weight": shard}}))
    cli.fails("sparsify", "model", saying=message)


def test_shards_without_their_index(cli, sharded):
    Path("model/pytorch_model.bin.index.json").unlink()
    cli.fails("report", "model", saying="No index file")


def test_replacing_a_folder(cli, sharded):
    cli.json("sparsify", "model")
    cli.fails("sparsify", "model", saying="--force")
    cli.json("sparsify", "model", "--force", "--pattern", "1:4")
    cli.json("report", "model.sparse", "--check", "1:4")
    Path("photos").mkdir()
    Path("photos/cat.jpg").touch()
    for output in ("photos", ".", "model/inside"):
        assert cli("sparsify", "model", "-o", output, "--force").code == 2
    assert sorted(os.listdir()) == ["model", "model.sparse", "photos"] and Path("photos/cat.jpg").exists()


def test_a_hub_model_from_the_cache():
    repository, commit = Path("cache/models--team--tiny"), "a" * 40
    for folder in ("blobs", "refs", f"snapshots/{commit}"):
        (repository / folder).mkdir(parents=True)
    state = Net().state_dict()
    save_file(state, repository / "blobs/weights")
    (repository / "refs/v1").write_text(commit)
    (repository / f"snapshots/{commit}/model.safetensors").symlink_to("../../blobs/weights")
    offline = os.environ | {"HF_HUB_CACHE": str(Path("cache").resolve()), "HF_HUB_OFFLINE": "1"}
    subprocess.run(command("sparsify", "hf://team/tiny@v1"), env=offline, check=True)
    assert_pruned(state, load_file("tiny.sparse/model.safetensors"), Net.AXES)
    assert_pruned(state, load_file(repository / "blobs/weights"), {})
    for reference, code, message in (("hf://team/other", 3, "not in the cache"), ("hf://a/b/../c", 2, "org/name")):
        result = subprocess.run(command("report", reference), env=offline, capture_output=True, text=True)
        assert result.returncode == code and message in result.stderr
