"""`sparsify` and `report` beside torch scripts and `cp`: whole processes, warm file cache.

Usage: python benchmarks/sparsify.py WORK_FOLDER [main] [patterns] [scale] [--no-peers]
"""

import sys
from pathlib import Path

from harness import PRUNECLI, print_header, print_machine, print_row, remove, run_once, script, time_command

UNSTRUCTURED = ("--pattern", "unstructured", "--density", "0.3")
PATTERNS = {
    "1:4": ("--pattern", "1:4"),
    "4:8": ("--pattern", "4:8"),
    "2d_best": ("--pattern", "m4n2_2d_best"),
    "2d_greedy": ("--pattern", "m4n2_2d_greedy"),
    "layer": UNSTRUCTURED,
    "global": (*UNSTRUCTURED, "--scope", "global"),
    "random": (*UNSTRUCTURED, "--importance", "random"),
}
WORK = Path(sys.argv[1])
WITH_PEERS = "--no-peers" not in sys.argv


def checkpoint(name):
    path = WORK / name
    if not path.exists():
        run_once(script("make_checkpoint.py", path))
    return path, WORK / f"output{path.suffix}"


def ours(path, output, *flags):
    return time_command([PRUNECLI, "sparsify", path, "-o", output, "--no-config", *flags], output)


def peer(method, path, output):
    return time_command(script("torch_scripts.py", method, path, output), output) if WITH_PEERS else None


def speedup(own, *peers):
    return f"{min(timing.seconds for timing in peers) / own.seconds:.1f}×" if WITH_PEERS else None


def main():
    print_header("2:4", "`sparsify`", "`report`", "`cp`", "matmul", "`topk`", "`torch.ao`", "Speed-up", "Of `cp`")
    for name in (
        "resnet50.pt",
        "decoder-2gb.safetensors",
        "decoder-2gb.pt",
        "convs.pt",
        "convs-channels-last.pt",
        "small-tensors.pt",
        "small-tensors.safetensors",
    ):
        path, output = checkpoint(name)
        copy = time_command(["cp", path, output], output)
        own = ours(path, output)
        report = time_command([PRUNECLI, "report", output, "--check", "2:4", "--no-config"])
        peers = [peer(method, path, output) for method in ("matmul", "topk", "torch.ao")]
        of_copy = f"{own.seconds / copy.seconds:.1f}×"
        print_row(name, own, report, f"{copy.seconds:.2f} s", *peers, speedup(own, *peers), of_copy)
        remove(output)
    print(f"\n--help: {time_command([PRUNECLI, '--help']).seconds:.2f} s")


def patterns():
    names = ("resnet50.pt", "decoder-0.2gb.safetensors", "small-tensors.pt")
    print_header("Pattern", *(f"{name}: prunecli / torch" for name in names))
    for method, flags in PATTERNS.items():
        pairs = [(ours(*checkpoint(name), *flags), peer(method, *checkpoint(name))) for name in names]
        cells = [f"{own.seconds:.2f} / {other and round(other.seconds, 1)} s" for own, other in pairs]
        print_row(method, *cells)


def scale():
    names = ("decoder-0.2gb.pt", "decoder-2gb.pt", "decoder-8gb.pt")
    print_header("Pattern", *names)
    for label, flags in (("2:4", ()), ("2d_best", PATTERNS["2d_best"]), ("global", PATTERNS["global"])):
        print_row(label, *(ours(*checkpoint(name), *flags) for name in names))
    remove(WORK / "output.pt")


if __name__ == "__main__":
    WORK.mkdir(parents=True, exist_ok=True)
    print_machine()
    parts = [part for part in (main, patterns, scale) if part.__name__ in sys.argv[2:]]
    for part in parts or (main, patterns, scale):
        part()
