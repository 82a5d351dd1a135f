"""The settings of every command, as the spec file and the flags give them.

These are plain dataclasses, so a run without a spec file never pays for building a validator.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from math import inf
from pathlib import Path
from typing import Any, TypeVar

from prunecli.errors import InputError
from prunecli.pattern import MaskFunction, require_structured
from prunecli.spec_values import (
    SettingError,
    as_share,
    cfg_list,
    require_choice,
    require_code,
    require_pattern,
    require_range,
    require_share,
    shapes_of,
)
from prunecli.usercode import is_code_reference

DEFAULT_FILE = "prunecli.yaml"
SLIM_TARGETS = ("keep", "macs", "params", "cfg")
PathLike = str | os.PathLike[str]
# Field metadata: what in a spec file is relative to that file, and what may be one value or a list.
_PATH, _CODE, _LIST = {"path": True}, {"code": True}, {"list": True}
_DATA = _PATH | _CODE


@dataclass(frozen=True)
class Settings:
    def validate(self) -> None:
        """Raise a SettingError for a value that has the right type but makes no sense."""


@dataclass(frozen=True)
class Section(Settings):
    checkpoint: str | None = field(default=None, metadata=_PATH)
    key: str | None = None
    seed: int | None = None

    def validate(self) -> None:
        if self.seed is not None and not 0 <= self.seed < 1 << 63:
            raise SettingError("seed", f"is {self.seed}. Use a whole number from 0 up.")


@dataclass(frozen=True)
class Selection(Section):
    """Which tensors count as prunable, and along which axis."""

    include: tuple[str, ...] = field(default=(), metadata=_LIST)
    exclude: tuple[str, ...] = field(default=(), metadata=_LIST)
    parameters: tuple[str, ...] = field(default=(), metadata=_LIST)
    axes: Mapping[str, int] = field(default_factory=dict)
    input_multiple: int | None = None
    output_multiple: int | None = None

    def validate(self) -> None:
        super().validate()
        require_range(self, 1, "input_multiple", "output_multiple")


@dataclass(frozen=True)
class PruningSpec(Section):
    effort: str = "default"

    def validate(self) -> None:
        super().validate()
        require_choice("effort", self.effort, ("fast", "default", "best"))


@dataclass(frozen=True)
class SparsifySpec(Selection, PruningSpec):
    output: str | None = field(default=None, metadata=_PATH)
    pattern: str | MaskFunction = field(default="m4n2_1d", metadata=_CODE)
    patterns: Mapping[str, str | float] = field(default_factory=dict, metadata=_CODE)
    density: float | None = None
    scope: str | None = None
    importance: str | None = None
    permute: bool = False
    keep_removed: bool = False
    remask: bool = False

    def validate(self) -> None:
        super().validate()
        require_share("density", self.density)
        require_choice("scope", self.scope, ("layer", "global"))
        require_choice("importance", self.importance, ("magnitude", "random", "reconstruction", "wanda"))
        require_pattern("pattern", self.pattern)
        for choice in self.patterns.values():
            if (share := as_share(choice)) is None:
                require_pattern("patterns", choice)
            require_share("patterns", share)


@dataclass(frozen=True)
class ReportSpec(Selection):
    check: str | None = None
    max_density: float | None = None
    baseline: Any = field(default=None, metadata=_PATH)
    max_drop: float | None = None
    latency: bool = False
    max_latency: float | None = None
    runtime: str | None = None
    threads: int | None = None

    def validate(self) -> None:
        super().validate()
        require_share("max_density", self.max_density)
        require_range(self, 0, "max_drop", "max_latency")
        require_range(self, 1, "threads", below=1025)
        require_choice("runtime", self.runtime, ("torch", "onnxruntime"))
        if self.check is not None:
            try:
                require_structured(self.check, "; --max-density checks unstructured sparsity")
            except InputError as error:
                raise SettingError("check", f"is wrong: {error}") from None


@dataclass(frozen=True)
class ExportSpec(Section):
    output: str | None = field(default=None, metadata=_PATH)
    pack: bool = False
    apex_masks: bool = False


@dataclass(frozen=True)
class RestoreSpec(Section):
    output: str | None = field(default=None, metadata=_PATH)
    removed: str | None = field(default=None, metadata=_PATH)


@dataclass(frozen=True)
class SlimSpec(PruningSpec):
    output: str | None = field(default=None, metadata=_PATH)
    keep: float | None = None
    macs: float | None = None
    params: float | None = None
    cfg: Any = None
    layers: Mapping[str, float] = field(default_factory=dict)
    importance: str | Callable[..., Any] | None = field(default=None, metadata=_CODE)
    scope: str | None = None
    round_to: int | None = None
    include: tuple[str, ...] = field(default=(), metadata=_LIST)
    exclude: tuple[str, ...] = field(default=(), metadata=_LIST)

    def validate(self) -> None:
        super().validate()
        first, *others = [key for key in SLIM_TARGETS if getattr(self, key) is not None] or ["keep"]
        if others:
            raise SettingError(others[0], f"and {first} are both targets. Give one of them.")
        for key in SLIM_TARGETS[:3]:
            require_share(key, getattr(self, key))
        for share in self.layers.values():
            require_share("layers", share)
        require_choice("scope", self.scope, ("global", "layer"))
        if isinstance(self.importance, str) and not is_code_reference(self.importance):
            require_choice(
                "importance", self.importance, ("bn", "l2", "l1", "ln", "random", "reconstruction", "file.py:function")
            )
        require_range(self, 1, "round_to")
        if self.cfg is not None:
            cfg_list(self.cfg)


@dataclass(frozen=True)
class ModelSpec(Settings):
    ref: str | Callable[..., Any] | None = field(default=None, metadata=_CODE)
    args: Mapping[str, Any] = field(default_factory=dict)
    input_shape: Any = None
    example_inputs: Any = field(default=None, metadata=_CODE)
    unrelated: tuple[str, ...] = field(default=(), metadata=_LIST)
    slimmed: bool = False
    trust_pickle: bool = False
    device: str | None = None
    dtype: str | None = None

    def validate(self) -> None:
        shapes_of(self.input_shape)
        require_choice("dtype", self.dtype, ("float32", "bfloat16", "float16", "float64"))


@dataclass(frozen=True)
class DataSpec(Settings):
    train: Any = field(default=None, metadata=_DATA)
    val: Any = field(default=None, metadata=_DATA)
    calibration: Any = field(default=None, metadata=_DATA)
    samples: int | None = None
    classes: Any = field(default=None, metadata=_PATH)
    metric: str | Callable[..., Any] | None = field(default=None, metadata=_CODE)
    task: str | None = None
    output: str | None = None
    batch_size: int | None = None
    workers: int | None = None
    seq_len: int | None = None
    tokenizer: str | None = field(default=None, metadata=_PATH)
    size: int | None = None
    resize: int | None = None
    interpolation: str | None = None
    mean: tuple[float, ...] = field(default=(), metadata=_LIST)
    std: tuple[float, ...] = field(default=(), metadata=_LIST)
    augment: bool | None = None
    divide_by: float | None = None
    trust_data: bool = False

    def validate(self) -> None:
        require_range(self, 1, "batch_size", "samples", "size", "resize")
        require_range(self, 2, "seq_len")
        require_range(self, 0, "workers")
        require_range(self, 1e-30, "divide_by")
        require_choice("task", self.task, ("classification", "language", "regression"))
        require_choice("interpolation", self.interpolation, ("bilinear", "bicubic", "nearest", "lanczos"))
        require_code("metric", self.metric)
        if 0 in self.std:
            raise SettingError("std", "has a 0. Images are divided by it.")


@dataclass(frozen=True)
class FinetuneSpec(Section):
    output: str | None = field(default=None, metadata=_PATH)
    from_scratch: bool = False
    epochs: int | None = None
    steps: int | None = None
    grad_accum: int = 1
    optimizer: str | None = field(default=None, metadata=_CODE)
    lr: float | None = None
    momentum: float = 0.9
    weight_decay: float | None = None
    schedule: str = "linear"
    warmup: float | None = None
    clip: float | None = None
    label_smoothing: float | None = None
    bn_l1: float | str | None = None
    loss: str | Callable[..., Any] | None = field(default=None, metadata=_CODE)
    teacher: Any = field(default=None, metadata=_PATH)
    teacher_weight: float = 0.5
    temperature: float | None = None
    precision: str = "auto"
    parallel: str = "auto"

    def validate(self) -> None:
        super().validate()
        if self.epochs is not None and self.steps is not None:
            raise SettingError("steps", "and epochs both set the length. Give one of them.")
        require_range(self, 1, "epochs", "steps", "grad_accum")
        require_range(self, 0, "lr", "weight_decay", "clip", "temperature")
        require_range(self, 0, "momentum", "warmup", "label_smoothing", below=1)
        require_share("teacher_weight", self.teacher_weight)
        require_choice("schedule", self.schedule, ("linear", "cosine", "constant"))
        require_choice("precision", self.precision, ("auto", "float32", "bfloat16", "float16"))
        require_choice("parallel", self.parallel, ("auto", "ddp", "fsdp"))
        require_code("loss", self.loss)
        if self.optimizer and not is_code_reference(self.optimizer):
            require_choice("optimizer", self.optimizer, ("sgd", "adamw", "adam", "package.module:Class"))
        strength = as_share(self.bn_l1)
        if self.bn_l1 not in (None, "auto") and not (strength is not None and 0 <= strength < inf):
            raise SettingError("bn_l1", f"is '{self.bn_l1}'. Give a strength such as 1e-4, or auto.")


@dataclass(frozen=True)
class Spec(Section):
    sections: frozenset[str] = field(default=frozenset(), metadata={"derived": True})  # that the file has
    data: DataSpec = field(default_factory=DataSpec)
    export: ExportSpec = field(default_factory=ExportSpec)
    finetune: FinetuneSpec = field(default_factory=FinetuneSpec)
    model: ModelSpec = field(default_factory=ModelSpec)
    slim: SlimSpec = field(default_factory=SlimSpec)
    sparsify: SparsifySpec = field(default_factory=SparsifySpec)
    report: ReportSpec = field(default_factory=ReportSpec)
    restore: RestoreSpec = field(default_factory=RestoreSpec)


S = TypeVar("S", bound=Settings)


def load_spec(config: PathLike | None, no_config: bool) -> tuple[Spec, str | None]:
    """The spec to use and the name of its file, if there is one."""
    if config is not None and no_config:
        raise InputError("--config and --no-config contradict each other. Give one of them.")
    if config is None and (no_config or not Path(DEFAULT_FILE).exists()):
        return Spec(), None
    from prunecli.spec_file import read_spec

    path = Path(config or DEFAULT_FILE)
    return read_spec(path), str(path)


def inherit(section: S, parent: Settings, shared: type[Settings]) -> S:
    """Take from `parent` each setting of the class `shared` that `section` leaves unset."""
    unset = shared()
    names = [item.name for item in fields(shared) if getattr(section, item.name) == getattr(unset, item.name)]
    return replace(section, **{name: getattr(parent, name) for name in names})


def override(section: S, **flags: Any) -> S:
    """A flag that was given replaces the spec's value."""
    given = {name: value for name, value in flags.items() if value is not None}
    for item in fields(section):
        value = given.get(item.name)
        if value is not None and item.metadata.get("list"):
            given[item.name] = (value,) if isinstance(value, str) else tuple(value)
        elif isinstance(value, os.PathLike):
            given[item.name] = os.fspath(value)
    section = replace(section, **given)
    section.validate()
    return section
