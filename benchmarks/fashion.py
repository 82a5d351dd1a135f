"""Accuracy of the slimming and ASP recipes on Fashion-MNIST (Xiao et al. 2017), with default settings.

Usage: python benchmarks/fashion.py WORK_FOLDER [SEED...]. Needs Debian's `dataset-fashion-mnist`.
"""

import gzip
import sys
from pathlib import Path

import numpy as np
from harness import print_header, print_machine, print_row

import prunecli

SOURCE = Path("/usr/share/datasets/fashion-mnist")
NETWORK = {"cfg": [32, "M", 64, 64, "M", 128, 128], "padding": 1, "bias": False, "global_pool": True, "head": 10}
MODEL = {"model": "cfg", "model_arg": NETWORK, "input_shape": (1, 1, 28, 28)}


def write_arrays(folder):
    for name, prefix in (("train", "train"), ("val", "t10k")):
        x = gzip.decompress((SOURCE / f"{prefix}-images-idx3-ubyte.gz").read_bytes())[16:]
        y = gzip.decompress((SOURCE / f"{prefix}-labels-idx1-ubyte.gz").read_bytes())[8:]
        np.savez(folder / name, x=np.frombuffer(x, np.uint8).reshape(-1, 28, 28), y=np.frombuffer(y, np.uint8))
    return folder / "train.npz", folder / "val.npz"


def run(folder, seed):
    train, val = write_arrays(folder)
    common = {"seed": seed, "force": True, "quiet": True, "no_config": True}

    def score(checkpoint):
        # Scored apart from training, so that the test set never picks an epoch.
        return prunecli.report(checkpoint, val=val, quiet=True, no_config=True).metrics["top1"]

    start = {"from_scratch": True, "epochs": 3, "bn_l1": "auto", "output": folder / "dense.pt"}
    dense = prunecli.finetune(train=train, **start, **MODEL, **common)
    top1 = score(dense.output)
    print_row(seed, f"dense, {dense.scales.free:.0%} of the scales near zero", "100%", "", f"{top1:.2f}", "")
    for label, prune, target in (
        ("`--params 0.3`", prunecli.slim, {"params": 0.3}),
        ("`--params 0.11`", prunecli.slim, {"params": 0.11}),
        ("2:4", prunecli.sparsify, {}),
    ):
        cut = prune(dense.output, **target, **common)
        tuned = score(prunecli.finetune(cut.output, train=train, epochs=1, **common).output)
        left = f"{cut.totals.nonzero / cut.before.parameters:.1%}"
        print_row(seed, label, left, f"{score(cut.output):.2f}", f"{tuned:.2f}", f"{top1 - tuned:.2f}")


if __name__ == "__main__":
    (work := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    print_machine()
    print_header("Seed", "Model", "Weights left", "After the cut", "Top-1", "Points lost")
    for word in sys.argv[2:] or ["0"]:
        run(work, int(word))
