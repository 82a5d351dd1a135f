import json
from pathlib import Path

import pytest
import torch
from oracles import Net, n_of_m, save
from safetensors import safe_open
from safetensors.torch import save_file


def test_patterns_are_detected_from_the_weights_alone(cli):
    weight = torch.randn(64, 64, 3)
    two_way = torch.tensor([[1.0, 1, 0, 0], [0, 0, 1, 1]]).repeat(32, 16)[..., None] * weight
    expected = {
        "m4n2_1d": n_of_m(weight),
        "m4n1_1d": n_of_m(weight, 1, 4),
        "m8n4_1d": n_of_m(weight, 4, 8),
        "m8n2_1d": n_of_m(weight, 2, 8),
        "m4n2_2d": two_way,
        "unstructured": weight * (weight > 0),
        None: weight,
    }
    save({f"{name}.weight": tensor for name, tensor in expected.items()})
    assert [row["pattern"] for row in cli.json("report", "model.pt")["tensors"]] == list(expected)


def test_one_stray_weight_fails_the_check(cli):
    weight = n_of_m(torch.randn(2000, 512))
    weight[-1, -4:] = torch.tensor([-0.0, 1, 1, -0.0])
    save({"fc.weight": weight}, "good.pt")
    weight[-1, -1] = 1e-40
    save({"fc.weight": weight}, "bad.pt")
    assert "covers 1 tensor, 100.0%" in cli.json("report", "good.pt", "--check", "2:4")["checks"][0]["detail"]
    cli.json("report", "good.pt", "--check", "4:8")
    cli.json("report", "good.pt", "--check", "m4n2_2d_best", code=1)
    (check,) = cli.json("report", "bad.pt", "--check", "2:4", code=1)["checks"]
    assert not check["passed"] and "fc.weight" in check["detail"]
    assert "FAIL" in cli("report", "bad.pt", "--check", "2:4", "-q").out
    assert cli("report", "good.pt", "--check", "2:4", "-q").out == ""


def test_a_checkpoint_cannot_exempt_its_own_layers(cli):
    save(Net().state_dict())
    cli.json("sparsify", "model.pt", "--exclude", "fc", "-o", "some.pt")
    cli.json("report", "some.pt", "--check", "2:4", code=1)
    cli.json("report", "some.pt", "--check", "2:4", "--exclude", "fc")
    cli.json("sparsify", "model.pt", "-o", "all.safetensors")
    with safe_open("all.safetensors", "pt") as file:
        save_file(Net().state_dict(), "forged.safetensors", file.metadata())
    assert cli.json("report", "forged.safetensors", "--check", "2:4", code=1)["by_name"]["fc.weight"]["pattern"] is None


@pytest.mark.parametrize(("limit", "code"), [(0.5, 0), (0.49, 1), (50, 2)])
def test_max_density(cli, limit, code):
    save(Net().state_dict())
    cli.json("sparsify", "model.pt")
    assert cli("report", "model.sparse.pt", "--max-density", limit).code == code


def test_several_checkpoints_are_all_tried(cli):
    save(Net().state_dict())
    cli.json("sparsify", "model.pt")
    cli.json("report", "model.pt", "model.sparse.pt", "--check", "2:4", code=1)
    reports = cli.json("report", "gone.pt", "model.pt", "model.sparse.pt", "--check", "2:4", code=2)["reports"]
    assert "does not exist" in reports[0]["error"]
    assert [report["checks"][0]["passed"] for report in reports[1:]] == [False, True]


def test_json_is_alone_on_stdout_even_for_a_wrong_call(cli):
    for arguments in (["sparsify"], ["sparsify", "--patern", "2:4"], ["report", "x.pt", "--max-density", "half"]):
        result = cli(*arguments, "--json")
        report = json.loads(result.out)
        assert result.code == 2 and report["schema"] == 1 and report["error"] in result.err


def test_totals(cli):
    model = Net()
    save(model.state_dict())
    report = cli.json("sparsify", "model.pt")
    model.load_state_dict(torch.load("model.sparse.pt"))
    count = sum(p.numel() for p in model.parameters())
    nonzero = sum(int(p.count_nonzero()) for p in model.parameters())
    size = Path("model.sparse.pt").stat().st_size
    assert report["totals"].items() >= {"parameters": count, "nonzero": nonzero, "bytes": size}.items()
    assert report["totals"]["density"] == nonzero / count
    assert report["before"]["bytes"] == Path("model.pt").stat().st_size


def test_the_table_folds_fits_and_keeps_names_as_text(cli):
    state = {f"model.layers.{i}.mlp.up_proj.weight": torch.randn(8, 16) for i in range(30)}
    state |= {f"{name}.weight": torch.randn(8, 16) for name in ("[red]x", "<script>", "a|b", "\x1b[2J", "long" * 40)}
    save(state)
    text = cli("sparsify", "model.pt").out
    assert "model.layers.{0-29}.mlp.up_proj.weight x30" in text
    assert all(name in text for name in ("[red]x", "<script>", "a|b")) and "\x1b" not in text
    assert max(map(len, text.splitlines())) <= 80
    assert "needs recovery" in text
    assert "model.layers.17.mlp" in cli("report", "model.sparse.pt", "-v").out
