from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import best_block_sums, blocks, greedy_blocks, n_of_m, same, save
from torch import nn
from torch.nn.utils import prune

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]


@st.composite
def weights(draw, inputs=16):
    """Any float type, rank and memory order; half of them full of ties, zeros and negative zeros."""
    kernel = draw(st.lists(st.integers(1, 3), max_size=3))
    shape = (8 * draw(st.integers(1, 2)), inputs * draw(st.integers(1, 2)), *kernel)
    values = torch.randn(shape, generator=torch.Generator().manual_seed(draw(st.integers(0, 999))))
    values = (values.round() if draw(st.booleans()) else values).to(draw(st.sampled_from(FLOATS)))
    order = draw(st.permutations(range(len(shape))))
    return values.permute(order).contiguous().permute([order.index(axis) for axis in range(len(shape))])


def sparsified(cli, weight, *flags):
    save({"layer.weight": weight})
    report = cli.json("sparsify", "model.pt", "--force", *flags)
    result = torch.load("model.sparse.pt")["layer.weight"]
    assert result.stride() == weight.stride()
    cli.json("sparsify", "model.sparse.pt", "-o", "again.pt", "--force", *flags)
    assert same(torch.load("again.pt")["layer.weight"], result), "a second run changed a weight"
    (row,) = report["tensors"]
    assert row["density"] == (result.double() != 0).sum().item() / weight.numel()
    retained = float(result.double().abs().sum() / weight.double().abs().sum())
    assert row["retained"] == pytest.approx(retained, abs=1e-5)
    assert report["before"]["nonzero"] == (weight.double() != 0).sum()
    return result


@given(st.data(), st.sampled_from([(2, 4), (1, 4), (3, 4), (4, 8), (1, 2), (2, 3), (5, 16), (9, 64)]))
def test_n_of_m_matches_a_sort(cli, data, pattern):
    n, m = pattern
    weight = data.draw(weights(inputs={3: 48, 64: 64}.get(m, 16)))
    assert same(sparsified(cli, weight, "--pattern", f"{n}:{m}"), n_of_m(weight, n, m))
    cli.json("report", "model.sparse.pt", "--check", f"m{m}n{n}_1d")


@given(weights())
def test_2d_best_is_the_best_of_the_90(cli, weight):
    result = blocks(sparsified(cli, weight, "--pattern", "m4n2_2d_best"))
    assert ((result != 0).sum(1) <= 2).all() and ((result != 0).sum(2) <= 2).all()
    assert ((result == 0) | (result == blocks(weight))).all()
    torch.testing.assert_close(result.abs().sum((1, 2)), best_block_sums(weight), rtol=1e-12, atol=0)
    cli.json("report", "model.sparse.pt", "--check", "m4n2_2d_best")


@given(weights())
def test_2d_greedy_matches_a_loop(cli, weight):
    assert torch.equal(blocks(sparsified(cli, weight, "--pattern", "m4n2_2d_greedy")), greedy_blocks(weight))


def test_2d_best_never_drops_a_tiny_weight_for_a_zero(cli):
    weight = torch.zeros(8, 16)
    weight[0, 0], weight[3, 0], weight[1, 3] = 1e30, 1e-30, 1e-44
    assert same(sparsified(cli, weight, "--pattern", "m4n2_2d_best"), weight)


@given(weights(), st.floats(0.02, 1), st.sampled_from(["layer", "global"]))
def test_unstructured_keeps_exactly_the_largest(cli, weight, density, scope):
    result = sparsified(cli, weight, "--pattern", "unstructured", "--density", density, "--scope", scope)
    count = round(density * weight.numel())
    magnitudes = result.double().abs().flatten().sort(descending=True).values
    assert torch.equal(magnitudes[:count], weight.double().abs().flatten().topk(count).values)
    assert not magnitudes[count:].any()
    cli.json("report", "model.sparse.pt", "--max-density", density)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1200, 1024), (200, 512, 3, 3), (8, 16, 9000), (8, 600_000)])
@pytest.mark.parametrize("reversed_in_memory", [False, True])
def test_tensors_of_many_pieces(cli, shape, dtype, reversed_in_memory):
    weight = torch.randn(shape).to(dtype)
    if reversed_in_memory:
        order = tuple(reversed(range(len(shape))))
        weight = weight.permute(order).contiguous().permute(order)
    assert same(sparsified(cli, weight), n_of_m(weight))
    assert cli.json("report", "model.sparse.pt", "--check", "2:4")["tensors"][0]["pattern"] == "m4n2_1d"
    result = sparsified(cli, weight, "--pattern", "unstructured", "--density", 0.3)
    assert (result != 0).sum() == round(0.3 * weight.numel())
    assert result[result != 0].abs().min() >= weight[result == 0].abs().max()


