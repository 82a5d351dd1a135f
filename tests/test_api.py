import copy

import pytest
import torch
from oracles import Net, assert_pruned, n_of_m, save
from safetensors.torch import load_file
from torch import nn

import prunecli


def test_the_functions_return_what_the_commands_print(cli, tmp_path):
    save(Net().state_dict())
    report = prunecli.sparsify(tmp_path / "model.pt", exclude="fc", output=tmp_path / "out.pt")
    printed = cli.json("sparsify", tmp_path / "model.pt", "--exclude", "fc", "-o", tmp_path / "out.pt", "--force")
    assert report.to_dict().items() <= printed.items()
    assert not prunecli.report("out.pt", check="2:4").passed
    with pytest.raises(prunecli.InputError, match="already exists"):
        prunecli.sparsify("model.pt", output="out.pt")


def test_a_live_module_changes_in_place(tmp_path):
    model = Net().to(memory_format=torch.channels_last)
    before, parameter = copy.deepcopy(model.state_dict()), model.fc.weight
    prunecli.sparsify(model, dry_run=True)
    assert_pruned(before, model.state_dict(), {})
    assert prunecli.sparsify(model).output is None and not list(tmp_path.iterdir())
    assert_pruned(before, model.state_dict(), Net.AXES)
    assert model.fc.weight is parameter and prunecli.report(model, check="2:4").passed


def test_a_live_module_says_what_its_layers_are():
    model = nn.Sequential(nn.Embedding(16, 16), nn.ConvTranspose2d(16, 16, 1), nn.Linear(16, 16), nn.Linear(16, 16))
    model[3].weight = model[0].weight
    before = copy.deepcopy(model.state_dict())
    prunecli.sparsify(model)
    assert_pruned(before, model.state_dict(), {"1.weight": 0, "2.weight": 1})


def test_a_live_module_with_weight_norm_and_a_mask_function():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(16, 8))
    expected = n_of_m(layer.weight)
    prunecli.sparsify(layer, pattern=lambda weight: n_of_m(weight) != 0)
    torch.testing.assert_close(layer.weight, expected)


def test_a_failure_leaves_a_live_module_as_it_was():
    model = Net()
    model.fc.weight.data[0, 0] = float("nan")
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(prunecli.InputError, match="NaN"):
        prunecli.sparsify(model)
    assert_pruned(before, model.state_dict(), {})


def test_a_live_module_can_be_saved_and_restored():
    model = Net()
    before = copy.deepcopy(model.state_dict())
    prunecli.sparsify(model, output="out.safetensors", keep_removed=True)
    assert_pruned(before, load_file("out.safetensors"), Net.AXES)
    prunecli.restore(model, removed="out.safetensors.removed")
    assert_pruned(before, model.state_dict(), {})
