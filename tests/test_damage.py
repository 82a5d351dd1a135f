"""A damaged file exits 2, quickly and in little memory. PRUNECLI_EXAMPLES=20000 makes the fuzzing thorough."""

import io
import os
import pickle
import random
import struct
import zipfile
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from oracles import measured_run
from safetensors.torch import save as safetensors_bytes
from torch import nn
from torch.nn.utils import prune


def torch_bytes(value, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer, **options)
    return buffer.getvalue()


def sample(form):
    model = nn.Sequential(nn.Linear(16, 8), nn.ConvTranspose1d(16, 8, 1), nn.BatchNorm1d(1), nn.Linear(16, 8))
    prune.identity(model[3], "weight")
    state = model.state_dict()
    return {
        "safetensors": lambda: safetensors_bytes(state),
        "zip": lambda: torch_bytes({"model": state, "epoch": 3, "view": state["0.weight"][:, 2]}),
        "module": lambda: torch_bytes(model, pickle_protocol=4),
        "legacy": lambda: torch_bytes({"net": state, "tags": {1, (2, 3)}}, _use_new_zipfile_serialization=False),
    }[form]()


FORMS = ["safetensors", "zip", "module", "legacy"]


def mutate(data, generator):
    data = bytearray(data)
    for _ in range(generator.choice([1, 1, 2, 6])):
        at, other = generator.randrange(len(data)), generator.randrange(len(data))
        length = generator.choice([1, 1, 2, 4, 8, 30])
        patches = [generator.randbytes(length), b"\xff" * length, bytes(length), data[other : other + length]]
        patch = generator.choice([*patches, bytes([data[at] ^ 1 << generator.randrange(8)])])
        data[at : at + (len(patch) if generator.random() < 0.95 else 0)] = patch
    return data


@pytest.mark.parametrize("form", FORMS)
def test_fuzzed_files_never_crash(cli, form):
    data = sample(form)
    codes = set()
    for seed in range(5 * settings().max_examples):
        Path("fuzzed").write_bytes(mutate(data, random.Random(seed)))
        result = cli(*(("report", "fuzzed") if seed % 2 else ("sparsify", "fuzzed", "--force")), "-v")
        assert result.code in (0, 2), f"seed {seed}: {result.err}"
        codes.add(result.code)
    assert codes == {0, 2}


@pytest.mark.parametrize("form", FORMS)
def test_every_truncation_is_named(cli, form):
    data = sample(form)
    for length in [*range(40, len(data), len(data) // 25), len(data) - 1]:
        Path("cut").write_bytes(data[:length])
        cli.fails("sparsify", "cut", saying="truncated")
    assert os.listdir() == ["cut"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>404</html>", "HTML page"),
        (b"just some notes", "neither"),
        (torch_bytes(torch.ones(3)), "no state dict"),
    ],
    ids=["empty", "lfs", "html", "text", "tensor"],
)
def test_files_that_are_no_checkpoint(cli, content, message):
    Path("model.pt").write_bytes(content)
    cli.fails("report", "model.pt", saying=message)
    cli.fails("report", "model.tp", saying="Did you mean 'model.pt'")


def shared_tuple(levels):
    return b"K\x01q\x00" + b"h\x00\x86q\x00" * levels


PICKLES = {
    "huge memo index": lambda: b"Nr\xff\xff\xff\x7f",
    "huge length": lambda: pickle.BINBYTES8 + struct.pack("<Q", 1 << 40),
    "deep tuple as a key": lambda: b"})" + b"\x85" * 1_000_000 + b"Ns",
    "shared tuple as a key": lambda: b"}" + shared_tuple(200) + b"Ns",
    "deep lists": lambda: b"]" * 300_000 + b"a" * 299_999,
    "endless objects": lambda: b"}" * 30_000_000,
    "endless numbers": lambda: b"](" + b"M\xff\xff" * 10_000_000 + b"e",
    "wide lists": lambda: b"](" + b"]" * 1_100_000 + b"e",
    "one list many times": lambda: b"]q\x00(" + b"h\x00" * 7_000_000 + b"e",
}


@pytest.mark.parametrize("name", PICKLES)
def test_pickles_that_would_exhaust_the_machine(name):
    with zipfile.ZipFile("model.pt", "w") as archive:
        archive.writestr("archive/data.pkl", b"\x80\x02" + PICKLES[name]() + b".")
    code, megabytes = measured_run("report", "model.pt")
    assert code == 2 and megabytes < 500


def test_an_endless_view(cli):
    torch.save({"fc.weight": torch.ones(1).expand(2**24, 2**24)}, "model.pt")
    cli.fails("report", "model.pt", saying="far larger")
