"""Tensors that share memory, and weights that are computed from several tensors."""

import copy
import zipfile

import pytest
import torch
from oracles import assert_pruned, best_block_sums, blocks, n_of_m, same, save
from torch import nn
from torch.nn.utils import parametrizations, prune

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("with_fused", [False, True])
def test_q_k_and_v_as_views_of_one_storage(cli, dim, with_fused):
    fused = torch.randn(768, 768)
    state = dict(zip(("q.weight", "k.weight", "v.weight"), fused.chunk(3, dim), strict=True))
    save(state := state | ({"qkv.weight": fused} if with_fused else {}))
    assert cli.json("sparsify", "model.pt")["totals"]["parameters"] == fused.numel()
    result = torch.load("model.sparse.pt")
    assert_pruned(state, result, dict.fromkeys(state, 1))
    assert len({tensor.untyped_storage().data_ptr() for tensor in result.values()}) == 1
    assert zipfile.ZipFile("model.sparse.pt").testzip() is None
    cli.json("sparsify", "model.pt", "--force", "--exclude", "k", code=2 if with_fused else 0)
    if not with_fused:
        assert_pruned(state, torch.load("model.sparse.pt"), {"q.weight": 1, "v.weight": 1})


def test_ties_stay_tied_and_count_once(cli):
    tied, table = torch.randn(16, 16), torch.randn(32, 16)
    state = save({"a.weight": tied, "b.weight": tied.detach(), "embedding.weight": table, "fc.weight": table})
    report = cli.json("sparsify", "model.pt")
    result = torch.load("model.sparse.pt")
    assert_pruned(state, result, {"a.weight": 1, "b.weight": 1})
    assert result["a.weight"].data_ptr() == result["b.weight"].data_ptr()
    assert report["totals"]["parameters"] == 256 + 512
    assert "shares memory with embedding.weight" in report["by_name"]["fc.weight"]["skipped"]


def test_nothing_is_changed_through_a_view(cli):
    first, second, third = torch.randn(16, 16), torch.randn(16, 16), torch.randn(16, 16)
    model = {"a.weight": first, "a_row": first[3], "b.weight": second, "c.weight": second.t(), "d.weight": third}
    model |= {"e.weight": torch.randn(16, 16), "wide.weight": torch.randn(1, 16).expand(8, 16)}
    save({"model": model, "teacher": {"d.weight": third}})
    cli.json("sparsify", "model.pt", "--key", "model")
    assert_pruned(model, torch.load("model.sparse.pt")["model"], {"e.weight": 1})


def torch_pruned(layer):
    return prune.random_unstructured(layer, "weight", 0.3)


def effective(layer):
    with torch.no_grad():
        layer.eval()(torch.zeros(1, 16, 5))  # hooks recompute the weight in a forward pass
    return layer.weight.detach().clone()


WRAPPERS = {
    "mask": torch_pruned,
    "weight norm": nn.utils.weight_norm,
    "weight norm over the kernel": lambda layer: parametrizations.weight_norm(layer, dim=2),
    "weight norm as a whole": lambda layer: parametrizations.weight_norm(layer, dim=None),
}


def wrapped(wrapper, kind=nn.Conv1d):
    layer = WRAPPERS[wrapper](kind(16, 24, 3))
    for name, parameter in layer.named_parameters():
        if name.endswith(("_g", "original0")):
            parameter.data *= torch.randn_like(parameter) ** 3
    return layer


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(("kind", "axis"), [(nn.Conv1d, 1), (nn.ConvTranspose1d, 0)])
def test_the_effective_weight_is_pruned_reported_and_restored(cli, wrapper, kind, axis):
    layer = wrapped(wrapper, kind)
    before, state = effective(layer), save(copy.deepcopy(layer.state_dict()))
    report = cli.json("sparsify", "model.pt", "--keep-removed")
    layer.load_state_dict(torch.load("model.sparse.pt"))
    torch.testing.assert_close(effective(layer), n_of_m(before, axis=axis))
    assert report["coverage"]["density"] == pytest.approx(float((effective(layer) != 0).double().mean()))
    assert report["totals"]["parameters"] == sum(p.numel() for p in layer.parameters())
    assert cli.json("report", "model.sparse.pt", "--check", "2:4")["totals"] == report["totals"]
    cli.json("report", "model.pt", "--check", "2:4", code=1)
    cli.json("sparsify", "model.sparse.pt", "-o", "again.pt")
    assert_pruned(torch.load("model.sparse.pt"), torch.load("again.pt"), {})
    cli.json("restore", "model.sparse.pt", "-o", "dense.pt")
    assert_pruned(state, torch.load("dense.pt"), {})


def test_weight_norm_is_ranked_by_effective_magnitude(cli):
    layer = wrapped("weight norm")
    before = effective(layer)
    save(layer.state_dict())
    cli.json("sparsify", "model.pt", "--pattern", "m4n2_2d_best", "-o", "2d.pt")
    cli.json("sparsify", "model.pt", "--pattern", "unstructured", "--density", 0.25, "--scope", "global")
    layer.load_state_dict(torch.load("2d.pt"))
    torch.testing.assert_close(blocks(effective(layer)).abs().sum((1, 2)), best_block_sums(before), rtol=1e-5, atol=0)
    layer.load_state_dict(torch.load("model.sparse.pt"))
    torch.testing.assert_close(effective(layer), before * (before.abs() > before.abs().quantile(0.75)))


@pytest.mark.parametrize("wrapper", [nn.utils.spectral_norm, parametrizations.spectral_norm])
def test_spectral_norm_keeps_the_pattern(cli, wrapper):
    layer = wrapper(nn.Conv1d(16, 24, 3))
    before = effective(layer)
    save(layer.state_dict())
    cli.json("sparsify", "model.pt")
    layer.load_state_dict(torch.load("model.sparse.pt"))
    assert torch.equal(effective(layer) != 0, n_of_m(before) != 0)


def test_an_unknown_parametrization_is_skipped(cli):
    model = nn.Sequential(parametrizations.orthogonal(nn.Linear(16, 16)), nn.Linear(16, 8))
    prune_state = save(model.state_dict())
    cli.json("sparsify", "model.pt")
    assert_pruned(prune_state, torch.load("model.sparse.pt"), {"1.weight": 1})


def test_a_pickled_modules_cached_weight_follows_its_mask(cli):
    layer = save(wrapped("mask"))
    cli.json("sparsify", "model.pt")
    assert torch.equal(torch.load("model.sparse.pt", weights_only=False).weight, n_of_m(layer.weight))


def test_apex_buffers_stay_consistent(cli):
    dense = torch.randn(8, 16)
    buffers = {"fc.__weight_mma_mask": torch.ones(8, 16, dtype=torch.bool)}
    state = save({"fc.weight": dense, **buffers, "fc.__weight_mma_pruned_p": torch.zeros(8, 16)})
    assert cli.json("sparsify", "model.pt")["totals"]["parameters"] == 128
    cli.json("sparsify", "model.sparse.pt", "--pattern", "1:4", "-o", "sparser.pt")
    cli.json("sparsify", "sparser.pt", "--pattern", "4:8", "--remask", "-o", "remasked.pt")
    for path, n, m in (("model.sparse.pt", 2, 4), ("sparser.pt", 1, 4), ("remasked.pt", 4, 8)):
        weight, mask, removed = torch.load(path).values()
        assert same(weight, n_of_m(dense, n, m)) and same(mask, weight != 0) and same(weight + removed, dense)
    cli.json("restore", "sparser.pt")
    assert_pruned(state, torch.load("sparser.restored.pt"), {})
