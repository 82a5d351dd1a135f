"""`report --latency`: timing a model, and its baseline in turns with it."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from prunecli.checkpoint.table import Checkpoint
from prunecli.config.schema import ModelSpec, ReportSpec
from prunecli.config.values import shapes_of
from prunecli.deploy.runtime import device_of, open_session, random_feed
from prunecli.deploy.timing import time_in_turns
from prunecli.errors import InputError
from prunecli.results import Latency
from prunecli.usercode import blame
from prunecli.workers import cores

if TYPE_CHECKING:
    from prunecli.models.model import Model

_SECONDS = 1.0


class Timed(NamedTuple):
    run: Callable[[], object]
    shape: tuple[int, ...]  # of the first input
    device: str


def measure_latency(
    subjects: Sequence[tuple[Checkpoint, "Model | None"]], settings: ReportSpec, described: ModelSpec, batch: int | None
) -> Latency:
    """The first subject is the model, and a second is its baseline."""
    has_onnx = any(checkpoint.is_onnx for checkpoint, _ in subjects)
    runtime = settings.runtime or ("onnxruntime" if has_onnx else "torch")
    if has_onnx and runtime == "torch":
        raise InputError("PyTorch cannot run an ONNX file. Drop --runtime torch.")
    with ExitStack() as resources:
        if runtime == "torch":
            threads = _torch_threads(settings.threads, resources)
            timed = [_in_torch(model, batch, resources) for _, model in subjects if model]
        else:
            threads = settings.threads or cores()
            timed = [_in_onnx_runtime(*subject, described, batch, threads, resources) for subject in subjects]
        shape, other = list(timed[0].shape), list(timed[-1].shape)
        if shape != other:
            raise InputError(f"The model would run on {shape} and the baseline on {other}. Add --input-shape for both.")
        with blame(f"Running the model on {shape}"):
            own, *others = time_in_turns([subject.run for subject in timed], _SECONDS)
    baseline: tuple[float | None, float | None, float | None] = others[0][:3] if others else (None, None, None)
    return Latency(
        own.median, own.low, own.high, *baseline, runtime, timed[0].device, threads, [*shape, 1][0], own.runs
    )


def _torch_threads(wanted: int | None, resources: ExitStack) -> int:
    import torch

    resources.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(wanted or torch.get_num_threads())
    return torch.get_num_threads()


def _in_torch(model: "Model", batch: int | None, resources: ExitStack) -> Timed:
    import torch

    from prunecli.models.inputs import tensors_in
    from prunecli.training.evaluation import keeping_modes

    resources.enter_context(keeping_modes(model.module))
    module, device = model.module.eval(), model.device
    inputs = model.inputs(batch) if model.examples is None or batch is None else model.inputs().with_batch(batch)

    def run() -> None:
        with torch.no_grad():
            inputs.run(module)
        if device.type != "cpu":
            torch.accelerator.synchronize(device)

    return Timed(run, tuple(next(tensors_in(inputs.values)).shape), device.type)


def _in_onnx_runtime(
    checkpoint: Checkpoint,
    model: "Model | None",
    described: ModelSpec,
    batch: int | None,
    threads: int,
    resources: ExitStack,
) -> Timed:
    path, shapes, device = checkpoint.path, shapes_of(described.input_shape), described.device or "cpu"
    if model:
        from prunecli.deploy.onnx_model import for_onnx, write_onnx
        from prunecli.deploy.program import capture

        path = Path(resources.enter_context(tempfile.TemporaryDirectory()), "model.onnx")
        program = capture(for_onnx(model))
        write_onnx(program, path)
        shapes = list(model.shapes) or [(1, *tensor.shape[1:]) for tensor in program.cases[0].inputs]
    assert path is not None
    session = open_session(path, threads, device)
    feed = random_feed(session, batch, shapes)
    first = next(iter(feed.values()), None)
    return Timed(
        lambda: session.run(None, feed),
        () if first is None else first.shape,
        device_of(session),
    )
