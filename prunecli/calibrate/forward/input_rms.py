"""The root mean square of each weight's inputs, by channel, for sizing gradient steps and for permuting."""

from collections.abc import Mapping

import torch

from prunecli.calibrate.forward.events import Event, Use, Watcher, announcing, input_axis
from prunecli.calibrate.forward.pair import make_pair
from prunecli.calibrate.forward.runner import Runner
from prunecli.calibrate.samples import Samples
from prunecli.models.model import Model
from prunecli.usercode import blame

_MEASURED_BATCHES = 8


class InputRms:
    """A listener that averages the square of each layer's inputs."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self.tensors = tensors
        self.sums: dict[str, tuple[torch.Tensor, int]] = {}

    def __call__(self, event: Event) -> None:
        if not isinstance(event, Use) or event.name not in self.tensors:
            return
        tensor, convolution = self.tensors[event.name], event.convolution
        x = event.x.detach().movedim(1 if convolution else -1, -1)
        squares = x.reshape(-1, x.shape[-1]).float().square().mean(0)
        if (axis := input_axis(tensor, event)) is None:
            return
        if convolution and convolution.groups > 1 and not convolution.transposed and event.weight is tensor:
            squares = squares.view(convolution.groups, -1).repeat_interleave(len(tensor) // convolution.groups, 0)
        elif len(squares) != tensor.shape[axis]:
            return
        squares = squares.view(*[1] * (axis + 1 - squares.ndim), *squares.shape, *[1] * (tensor.ndim - axis - 1))
        total, count = self.sums.get(event.name, (0, 0))
        self.sums[event.name] = total + squares, count + 1

    def result(self) -> dict[str, torch.Tensor]:
        """Root mean squares, shaped to broadcast against their weights."""
        return {name: (total / count).sqrt() for name, (total, count) in self.sums.items()}


def input_rms(model: Model, runner: Runner, samples: Samples) -> dict[str, torch.Tensor]:
    """In the dense model. A few batches settle them."""
    pair = make_pair(model, runner)
    meter = InputRms(pair.dense_tensors)

    def listen(event: Event) -> None:
        pair.follow(event)
        meter(event)

    with torch.no_grad(), blame(f"Running the model on {samples.name}"), announcing(pair.dense, model.info):
        pair.load(pair.dense_tensors.keys() - model.absent, {})
        for inputs in samples.fit[:_MEASURED_BATCHES]:
            with Watcher(pair.dense, listen):
                runner(pair.dense, inputs)
    pair.release(pair.dense_tensors)
    return meter.result()
