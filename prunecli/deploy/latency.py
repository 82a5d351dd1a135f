"""Timing a model on a runtime, and its baseline in turns with it."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from prunecli.checkpoint.table import Checkpoint
from prunecli.checkpoint.tensor import Shape
from prunecli.config.schema import TimingSection
from prunecli.deploy.runtime import device_of, open_session, random_feed
from prunecli.deploy.timing import time_in_turns
from prunecli.errors import InputError
from prunecli.results import Latency
from prunecli.training.allocator import fresh_heap
from prunecli.usercode import blame
from prunecli.workers import cores

if TYPE_CHECKING:
    from prunecli.models.model import Model


_PATIENCE = 10.0  # seconds


class Timed(NamedTuple):
    run: Callable[[], object]
    shape: tuple[int, ...]  # of the first input
    device: str


@dataclass(frozen=True)
class Stopwatch:
    runtime: str
    threads: int
    device: str = "cpu"  # for ONNX Runtime; PyTorch runs a model where it is
    shapes: Sequence[Shape] = ()  # for an ONNX file's open sizes
    batch: int | None = None

    @contextmanager
    def using_threads(self) -> Iterator[None]:
        with ExitStack() as undo:
            if self.runtime == "torch":
                import torch

                undo.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(self.threads)
            yield

    def ready(self, subject: "Model | Path", resources: ExitStack) -> Timed:
        """A path is an ONNX file's."""
        if isinstance(subject, Path):
            return self._in_onnx_runtime(subject, self.shapes)
        if self.runtime == "torch":
            return _in_torch(subject, self.batch, resources)
        from prunecli.deploy.onnx_model import for_onnx, write_onnx
        from prunecli.deploy.program import capture_at

        path = Path(resources.enter_context(tempfile.TemporaryDirectory()), "model.onnx")
        write_onnx(program := capture_at(for_onnx(subject), self.batch), path)
        return self._in_onnx_runtime(path, program.usual_shapes)

    def _in_onnx_runtime(self, path: Path, shapes: Sequence[Shape]) -> Timed:
        session = open_session(path, self.threads, self.device)
        feed = random_feed(session, self.batch, shapes)
        first = next(iter(feed.values()), None)
        return Timed(lambda: session.run(None, feed), () if first is None else first.shape, device_of(session))

    def latency(self, timed: Sequence[Timed], seconds: float = 1.0, patience: float = 0) -> Latency:
        """The first is the model, and a second is its baseline."""
        shape, other = list(timed[0].shape), list(timed[-1].shape)
        if shape != other:
            raise InputError(f"The model would run on {shape} and the baseline on {other}. Add --input-shape for both.")
        with self.using_threads(), fresh_heap(), blame(f"Running the model on {shape}"):
            own, *others = time_in_turns([subject.run for subject in timed], seconds, patience=patience)
        baseline: tuple[float | None, float | None, float | None] = others[0][:3] if others else (None, None, None)
        device, batch = timed[0].device, [*shape, 1][0]
        return Latency(own.median, own.low, own.high, *baseline, self.runtime, device, self.threads, batch, own.runs)


def stopwatch_for(settings: TimingSection, device: str | None, has_onnx: bool = False) -> Stopwatch:
    runtime = settings.runtime or ("onnxruntime" if has_onnx else "torch")
    if runtime != "torch":
        return Stopwatch(runtime, settings.threads or cores(), device or "cpu")
    if has_onnx:
        raise InputError("PyTorch cannot run an ONNX file. Drop --runtime torch.")
    import torch

    return Stopwatch(runtime, settings.threads or torch.get_num_threads())


def measure_latency(subjects: Sequence[tuple[Checkpoint, "Model | None"]], stopwatch: Stopwatch) -> Latency:
    with ExitStack() as resources:
        runnable = (checkpoint.path if checkpoint.is_onnx else model for checkpoint, model in subjects)
        timed = [stopwatch.ready(subject, resources) for subject in runnable if subject]
        return stopwatch.latency(timed, patience=_PATIENCE)


def _in_torch(model: "Model", batch: int | None, resources: ExitStack) -> Timed:
    import torch

    from prunecli.models.calling import keeping_modes
    from prunecli.models.inputs import tensors_in

    resources.enter_context(keeping_modes(model.module))
    module, device = model.module.eval(), model.device
    inputs = model.inputs(batch) if model.examples is None or batch is None else model.inputs().with_batch(batch)

    def run() -> None:
        with torch.no_grad():
            inputs.run(module)
        if device.type != "cpu":
            torch.accelerator.synchronize(device)

    return Timed(run, tuple(next(tensors_in(inputs.values)).shape), device.type)
