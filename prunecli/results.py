"""The value that every command returns. Its fields are the keys of `--json`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from prunecli.errors import EXIT_CHECK_FAILED

SCHEMA = 1


@dataclass(frozen=True)
class Totals:
    parameters: int
    nonzero: int
    density: float
    bytes: int
    macs: int | None = None


@dataclass(frozen=True)
class TensorReport:
    name: str
    shape: tuple[int, ...]
    dtype: str
    nonzero: int
    density: float
    kind: str | None = None
    pattern: str | None = None
    axis: int | None = None
    axis_assumed: bool = False
    retained: float | None = None  # the share of the summed magnitude that pruning left
    skipped: str | None = None


@dataclass(frozen=True)
class ModelSummary:
    library: str
    task: str | None  # None if only the data can tell
    input_shapes: tuple[tuple[int, ...], ...]
    blocks: tuple[str, ...]
    batch_norms: int
    other_norms: int


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str


@dataclass(frozen=True)
class Coverage:
    """The tensors that were pruned, or that qualify."""

    tensors: int
    parameters: int
    density: float
    retained: float | None = None


@dataclass(frozen=True)
class Channels:
    """Coupled channels count once."""

    prunable: int
    kept: int


@dataclass(frozen=True)
class LayerWidth:
    name: str
    before: int
    after: int
    pinned: str | None


@dataclass(frozen=True)
class GroupReport:
    layers: tuple[str, ...]  # that make or rescale the channels
    consumers: tuple[str, ...]
    width: int
    kept: tuple[int, ...]  # indices into the outputs of the first layer, in their new order
    pinned: str | None
    gain: float | None = None  # from reordering, as a share of what its readers' masks kept before
    kind: str = "channels"  # or heads, experts or hidden


@dataclass(frozen=True)
class Proof:
    """What the check of a cut or a reordering covered."""

    examples: int  # from `model.example_inputs`; with none, it ran on noise
    samples: int  # from the user's data
    exact_groups: int  # whose layers' values were compared
    shape_only_groups: int  # behind a norm over their channels
    never_ran: tuple[str, ...]


@dataclass(frozen=True)
class LeftOut:
    """A part of the input that the output lacks."""

    name: str
    reason: str


@dataclass(frozen=True)
class Permutation:
    groups: int
    reordered: int
    retained_without: float | None  # what `Coverage.retained` would be in the input's order
    seconds: float  # of the search


@dataclass(frozen=True)
class Training:
    steps: int
    epochs: float
    batch_size: int  # of a step, over all processes and accumulated batches
    optimizer: str
    lr: float
    precision: str
    device: str
    processes: int
    masked_tensors: int
    loss: float | None
    kept_step: int | None  # whose weights were written
    seconds: float
    log: str | None
    held: tuple[str, ...] = ()  # the tensors whose zeros stayed


@dataclass(frozen=True)
class Scales:
    """How the magnitudes of the BatchNorm scales are distributed."""

    bn_l1: float
    edges: tuple[float, ...]
    counts: tuple[int, ...]  # below the first edge, between each two, and from the last up
    free: float  # the share that is negligible within its layer


@dataclass(frozen=True)
class Fit:
    """The error of a layer's or block's output on the held-out samples, relative to the dense model's output."""

    name: str
    before: float
    error: float


@dataclass(frozen=True)
class Calibration:
    effort: str
    samples: int
    held_out: int
    device: str
    precision: str
    agreement: float | None = None  # the percentage of held-out predictions that equal the dense model's
    output_error: float | None = None
    layers: tuple[Fit, ...] = ()
    blocks: tuple[Fit, ...] = ()  # before and after their gradient steps
    resumed_blocks: int = 0
    seconds: float | None = None
    estimated_seconds: float | None = None  # in a dry run
    estimated_bytes: int | None = None
    synthetic: bool = False  # the samples were made from the model


@dataclass(frozen=True)
class Latency:
    milliseconds: float  # the median
    low: float  # a tenth of the runs were faster
    high: float  # and a tenth slower
    baseline_milliseconds: float | None
    baseline_low: float | None
    baseline_high: float | None
    runtime: str
    device: str
    threads: int
    batch_size: int
    runs: int

    @property
    def speedup(self) -> float | None:
        return self.baseline_milliseconds and self.baseline_milliseconds / self.milliseconds


@dataclass(frozen=True)
class Candidate:
    """One point of a search's frontier."""

    macs: int | None
    parameters: int
    milliseconds: float
    speedup: float
    metric: str | None  # the first of --val's, or else `output_error` on the held-out calibration samples
    score: float | None
    measured: bool  # or predicted
    chosen: bool = False


