"""The table of what each layer costs at each width (as in HALP, Shen et al. 2022, and ZipLM, Kurtic et al. 2023).

A layer is timed along each side of its weight with the other whole, and the two curves multiply. Curves are ratios
within one set of turns, so they hold on a machine whose load changes, and are cached.
"""

import hashlib
import json
import os
import platform
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from prunecli.calibrate.forward.events import Event, Use, Watcher, input_axis
from prunecli.calibrate.forward.im2col import arranged, row_count
from prunecli.checkpoint.destination import staging
from prunecli.deploy.latency import Stopwatch
from prunecli.errors import PruneError
from prunecli.graph.groups import Graph, Group
from prunecli.graph.trace import inference
from prunecli.models.model import Model
from prunecli.models.resize import assigned
from prunecli.progress import progress
from prunecli.search.kernels import Kernel, kernel_of, time_kernels
from prunecli.slimming.cost import cost_function
from prunecli.workers import cores

_POINTS = 12  # along a side
Sweep = tuple[Kernel, int, tuple[int, ...]]  # with an axis of its weight, and the sizes to try there


class LayerTimes(NamedTuple):
    milliseconds: float  # of all its uses, dense
    curves: Mapping[int, tuple[Sequence[float], Sequence[float]]]  # by axis: shares of the size, and of the time
    output_axis: int
    elements: int  # that it puts out


class _Uses(NamedTuple):
    kernels: list[Kernel]
    axes: tuple[int, int]  # of the tensor, for the kernel's 0 and 1
    elements: list[int]


def layer_times(
    model: Model, graph: Graph, counts: Mapping[Group, Sequence[int]], stopwatch: Stopwatch, quiet: bool
) -> dict[str, LayerTimes]:
    """By weight, for those that a Linear or a convolution uses whole. `counts` are what each group may keep."""
    uses, sizes = _uses(model, graph), _sizes(graph, counts)
    sweeps = {
        name: {
            axis: (max(own.kernels), side, sizes[name][axis])
            for side, axis in enumerate(own.axes)
            if name in sizes and len(sizes[name][axis]) > 1
        }
        for name, own in uses.items()
    }
    cache = _cache_file(stopwatch, model.device)
    known, kernels = _read(cache), list(dict.fromkeys(kernel for own in uses.values() for kernel in own.kernels))
    new = [own for own in dict.fromkeys(s for own in sweeps.values() for s in own.values()) if repr(own) not in known]
    with progress("Timing layers", len(new) + 1, quiet) as advance:
        for sweep in new:
            known[repr(sweep)] = _curve(sweep, stopwatch, model.device)
            advance(1)
        whole = dict(zip(kernels, time_kernels(kernels, stopwatch, model.device) if kernels else (), strict=True))
    if new:
        _write(cache, known)
    return {
        name: LayerTimes(
            sum(map(whole.__getitem__, own.kernels)),
            {axis: ([n / sweep[2][-1] for n in sweep[2]], known[repr(sweep)]) for axis, sweep in sweeps[name].items()},
            own.axes[own.kernels[0].transposed],
            sum(own.elements),
        )
        for name, own in uses.items()
    }


def _uses(model: Model, graph: Graph) -> dict[str, _Uses]:
    found: dict[str, _Uses] = {}

    def listen(use: Event) -> None:
        if isinstance(use, Use) and sorted(use.weight.shape) == sorted((tensor := tensors[use.name]).shape):
            is_turned = use.convolution is None and input_axis(tensor, use) == 0
            own = found.setdefault(use.name, _Uses([], (1, 0) if is_turned else (0, 1), []))
            own.kernels.append(kernel_of(use))
            own.elements.append(
                row_count(use.x, use.convolution) * arranged(use.weight, use.convolution).shape[:2].numel()
            )

    tensors, inputs = graph.trace.tensors, model.inputs()
    with assigned(model.module, {}), inference(), Watcher(model.module.eval(), listen):
        inputs.run(model.module)
    return found


def _sizes(graph: Graph, counts: Mapping[Group, Sequence[int]]) -> dict[str, list[tuple[int, ...]]]:
    """By weight and axis, some of the sizes that it can have, rising."""
    cost = cost_function(graph, list(counts), "macs")
    shares = np.linspace(0, 1, _POINTS)
    chosen = [np.array([own[round(share * (len(own) - 1))] for own in counts.values()], np.int64) for share in shares]
    sizes = np.stack(list(map(cost.sizes, chosen)), -1).astype(int).tolist()
    return {name: [tuple(sorted(set(own))) for own in axes] for name, axes in zip(cost.names, sizes, strict=True)}


def _curve(sweep: Sweep, stopwatch: Stopwatch, device: torch.device) -> list[float]:
    """The allocation needs time to rise with width, so this is the mean of the rising curves above and below.
    A tenth is in proportion to the width, which decides where a layer is so quick that its times are all noise."""
    kernel, side, sizes = sweep
    times = np.array(time_kernels([kernel.resized(side, size) for size in sizes], stopwatch, device))
    rising = np.maximum.accumulate(times) + np.minimum.accumulate(times[::-1])[::-1]
    return list((0.9 * rising / rising[-1] + 0.1 * np.array(sizes) / sizes[-1]).round(4).tolist())


def _cache_file(stopwatch: Stopwatch, device: torch.device) -> Path:
    """A cache may be shared between machines, as in CI."""
    processor = [platform.processor(), torch.backends.cpu.get_cpu_capability(), cores()]
    with suppress(OSError):
        processor += [line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model" in line][:2]
    version = import_module(stopwatch.runtime).__version__
    processor += [torch.cuda.get_device_name(device)] if device.type == "cuda" else [device.type]
    key = repr((processor, stopwatch.runtime, version, stopwatch.threads, stopwatch.device)).encode()
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(home, "prunecli", f"times-{hashlib.blake2b(key, digest_size=8).hexdigest()}.json")


def _read(path: Path) -> dict[str, list[float]]:
    with suppress(OSError, ValueError, TypeError, AttributeError):
        return {sweep: list(map(float, curve)) for sweep, curve in json.loads(path.read_bytes()).items()}
    return {}


def _write(path: Path, known: Mapping[str, Sequence[float]]) -> None:
    with suppress(OSError, PruneError):  # it only saves time
        path.parent.mkdir(parents=True, exist_ok=True)
        with staging(path) as stage:
            (stage / "times").write_text(json.dumps(known))
            (stage / "times").replace(path)
