"""An output being written: a place for every tensor, and the copying of whatever nobody rewrites."""

import json
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from prunecli.checkpoint import packed, safetensors_file, torch_zip
from prunecli.checkpoint.destination import Form
from prunecli.checkpoint.folder import is_index
from prunecli.checkpoint.manifest import Manifest
from prunecli.checkpoint.media import Storage, in_memory
from prunecli.checkpoint.pieces import piece_tasks
from prunecli.checkpoint.table import Checkpoint, StateDict
from prunecli.checkpoint.tensor import Box, Tensor, byte_view, contiguous
from prunecli.checkpoint.torch_pickle import state_dict_node, tensor_node
from prunecli.errors import InputError, some_of
from prunecli.workers import Task


@dataclass(frozen=True)
class Draft:
    targets: Mapping[str, Tensor]  # by tensor name; a tensor that has none is not written
    finish: Callable[[Manifest | None], None] = lambda manifest: None
    carried: Mapping[Storage, Storage] = field(default_factory=dict)  # storages that are kept byte for byte
    files: tuple[Path, ...] = ()
    notes: tuple[str, ...] = ()

    def background_tasks(self, written: Iterable[Tensor]) -> list[Task[list[None]]]:
        """Copy the carried bytes that the `written` targets leave out. Run these first: strided targets
        are written on top."""
        covered: dict[Storage, list[tuple[int, int]]] = {}
        for target in written:
            if target.geometry.gapless:
                covered.setdefault(target.storage, []).append(target.byte_range)
        return [
            task
            for source, target in self.carried.items()
            for start, stop in _gaps(covered.get(target, []), source.size)
            for task in _copy_tasks(byte_view(source, start, stop), byte_view(target, start, stop))
        ]

    def copy_tasks(self, checkpoint: Checkpoint, except_for: Collection[str] = ()) -> list[Task[list[None]]]:
        """Copy everything but the named tensors, which the caller writes afterwards."""
        if self.carried:
            return self.background_tasks(self.targets[name] for name in except_for)
        return [
            task
            for name, tensor in checkpoint.named_tensors()
            if name in self.targets and name not in except_for
            for task in _copy_tasks(tensor, self.targets[name])
        ]


def _copy_tasks(source: Tensor, target: Tensor) -> list[Task[list[None]]]:
    source, target = source.permute(source.geometry.order), target.permute(source.geometry.order)
    return piece_tasks(source, partial(_copy, source, target))


def _copy(source: Tensor, target: Tensor, box: Box) -> None:
    target.write(source.read(box), box)


def _gaps(covered: list[tuple[int, int]], size: int) -> Iterator[tuple[int, int]]:
    position = 0
    for start, stop in [*sorted(covered), (size, size)]:
        if start > position:
            yield position, start
        position = max(position, stop)


def memory_draft(tensors: Mapping[str, Tensor]) -> Draft:
    """Fresh memory for each of these tensors; tied ones share it."""
    fresh = {
        tensor: contiguous(in_memory(np.empty(tensor.nbytes, np.uint8)), tensor.dtype, tensor.shape)
        for tensor in set(tensors.values())
    }
    return Draft({name: fresh[tensor] for name, tensor in tensors.items()})


def start_draft(
    checkpoint: Checkpoint,
    path: Path,
    form: Form,
    largest_manifest: Manifest,
    resources: ExitStack,
    metadata: Mapping[str, str] | None = None,
) -> Draft:
    """`metadata` is for a packed output."""

    def create(file_path: Path) -> BinaryIO:
        file_path.parent.mkdir(parents=True, exist_ok=True)
        return resources.enter_context(file_path.open("x+b", buffering=0))

    # A file has nowhere else to keep what a folder says of its model.
    is_file = form != "folder" and not (form == "same" and checkpoint.folder)
    config = checkpoint.state_dicts[0].config if is_file and checkpoint.path else {}
    config = {key: value for key, value in config.items() if key != "_name_or_path"}
    room = len(json.dumps(replace(largest_manifest, config=config).dumps()))  # as safetensors quotes it
    if form == "same":
        draft = _alike(checkpoint, path, create, room)
    elif form == "folder":
        weights = path / (_stem(checkpoint) + (packed.SUFFIX if metadata else ".safetensors"))
        draft = _converted(checkpoint, create(weights), "safetensors", room, weights, metadata or {})
        _write_side_files(checkpoint, path, [other for other in checkpoint.side_files if not is_index(other)])
        if not checkpoint.folder and checkpoint.state_dicts[0].config:
            (path / "config.json").write_text(json.dumps(checkpoint.state_dicts[0].config, indent=2) + "\n")
        draft = replace(draft, notes=_left_out(checkpoint)) if checkpoint.folder else draft
    else:
        draft = _converted(checkpoint, create(path), form, room, path, metadata or {})
    return replace(draft, finish=lambda manifest: draft.finish(manifest and replace(manifest, config=config)))


