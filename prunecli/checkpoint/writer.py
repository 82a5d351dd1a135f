"""An output being written: a place for every tensor, and the copying of whatever nobody rewrites."""

import json
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from prunecli.checkpoint import extra_state
from prunecli.checkpoint.destination import Form
from prunecli.checkpoint.formats import packed, safetensors_file, torch_zip
from prunecli.checkpoint.formats.folder import is_index
from prunecli.checkpoint.formats.torch_pickle import state_dict_node, tensor_node
from prunecli.checkpoint.manifest import Manifest
from prunecli.checkpoint.ownership import fingerprint
from prunecli.checkpoint.pieces import piece_work
from prunecli.checkpoint.storage import HELD_OPEN, Handle, Storage, in_memory, new_file
from prunecli.checkpoint.table import Checkpoint, StateDict
from prunecli.checkpoint.tensor import Box, Tensor, byte_view, contiguous
from prunecli.errors import InputError, some_of
from prunecli.workers import WorkItem

_LARGEST_SIZE = 1 << 60


@dataclass(frozen=True)
class Writer:
    targets: Mapping[str, Tensor]  # by tensor name; a tensor that has none is not written
    finish: Callable[[Manifest | None], None] = lambda manifest: None
    carried: Mapping[Storage, Storage] = field(default_factory=dict)  # storages that are kept byte for byte
    files: tuple[Path, ...] = ()
    finish_others: Callable[[], None] = lambda: None  # all files but the first, whose manifest lists their sizes

    def background_work(self, written: Iterable[Tensor]) -> list[WorkItem[list[None]]]:
        """Copy the carried bytes that the `written` targets leave out. Run these first: strided targets
        are written on top."""
        covered: dict[Storage, list[tuple[int, int]]] = {}
        for target in written:
            if target.geometry.gapless:
                covered.setdefault(target.storage, []).append(target.byte_range)
        return [
            item
            for source, target in self.carried.items()
            for start, stop in _gaps(covered.get(target, []), source.size)
            for item in _copy_work(byte_view(source, start, stop), byte_view(target, start, stop))
        ]

    def copy_work(self, checkpoint: Checkpoint, except_for: Collection[str] = ()) -> list[WorkItem[list[None]]]:
        """Copy everything but the named tensors, which the caller writes afterwards."""
        if self.carried:
            return self.background_work(self.targets[name] for name in except_for)
        return [
            item
            for name, tensor in checkpoint.named_tensors()
            if name in self.targets and name not in except_for
            for item in _copy_work(tensor, self.targets[name])
        ]


def _copy_work(source: Tensor, target: Tensor) -> list[WorkItem[list[None]]]:
    source, target = source.permute(source.geometry.order), target.permute(source.geometry.order)
    return piece_work(source, partial(_copy, source, target))


def _copy(source: Tensor, target: Tensor, box: Box) -> None:
    target.write(source.read(box), box)


def _gaps(covered: list[tuple[int, int]], size: int) -> Iterator[tuple[int, int]]:
    position = 0
    for start, stop in [*sorted(covered), (size, size)]:
        if start > position:
            yield position, start
        position = max(position, stop)


def memory_writer(tensors: Mapping[str, Tensor]) -> Writer:
    """Fresh memory for each of these tensors; tied ones share it."""
    fresh = {
        tensor: contiguous(in_memory(np.empty(tensor.nbytes, np.uint8)), tensor.dtype, tensor.shape)
        for tensor in set(tensors.values())
    }
    return Writer({name: fresh[tensor] for name, tensor in tensors.items()})


