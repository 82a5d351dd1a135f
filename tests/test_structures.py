"""Heads, blocks, the hidden size, experts and recurrent units, in networks of the user's own."""

import copy
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from oracles import randomised, save
from safetensors import safe_open
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.flop_counter import FlopCounterMode
from torchvision.ops import DeformConv2d, MultiScaleRoIAlign

import prunecli

SHAPE = (1, 6, 8)


class Attention(nn.Module):
    """Its qkv is laid out as (3, heads, size), or with `by_head` as (heads, 3, size)."""

    def __init__(self, width, heads, by_head):
        super().__init__()
        self.heads, self.d, self.inner, self.by_head = heads, width // heads, width, by_head
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        batch, tokens, _ = x.shape
        if self.by_head:
            q, k, v = self.qkv(x).view(batch, tokens, self.heads, 3, self.d).transpose(1, 2).unbind(3)
        else:
            q, k, v = self.qkv(x).view(batch, tokens, 3, self.heads, self.d).permute(2, 0, 3, 1, 4)
        mixed = (q @ k.mT / self.d**0.5).softmax(-1) @ v
        return self.proj(mixed.transpose(1, 2).reshape(batch, tokens, self.inner))


class Block(nn.Module):
    def __init__(self, width, heads, by_head):
        super().__init__()
        self.first, self.second, self.attn = nn.LayerNorm(width), nn.LayerNorm(width), Attention(width, heads, by_head)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(self, x):
        x = x + self.attn(self.first(x))
        return x + self.mlp(self.second(x))


class Transformer(nn.Module):
    def __init__(self, width=32, heads=4, by_head=False):
        super().__init__()
        self.embed, self.norm, self.head = nn.Linear(8, width), nn.LayerNorm(width), nn.Linear(width, 5)
        self.blocks = nn.Sequential(*(Block(width, heads, by_head) for _ in range(3)))

    def forward(self, x):
        return self.head(self.norm(self.blocks(self.embed(x))).mean(1))


def slimmed(dense, shape=SHAPE, **options):
    """Through a file, and loaded into a dense instance of the class."""
    save(dense.state_dict())
    report = prunecli.slim("model.pt", model=dense, input_shape=shape, force=True, **options)
    return prunecli.load(report.output, model=copy.deepcopy(dense)), report


def silenced(dense, report):
    """The dense model, with zeros in the columns that read what was removed."""
    result = copy.deepcopy(dense).eval()
    for group in (group for group in report.groups if len(group.kept) < group.width):
        for weight in (result.get_submodule(name).weight for name in group.consumers):
            kept = [index for index in group.kept if index < weight.shape[1]]
            weight.data[:, [index for index in range(weight.shape[1]) if index not in kept]] = 0
    return result


