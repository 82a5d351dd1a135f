"""The input is never changed and the output is whole or absent."""

import os
import pty
import resource
import signal
import subprocess
import time
from pathlib import Path

import pytest
from oracles import Net, command, save


@pytest.fixture(autouse=True)
def model(own_folder):
    save(Net().state_dict())
    original = Path("model.pt").read_bytes()
    yield
    assert Path("model.pt").read_bytes() == original


def test_the_output_is_never_the_input(cli):
    Path("soft.pt").symlink_to("model.pt")
    Path("hard.pt").hardlink_to("model.pt")
    for output in ("model.pt", "./model.pt", "soft.pt", "hard.pt"):
        cli.fails("sparsify", "model.pt", "-o", output, "--force", saying="is the input")


def test_replacing_needs_force_and_a_run_is_repeatable(cli):
    cli.json("sparsify", "model.pt")
    first = Path("model.sparse.pt").read_bytes()
    cli.fails("sparsify", "model.pt", saying="--force")
    cli.json("sparsify", "model.pt", "--force")
    assert Path("model.sparse.pt").read_bytes() == first
    assert Path("model.sparse.pt").stat().st_mode == Path("model.pt").stat().st_mode


def test_output_folders(cli):
    assert cli.json("sparsify", "model.pt", "-o", "new/deep/")["output"] == "new/deep/model.sparse.pt"
    assert cli.json("sparsify", "model.pt", "-o", "new")["output"] == "new/model.sparse.pt"
    cli.fails("sparsify", "model.pt", "-o", "model.pt/x.pt", saying="Choose another")
    cli.fails("sparsify", "model.pt", "-o", os.devnull, "--force", saying="not a regular file")


def test_a_dry_run_reports_the_same_and_writes_nothing(cli):
    planned = cli.json("sparsify", "model.pt", "--dry-run", "--keep-removed", "-o", "new/x.pt")
    assert os.listdir() == ["model.pt"]
    assert planned["tensors"] == cli.json("sparsify", "model.pt")["tensors"]


def test_no_room_to_write():
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))

    subprocess.run(command("sparsify", "model.pt", "-o", "out.pt"), check=True)
    earlier, arguments = Path("out.pt").read_bytes(), command("sparsify", "model.pt", "-o", "out.pt", "--force")
    result = subprocess.run(arguments, preexec_fn=limit_file_size, capture_output=True, text=True)
    assert result.returncode == 3 and "Cannot write out.pt" in result.stderr
    assert sorted(os.listdir()) == ["model.pt", "out.pt"] and Path("out.pt").read_bytes() == earlier


def start_slow_run(**options):
    Path("slow.py").write_text("import time\ndef mask(weight):\n    open('started', 'w')\n    time.sleep(60)\n")
    process = subprocess.Popen(command("sparsify", "model.pt", "--pattern", "slow.py:mask"), **options)
    while not Path("started").exists():
        assert process.poll() is None
        time.sleep(0.02)
    return process


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_leaves_no_output(cli, number):
    process = start_slow_run(preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler))
    cli.json("sparsify", "model.pt", "-o", "beside.pt")
    assert len(list(Path().glob(".prunecli*"))) == 1, "a run in progress was cleaned up"
    process.send_signal(number)
    assert process.wait(30) == (-number if number == signal.SIGKILL else 130)
    assert not Path("model.sparse.pt").exists()
    if number == signal.SIGKILL:
        cli.json("sparsify", "model.pt")
    assert not list(Path().glob(".prunecli*"))


def test_long_work_shows_a_bar_on_a_terminal():
    screen, terminal = pty.openpty()
    process = start_slow_run(stderr=terminal, env=os.environ | {"TERM": "xterm", "TTY_INTERACTIVE": "1"})
    os.close(terminal)
    shown = b""
    while b"%" not in shown:
        shown += os.read(screen, 4096)
    process.kill()
    process.wait()
    assert b"Pruning" in shown
