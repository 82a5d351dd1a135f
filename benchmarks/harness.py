"""Timing whole processes side by side. Nothing here imports torch: a child inherits its parent's peak memory."""

import os
import platform
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
PRUNECLI = str(Path(sys.executable).with_name("prunecli"))


@dataclass(frozen=True)
class Timing:
    seconds: float
    megabytes: float

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.megabytes:.0f} MB"


def run_once(command):
    start = time.perf_counter()
    process = subprocess.Popen([str(word) for word in command], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if os.waitstatus_to_exitcode(status) != 0:
        raise SystemExit(f"failed: {command}")
    return Timing(seconds, usage.ru_maxrss * 1024 / 1e6)


def time_command(command, output=None, repeats=3):
    """The median time and the highest peak memory. Quick commands get a warm-up and more runs."""
    timings = []
    while len(timings) < repeats or (len(timings) < 8 and timings[-1].seconds < 1.5):
        remove(output)
        timings.append(run_once(command))
    timings = timings[1:] if len(timings) > repeats else timings
    return Timing(statistics.median(t.seconds for t in timings), max(t.megabytes for t in timings))


def remove(path):
    if path is not None and path.is_dir():
        shutil.rmtree(path)
    elif path is not None:
        path.unlink(missing_ok=True)


def script(name, *arguments):
    return [sys.executable, HERE / name, *arguments]


def print_machine():
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}\n", flush=True)


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print("|" + "---|" * len(cells))
