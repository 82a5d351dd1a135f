"""As far as Linux can stand in for Windows: no POSIX-only calls, no renaming or deleting what is open, and spawn."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from oracles import ROOT, SIGNAL_NET, SignalNet, holds, randomised, same, save
from safetensors.torch import load_file, save_file

from prunecli.checkpoint.storage import File

AS_ON_WINDOWS = """
import os, sys

sys.modules["fcntl"] = None
for name in "pread preadv pwrite pwritev posix_fallocate sched_getaffinity fork".split():
    delattr(os, name)


def refuse_open_files(event, arguments):
    if event in ("os.rename", "os.remove", "shutil.rmtree") and isinstance(arguments[0], str | os.PathLike):
        path = os.path.abspath(arguments[0])
        held = [os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")]
        is_temporary = event == "os.remove" and path.endswith("lock") or os.path.basename(path).startswith("tmp")
        if any(f"{own}/".startswith(f"{path}/") and os.path.isfile(own) for own in held) and not is_temporary:
            raise PermissionError(32, "The file is in use", path)


if __name__ == "__main__":
    import multiprocessing, shlex
    from prunecli.cli import run

    multiprocessing.set_start_method("spawn")
    sys.addaudithook(refuse_open_files)
    sys.exit(max(run([*shlex.split(line), "-q", "-v"]) for line in sys.argv[1:]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_every_command_without_posix(cli):
    save(weights := randomised(SignalNet()).state_dict())
    Path("folder").mkdir()
    save_file({"fc.weight": torch.randn(512, 512)}, "folder/model.safetensors")
    np.savez("x.npz", x=np.random.default_rng(0).normal(size=(24, 1, 60)))
    Path("spec.yaml").write_text("data: {workers: 1}")
    Path("windows.py").write_text(AS_ON_WINDOWS)
    model = f"--model {SIGNAL_NET} --input-shape 1,1,60"
    lines = [
        "sparsify folder --keep-removed",
        "sparsify folder --keep-removed --force",
        "report folder.sparse --check 2:4 --html page.html",
        "restore folder.sparse -o back",
        f"sparsify model.pt {model} --calibration x.npz --val x.npz --effort fast",
        f"slim model.pt {model} --keep 0.5",
        f"finetune model.sparse.pt {model} --train {ROOT}/configs/signals.py:val_set --steps 2 -c spec.yaml",
    ]
    result = subprocess.run([sys.executable, "windows.py", *lines], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert not list(Path().glob(".*"))
    dense, sparse, back = (
        load_file(f"{n}/model.safetensors")["fc.weight"] for n in ("folder", "folder.sparse", "back")
    )
    assert holds(sparse) and same(back, dense)
    cli.json("slim", "model.pt", *model.split(), "--keep", 0.5, "-o", "posix.pt")
    assert Path("posix.pt").read_bytes() == Path("model.slim.pt").read_bytes()
    assert torch.load("model.sparse.tuned.pt").keys() == weights.keys()


def test_no_read_or_write_reaches_two_gibibytes(monkeypatch):
    sizes = []
    monkeypatch.setattr(os, "pwrite", lambda file, view, start: sizes.append(len(view)) or len(view))
    monkeypatch.setattr(os, "preadv", lambda file, views, start: sizes.append(len(views[0])) or len(views[0]))
    with Path("file").open("w+b") as handle:
        File(handle).write(0, untouched := np.empty(5 << 29, np.uint8))
        File(handle).read_into(0, untouched)
    assert sum(sizes) == 2 * untouched.size and max(sizes) < 1 << 31