def macs(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops() // 2


def batches(count, shape=SHAPE):
    return torch.utils.data.TensorDataset(torch.randn(count, *shape[1:]))


@given(st.integers(2, 4), st.sampled_from([3, 4, 8]), st.booleans(), st.floats(0.8, 0.95))
def test_heads_go_from_the_users_own_attention(heads, size, by_head, share):
    dense, x = Transformer(heads * size, heads, by_head).eval(), torch.randn(2, 6, 8)
    model = copy.deepcopy(dense)
    report = prunecli.slim(model, macs=share, cut="heads", input_shape=SHAPE)
    assert report.heads.kept == sum(block.attn.heads for block in model.blocks) < 3 * heads
    assert report.totals.macs == macs(model, x[:1]) <= share * macs(dense, x[:1])
    expected = copy.deepcopy(dense)
    for before, after in zip(expected.blocks, model.blocks, strict=True):
        columns = before.attn.proj.weight.data.T
        columns[~(columns[:, None] == after.attn.proj.weight.T).all(2).any(1)] = 0
    torch.testing.assert_close(model(x), expected(x))


def test_head_counts_differ_by_layer_and_survive_every_command(cli):
    dense, x, model = Transformer().eval(), torch.randn(3, 6, 8), ("--model", f"{__file__}:Transformer")
    dense.blocks[1].attn.qkv.weight.data.view(3, 4, 8, 32)[:, :3] *= 0.01
    save(dense.state_dict())
    cli.json("slim", "model.pt", *model, "--input-shape", "1,6,8", "--macs", "0.85", "--cut", "heads")
    loaded = prunecli.load("model.slim.pt", model=Transformer())
    assert loaded.blocks[1].attn.heads == 1 < loaded.blocks[0].attn.heads
    cli.json("export", "model.slim.pt", *model, "-o", "model.pt2")
    torch.testing.assert_close(torch.export.load("model.pt2").module()(x), loaded(x))
    data = torch.utils.data.TensorDataset(torch.randn(16, 6, 8), torch.arange(16) % 5)
    tuned = prunecli.finetune("model.slim.pt", model=Transformer(), train=data, steps=2).output
    again = prunecli.slim(tuned, model=Transformer(), macs=0.6, cut="heads,blocks,channels").output
    assert prunecli.load(prunecli.sparsify(again).output, model=Transformer())(x).shape == (3, 5)


def test_a_state_dict_saved_without_its_head_counts_is_refused():
    model, _ = slimmed(Transformer(), macs=0.8, cut="heads")
    torch.save(model.state_dict(), "bare.pt")
    with pytest.raises(prunecli.InputError, match="how many heads"):
        prunecli.load("bare.pt", model=Transformer(), slimmed=True)
    x = torch.randn(2, 6, 8)
    torch.testing.assert_close(prunecli.load("bare.pt", model=model)(x), model(x))
    prunecli.export(model, output="kept.safetensors")
    torch.testing.assert_close(prunecli.load("kept.safetensors", model=Transformer())(x), model(x))


def test_a_pickled_module_gets_its_head_counts():
    torch.save(Transformer().eval(), "whole.pt")
    report = prunecli.slim("whole.pt", trust_pickle=True, input_shape=SHAPE, macs=0.6, cut="heads,blocks,channels")
    assert report.heads and not report.removed
    assert torch.load(report.output, weights_only=False)(torch.randn(2, 6, 8)).shape == (2, 5)


class Translator(nn.Module):
    def __init__(self, batch_first=True):
        super().__init__()
        self.embed, self.head = nn.Linear(8, 32), nn.Linear(32, 5)
        self.core = nn.Transformer(32, 4, 1, 1, 64, batch_first=batch_first)

    def forward(self, x, padding=None):
        x, is_first = self.embed(x), self.core.batch_first
        causal = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        x = x if is_first else x.transpose(0, 1)
        y = self.core(x, x, tgt_mask=causal, src_key_padding_mask=padding, memory_key_padding_mask=padding)
        return self.head(y.mean(int(is_first)))


@pytest.mark.filterwarnings("ignore:.*nested.tensor")
@pytest.mark.parametrize("batch_first", [True, False])
def test_multihead_attention_loses_heads(batch_first):
    dense, x = Translator(batch_first).eval(), torch.randn(2, 6, 8)
    model, report = slimmed(dense, macs=0.7, cut="heads")
    assert report.heads.prunable == 12 and all(len(g.kept) < g.width for g in report.groups if g.kind == "heads")
    padding = torch.arange(6) >= torch.tensor([[6], [4]])
    with torch.no_grad():
        torch.testing.assert_close(model(x, padding), silenced(dense, report)(x, padding))
    model.train()(x).sum().backward()
    ours, theirs = (own.core.decoder.layers[0].self_attn.eval() for own in (model, silenced(dense, report)))
    tokens = torch.randn(6, 32)
    torch.testing.assert_close(ours(tokens, tokens, tokens)[0], theirs(tokens, tokens, tokens)[0])


@pytest.mark.parametrize("make", [Transformer, Translator])
def test_the_hidden_size_is_cut_and_proved_by_value(make):
    model, report = slimmed(make().eval(), params=0.6, cut="hidden")
    assert model.embed.out_features == model.head.in_features < 32
    assert (report.proof.exact_groups, report.proof.shape_only_groups) == (1, 0)
    model.train()(torch.randn(2, 6, 8)).sum().backward()


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 1))

    def forward(self, x):
        return F.relu(x + self.body(x))


def residual_net():
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)
    return nn.Sequential(nn.Conv2d(3, 8, 1), nn.ReLU(), Residual(), Residual(), Residual(), *head)


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_the_block_that_adds_least_goes_with_its_weights(is_calibrated):
    dense, shape = randomised(residual_net()).eval(), (1, 3, 6, 6)
    for tensor in dense[3].body[3].parameters():
        tensor.data *= 1e-6
    data = {"calibration": batches(48, shape), "trust_data": True, "effort": "fast"} if is_calibrated else {}
    model, report = slimmed(dense, shape, macs=0.7, cut="blocks", **data)
    x = torch.randn(2, *shape[1:])
    assert report.removed in (("3",), ("3.body",)) and report.totals.macs == macs(model, x[:1])
    assert not any(key.startswith("3.") for key in torch.load(report.output))
    assert {layer.name for layer in report.layers if not layer.after} == {"3.body.0", "3.body.3"}
    torch.testing.assert_close(model(x), dense(x), atol=1e-3, rtol=1e-3)


