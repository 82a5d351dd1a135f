from pathlib import Path

import pytest
import torch
from oracles import Net, assert_pruned, save

SPEC = "checkpoint: model.pt  # café\nsparsify:\n  pattern: 2:4\n  exclude: [fc]\n"


@pytest.fixture(autouse=True)
def state(own_folder):
    return save(Net().state_dict())


@pytest.mark.parametrize(
    "content",
    [
        SPEC.encode(),
        SPEC.encode("utf-8-sig"),
        SPEC.encode("utf-16"),
        SPEC.replace("\n", "\r\n").encode(),
        f"---\n{SPEC}report:\n...\n".encode(),
        SPEC.replace("[fc]", "fc").rstrip().encode(),
        b"report: &shared {exclude: [fc]}\nsparsify: {<<: *shared, checkpoint: model.pt}",
    ],
    ids=["plain", "bom", "utf16", "crlf", "markers", "one glob", "merge"],
)
def test_everyday_spellings(cli, state, content):
    Path("prunecli.yaml").write_bytes(content)
    assert "prunecli.yaml" in cli("sparsify").err
    assert_pruned(state, torch.load("model.sparse.pt"), {"conv.weight": 1})


def test_numbers_and_names_mean_what_was_typed(cli):
    save({"1.1.weight": torch.randn(100, 100), "1.10.weight": torch.randn(100, 100)})
    Path("prunecli.yaml").write_text("sparsify: {pattern: unstructured, density: 1e-2, include: [1.10]}")
    assert [row["density"] for row in cli.json("sparsify", "model.pt")["tensors"]] == [1, 0.01]


def test_flags_replace_the_spec(cli, state):
    Path("prunecli.yaml").write_text("sparsify: {pattern: unstructured, density: 0.1, exclude: [fc]}")
    cli.json("sparsify", "model.pt", "--pattern", "2:4", "--exclude", "conv")
    assert_pruned(state, torch.load("model.sparse.pt"), {"fc.weight": 1})
    assert cli.json("sparsify", "model.pt", "--no-config", "--force")["spec"] is None
    assert_pruned(state, torch.load("model.sparse.pt"), Net.AXES)


def test_paths_are_relative_to_the_spec(cli, state):
    Path("specs").mkdir()
    Path("specs/beside.py").write_text("def mask(weight):\n    return weight > 0\n")
    Path("specs/a.yaml").write_text("checkpoint: ../model.pt\nsparsify: {output: out.pt, pattern: 'beside.py:mask'}")
    cli.json("sparsify", "-c", "specs/a.yaml")
    assert torch.equal(torch.load("specs/out.pt")["fc.weight"], state["fc.weight"].relu())


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}]\n" for i in range(30))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("sparsify:\n  patern: 2:4", "line 2: unknown key 'sparsify.patern'. Did you mean 'pattern'?"),
        ("pattern: 2:4", "Did you mean 'sparsify.pattern'?"),
        ("sparsify:\n  scope: layer\n  scope: global", "line 3: sparsify.scope is given twice"),
        ("sparsify:\n  density: lots", "line 2: sparsify.density should be a valid number"),
        ("sparsify:\n  density: 30", "line 2: sparsify.density is 30"),
        ("sparsify:\n  pattern: 4:2", "line 2: sparsify.pattern is wrong"),
        ("sparsify:\n  pattern: [2, 4]", "line 2: sparsify.pattern should be"),
        ("sparsify: {axes: {fc: 5}}", "it has 2 axes"),
        ("sparsify: {density: 0.5}", "Add --pattern unstructured"),
        ("sparsify: {pattern: unstructured}", "Add --density"),
        ("sparsify: yes", "should hold keys"),
        ("sparsify:\n\tpattern: 2:4", "line 2: not valid YAML"),
        ("- a list", "a mapping"),
        ("a: &a [*a]", "limited to"),
        pytest.param(BOMB, "limited to", id="aliases"),
        pytest.param("[" * 5000, "nested", id="deep"),
    ],
)
def test_wrong_specs(cli, content, message):
    Path("prunecli.yaml").write_text(content)
    cli.fails("sparsify", "model.pt", saying=message)
