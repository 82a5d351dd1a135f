from pathlib import Path

import pytest
import torch
from oracles import Net, assert_pruned, n_of_m, same, save
from safetensors.torch import load_file


@pytest.mark.parametrize("output", ["out.pt", "out.safetensors"])
def test_restore_gives_back_every_bit(cli, output):
    state = Net().half().to(memory_format=torch.channels_last).state_dict()
    state["fc.weight"][0, :6] = -0.0
    save(state)
    cli.json("sparsify", "model.pt", "--keep-removed", "-o", output)
    assert cli.json("restore", output, "--dry-run")["coverage"]["density"] > 0.99
    report = cli.json("restore", output)
    assert report["before"]["density"] < report["totals"]["density"]
    assert_pruned(state, (torch.load if output == "out.pt" else load_file)(report["output"]), {})


def test_remask_starts_from_the_dense_weights(cli):
    state = save(Net().state_dict())
    cli.json("sparsify", "model.pt", "--pattern", "1:4", "--keep-removed")
    cli.json("sparsify", "model.sparse.pt", "--remask", "--keep-removed", "-o", "again.pt")
    assert_pruned(state, torch.load("again.pt"), Net.AXES)
    cli.json("restore", "again.pt")
    assert_pruned(state, torch.load("again.restored.pt"), {})
    assert not list(Path().glob(".*"))


def test_restore_after_training_keeps_what_was_learned(cli):
    dense = save(Net().state_dict())["fc.weight"]
    cli.json("sparsify", "model.pt", "--keep-removed")
    trained = torch.load("model.sparse.pt")
    trained["fc.weight"] *= -2
    save(trained, "trained.pt")
    cli.json("restore", "trained.pt", "--removed", "model.sparse.pt.removed")
    expected = torch.where(n_of_m(dense) != 0, -2 * dense, dense)
    assert same(torch.load("trained.restored.pt")["fc.weight"], expected)


def test_the_wrong_removed_values_are_refused(cli):
    save(Net().state_dict())
    save(Net().state_dict(), "other.pt")
    cli.json("sparsify", "other.pt")
    cli.fails("restore", "other.sparse.pt", saying="--keep-removed")
    cli.json("sparsify", "model.pt", "--keep-removed")
    cli.fails("restore", "other.sparse.pt", "--removed", "model.sparse.pt.removed", saying="does not belong")
    cli.fails("restore", "other.sparse.pt", "--removed", "missing", saying="missing")
    cli.json("sparsify", "model.pt", "--pattern", "1:4", "--force")  # leaves the 2:4 run's file behind
    cli.fails("restore", "model.sparse.pt", saying="were not kept")