def test_copies_lose_a_block_too_and_an_excluded_one_stays():
    dense = randomised(residual_net()).eval()
    torch.save({"model": dense.state_dict(), "ema": copy.deepcopy(dense).state_dict(), "epoch": 3}, "run.pt")
    options = {"model": residual_net(), "input_shape": (1, 3, 6, 6), "cut": "blocks", "exclude": ["2.*", "3.*"]}
    report = prunecli.slim("run.pt", macs=0.7, **options)
    saved = torch.load(report.output)
    assert report.removed[0].startswith("4") and saved["epoch"] == 3
    assert saved["model"].keys() == saved["ema"].keys() == {key for key in dense.state_dict() if key[0] != "4"}


def test_calibration_cuts_all_that_pays_and_keeps_more_than_weights_do():
    dense, x = Transformer().eval(), torch.randn(200, 6, 8)
    for block in dense.blocks:  # two heads of each four repeat the others
        for tensor in (block.attn.qkv.weight, block.attn.qkv.bias):
            tensor.data.view(3, 4, -1)[:, 2:] = tensor.data.view(3, 4, -1)[:, :2]
    plain, _ = slimmed(dense, macs=0.7, cut="channels,heads")
    model, report = slimmed(dense, macs=0.7, calibration=batches(256))
    assert report.heads.kept < 12 and report.channels.kept < report.channels.prunable
    assert torch.dist(model(x), dense(x)) < torch.dist(plain(x), dense(x)) / 2


def test_cut_is_checked(cli):
    save(Transformer().state_dict())
    command = "slim", "model.pt", "--model", f"{__file__}:Transformer", "--input-shape", "1,6,8"
    cli.fails(*command, "--macs", "0.5", "--cut", "haeds", saying="Did you mean 'heads'?")
    cli.fails(*command, "--keep", "0.5", "--cut", "heads", saying="Use macs or params")
    cli.fails(*command, "--macs", "0.3", saying="--cut channels,")
    assert "Heads " in cli(*command, "--macs", "0.3", "--cut", "channels,heads").out


class Recurrent(nn.Module):
    def __init__(self, kind=nn.LSTM, layers=2, both_ways=True, reads="outputs", **options):
        super().__init__()
        self.embed, self.reads, self.hidden_size, self.states = nn.Linear(8, 12), reads, 16, layers * (1 + both_ways)
        self.rnn = kind(12, 16, layers, batch_first=True, bidirectional=both_ways, **options)
        self.head = nn.Linear(16 * (1 + (both_ways and reads != "state")), 3)

    def forward(self, x):
        x = self.embed(x).relu()
        if self.reads == "packed":
            packed = pack_padded_sequence(x, [x.shape[1]] * len(x), batch_first=True)
            return self.head(pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0][:, -1])
        start, has_cell = x.new_zeros(self.states, len(x), self.hidden_size), isinstance(self.rnn, nn.LSTM)
        outputs, state = self.rnn(x, (start, start) if has_cell else start)
        return self.head(outputs[:, -1] if self.reads == "outputs" else (state[0] if has_cell else state)[-1])


@given(
    st.sampled_from([nn.LSTM, nn.GRU, nn.RNN]),
    st.integers(1, 2),
    st.booleans(),
    st.sampled_from(["outputs", "state", "packed"]),
)
def test_recurrent_units_that_nothing_reads_go_without_a_change(kind, layers, both_ways, reads):
    dense = Recurrent(kind, layers, both_ways, reads, bias=False).eval()
    for name, weight in dense.rnn.named_parameters():  # other units are dead in each layer and direction
        generator = torch.Generator().manual_seed(len(name) + int(name[11]))
        weight.data.view(-1, 16, weight.shape[1])[:, torch.randperm(16, generator=generator)[:8]] = 0
    model, x = copy.deepcopy(dense), torch.randn(3, 6, 8)
    prunecli.slim(model, keep=0.5, input_shape=SHAPE, exclude="embed.*")
    assert model.rnn.hidden_size == 8
    torch.testing.assert_close(model(x), dense(x))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_calibration_repairs_recurrent_layers(kind):
    dense, x = Recurrent(kind).eval(), torch.randn(200, 6, 8)
    plain, _ = slimmed(dense, macs=0.4)
    model, report = slimmed(dense, macs=0.4, calibration=batches(256))
    assert report.totals.macs <= 0.4 * report.before.macs and model.rnn.hidden_size < 16
    assert torch.dist(model(x), dense(x)) < torch.dist(plain(x), dense(x)) / 2


