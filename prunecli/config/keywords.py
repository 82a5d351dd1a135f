"""The types of the keywords that several functions of the Python API share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

from prunecli.config.values import PathLike


class ModelKeywords(TypedDict, total=False):
    model: str | Callable[..., Any] | None  # a reference, a class or function, or a module
    model_arg: Mapping[str, Any] | Sequence[str] | None
    input_shape: str | Sequence[Any] | None
    example_inputs: Any
    slimmed: bool | None
    trust_pickle: bool | None
    device: str | None
    dtype: str | None


class _CommonKeywords(ModelKeywords, total=False):
    key: str | None
    seed: int | None
    config: PathLike | None
    no_config: bool
    quiet: bool


class ReadingKeywords(_CommonKeywords, total=False):
    val: Any  # a data reference, a Dataset or a DataLoader
    classes: PathLike | Sequence[str] | None
    columns: str | Mapping[str, str] | None
    ignore_label: int | None
    seq_len: int | None
    batch_size: int | None
    metric: str | Callable[..., Any] | None
    divide_by: float | None
    trust_data: bool | None


class WritingKeywords(_CommonKeywords, total=False):
    output: PathLike | None
    force: bool
    dry_run: bool


class Keywords(ReadingKeywords, WritingKeywords, total=False):
    """Of a command that both scores and writes."""


class CalibratingKeywords(Keywords, total=False):
    calibration: Any  # as `val`
    samples: int | None
    max_drop: float | None


class PruningKeywords(CalibratingKeywords, total=False):
    effort: str | None
    include: str | Sequence[str] | None
    exclude: str | Sequence[str] | None