def _stem(checkpoint: Checkpoint) -> str:
    """Each library looks for its own name, such as `adapter_model`."""
    name = Path(checkpoint.state_dicts[0].place).name.partition(".")[0] if checkpoint.folder else "model"
    return "model" if name == "pytorch_model" else name


def _alike(checkpoint: Checkpoint, path: Path, create: Callable[[Path], BinaryIO], room: int) -> Draft:
    assert checkpoint.path is not None
    paths = tuple(path / file.path.relative_to(checkpoint.path) for file in checkpoint.files)
    if checkpoint.folder:  # what is written is unpacked
        paths = tuple(own.with_name(own.name.replace(packed.SUFFIX, ".safetensors")) for own in paths)
    layouts = [
        file.lay_out(create(file_path), 0 if index else room)
        for index, (file, file_path) in enumerate(zip(checkpoint.files, paths, strict=True))
    ]
    _write_side_files(checkpoint, path, checkpoint.side_files)

    def finish(manifest: Manifest | None) -> None:
        for index, layout in enumerate(layouts):
            layout.finish(manifest.dumps() if manifest and not index else None)

    carried = {source: target for layout in layouts for source, target in layout.placed.items()}
    targets = {name: Tensor(carried[t.storage], *t[1:]) for name, t in checkpoint.named_tensors()}
    return Draft(targets, finish, carried, paths, _left_out(checkpoint))


def _write_side_files(checkpoint: Checkpoint, folder: Path, side_files: Iterable[Path]) -> None:
    for side_file in side_files:
        copy = folder / side_file.relative_to(checkpoint.path or "")
        copy.parent.mkdir(parents=True, exist_ok=True)
        if side_file in checkpoint.side_texts:
            copy.write_text(checkpoint.side_texts[side_file])
        else:
            shutil.copyfile(side_file, copy)


def _left_out(checkpoint: Checkpoint) -> tuple[str, ...]:
    names = [str(other.relative_to(checkpoint.path or "")) for other in checkpoint.left_out]
    return (f"Not copied, being links or weights in other formats: {some_of(names)}.",) if names else ()


def _converted(
    checkpoint: Checkpoint, handle: BinaryIO, form: Form, room: int, path: Path, metadata: Mapping[str, str]
) -> Draft:
    """One state dict, alone in a file of another format."""
    state_dict = only_state_dict(checkpoint)
    tensors = {key: tensor for key, tensor in state_dict.tensors.items() if key not in state_dict.cached}
    carried: dict[Storage, Storage] = {}
    earlier = checkpoint.files[0].metadata if checkpoint.files else {}
    if form == "safetensors":
        targets, layout = safetensors_file.lay_out_new(tensors, {**earlier, **metadata}, handle, room)
    else:
        keys = {storage: str(i) for i, storage in enumerate(dict.fromkeys(t.storage for t in tensors.values()))}
        nodes = {key: tensor_node(tensor, keys[tensor.storage]) for key, tensor in tensors.items()}
        storages = {key: storage for storage, key in keys.items()}
        layout = torch_zip.lay_out_new(state_dict_node(nodes), storages, handle)
        carried = dict(layout.placed)
        targets = {key: Tensor(carried[tensor.storage], *tensor[1:]) for key, tensor in tensors.items()}

    def finish(manifest: Manifest | None) -> None:
        layout.finish(manifest.without_prefix(state_dict.prefix).dumps() if manifest else None)

    has_extras = checkpoint.side_files or state_dict.modules or any(f.has_extras for f in checkpoint.files)
    notes = ("The output holds the state dict alone, without the rest of the input.",) if has_extras else ()
    named = {state_dict.prefix + key: target for key, target in targets.items()}
    return Draft(named, finish, carried, (path,), notes if checkpoint.path else ())


def only_state_dict(checkpoint: Checkpoint) -> StateDict:
    if len(checkpoint.state_dicts) > 1:
        places = some_of([state_dict.place for state_dict in checkpoint.state_dicts])
        raise InputError(f"A change of format takes one state dict. Choose among {places} with --key.")
    state_dict = checkpoint.state_dicts[0]
    for key, kind in state_dict.others.items():
        raise InputError(f"'{key}' is {kind}, so a change of format would lose it. Keep the input's format.")
    return state_dict