def test_2d_on_a_tensor_of_many_pieces(cli):
    weight = torch.randn(40, 2048, 3)
    result = sparsified(cli, weight, "--pattern", "m4n2_2d_best")
    torch.testing.assert_close(blocks(result).abs().sum((1, 2)), best_block_sums(weight))


@pytest.mark.parametrize("scope", ["layer", "global"])
def test_unstructured_matches_torch_prune_on_any_shape(cli, scope):
    model = nn.Sequential(nn.Conv2d(3, 5, 3), nn.Linear(700, 900), nn.Linear(100, 10))
    save(model.state_dict())
    cli.json("sparsify", "model.pt", "--pattern", "unstructured", "--density", 0.2, "--scope", scope)
    for group in [model] if scope == "global" else [[layer] for layer in model]:
        prune.global_unstructured([(layer, "weight") for layer in group], prune.L1Unstructured, amount=0.8)
    result = torch.load("model.sparse.pt")
    assert all(torch.equal(result[f"{i}.weight"], layer.weight) for i, layer in enumerate(model))
    cli.json("report", "model.sparse.pt", "--max-density", 0.2)


def test_one_threshold_across_types_and_ties_shared_among_layers(cli):
    types = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    state = {f"{i}.weight": torch.ones(16, 16, dtype=dtype) for i, dtype in enumerate(types)}
    save(state | {"small.weight": torch.full((16, 16), 0.5).half()})
    report = cli.json("sparsify", "model.pt", "--pattern", "unstructured", "--density", 0.4, "--scope", "global")
    assert [tensor["density"] for tensor in report["tensors"]] == [0.5, 0.5, 0.5, 0.5, 0]


@pytest.mark.parametrize("pattern", [["2:4"], ["unstructured", "--density", "0.5"]])
def test_random_masks_follow_the_seed_and_ignore_magnitude(cli, pattern):
    weight = torch.randn(600, 1024)
    flags = ("--importance", "random", "--pattern", *pattern, "--seed")
    first, again, other = (sparsified(cli, weight, *flags, seed) for seed in (1, 1, 2))
    assert same(first, again) and not same(first, other)
    assert (first != 0).sum() == weight.numel() // 2
    assert float(first.abs().sum() / weight.abs().sum()) == pytest.approx(0.5, abs=0.01)


def test_the_users_own_mask_function(cli):
    Path("masks.py").write_text("def positive(weight):\n    print('noise')\n    return weight > 0\n")
    weight = torch.randn(8, 16, 3, 3).bfloat16().to(memory_format=torch.channels_last)
    assert torch.equal(sparsified(cli, weight, "--pattern", "masks.py:positive"), weight.relu())


@pytest.mark.parametrize(
    ("body", "message"),
    [("weight[0] > 0", "of shape (8, 16)"), ("weight.abs()", "zeros and ones"), ("1 / 0", "ZeroDivisionError")],
)
def test_a_wrong_mask_function(cli, body, message):
    Path("wrong.py").write_text(f"def mask(weight):\n    return {body}\n")
    save({"fc.weight": torch.randn(8, 16)})
    cli.fails("sparsify", "model.pt", "--pattern", "wrong.py:mask", saying=message)
    cli.fails("sparsify", "model.pt", "--pattern", "wrong.py:musk", saying="Did you mean 'mask'")


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("value", [float("nan"), float("-inf")])
def test_non_finite_weights_are_refused(cli, dtype, value):
    weight = torch.randn(8, 16)
    weight[3, 5] = float("nan") if dtype == torch.float8_e4m3fn else value  # which has no infinity
    save({"good.weight": torch.randn(8, 16), "bad.weight": weight.to(dtype)})
    cli.fails("sparsify", "model.pt", saying="bad.weight contains NaN or infinity")
    assert [path.name for path in Path().iterdir()] == ["model.pt"]
    cli.json("sparsify", "model.pt", "--exclude", "bad")


def test_the_largest_finite_weights(cli):
    weight = torch.full((8, 16), 3e38)
    assert same(sparsified(cli, weight), n_of_m(weight))
