"""Every command on a small and a large input, through the CLI and through the Python API.

Usage: python benchmarks/commands.py WORK_FOLDER [goals]

With `goals` it times the searches, int8 and scoring an ONNX file, on the small network and a ResNet-18.
"""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

from harness import HERE, PRUNECLI, print_header, print_machine, print_row, remove, run_once, script, time_command

SIGNALS = f"{HERE.parent}/configs/signals.py"
SMALL = {"model": f"{SIGNALS}:SignalNet", "input_shape": "1,1,60"}
RESNET = {"model": "torchvision:resnet50"}


def small_network(work):
    if not (path := work / "small.pt").exists():
        run_once(
            cli("finetune", None, path, SMALL | {"from_scratch": True, "train": f"{SIGNALS}:train_set", "epochs": 3})
        )
    return path


def goal_cases(work):
    small, val = small_network(work), {"val": f"{SIGNALS}:val_set"}
    large, made = "hf://timm/resnet18.a1_in1k", {"calibration": "synthetic", "samples": 12}
    samples = {"calibration": f"{SIGNALS}:train_set"}
    run_once(cli("export", small, work / "small.onnx", SMALL | {"force": True}))
    run_once(cli("export", large, work / "large.onnx", {"force": True}))
    return {
        "`slim --speedup`": [
            ("slim", small, "out.pt", SMALL | {"speedup": 1.5, "input_shape": "64,1,60", "importance": "l2"}),
            ("slim", large, "out", {"speedup": 1.5}),
        ],
        "`export --int8`": [
            ("export", small, "out.onnx", SMALL | samples | {"int8": True}),
            ("export", large, "out.onnx", made | {"int8": True}),
        ],
        "`report` on ONNX, with MACs": [("report", work / f"{size}.onnx", None, {}) for size in ("small", "large")],
        "`slim --max-drop`": [("slim", small, "out.pt", SMALL | samples | val | {"max_drop": 2})],
        "`slim --macs`, with the same data": [("slim", small, "out.pt", SMALL | samples | val | {"macs": 0.1})],
    }


def cases(work):
    """For each row, a small call and a large one: the command, its input, its output's name and its flags."""
    small, resnet, decoder = small_network(work), work / "resnet50.pt", work / "decoder-2gb.safetensors"
    sparse, packed = (
        [work / f"{size}.{tag}.safetensors" for size in ("small", "large")] for tag in ("sparse", "packed")
    )
    for path in (resnet, decoder):
        if not path.exists():
            run_once(script("make_checkpoint.py", path))
    for dense, own_sparse, own_packed in zip((small, decoder), sparse, packed, strict=True):
        run_once(cli("sparsify", dense, own_sparse, {"force": True, "keep_removed": True}))
        run_once(cli("export", own_sparse, own_packed, {"force": True, "pack": True}))
    print(f"Packed, the large file is {packed[1].stat().st_size / sparse[1].stat().st_size:.2%} of its size.")
    models = ((small, SMALL), (resnet, RESNET))
    return {
        "`sparsify`": [("sparsify", path, "out.safetensors", {}) for path in (small, decoder)],
        "`report --check`": [("report", path, None, {"check": "2:4"}) for path in sparse],
        "`report --html`": [("report", path, None, {"html": str(work / "page.html")}) for path in sparse],
        "`restore`": [("restore", path, "out.safetensors", {}) for path in sparse],
        "`export --pack`": [("export", path, "out.safetensors", {"pack": True}) for path in sparse],
        "`export`, unpacking": [("export", path, "out.safetensors", {}) for path in packed],
        "`export` to `.pt`": [("export", path, "out.pt", {}) for path in sparse],
        "`slim`": [("slim", path, "out.pt", model | {"keep": 0.7}) for path, model in models],
        "`export` to `.pt2`": [("export", path, "out.pt2", model) for path, model in models],
        "`export` to `.onnx`": [("export", path, "out.onnx", model) for path, model in models],
        "`report --latency`": [("report", path, None, model | {"latency": True}) for path, model in models],
    }


def cli(command, source, output, flags):
    words = [PRUNECLI, command, *filter(None, [source]), "--no-config", "-q", *(["-o", output] if output else [])]
    for name, value in flags.items():
        words += [f"--{name.replace('_', '-')}", *([] if value is True else [value])]
    return words


def api_seconds(command, source, output, flags):
    """The second call, when the imports are done."""
    import prunecli

    flags = flags | ({"output": output} if output else {})
    for _ in range(2):
        remove(output and Path(output))
        start = time.perf_counter()
        getattr(prunecli, command)(source, no_config=True, quiet=True, **flags)
    return time.perf_counter() - start


def gate(work):
    folder = work / "fifty"
    folder.mkdir(exist_ok=True)
    run_once(cli("sparsify", "hf://timm/resnet18.a1_in1k", folder / "0.pt", {"force": True}))
    for index in range(1, 50):
        shutil.copyfile(folder / "0.pt", folder / f"{index}.pt")
    command = [PRUNECLI, "report", *sorted(folder.iterdir()), "--check", "2:4", "--no-config", "-q"]
    print(f"\n50 ResNet-18 files, with a Markdown page: {time_command([*command, '--markdown', work / 'page.md'])}")
    remove(folder)


def main(work, is_goals):
    work.mkdir(parents=True, exist_ok=True)
    print_machine()
    rows = goal_cases(work) if is_goals else cases(work)
    print_header("Command", "Small, CLI", "Small, Python", "Large, CLI", "Large, Python")
    for title, calls in rows.items():
        cells = []
        for command, source, name, flags in calls:
            output = name and work / name
            call = json.dumps([command, source, output, flags], default=str)
            seconds = subprocess.run(script("commands.py", "api", call), stdout=subprocess.PIPE, check=True).stdout
            cells += [time_command(cli(command, source, output, flags), output, repeats=1), f"{float(seconds):.3f} s"]
        print_row(title, *cells)
    if not is_goals:
        gate(work)


if __name__ == "__main__":
    if sys.argv[1] == "api":
        print(api_seconds(*json.loads(sys.argv[2])))
    else:
        main(Path(sys.argv[1]), sys.argv[2:] == ["goals"])