class Regions(nn.Module):
    """A deformable convolution, whose map is then pooled over boxes."""

    def __init__(self):
        super().__init__()
        self.stem, self.offsets = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 27, 3, padding=1)
        self.deform, self.pool = DeformConv2d(16, 16, 3, padding=1), MultiScaleRoIAlign(["a", "b"], 2, 2)
        self.head = nn.Linear(16 * 4, 3)

    def forward(self, x):
        offsets, gate = self.offsets(x := self.stem(x).relu()).split([18, 9], 1)
        maps = self.deform(x, offsets, gate.sigmoid()).relu()
        boxes = [torch.tensor([[1.0, 1, 6, 7]])] * len(x)
        return self.head(self.pool({"a": maps, "b": F.avg_pool2d(maps, 2)}, boxes, [(8, 8)] * len(x)).flatten(1))


def test_channels_pass_deformable_convolutions_and_roi_align():
    dense, shape, x = Regions().eval(), (1, 3, 8, 8), torch.randn(50, 3, 8, 8)
    plain, report = slimmed(dense, shape, keep=0.5, scope="layer")
    assert plain.deform.weight.shape[:2] == (8, 8) and plain.head.in_features == 32 and report.proof.exact_groups == 2
    model, _ = slimmed(dense, shape, keep=0.5, scope="layer", calibration=batches(128, shape), effort="fast")
    assert torch.dist(model(x), dense(x)) < torch.dist(plain(x), dense(x)) / 2


def test_a_group_norm_with_one_channel_a_group_loses_groups():
    dense = nn.Sequential(nn.Conv2d(3, 32, 1), nn.GroupNorm(32, 32), nn.ReLU(), nn.Conv2d(32, 2, 1)).eval()
    model, report = slimmed(dense, (1, 3, 4, 4), macs=0.5)
    x = torch.randn(2, 3, 4, 4)
    assert model[1].num_groups == model[1].num_channels == 16
    torch.testing.assert_close(model(x), silenced(dense, report)(x))


def test_other_channels_are_ranked_when_batch_norm_cannot_reach_the_target():
    dense = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 64))
    assert slimmed(dense, (1, 8), macs=0.5)[1].importance == "l2"
    with pytest.raises(prunecli.InputError, match="cannot be reached"):
        slimmed(dense, (1, 8), macs=0.5, importance="bn")


def test_every_layer_with_weights_is_in_the_report():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.pairs, self.last = nn.Linear(8, 16), nn.Bilinear(8, 8, 16), nn.Linear(16, 1)
            self.second, self.depthwise = nn.Linear(16, 16), nn.Conv1d(16, 16, 1, groups=16)

        def forward(self, x):
            return self.last(self.second(self.depthwise(self.first(x)[..., None])[..., 0]) + self.pairs(x, x))

    model, report = slimmed(Odd(), (1, 8), keep=0.5)
    assert {layer.name for layer in report.layers} == dict(model.named_children()).keys()
    assert all(layer.pinned or layer.after < layer.before for layer in report.layers)


def test_a_manifest_of_version_2_loads():
    path = Path(__file__).parent / "fixtures/manifest-v2.safetensors"
    with safe_open(path, "pt") as file:
        assert json.loads(file.metadata()["prunecli"])["version"] == 2
        expected = json.loads(file.metadata()["output"])
    model = prunecli.load(path, model=Transformer(8, 2))
    torch.testing.assert_close(model(torch.linspace(-1, 1, 48).view(1, 6, 8)), torch.tensor(expected))


class Described(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden_dim, self.width, self.epochs = 32, 32, 32
        self.a, self.b = nn.Linear(8, 32), nn.Linear(32, 3)

    def forward(self, x):
        return self.b(self.a(x).relu()) / self.width


def test_an_attribute_that_only_other_code_reads_follows_its_width():
    torch.save(Described().state_dict(), "model.pt")
    prunecli.slim("model.pt", model=Described, input_shape=(1, 8), keep=0.5)
    model = prunecli.load("model.slim.pt", model=Described)
    assert (model.a.out_features, model.hidden_dim, model.width, model.epochs) == (16, 16, 32, 32)
