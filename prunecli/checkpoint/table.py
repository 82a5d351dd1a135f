"""A checkpoint as a table of lazy tensors, whatever its format."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

from prunecli.checkpoint.manifest import Manifest
from prunecli.checkpoint.media import Storage
from prunecli.checkpoint.tensor import Tensor


@dataclass(frozen=True)
class ModuleInfo:
    """What a module says of itself: its class names, most derived first, and its plain attributes."""

    classes: tuple[str, ...]
    attributes: Mapping[str, Any]
    source: Any = None  # the module itself, or its node in a pickle


class Usage(NamedTuple):
    """What a graph does with a weight."""

    types: tuple[str, ...] = ()
    axis: int | None = None  # of the inputs
    output_axis: int = 0
    groups: int = 1
    layer: str = ""  # a second name, for globs
    dense_because: str | None = None


@dataclass(frozen=True, eq=False)
class StateDict:
    place: str  # where it lies in the checkpoint; what --key names
    tensors: Mapping[str, Tensor]
    others: Mapping[str, str] = field(default_factory=dict)  # what each entry that is no plain tensor is
    modules: Mapping[str, ModuleInfo] = field(default_factory=dict)
    cached: frozenset[str] = frozenset()  # weights that a module recomputes and keeps out of its state dict
    aliases: Mapping[str, str] = field(default_factory=dict)  # the model's key for an EMA tensor without one
    config: Mapping[str, Any] = field(default_factory=dict)
    prefix: str = ""  # tells its tensors from those of the checkpoint's other state dicts
    usages: Mapping[str, Usage] | None = None  # if it comes with a graph


@dataclass(frozen=True)
class Layout:
    """An output file with its space claimed. The caller fills `placed` and then calls `finish`."""

    placed: Mapping[Storage, Storage]  # where each of the input's storages goes
    finish: Callable[[str | None], None]  # takes the manifest's text


@dataclass(frozen=True)
class Revision:
    """Changes to a checkpoint that go beyond its tensors' bytes."""

    tensors: Mapping[Tensor, Tensor]  # old to new, of the same type
    attributes: Sequence[tuple[Any, Mapping[str, Any]]] = ()  # for the sources of pickled modules
    cfg: tuple[int | str, ...] = ()
    is_trained: bool = False  # which makes all optimizer state stale, whatever its shapes


LayOut = Callable[[BinaryIO, int], Layout]  # takes the output and the room that the manifest needs


@dataclass(frozen=True, eq=False)
class WeightsFile:
    path: Path
    format: Literal["safetensors", "torch", "onnx"]
    state_dicts: tuple[StateDict, ...]
    loose: tuple[Tensor, ...]  # tensors in no state dict, such as optimizer moments
    has_extras: bool  # whether it holds anything beside one state dict
    manifest: str | None
    lay_out: LayOut
    revise: Callable[[Revision], tuple[LayOut, bool]]  # also says whether optimizer state was dropped
    cfg: tuple[int | str, ...] = ()  # of a `{cfg, state_dict}` checkpoint
    is_packed: bool = False
    metadata: Mapping[str, str] = field(default_factory=dict)  # of a safetensors file, less our own
    data_files: tuple[Path, ...] = ()  # that hold an ONNX model's weights


@dataclass(frozen=True, eq=False)
class Checkpoint:
    source: str  # as the user named it
    state_dicts: tuple[StateDict, ...]  # those that the command works on
    path: Path | None = None  # None for a live module
    files: tuple[WeightsFile, ...] = ()
    unchosen: tuple[StateDict, ...] = ()  # those that --key left out
    side_files: tuple[Path, ...] = ()  # of a folder: configs, tokenizers and the like
    side_texts: Mapping[Path, str] = field(default_factory=dict)  # new contents for some of those
    left_out: tuple[Path, ...] = ()  # of a folder: what no output can carry
    manifest: Manifest | None = None

    def named_tensors(self) -> Iterator[tuple[str, Tensor]]:
        for state_dict in self.state_dicts:
            for key, tensor in state_dict.tensors.items():
                yield state_dict.prefix + key, tensor

    @property
    def cfg(self) -> tuple[int | str, ...]:
        return self.files[0].cfg if self.files else ()

    @property
    def is_onnx(self) -> bool:
        return any(file.format == "onnx" for file in self.files)

    @property
    def is_packed(self) -> bool:
        return any(file.is_packed for file in self.files)

    @property
    def folder(self) -> Path | None:
        return self.path if self.path and self.path.is_dir() else None

    @property
    def paths(self) -> list[Path]:
        """Of the files that hold weights."""
        return [path for file in self.files for path in (file.path, *file.data_files)]

    @property
    def tensor_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in {tensor for _, tensor in self.named_tensors()})

    @property
    def size(self) -> int:
        """Bytes of the weight files on disk, or of a live module's tensors."""
        if self.path is None:
            return self.tensor_bytes
        return sum(path.stat().st_size for path in self.paths)
