"""How strongly each weight's inputs fire."""

from collections.abc import Mapping

import torch

from prunecli.models.blocks import find_blocks
from prunecli.models.model import Model
from prunecli.recovery.events import Event, Use, announcing, watching
from prunecli.recovery.runner import Runner
from prunecli.recovery.samples import Samples
from prunecli.recovery.twins import make_twins
from prunecli.usercode import blame

_MEASURED_BATCHES = 8


class Energy:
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

    def amplitudes(self) -> dict[str, torch.Tensor]:
        """Root mean squares, shaped to broadcast against their weights."""
        return {name: (total / count).sqrt() for name, (total, count) in self.sums.items()}


def input_amplitudes(model: Model, runner: Runner, samples: Samples) -> dict[str, torch.Tensor]:
    """In the dense model. A few batches settle them."""
    twins = make_twins(model, runner, lambda dense: {}, ())
    energy = Energy(twins.dense_tensors)

    def listen(event: Event) -> None:
        twins.follow(event)
        energy(event)

    with torch.no_grad(), blame(f"Running the model on {samples.name}"), announcing(find_blocks(twins.dense)):
        twins.load(twins.dense_tensors.keys() - model.absent, {})
        for inputs in samples.fit[:_MEASURED_BATCHES]:
            with watching(twins.dense, listen):
                runner(twins.dense, inputs)
    twins.release(twins.dense_tensors)
    return energy.amplitudes()


def input_axis(tensor: torch.Tensor, use: Use) -> int | None:
    """The axis of the whole tensor along which this use of it reads its inputs."""
    own = 0 if use.convolution and use.convolution.transposed else 1
    if use.weight is tensor:
        return own
    size, stride = use.weight.shape[own], use.weight.stride(own)
    return next(
        (axis for axis in range(tensor.ndim) if (tensor.shape[axis], tensor.stride(axis)) == (size, stride)), None
    )
