"""A checkpoint as a table of lazy tensors, whatever its format."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from prunecli.checkpoint.manifest import Manifest
from prunecli.checkpoint.storage import Handle, Storage
from prunecli.checkpoint.tensor import Shape, Tensor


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
    is_symmetric: bool = False  # it is quantized so that a stored 0 is a weight of 0


@dataclass(frozen=True, eq=False)
class Extra:
    """What a module's `get_extra_state` gave, if that is not simply a tensor."""

    pickled: bytes  # each tensor in it is a persistent id: its index in `tensors`
    tensors: tuple[Tensor, ...]
    entry: tuple[Any, str] | None = None  # the node of the dict that holds it in a pickle, and its key there


@dataclass(frozen=True, eq=False)
class OptimizerState:
    place: str
    shapes: Counter[Shape]  # of the parameters that it has moments for
    node: Any  # the container in the pickle that holds the moments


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
    extra: Mapping[str, Extra] = field(default_factory=dict)
    shadows: Mapping[str, Sequence[Tensor]] = field(default_factory=dict)  # by key: its mask, gradient... elsewhere
    path: Path | None = None  # in a folder: its file, or the index of its shards

    @property
    def folder(self) -> Path | None:
        """Where its config and tokenizer lie."""
        return self.path and self.path.parent


@dataclass(frozen=True)
class Layout:
    """An output file with its space claimed. The caller fills `placed` and then calls `finish`."""

    placed: Mapping[Storage, Storage]  # where each of the input's storages goes
    finish: Callable[[str | None], None]  # takes the manifest's text


@dataclass(frozen=True)
class Revision:
    """Changes to a checkpoint that go beyond its tensors' bytes."""

    tensors: Mapping[Tensor, Tensor]  # old to new, of the same type
    owned: frozenset[Tensor]  # all that belong to the model and its copies, changed or not
    attributes: Sequence[tuple[Any, Mapping[str, Any]]] = ()  # for the sources of pickled modules
    cfg: tuple[int | str, ...] = ()
    is_trained: bool = False  # which makes the model's optimizer state stale, whatever its shapes
    extra: Mapping[Extra, Extra] = field(default_factory=dict)
    emptied: Sequence[OptimizerState] = ()
    dropped: frozenset[Tensor] = frozenset()  # of removed blocks, and optimizer moments among a state dict's keys


LayOut = Callable[[Handle, int], Layout]  # takes the output and the room that the manifest needs


@dataclass(frozen=True, eq=False)
class WeightsFile:
    path: Path
    format: Literal["safetensors", "torch", "onnx"]
    state_dicts: tuple[StateDict, ...]
    loose: Mapping[Tensor, str | None]  # tensors in no state dict, with their places; None for known bookkeeping
    entries: tuple[str, ...]  # the places of what it holds beside state dicts, such as `epoch`
    manifest: str | None
    lay_out: LayOut
    revise: Callable[[Revision], tuple[LayOut, int]]  # also gives the new size, to within its table's
    cfg: tuple[int | str, ...] = ()  # of a `{cfg, state_dict}` checkpoint
    is_packed: bool = False
    metadata: Mapping[str, str] = field(default_factory=dict)  # of a safetensors file, less our own
    data_files: tuple[Path, ...] = ()  # that hold an ONNX model's weights
    optimizers: tuple[OptimizerState, ...] = ()
    classes: tuple[str, ...] = ()  # of a checkpoint that saved its `classes` or `class_to_idx`
    arguments: Mapping[str, Any] = field(default_factory=dict)  # for the model's constructor
    revised_size: int | None = None


@dataclass(frozen=True, eq=False)
class Checkpoint:
    source: str  # as the user named it
    state_dicts: tuple[StateDict, ...]  # those that the command works on
    path: Path | None = None  # None for a live module
    files: tuple[WeightsFile, ...] = ()
    unchosen: tuple[StateDict, ...] = ()  # those that --key left out
    side_files: tuple[Path, ...] = ()  # of a folder: configs, tokenizers and the like
    side_texts: Mapping[Path, str] = field(default_factory=dict)  # new contents for some of those
    left_out: Mapping[str, str] = field(default_factory=dict)  # what no output will carry: by name, the reason
    unread: tuple[str, ...] = ()  # those of them that hold weights in a form that prunecli does not read
    optimizer_files: Mapping[Path, Sequence[OptimizerState]] = field(default_factory=dict)  # among the side files
    manifest: Manifest | None = None
    origins: tuple[Path, ...] = ()  # if `path` is scratch space: the adapter and the base model merged into it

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
        return sum(
            file.revised_size or sum(path.stat().st_size for path in (file.path, *file.data_files))
            for file in self.files
        )


def data_path(model_path: Path) -> Path:
    """Where the external data of an ONNX output goes."""
    return model_path.parent / f"{model_path.name}.data"
