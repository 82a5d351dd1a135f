"""Seeing a forward pass as events: a block is entered, a weight or a BatchNorm is used, a block is left."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode, handle_torch_function

from prunecli.calibrate.forward import fused
from prunecli.calibrate.forward.im2col import Convolution, convolution_of
from prunecli.graph.rules import SELECTING
from prunecli.graph.shape_only import PRODUCTS
from prunecli.models.binding import first_names
from prunecli.models.info import ModelInfo
from prunecli.models.inputs import Inputs, tensors_in

_STREAMS = {"add": "sum", "__add__": "sum", "__radd__": "sum", "layer_norm": "norm"}


class Entry(NamedTuple):
    name: str
    inputs: Inputs
    is_routed: bool = False


class Use(NamedTuple):
    """A Linear or a convolution is about to apply its weight to `x`."""

    name: str
    start: float  # where in its tensor the weight begins, as one expert of a stack does
    weight: torch.Tensor  # a view of that tensor; a Linear's is (outputs, inputs)
    bias: torch.Tensor | None
    x: torch.Tensor
    convolution: Convolution | None
    is_routed: bool  # the rows were picked by value, so another model's rows are other tokens
    streams: Mapping[str, torch.Tensor] = {}  # what its output may be added to: the latest of each kind


class Normalising(NamedTuple):
    """A BatchNorm is about to apply its running statistics to `x`."""

    name: str  # of the running mean
    mean: torch.Tensor
    variance: torch.Tensor
    eps: float
    x: torch.Tensor
    after: str | None  # the weight whose output this is


class Exit(NamedTuple):
    name: str
    output: Any


Event = Entry | Use | Normalising | Exit
Listener = Callable[[Event], Any]  # what it returns for an Exit replaces the block's output


class Watcher(TorchFunctionMode):
    """It sits above autocast and autograd, so it sees the parameters themselves."""

    def __init__(self, module: nn.Module, listener: Listener) -> None:
        super().__init__()
        self.names, self.listener = {id(tensor): name for name, tensor in first_names(module).items()}, listener
        self.is_routed = False
        self.entered: list[tuple[bool, torch.Size | None]] = []
        self.latest: tuple[int, str] | None = None  # the id of the last layer's output, and its weight
        self.streams: Mapping[str, torch.Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func is _announce and isinstance(args[0], nn.Module):
            return fused.deformable(self, *args)
        if func is _announce:
            return self._normalising(*args) if len(args) > 1 else self.listener(self._crossing(*args))
        if steps := fused.STEPS.get(name):
            return steps(self, func, args, kwargs)
        used = None
        if name in PRODUCTS or name == "__matmul__":
            used = self._product(name, args, kwargs)
        elif name.startswith("conv") and name.endswith("d"):
            x, weight, bias, convolution = convolution_of(name, args, kwargs)
            used = self.use(weight, bias, x, convolution) if x.ndim == weight.ndim else None
        elif func is F.batch_norm and not kwargs["training"]:
            self._normalising(args[0], args[1], args[2], kwargs["eps"])
        self.is_routed |= name in SELECTING and bool(args) and args[0].is_floating_point()
        result = func(*args, **kwargs)
        if (
            name in _STREAMS
            and "entry" in self.streams
            and getattr(result, "shape", None) == self.streams["entry"].shape
        ):
            self.streams = {**self.streams, _STREAMS[name]: result}
        return self.put_out(used, result)

    def put_out(self, use: Use | None, result: Any) -> Any:
        result = self.tracked(use, result) if use else result
        if use or isinstance(result, torch.Tensor):
            self.latest = (id(result), use.name) if use else None
        return result

    def tracked(self, use: Use, output: torch.Tensor) -> torch.Tensor:
        """A subclass may watch a layer's output, or anything that is added to it."""
        return output

    def _normalising(self, x: torch.Tensor, mean: torch.Tensor, variance: torch.Tensor, eps: float) -> None:
        if name := self.names.get(id(mean)):
            after = self.latest[1] if self.latest and self.latest[0] == id(x) else None
            self.listener(Normalising(name, mean, variance, eps, x, after))

    def _crossing(self, event: Entry | Exit) -> Entry | Exit:
        """A block that returns its input's shape has put back whatever it dealt out to its experts."""
        first = next(tensors_in(event.inputs.values if isinstance(event, Entry) else event.output), None)
        shape = None if first is None else first.shape
        if isinstance(event, Entry):
            self.entered.append((self.is_routed, shape))
            self.streams = {"entry": first} if first is not None and first.ndim == 3 else {}
            return event._replace(is_routed=self.is_routed)
        was_routed, entering_shape = self.entered.pop()
        self.is_routed = was_routed if shape == entering_shape else self.is_routed
        return event

    def _product(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Use | None:
        if name == "linear":
            given = dict(zip(("input", "weight", "bias"), args, strict=False), **kwargs)
            return self.use(given["weight"], given.get("bias"), given["input"])
        if kwargs or not all(map(torch.is_tensor, args)) or args[-1].ndim != 2:
            return None
        return self.use(args[-1].T, args[0] if name == "addmm" else None, args[-2])

    def use(
        self,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        x: torch.Tensor,
        convolution: Convolution | None = None,
        is_routed: bool = False,
    ) -> Use | None:
        owner = self._owner(weight)
        if not isinstance(owner, nn.Parameter) or weight.ndim < 2 or not x.numel() or self._owner(x) is not None:
            return None
        name, start = self.names[id(owner)], (weight.storage_offset() - owner.storage_offset()) / owner.numel()
        bias = bias if bias is not None and bias.ndim == 1 and self._owner(bias) is not None else None
        self.listener(
            use := Use(name, float(start), weight, bias, x, convolution, self.is_routed or is_routed, self.streams)
        )
        return use

    def _owner(self, tensor: torch.Tensor) -> torch.Tensor | None:
        return next((t for t in (tensor, tensor._base) if id(t) in self.names), None)


def _announce(*news: Any) -> Any:
    """Through the mode's own door, so that the listener always runs with the mode set aside."""
    return handle_torch_function(_announce, (), *news) if torch.overrides.has_torch_function((_ANY,)) else None


_ANY = torch.empty(0)


@contextmanager
def announcing(module: nn.Module, info: ModelInfo) -> Iterator[None]:
    """While a Watcher is active, tell it what no operation shows: a block's bounds, and a handwritten BatchNorm.

    A deformable convolution is announced too, since a pass cannot pause inside a custom operation.
    """

    def normalise(layer: Any, args: Any) -> None:
        if args and args[0].ndim != 3 and args[0].shape[1:2] == layer.running_var.shape:  # channels are on axis 1
            _announce(args[0], getattr(layer, "running_mean", None), layer.running_var, getattr(layer, "eps", 1e-5))

    def enter(path: str, block: nn.Module, args: Any, kwargs: Any) -> None:
        _announce(Entry(path, Inputs(args, kwargs)))

    def leave(path: str, block: nn.Module, args: Any, output: Any) -> Any:
        return _announce(Exit(path, output))

    with ExitStack() as hooks:
        for path, block in ((path, module.get_submodule(path)) for path in info.blocks):
            hooks.enter_context(block.register_forward_pre_hook(partial(enter, path), prepend=True, with_kwargs=True))
            hooks.enter_context(block.register_forward_hook(partial(leave, path)))
        for layer in (own for own in module.modules() if type(own).forward.__module__ == "torchvision.ops.deform_conv"):
            hooks.enter_context(layer.register_forward_hook(lambda *call: _announce(*call[:3]), with_kwargs=True))
        for path in (path for path, norm in info.norms.items() if norm.is_handwritten and norm.kind == "bn"):
            hooks.enter_context(module.get_submodule(path).register_forward_pre_hook(normalise))
        yield


def input_axis(tensor: torch.Tensor, use: Use) -> int | None:
    """The axis of the whole tensor along which this use of it reads its inputs."""
    own = 0 if use.convolution and use.convolution.transposed else 1
    if use.weight is tensor:
        return own
    size, stride = use.weight.shape[own], use.weight.stride(own)
    return next(
        (axis for axis in range(tensor.ndim) if (tensor.shape[axis], tensor.stride(axis)) == (size, stride)), None
    )