def start_writer(
    checkpoint: Checkpoint,
    path: Path,
    form: Form,
    largest_manifest: Manifest,
    resources: ExitStack,
    metadata: Mapping[str, str] | None = None,
) -> Writer:
    """`metadata` is for a packed output."""

    created: list[Path] = []

    def create(file_path: Path) -> Handle:
        file_path.parent.mkdir(parents=True, exist_ok=True)
        created.append(file_path)
        return new_file(file_path, resources, len(created) <= HELD_OPEN)

    is_file = form != "folder" and not (form == "same" and checkpoint.folder)
    config = checkpoint.state_dicts[0].config
    if form == "same":
        weights = _paths_alike(checkpoint, path)
        _write_side_files(checkpoint, path, checkpoint.side_files)
    elif form == "folder":
        weights = (path / (_stem(checkpoint) + (packed.SUFFIX if metadata else ".safetensors")),)
        path.mkdir()
        _write_side_files(checkpoint, path, [other for other in checkpoint.side_files if not is_index(other)])
        if not checkpoint.folder and config:
            (path / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    else:
        weights = (path,)

    # A file has nowhere else to keep what a folder says of its model.
    config = {key: value for key, value in config.items() if key != "_name_or_path" and is_file and checkpoint.path}
    files: dict[str, Any] = {}
    if not is_file:
        files = {own.relative_to(path).as_posix(): fingerprint(own) for own in sorted(path.rglob("*")) if own.is_file()}
        files |= dict.fromkeys((own.relative_to(path).as_posix() for own in weights), _LARGEST_SIZE)
    room = len(json.dumps(replace(largest_manifest, config=config, files=files).dumps()))  # as safetensors quotes it
    if form == "same":
        writer = _alike(checkpoint, weights, create, room)
    else:
        kind = "safetensors" if form == "folder" else form
        writer = _converted(checkpoint, create(weights[0]), kind, room, weights[0], metadata or {})

    def finish(manifest: Manifest | None) -> None:
        writer.finish_others()
        if not is_file:  # the first file's size depends on the manifest, which marks it well enough
            files.update({own.relative_to(path).as_posix(): own.stat().st_size for own in weights[1:]})
            files[weights[0].relative_to(path).as_posix()] = None
        writer.finish(replace(manifest or Manifest(), config=config, files=files))

    return replace(writer, finish=finish)


def left_out_of(checkpoint: Checkpoint, form: Form) -> dict[str, str]:
    """What an output of this form will lack of the checkpoint: by name, the reason."""
    if form == "same":
        return dict(checkpoint.left_out)
    state_dict = checkpoint.state_dicts[0]
    names = [other.place for other in (*checkpoint.state_dicts[1:], *checkpoint.unchosen)]
    for file in checkpoint.files:
        inside = f"{file.path.relative_to(checkpoint.folder).as_posix()}/" if checkpoint.folder else ""
        names += [inside + entry for entry in file.entries]
    names += ["the pickled module's class and attributes"] * bool(
        checkpoint.path and any(d.modules for file in checkpoint.files for d in file.state_dicts)
    )
    for path in checkpoint.side_files if form != "folder" and checkpoint.folder else ():
        if not is_index(path) and not (path.name == "config.json" and path.parent == state_dict.folder):
            names.append(path.relative_to(checkpoint.path or "").as_posix())
    return {**dict.fromkeys(names, "the output holds one state dict alone"), **checkpoint.left_out}


def _stem(checkpoint: Checkpoint) -> str:
    """Each library looks for its own name, such as `adapter_model`."""
    name = Path(checkpoint.state_dicts[0].place).name.partition(".")[0] if checkpoint.folder else "model"
    return "model" if name == "pytorch_model" else name


def _paths_alike(checkpoint: Checkpoint, path: Path) -> tuple[Path, ...]:
    assert checkpoint.path is not None
    paths = tuple(path / file.path.relative_to(checkpoint.path) for file in checkpoint.files)
    if checkpoint.folder:  # what is written is unpacked
        paths = tuple(own.with_name(own.name.replace(packed.SUFFIX, ".safetensors")) for own in paths)
    return paths


def _alike(checkpoint: Checkpoint, paths: tuple[Path, ...], create: Callable[[Path], Handle], room: int) -> Writer:
    # A model in a subfolder keeps its own manifest.
    kept = [file.manifest if file.path.parent != checkpoint.files[0].path.parent else None for file in checkpoint.files]
    layouts = [
        file.lay_out(create(file_path), len(json.dumps(text or "")) if index else room)
        for index, (file, file_path, text) in enumerate(zip(checkpoint.files, paths, kept, strict=True))
    ]

    def finish_others() -> None:
        for layout, text in zip(layouts[1:], kept[1:], strict=True):
            layout.finish(text)

    def finish(manifest: Manifest | None) -> None:
        layouts[0].finish(manifest.dumps() if manifest else None)

    carried = {source: target for layout in layouts for source, target in layout.placed.items()}
    targets = {name: Tensor(carried[t.storage], *t[1:]) for name, t in checkpoint.named_tensors()}
    return Writer(targets, finish, carried, paths, finish_others)


def _write_side_files(checkpoint: Checkpoint, folder: Path, side_files: Iterable[Path]) -> None:
    for side_file in side_files:
        copy = folder / side_file.relative_to(checkpoint.path or "")
        copy.parent.mkdir(parents=True, exist_ok=True)
        if side_file in checkpoint.side_texts:
            copy.write_text(checkpoint.side_texts[side_file])
        else:
            shutil.copyfile(side_file, copy)


def _converted(
    checkpoint: Checkpoint, handle: Handle, form: Form, room: int, path: Path, metadata: Mapping[str, str]
) -> Writer:
    """One state dict, alone in a file of another format."""
    state_dict = only_state_dict(checkpoint)
    tensors = {key: tensor for key, tensor in state_dict.tensors.items() if key not in state_dict.cached}
    carried: dict[Storage, Storage] = {}
    earlier = checkpoint.files[0].metadata if checkpoint.files else {}
    if form == "safetensors":
        for key in state_dict.extra:
            raise InputError(f"safetensors cannot hold '{key}', which is not a tensor. Write a .pt file.")
        targets, layout = safetensors_file.lay_out_new(tensors, {**earlier, **metadata}, handle, room)
    else:
        stored = [*tensors.values(), *(tensor for extra in state_dict.extra.values() for tensor in extra.tensors)]
        keys = {storage: str(i) for i, storage in enumerate(dict.fromkeys(t.storage for t in stored))}
        nodes = {key: tensor_node(tensor, keys[tensor.storage]) for key, tensor in tensors.items()}
        for key, extra in state_dict.extra.items():
            nodes[key] = extra_state.to_node(extra, lambda tensor: tensor_node(tensor, keys[tensor.storage]))
        storages = {key: storage for storage, key in keys.items()}
        layout = torch_zip.lay_out_new(state_dict_node(nodes), storages, handle)
        carried = dict(layout.placed)
        targets = {key: Tensor(carried[tensor.storage], *tensor[1:]) for key, tensor in tensors.items()}

    def finish(manifest: Manifest | None) -> None:
        layout.finish(manifest.without_prefix(state_dict.prefix).dumps() if manifest else None)

    return Writer({state_dict.prefix + key: target for key, target in targets.items()}, finish, carried, (path,))


def only_state_dict(checkpoint: Checkpoint) -> StateDict:
    if len(checkpoint.state_dicts) > 1:
        places = some_of([state_dict.place for state_dict in checkpoint.state_dicts])
        raise InputError(f"A change of format takes one state dict. Choose among {places} with --key.")
    state_dict = checkpoint.state_dicts[0]
    for key, kind in state_dict.others.items():
        raise InputError(f"'{key}' is {kind}, so a change of format would lose it. Keep the input's format.")
    return state_dict
