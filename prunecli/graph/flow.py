"""What the tracer knows of each tensor, and what the op rules record as they go."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any, Literal, NamedTuple

import torch

from prunecli.graph.labels import FIXED, Axis, Dim, Labels, Ledger, labels_in
from prunecli.graph.residuals import Residuals

Role = Literal["output", "input", "bn", "ln"]
Dims = tuple[Dim, ...]
_LIBRARY_FOLDERS = (str(Path(torch.__file__).parent) + "/", str(Path(__file__).parent) + "/")


class Site(NamedTuple):
    """A line of the model's code."""

    code: CodeType
    line: int


class Sized(NamedTuple):
    """Channels whose count the code spells out."""

    site: Site
    module: str
    dim: Dim


class Hints(NamedTuple):
    """What a first trace learnt too late, for a second."""

    heads: Mapping[int, int] = {}  # by the first label of a projection's outputs, the stride of its heads
    whole_groups: frozenset[str] = frozenset()  # the GroupNorms that lose groups, and not positions within them


class Product(NamedTuple):
    """A product of two activations, as in attention."""

    module: str
    macs: int
    heads: Labels | None
    head_size: int


@dataclass(eq=False)
class LayerCall:
    """One use of a Linear or convolution weight, with what folding needs to know of it."""

    tensor: str | None  # the parameter that the weight is, or was computed from
    macs: int
    inputs: Dim
    outputs: Dim
    # Given how much of each input channel is taken away, what each output loses on average.
    response: Callable[[torch.Tensor], torch.Tensor] | None = None
    constants: torch.Tensor | None = None  # what each input channel carries once its scale is zero
    module: str = ""  # the path of the module that made the call
    bias: str | None = None
    running_means: list[tuple[str, int]] = field(default_factory=list)  # BatchNorms reached, and where


class Flow(NamedTuple):
    shape: torch.Size
    dims: Dims
    is_weight: bool = True  # computed without the model's input
    # The layers whose output reaches this tensor by additions alone, and at which channel it starts.
    sources: tuple[tuple[LayerCall, int], ...] = ()
    born: int = 0  # see `Residuals`
    layers: Dims = ()  # of a recurrent state [layers, batch, units], each layer's own units


class Op(NamedTuple):
    name: str
    arguments: Mapping[str, Any]  # by the names in its schema
    inputs: list[Flow]  # of its tensor arguments, in order and as they were before it ran
    outputs: list[torch.Tensor]


class Recorder:
    def __init__(self, is_shape_only: bool, hints: Hints | None = None) -> None:
        self.is_shape_only, self.hints = is_shape_only, hints or Hints()
        self.ledger = Ledger(self._explain, self.place)
        self.names: dict[int, str] = {}  # of the parameters and saved buffers, by id
        self.weights: dict[int, Flow] = {}
        self.handwritten: dict[int, Role] = {}  # scales of norms that are written as plain arithmetic, by id
        self.modules: list[str] = []  # being run, outermost first
        self.outputs: dict[str, list[Dims]] = {}  # of each tensor that a module returned
        self.op_name = ""
        self.calls: list[LayerCall] = []
        self.roles: dict[Role, dict[Axis, None]] = {"output": {}, "input": {}, "bn": {}, "ln": {}}
        self.sequence: list[Axis | str] = []  # layers, norms and pools as they first ran
        self.sized: list[Sized] = []
        self.parts: list[tuple[str, Labels]] = []  # by the module whose code cut a tensor into equal ones
        self.attention: list[Labels] = []  # all that reach a product of two activations
        self.products: list[Product] = []
        self.head_strides: dict[int, int] = {}  # as in `Hints`
        self.has_missed_heads = False  # a reshape let the head size shrink instead
        self.routers: list[tuple[Labels, int]] = []  # experts, and how many of them each token takes
        self.stacks: set[str] = set()  # the weights with an expert at each index of axis 0
        self.recurrent: list[Labels] = []  # hidden units
        self.state_layers: Dims = ()  # see `Flow.layers`; of the operation being traced
        self.group_norms: dict[str, Labels] = {}
        self.equal: dict[object, list[Labels]] = {}  # sets of channels that must keep one count
        self.residuals = Residuals()
        self.widths: list[Labels] = []  # of each layer's output and each concatenation
        self.constant: dict[Axis, torch.Tensor] = {}  # by BatchNorm scale: channels already constant
        self.fixed_macs = 0
        self.uncounted: dict[str, str] = {}  # by weight, an operation on it whose MACs are unknown
        self.is_chain = True
        self.is_discrete = False  # it sorts or selects by value, so its output can jump

    def flow(self, tensor: torch.Tensor) -> Flow:
        owner, flow = getattr(tensor, "_prunecli_flow", (None, None))
        if owner is self.ledger:
            assert isinstance(flow, Flow)
            return flow
        return self.weights.get(id(tensor)) or Flow(tensor.shape, (FIXED,) * tensor.ndim)

    def remember(self, tensor: torch.Tensor, flow: Flow) -> None:
        # On the tensor itself, so that both are freed as soon as the model is done with it.
        if id(tensor) not in self.weights:
            tensor._prunecli_flow = (self.ledger, flow)  # type: ignore[attr-defined]

    def give_role(self, dim: Dim, role: Role) -> Axis | None:
        axis = self.ledger.owner(dim)
        if axis is not None and axis not in self.roles[role]:
            self.roles[role][axis] = None
            if role != "input":
                self.sequence.append(axis)
        return axis

    def note_sized(self, *dims: Dim) -> None:
        """The code gave a number for these dimensions. Only running it shows whether that number adapts."""
        if labels_in(*dims):
            frame = sys._getframe()
            while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
                frame = frame.f_back
            site = Site(frame.f_code, frame.f_lineno)
            self.sized += [Sized(site, self.place(), dim) for dim in dims if labels_in(dim)]

    def place(self) -> str:
        return self.modules[-1] if self.modules else ""

    def _explain(self) -> str:
        place = self.place() or "the model's forward"
        return f"{'spectral norm or mv' if self.op_name == 'mv' else self.op_name} in {place} needs them all"
