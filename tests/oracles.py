"""Slow, obvious versions of what prunecli does, and the small models that the tests share."""

import runpy
import subprocess
import sys
from itertools import combinations, product
from pathlib import Path

import torch
from torch import nn

ROOT = Path(__file__).parent.parent


def n_of_m(weight, n=2, m=4, axis=1):
    """A stable sort of each group: among equals the earlier wins."""
    moved = weight.detach().movedim(axis, -1)
    groups = moved.double().reshape(-1, m)
    kept = groups.abs().argsort(dim=1, descending=True, stable=True)[:, :n]
    masked = torch.zeros_like(groups).scatter_(1, kept, groups.gather(1, kept))
    return masked.reshape(moved.shape).movedim(-1, axis).to(weight.dtype)


def holds(weight, n=2, m=4, axis=1):
    return torch.equal(weight, n_of_m(weight, n, m, axis))


def blocks(weight):
    """Every 4x4 block of the first two axes."""
    outputs, inputs = weight.shape[:2]
    return weight.double().reshape(outputs // 4, 4, inputs // 4, 4, -1).permute(0, 2, 4, 1, 3).reshape(-1, 4, 4)


def best_block_sums(weight):
    rows = [[column in pair for column in range(4)] for pair in combinations(range(4), 2)]
    masks = torch.tensor(list(product(rows, repeat=4))).double()
    masks = masks[(masks.sum(1) == 2).all(1)]
    assert len(masks) == 90
    return torch.einsum("bij,mij->bm", blocks(weight).abs(), masks).amax(1)


def greedy_blocks(weight):
    result = torch.zeros_like(blocks(weight))
    for block, kept in zip(blocks(weight).tolist(), result, strict=True):
        in_row, in_column = [0] * 4, [0] * 4
        for row, column in sorted(product(range(4), repeat=2), key=lambda at: -abs(block[at[0]][at[1]])):
            if in_row[row] < 2 and in_column[column] < 2:
                kept[row, column] = block[row][column]
                in_row[row] += 1
                in_column[column] += 1
    return result


def same(first, second):
    """Equal in shape, type and every bit."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    return torch.equal(*(t.detach().reshape(-1).contiguous().view(torch.uint8) for t in (first, second)))


def assert_pruned(before, after, axes):
    """The tensors in `axes` are 2:4 along that axis, and all the others are as they were."""
    assert set(after) == set(before)
    for name, tensor in before.items():
        assert same(after[name], n_of_m(tensor, axis=axes[name]) if name in axes else tensor), name


class Net(nn.Module):
    AXES = {"conv.weight": 1, "fc.weight": 1}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 3)
        self.norm = nn.BatchNorm2d(16)
        self.conv = nn.Conv2d(16, 32, 3)
        self.fc = nn.Linear(32, 16)
        self.out = nn.Linear(16, 10)

    def forward(self, x):
        return self.out(self.fc(self.conv(self.norm(self.stem(x)).relu()).mean((2, 3))).relu())


def save(value, path="model.pt", **options):
    torch.save(value, path, **options)
    return value


def command(*arguments):
    return [sys.executable, "-m", "prunecli", *map(str, arguments)]


def measured_run(*arguments):
    """The exit code and peak megabytes of a command, started from a process that is itself small."""
    launcher = (
        "import resource, subprocess, sys; "
        "code = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, timeout=120).returncode; "
        "print(code, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    result = subprocess.run([sys.executable, "-c", launcher, *command(*arguments)], capture_output=True, check=True)
    code, peak = map(int, result.stdout.split())
    return code, peak / (1e6 if sys.platform == "darwin" else 1e3)


SIGNAL_NET = f"{ROOT}/configs/signals.py:SignalNet"
SignalNet = runpy.run_path(f"{ROOT}/configs/signals.py")["SignalNet"]


def randomised(model):
    """Distinct scales, shifts and statistics, as training leaves them."""
    for layer in model.modules():
        if "Norm" in type(layer).__name__:
            for name, tensor in layer.state_dict().items():
                if tensor.is_floating_point():
                    tensor.uniform_(0.5, 1.5) if name in ("weight", "running_var") else tensor.normal_(0, 0.5)
    return model.eval()


def parameter_count(model):
    return sum(parameter.numel() for parameter in model.parameters())