@dataclass(frozen=True)
class Budget:
    """How the result stands to --max-drop."""

    limit: float
    drop: float  # on --val
    allowance: float  # for the set's size: on another like it, the drop is at most this much more, nine times in ten
    left_alone: tuple[str, ...] = ()  # the layers that stay dense, or float

    @property
    def bound(self) -> float:
        """A gain on --val is taken for luck."""
        return max(self.drop, 0) + self.allowance

    def __str__(self) -> str:
        return f"a drop of {self.drop:.3g}, and {self.allowance:.3g} more allowed for the size of --val"


@dataclass(frozen=True)
class Quantized:
    method: str  # static or dynamic
    layers: int
    float_layers: tuple[str, ...]


@dataclass(frozen=True)
class Exported:
    format: str
    packed_tensors: int = 0
    inputs: tuple[str, ...] = ()
    dynamic_batch: bool | None = None
    largest_error: float | None = None  # of the outputs, relative to PyTorch's
    sparse_tensors: int | None = None  # that hold an N:M pattern in the ONNX file
    trtexec: str | None = None
    shapes: tuple[tuple[int | str, ...], ...] = ()  # of the inputs, with a name for each size that may vary
    outputs: tuple[str, ...] = ()
    int8: Quantized | None = None


@dataclass(frozen=True)
class CloseUp:
    name: str
    group: int | None  # M
    kept: tuple[tuple[bool, ...], ...]


@dataclass(frozen=True)
class Pictures:
    """For the HTML page, and not in the JSON."""

    totals_before: Totals | None
    widths: tuple[LayerWidth, ...]
    largest_scale: float
    scales: tuple[int, ...]  # a histogram of |γ| from 0 to the largest
    scales_before: tuple[int, ...]
    threshold: float | None
    close_up: CloseUp | None
    frontier: tuple[Candidate, ...] = ()  # of the search that made the checkpoint


@dataclass(frozen=True)
class Report:
    command: str
    input: str | None
    output: str | None = None
    spec: str | None = None
    dry_run: bool = False
    model: ModelSummary | None = None
    totals: Totals | None = None
    before: Totals | None = None
    coverage: Coverage | None = None
    tensors: tuple[TensorReport, ...] = ()
    importance: str | None = None
    threshold: float | None = None
    channels: Channels | None = None
    heads: Channels | None = None  # if any went
    experts: Channels | None = None
    removed: tuple[str, ...] = ()  # blocks and branches, by their paths in the input
    cfg: tuple[int | str, ...] | None = None
    layers: tuple[LayerWidth, ...] = ()
    groups: tuple[GroupReport, ...] = ()
    metrics: Mapping[str, float] | None = None
    metrics_before: Mapping[str, float] | None = None  # of the input, or of the baseline
    takes_cfg: bool = False  # whether the model's constructor does; not in the JSON
    proof: Proof | None = None
    permutation: Permutation | None = None
    calibration: Calibration | None = None
    training: Training | None = None
    scales: Scales | None = None
    latency: Latency | None = None
    frontier: tuple[Candidate, ...] = ()
    budget: Budget | None = None
    export: Exported | None = None
    pictures: Pictures | None = None
    checks: tuple[Check, ...] = ()
    left_out: tuple[LeftOut, ...] = ()
    notes: tuple[str, ...] = ()
    error: str | None = None
    error_code: int = 0

    def with_size(self, size: int) -> "Report":
        return replace(self, totals=self.totals and replace(self.totals, bytes=size))

    def noting(self, *notes: str) -> "Report":
        return replace(self, notes=(*self.notes, *notes))

    @property
    def layer_errors(self) -> dict[str, float]:
        return {fit.name: fit.error for fit in self.calibration.layers} if self.calibration else {}

    @property
    def passed(self) -> bool:
        return self.exit_code == 0

    @property
    def exit_code(self) -> int:
        return self.error_code or (0 if all(check.passed for check in self.checks) else EXIT_CHECK_FAILED)

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {"schema": SCHEMA} | {
            key: plain(value) for key, value in vars(self).items() if key not in ("error_code", "pictures", "takes_cfg")
        }


def plain(value: Any) -> Any:
    """As JSON can hold it."""
    # `dataclasses.asdict` deep-copies every leaf, which takes seconds on a large table.
    if type(value) is tuple:
        return [plain(item) for item in value]
    if type(value) is dict:
        return {key: plain(item) for key, item in value.items()}
    if type(value) is float and not math.isfinite(value):
        return None  # JSON has no NaN
    if hasattr(value, "__dataclass_fields__"):
        is_whole = not isinstance(value, Totals) or value.macs is not None
        return {key: plain(item) for key, item in vars(value).items() if key != "macs" or is_whole}
    return value


def share(part: float, whole: float) -> float:
    return part / whole if whole and whole != float("inf") else 1.0
