"""How much the permutation search gains, and how long it takes.

Usage: python benchmarks/permutation.py WORK_FOLDER [MODEL...]

With model references, it instead permutes each with random weights and checks the result.
"""

import statistics
import sys
import time
from pathlib import Path

import numpy as np
from harness import PRUNECLI, print_header, print_machine, print_row, script, time_command

RESNET = "timm/resnet50.a1_in1k"


def searched(scores, effort="default"):
    """The efficacy in percent, and the seconds."""
    from prunecli.permutation.search import quantised, search

    def kept(matrix, m):
        return sum(np.sort(row.reshape(-1, m))[:, m // 2 :].sum(dtype=np.float64) for row in matrix)

    start = time.perf_counter()
    order = search(quantised(scores.T), 2, 4, effort, 0)
    seconds, plain = time.perf_counter() - start, kept(scores, 4)
    return 100 * (kept((row[order] for row in scores), 4) - plain) / (kept(scores, scores.shape[1]) - plain), seconds


def matrices():
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    apex, *others = (np.random.RandomState(seed).rand(128, 64).astype(np.float32) for seed in range(1, 27))
    layer = np.abs(load_file(hf_hub_download(RESNET, "model.safetensors"))["layer3.1.conv1.weight"][:, :, 0, 0])
    searched(apex, "fast")  # loads the compiled kernel
    print_header("Matrix", "fast", "default", "best")
    for name, cases in (("Apex's, 128×64", [apex]), ("25 other seeds, mean", others), ("`layer3.1.conv1`", [layer])):
        results = ([searched(case, effort) for case in cases] for effort in ("fast", "default", "best"))
        print_row(
            name, *("{:.1f}% in {:.2f} s".format(*map(statistics.mean, zip(*own, strict=True))) for own in results)
        )


def wide_layer():
    from torch import nn

    return nn.Sequential(nn.Linear(16, 11008), nn.ReLU(), nn.Linear(11008, 4096))


def commands(work):
    work.mkdir(parents=True, exist_ok=True)
    time_command(script("permutation.py", "save", work / "wide.pt"), repeats=1)
    wide = [work / "wide.pt", "--model", f"{__file__}:wide_layer", "--input-shape", "1,16"]
    print_header("`sparsify --permute`", "Whole command")
    for name, source, output in (("ResNet-50", [f"hf://{RESNET}"], "permuted"), ("4096×11008", wide, "permuted.pt")):
        command = [PRUNECLI, "sparsify", *source, "--permute", "-o", work / output, "--no-config", "-q"]
        print_row(name, time_command(command, work / output, repeats=1))


def zoo(references):
    import torch

    import prunecli
    from prunecli.models.reference import find_factory

    print_header("Model", "Groups reordered", "Failed the proof", "Magnitude left", "Without")
    for reference in references:
        torch.manual_seed(0)
        report = prunecli.sparsify(
            find_factory(reference)().eval(),
            permute=True,
            effort="fast",
            input_shape=(1, 3, 224, 224),
            quiet=True,
            no_config=True,
        )
        failed = sum(any(word in (group.pinned or "") for word in ("breaks", "in the code")) for group in report.groups)
        moved = report.permutation
        shares = (f"{share:.2%}" for share in (report.coverage.retained, moved.retained_without))
        print_row(reference, f"{moved.reordered} of {moved.groups}", failed, *shares)


if __name__ == "__main__":
    if sys.argv[1] == "save":
        import torch

        torch.save(wide_layer().state_dict(), sys.argv[2])
    elif sys.argv[2:]:
        zoo(sys.argv[2:])
    else:
        print_machine()
        commands(Path(sys.argv[1]))
        matrices()
