"""One test a topology. The oracle: zero the scales of the channels that were removed, and nothing changes."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from oracles import parameter_count, randomised
from torch import nn

import prunecli
from prunecli.checkpoint.live import read_module
from prunecli.config.schema import ModelSpec
from prunecli.graph.groups import find_groups
from prunecli.graph.trace import trace
from prunecli.graph.verification import Verifier
from prunecli.models.loader import open_model

SHAPE = (1, 3, 8, 8)


def unit(inputs, outputs, kernel=1, kind=nn.Conv2d, bias=False, **options):
    return nn.Sequential(kind(inputs, outputs, kernel, bias=bias, **options), nn.BatchNorm2d(outputs), nn.ReLU())


class Wired(nn.Module):
    """Named layers, and a function that connects them."""

    def __init__(self, wiring, **layers):
        super().__init__()
        self.wiring = wiring
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs):
        return self.wiring(self, *inputs)


def slimmed(model, shapes=(SHAPE,), exact=True, **options):
    """Slim a copy, check it, and return it with the report."""
    dense, inputs = randomised(model), [torch.randn(3, *shape[1:]) for shape in shapes]
    slim = copy.deepcopy(dense)
    report = prunecli.slim(slim, input_shape=list(shapes), **{"keep": 0.5, "scope": "layer"} | options)
    assert report.totals.parameters == parameter_count(slim) and slim.state_dict().keys() == dense.state_dict().keys()
    silent = copy.deepcopy(dense)
    for name, norm in silent.named_modules():
        if isinstance(norm, nn.BatchNorm2d) and norm.affine:  # the random scales identify the survivors
            norm.weight.data *= torch.isin(norm.weight, slim.get_submodule(name).weight)
    with torch.no_grad():
        tolerance = {"atol": 1e-4, "rtol": 1e-4} if exact else {"atol": float("inf"), "rtol": 0}
        torch.testing.assert_close(slim(*inputs), silent(*inputs), **tolerance)
    assert prunecli.report(slim, input_shape=list(shapes)).totals.macs == report.totals.macs
    outputs = copy.deepcopy(slim).train()(*inputs)
    sum(output.sum() for output in (outputs if isinstance(outputs, tuple) else [outputs])).backward()
    return slim, report


def widths(report):
    return {layer.name: layer.after for layer in report.layers}


def reasons(report):
    return {layer.name: layer.pinned for layer in report.layers}


def chunked(m, x):
    a, b = m.stem(x).chunk(2, 1)
    return m.out(torch.cat([a, b, b + m.inner(b)], 1))


def shuffled(m, x):
    y = m.stem(x)
    batch, channels, height, width = y.shape
    return m.out(y.view(batch, 2, channels // 2, height, width).transpose(1, 2).reshape(batch, -1, height, width))


def head(inputs):
    return nn.Conv2d(inputs, 5, 1)


TOPOLOGIES = {
    "residual": lambda: Wired(lambda m, x: m.out((y := m.stem(x)) + m.b(m.a(y))), a=unit(16, 8), b=unit(8, 16)),
    "dense": lambda: Wired(lambda m, x: m.out(torch.cat([y := m.stem(x), m.a(y), x], 1)), a=unit(16, 8), out=head(27)),
    "chunk": lambda: Wired(chunked, inner=unit(8, 8), out=head(24)),
    "twice in a concat": lambda: Wired(lambda m, x: m.out(torch.cat([m.stem(x)] * 2, 1)), out=head(32)),
    "grouped": lambda: Wired(lambda m, x: m.out(m.a(m.stem(x))), a=unit(16, 32, groups=4), out=head(32)),
    "depthwise": lambda: Wired(lambda m, x: m.out(m.a(m.stem(x))), a=unit(16, 32, 3, groups=16), out=head(32)),
    "transposed": lambda: Wired(
        lambda m, x: m.out(m.b(m.a(m.stem(x)))),
        a=unit(16, 16, 2, nn.ConvTranspose2d, stride=2, groups=2),
        b=unit(16, 16, 2, nn.ConvTranspose2d, stride=2, groups=16),
    ),
    "one output": lambda: Wired(lambda m, x: m.out(m.stem(x)), out=nn.Conv2d(16, 1, 3)),
    "shuffle": lambda: Wired(shuffled),
    "glu": lambda: Wired(lambda m, x: m.out(F.glu(m.stem(x), 1)), out=head(8)),
    "pixel unshuffle": lambda: Wired(lambda m, x: m.out(F.pixel_unshuffle(m.stem(x), 2)), out=head(64)),
    "flatten": lambda: Wired(lambda m, x: m.out(F.max_pool2d(m.stem(x), 2).flatten(1)), out=nn.Linear(256, 5)),
    "channels last": lambda: Wired(
        lambda m, x: m.out(m.stem(x).permute(0, 2, 3, 1).reshape(len(x), -1)), out=nn.Linear(1024, 5)
    ),
    "layer scale and prelu": lambda: Wired(
        lambda m, x: m.out(F.interpolate(m.act(m.stem(x) * m.scale[:, None, None] - 1), scale_factor=2)),
        scale=nn.Parameter(torch.rand(16)),
        act=nn.PReLU(16),
    ),
    "pre-activation": lambda: Wired(
        lambda m, x: m.out(m.norm(torch.cat([m.a(y := m.stem(x)) + m.b(y), y], 1))),
        a=nn.Conv2d(16, 8, 1, bias=False),
        b=nn.Conv2d(16, 8, 1, bias=False),
        norm=nn.BatchNorm2d(24),
        out=head(24),
    ),
    "called twice": lambda: Wired(lambda m, x: m.out(m.stem(x)) + m.out(m.stem(x.flip(2)))),
    "functional": lambda: Wired(
        lambda m, x: m.stem(x).mean((2, 3)) @ m.out.weight.T + m.out.bias, out=nn.Linear(16, 5)
    ),
}
# The constant of a removed channel has no bias to move into, or varies over the map.
INEXACT = {
    "functional": TOPOLOGIES.pop("functional"),
    "squeeze-excite": lambda: Wired(
        lambda m, x: m.out((y := m.stem(x)) * m.b(m.a(y.mean((2, 3))).relu()).sigmoid()[..., None, None].expand_as(y)),
        a=nn.Linear(16, 4),
        b=nn.Linear(4, 16),
    ),
    "transposed": TOPOLOGIES.pop("transposed"),
    "pixel shuffle": lambda: Wired(lambda m, x: m.out(F.pixel_shuffle(m.stem(x), 2)), out=head(4)),
    "group norm": lambda: Wired(lambda m, x: m.out(m.norm(m.stem(x))), norm=nn.GroupNorm(4, 16)),
    "layer norm": lambda: Wired(
        lambda m, x: m.out(m.norm(m.stem(x).movedim(1, -1))), norm=nn.LayerNorm(16), out=nn.Linear(16, 5)
    ),
}


def with_ends(model):
    model.stem, model.out = unit(3, 16), getattr(model, "out", head(16))
    return model


@pytest.mark.parametrize("name", [*TOPOLOGIES, *INEXACT])
def test_topology(name):
    slim, report = slimmed(with_ends((TOPOLOGIES | INEXACT)[name]()), exact=name in TOPOLOGIES)
    assert slim.stem[0].out_channels == slim.stem[1].num_features == widths(report)["stem.0"] == 8
    assert all(layer.after * 2 == layer.before for layer in report.layers if layer.name not in ("out", "a"))


BLOCKS = {
    "plain": lambda c, n: (unit(c, n, bias=n % 8 == 0), n),
    "depthwise": lambda c, n: (unit(c, c, groups=c), c),
    "grouped": lambda c, n: (unit(c, n, groups=2), n),
    "residual": lambda c, n: (Wired(lambda m, x: x + m.b(m.a(x)), a=unit(c, n), b=unit(n, c)), c),
    "concat": lambda c, n: (Wired(lambda m, x: torch.cat([m.a(x), x], 1), a=unit(c, n)), c + n),
    "halves": lambda c, n: (
        Wired(lambda m, x: torch.cat([m.a((h := x.chunk(2, 1))[1]), h[0]], 1), a=unit(c // 2, c // 2)),
        c,
    ),
    "shuffle": lambda c, n: (Wired(shuffled, stem=nn.Identity(), out=nn.Identity()), c),
    "unknown op": lambda c, n: (Wired(lambda m, x: x.cumsum(1) / 8), c),
    "fixed size": lambda c, n: (Wired(lambda m, x: x.reshape(len(x), c, 8, 8)), c),
}


@given(
    st.lists(st.tuples(st.sampled_from(list(BLOCKS)), st.sampled_from([4, 8, 12, 20])), min_size=1, max_size=6),
    st.sampled_from([0.6, 0.8]),
    st.sampled_from(["layer", "global"]),
)
def test_randomly_composed_networks(blocks, keep, scope):
    layers, width = [unit(3, 24), unit(24, 8)], 8
    for name, size in blocks:
        layer, width = BLOCKS[name](width, size)
        layers.append(layer)
    dense = nn.Sequential(*layers, head(width))
    slim, report = slimmed(dense, keep=keep, scope=scope)
    assert parameter_count(slim) < parameter_count(dense)
    assert scope == "layer" or report.channels.kept == int(keep * report.channels.prunable + 0.5)


def test_several_inputs_and_outputs_keep_their_sizes():
    def wiring(m, image, extra):
        features = m.a(m.stem(image))
        return m.out(torch.cat([features.mean((2, 3)), extra], 1)), features

    _, report = slimmed(with_ends(Wired(wiring, a=unit(16, 8), out=nn.Linear(12, 5))), (SHAPE, (1, 4)))
    assert widths(report) == {"stem.0": 8, "a.0": 8, "out": 5} and "output" in reasons(report)["a.0"]


def fixed_view(m, x):
    return m.out(m.a(m.stem(x)).view(-1, 8 * 64))


def fixed_heads(m, x):
    tokens = m.a(m.stem(x)).flatten(2).mT
    q, k, v = tokens.reshape(len(x), 64, 3, 2, 4).permute(2, 0, 3, 1, 4)
    return m.out(((q @ k.mT).softmax(-1) @ v).flatten(1))


def checked_in_python(m, x):
    y = m.a(m.stem(x))
    assert y.shape[1] == 8
    return m.out(y.flatten(1))


def fixed_in_training(m, x):
    y = m.a(m.stem(x))
    return m.out(y.view(len(x), 512) if m.training else y.flatten(1))


def scaled_by_width(m, x):
    y = m.a(m.stem(x))
    return m.out(y.flatten(1) / y.shape[1])


@pytest.mark.parametrize(
    ("wiring", "width", "reason"),
    [
        (fixed_view, 8, "fixed in the code"),
        (fixed_heads, 24, "attention"),
        (checked_in_python, 8, "AssertionError"),
        (fixed_in_training, 8, "breaks the model"),
        (scaled_by_width, 8, "computes something else"),
        (lambda m, x: m.out(torch.fft.fft(m.a(m.stem(x)), dim=1).real.flatten(1)), 8, "fft"),
    ],
)
def test_what_cannot_shrink_is_pinned_and_the_rest_is_slimmed(wiring, width, reason):
    _, report = slimmed(with_ends(Wired(wiring, a=unit(16, width), out=nn.Linear(512, 5))))
    assert widths(report) == {"stem.0": 8, "a.0": width, "out": 5} and reason in reasons(report)["a.0"]


def test_frozen_subclassed_and_training_only_layers():
    class Norm(nn.BatchNorm2d):
        pass

    def wiring(m, x):
        y = m.stem(x)
        return (m.out(y), m.aux(y)) if m.training else m.out(y)

    model = with_ends(Wired(wiring, aux=nn.Sequential(unit(16, 8), head(8))))
    model.stem[1] = Norm(16)
    model.stem.requires_grad_(False)
    slim, report = slimmed(model)
    assert widths(report)["aux.0.0"] == 4 and slim.aux[0][0].in_channels == 8
    assert not slim.stem[0].weight.requires_grad


def test_a_layer_that_never_runs_keeps_what_it_may_read():
    model = with_ends(Wired(lambda m, x: m.out(m.a(m.stem(x))), a=unit(16, 8), out=head(8), spare=head(8)))
    assert "spare.weight never ran" in reasons(slimmed(model)[1])["a.0"]


def test_a_model_that_branches_on_values():
    def wiring(m, x):
        y = m.stem(x)
        return m.out(y[y.flatten(2).std(2).amax(1) > 0][0][None])

    model = randomised(with_ends(Wired(wiring)))
    prunecli.slim(model, keep=0.5, input_shape=SHAPE)
    assert model.out.in_channels == 8 and model(torch.randn(SHAPE)).shape == (1, 5, 8, 8)


def test_a_transformer_loses_mlp_width_only():
    layer = nn.TransformerEncoderLayer(16, 2, 64, batch_first=True)
    model = nn.Sequential(nn.Embedding(50, 16), nn.TransformerEncoder(layer, 2), nn.Linear(16, 50)).eval()
    report = prunecli.slim(model, keep=0.5, scope="layer", input_shape=(1, 10))
    assert [layer.after for layer in report.layers if layer.after < layer.before] == [32, 32]
    assert report.importance == "l2" and "no BatchNorm" in report.notes[0]
    per_token = 2 * (4 * 16 * 16 + 2 * 10 * 16 + 2 * 16 * 64) + 16 * 50
    assert report.before.macs == 10 * per_token
    assert model(torch.zeros(2, 7, dtype=torch.long)).shape == (2, 7, 50)


def test_folding_lowers_the_error_under_zero_padding():
    model = randomised(nn.Sequential(unit(3, 16), nn.Conv2d(16, 5, 3, padding=1)))
    model[0][1].weight.data[:8], model[0][1].bias.data[:8] = 0, 2
    unfolded, x = copy.deepcopy(model), torch.randn(4, 3, 8, 8)
    unfolded[0][1].bias.data[:8] = 0
    expected = model(x)
    prunecli.slim(model, keep=0.5, input_shape=SHAPE)
    assert (model(x) - expected).norm() < 0.6 * (unfolded(x) - expected).norm()
    torch.testing.assert_close(model(x).mean((2, 3)), expected.mean((2, 3)), atol=1e-4, rtol=0)


def test_a_zero_scale_before_a_depthwise_layer_changes_nothing():
    model = randomised(nn.Sequential(unit(3, 16), unit(16, 16, 3, groups=16), head(16)))
    model[0][1].weight.data[:4], model[0][1].bias.data[:4], model[1][1].weight.data[:4] = 0, 2, 0.4
    expected = model(x := torch.randn(4, 3, 8, 8))
    assert prunecli.slim(model, keep=0.75, input_shape=SHAPE).groups[0].kept == tuple(range(4, 16))
    torch.testing.assert_close(model(x), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("victim", ["0.0.weight", "0.1.running_var", "0.1.bias", "1.0.weight"])
def test_a_wrong_reindex_fails_the_proof_even_in_a_fresh_model(victim):
    module = nn.Sequential(unit(3, 16), unit(16, 8), head(8))
    nn.init.zeros_(module[1][1].weight), nn.init.zeros_(module[2].weight)
    model = open_model(read_module(module), ModelSpec(input_shape=SHAPE), live=module)
    graph = find_groups(trace(model), model)
    group = graph.groups[0]
    assert Verifier(model, graph).check({group: group.channels[:8]}) is None

    # Mislabel one axis, as a faulty op rule would.
    ledger = graph.trace.recorder.ledger
    axis = next(axis for axis in group.axes if axis.tensor == victim)
    ledger.axes[axis] = ledger.axes[axis][::-1]
    assert Verifier(model, graph).check({group: group.channels[:8]}).is_numerical
