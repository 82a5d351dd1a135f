"""ONNX Runtime sessions and inputs for them. This does not import torch."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from prunecli.checkpoint.tensor import Shape
from prunecli.errors import InputError
from prunecli.usercode import blame, require_package

_TOKENS = 128


def open_session(
    path: Path, threads: int | None, device: str, log: Path | None = None, is_verbatim: bool = False
) -> Any:
    """With a `log` it records each node's time and shapes. With `is_verbatim` it runs the nodes as they are written."""
    runtime = require_package("onnxruntime", "onnx")
    provider = "CUDAExecutionProvider" if device.startswith("cuda") else "CPUExecutionProvider"
    if provider not in runtime.get_available_providers():
        raise InputError("This ONNX Runtime has no CUDA. Install onnxruntime-gpu, or drop --device.")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads or 0, 4
    # Threads that spin on after a run would slow the other model's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.enable_profiling, options.profile_file_prefix = log is not None, str(log)
    if is_verbatim:
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
    with blame(f"Opening {path.name} in ONNX Runtime"):
        session = runtime.InferenceSession(path, options, providers=[provider])
    session.disable_fallback()
    return session


def node_events(
    path: Path, threads: int | None, device: str, use: Callable[[Any], object], is_verbatim: bool = False
) -> list[dict[str, Any]]:
    """The profiler's record of each node that ran while `use` had the session."""
    with TemporaryDirectory() as folder:
        session = open_session(path, threads, device, Path(folder, "nodes"), is_verbatim)
        try:
            use(session)
        finally:
            log = Path(session.end_profiling())
        events = json.loads(log.read_bytes())
    timed = (event for event in events if event["cat"] == "Node" and event["name"].endswith("_kernel_time"))
    return [
        event["args"] | {"name": event["name"].removesuffix("_kernel_time"), "dur": event["dur"]} for event in timed
    ]


def dtype_of(given: Any) -> np.dtype[Any]:
    kind = given.type.removeprefix("tensor(").removesuffix(")")
    return np.dtype({"float": "float32", "double": "float64"}.get(kind, kind))


def device_of(session: Any) -> str:
    """A build with CUDA lists it even where its libraries are missing, and then runs on the CPU."""
    return "cuda" if session.get_providers()[0] == "CUDAExecutionProvider" else "cpu"


def random_feed(session: Any, batch: int | None, shapes: Sequence[Shape]) -> dict[str, Any]:
    """Noise, and ones for tokens and masks. `shapes` fill the sizes that the file leaves open."""
    feed, generator = {}, np.random.default_rng(0)
    for index, given in enumerate(session.get_inputs()):
        dtype = dtype_of(given)
        known = shapes[min(index, len(shapes) - 1)] if shapes else (1, _TOKENS) if dtype.kind != "f" else (1,)
        known = (batch or known[0], *known[1:])
        if any(not isinstance(size, int) for size in given.shape[len(known) :]):
            raise InputError(f"The input {given.name} has the open shape {given.shape}. Add --input-shape.")
        if batch and given.shape and isinstance(given.shape[0], int) and given.shape[0] != batch and not index:
            raise InputError(
                f"The ONNX model's batch is fixed at {given.shape[0]}. Drop --batch-size, or export it again."
            )
        shape = [size if isinstance(size, int) else known[axis] for axis, size in enumerate(given.shape)]
        feed[given.name] = (generator.standard_normal(shape) if dtype.kind == "f" else np.ones(shape)).astype(dtype)
    return feed
