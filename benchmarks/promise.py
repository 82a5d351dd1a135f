"""Whether `slim --max-drop` holds on data that its search did not see, on Fashion-MNIST (Xiao et al. 2017).

Usage: python benchmarks/promise.py WORK_FOLDER [TRIALS]. Needs Debian's `dataset-fashion-mnist`.

Each trial draws its own calibration samples, and two disjoint sets of 2,000 test images: `--val` and a fresh one.
"""

import sys
import time
from pathlib import Path

import numpy as np
import torch
from fashion import MODEL, write_arrays
from harness import print_header, print_machine, print_row

import prunecli

COMMON = {"force": True, "quiet": True, "no_config": True}
SIZE, LIMITS = 2000, {"labelled": 1.5, "unlabelled": 3}


@torch.no_grad()
def predictions(checkpoint, x):
    model = prunecli.load(checkpoint)
    return torch.cat([model(part[:, None] / 255).argmax(1) for part in torch.from_numpy(x).split(100)]).numpy()


def main(work, trials):
    train, test = map(np.load, write_arrays(work))
    images, x, y, dense = train["x"], test["x"], test["y"], work / "dense.pt"
    if not dense.exists():
        np.savez(work / "some.npz", x=images[:20_000], y=train["y"][:20_000])
        prunecli.finetune(train=work / "some.npz", from_scratch=True, epochs=1, output=dense, **MODEL, **COMMON)
    original = predictions(dense, x)
    print_header("Trial", "`--val`", "Limit", "Speed-up", "Drop on `--val`", "Allowance", "Fresh drop", "Runs' time")
    for trial in range(trials):
        generator, kind = np.random.default_rng(trial), list(LIMITS)[trial % 2]
        seen, fresh = generator.permutation(len(x))[: 2 * SIZE].reshape(2, -1)
        np.savez(work / "seen.npz", x=x[seen], **({"y": y[seen]} if kind == "labelled" else {}))
        np.savez(work / "samples.npz", x=images[generator.permutation(len(images))[:256]])
        call = {"calibration": work / "samples.npz", "val": work / "seen.npz", "input_shape": (32, 1, 28, 28), **COMMON}
        start = time.perf_counter()
        found = prunecli.slim(dense, max_drop=LIMITS[kind], output=work / "found.pt", **call)
        middle = time.perf_counter()
        prunecli.slim(dense, macs=found.totals.macs / found.before.macs, output=work / "plain.pt", **call)
        runs = (middle - start) / (time.perf_counter() - middle)
        truth = (y if kind == "labelled" else original)[fresh]
        drop = 100 * (np.mean(original[fresh] == truth) - np.mean(predictions(found.output, x[fresh]) == truth))
        figures = found.latency.speedup, found.budget.drop, found.budget.allowance, drop, runs
        print_row(trial, kind, LIMITS[kind], *(f"{figure:.2f}" for figure in figures))


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    print_machine()
    main(folder, int(sys.argv[2]) if sys.argv[2:] else 10)
