"""Where an output goes, and getting it there whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from prunecli.checkpoint import hub
from prunecli.checkpoint.formats.folder import is_foreign
from prunecli.checkpoint.locks import Busy, locked
from prunecli.checkpoint.ownership import foreign_part
from prunecli.checkpoint.storage import STAGE_PREFIX
from prunecli.checkpoint.table import Checkpoint, data_path
from prunecli.errors import ExhaustedError, InputError, PruneError, exhaustion

Form = Literal["same", "safetensors", "torch", "folder", "onnx", "pt2"]
_FORMS: dict[str, Form] = {".safetensors": "safetensors", **dict.fromkeys((".pt", ".pth", ".bin", ".ckpt"), "torch")}
_GRAPHS: dict[str, Form] = {".onnx": "onnx", ".pt2": "pt2"}


@dataclass(frozen=True)
class Destination:
    path: Path
    form: Form
    force: bool
    source: Path | None = None  # the input


def choose_destination(
    checkpoint: Checkpoint, output: str | os.PathLike[str] | None, tag: str, force: bool
) -> Destination:
    """By default `model.pt` becomes `model.<tag>.pt` beside it."""
    source = checkpoint.path
    if source is None:
        path = Path(output or "").expanduser()
        destination = Destination(path, _FORMS.get(path.suffix.lower(), "torch"), force)
    else:
        default = _default_path(checkpoint, source, tag)
        path = default if output is None else Path(output).expanduser()
        if output is not None and source.is_file() and (path.is_dir() or os.fspath(output).endswith(("/", os.sep))):
            path /= default.name
        form = _FORMS.get(path.suffix.lower(), "same")
        if source.is_file() and (path.suffix == source.suffix or form == checkpoint.files[0].format):
            form = "same"
        destination = Destination(path, "same" if output is None else form, force, source)
    if checkpoint.is_onnx and path.suffix.lower() != ".onnx":
        raise InputError(f"An ONNX model stays one, which {path} is not. Name an .onnx output.")
    if path.suffix.lower() in _GRAPHS and not checkpoint.is_onnx:
        raise InputError(
            f"This command cannot write {path.suffix} files. Write a checkpoint, then `prunecli export` it."
        )
    for own in (path, *[data_path(path)] * any(file.data_files for file in checkpoint.files)):
        check_replaceable(own, checkpoint, force)
    return destination


def choose_export(checkpoint: Checkpoint, output: str | None, packs: bool, adds_keys: bool, force: bool) -> Destination:
    """The suffix picks the format, and a name without one is a folder."""
    if output is None:
        if checkpoint.path is None or not (packs or adds_keys or checkpoint.is_packed):
            raise InputError("Name the output with -o: a .onnx, .pt2, .pt or .safetensors file, or a folder.")
        path = _default_path(checkpoint, checkpoint.path, "packed" if packs else "apex" if adds_keys else "unpacked")
        path = path.with_suffix(".safetensors") if packs and not checkpoint.folder else path
        form: Form | None = "folder" if checkpoint.folder else "safetensors" if packs else checkpoint.files[0].format
    else:
        path = Path(output).expanduser()
        form = (_FORMS | _GRAPHS).get(path.suffix.lower())
        if output.endswith(("/", os.sep)) or (
            form is None and not is_foreign(path.name) and path.suffix != ".mlpackage"
        ):
            form = "folder"
    if form is None:
        raise InputError(
            f"prunecli cannot write {path.suffix} files. Name a .onnx, .pt2, .pt or .safetensors file, or a folder."
        )
    check_replaceable(path, checkpoint, force)
    # A folder of safetensors keeps its shards and its parts. Anything else gives up one state dict.
    is_as_wanted = checkpoint.folder and all(file.format == "safetensors" for file in checkpoint.files)
    is_same = form == "folder" and is_as_wanted and not (packs or adds_keys or checkpoint.unchosen)
    return Destination(path, "same" if is_same else form, force, checkpoint.path)


def _default_path(checkpoint: Checkpoint, source: Path, tag: str) -> Path:
    source = next(iter(checkpoint.origins), source)
    if checkpoint.source.startswith(hub.SCHEME):
        return Path(f"{hub.model_name(checkpoint.source)}.{tag}")
    return tagged(source if source.name not in ("", "..") else source.resolve(), tag, source.is_dir())


def tagged(path: Path, tag: str, is_folder: bool) -> Path:
    suffix = "".join(path.suffixes[-2:]) if path.name.endswith((".pth.tar", ".pt.tar")) else path.suffix
    suffix = "" if is_folder else suffix
    return path.with_name(f"{path.name.removesuffix(suffix)}.{tag}{suffix}")


def check_replaceable(path: Path, checkpoint: Checkpoint, force: bool) -> None:
    for source in filter(None, (checkpoint.path, *checkpoint.origins)):
        target, inputs = path.resolve(), [source, *checkpoint.paths]
        if path.exists() and any(map(path.samefile, inputs)):
            raise InputError(f"The output {path} is the input, which is never changed. Choose another with -o.")
        places = [own.resolve() for own in inputs] + [source.parent.resolve() / source.name]
        inside = (target, path.parent.resolve() / path.name)
        if any(place.is_relative_to(target) for place in places) or any(
            candidate.is_relative_to(places[0]) for candidate in inside
        ):
            raise InputError(f"The output {path} holds the input or lies inside it. Choose another with -o.")
    if any(parent.exists() and not parent.is_dir() for parent in path.parents):
        raise InputError(f"The output {path} lies under a file. Choose another with -o.")
    if path.is_dir() and any(path.iterdir()) and Path.cwd().is_relative_to(path.resolve()):
        raise InputError(f"The output {path} holds the working directory. Choose a new folder with -o.")
    _check_free(path, checkpoint.path, force)


def _check_free(path: Path, source: Path | None, force: bool) -> None:
    if not os.path.lexists(path) or (path.is_dir() and not any(path.iterdir())):
        return
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise InputError(f"{path} is not a regular file. Choose another output, or use --dry-run.")
    if (foreign := foreign_part(path, source)) is not None:
        problem = "exists and is not" if foreign == path else f"holds {foreign.relative_to(path)}, which is not"
        raise InputError(
            f"{path} {problem} as prunecli wrote it, so it will not be replaced. Move it, or choose another with -o."
        )
    if not force:
        raise InputError(f"{path} already exists. Add --force to replace it, or choose another with -o.")


@contextmanager
def claimed(output: Path) -> Iterator[None]:
    """Keep other runs from this output, and from the files in which a long run keeps its progress."""
    path = output.absolute().parent / f".{output.absolute().name}.prunecli-lock"
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with locked(path):
            yield
    except Busy:
        raise InputError(f"Another run is writing {output}. Wait for it, or choose another output with -o.") from None


@contextmanager
def staging(beside: Path) -> Iterator[Path]:
    """A hidden folder on the output's file system, removed afterwards with whatever is still in it."""
    parent = beside.absolute().parent
    try:
        parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(parent)
        with (
            tempfile.TemporaryDirectory(prefix=STAGE_PREFIX, dir=parent) as name,
            locked(Path(name, "lock")) as is_held,
        ):
            if is_held:  # without a lock, nothing could tell later that it was abandoned
                Path(name, "started").touch()
            yield Path(name)
    except OSError as error:
        raise (ExhaustedError if exhaustion(error) else PruneError)(
            f"Cannot write {beside}: {error.strerror or error}. Nothing was changed; "
            "make room or choose another place with -o."
        ) from error


def _remove_abandoned(parent: Path) -> None:
    """A killed run leaves its stage behind, but not its lock."""
    for stage in (mark.parent for mark in parent.glob(f"{STAGE_PREFIX}*/started")):
        with suppress(OSError, Busy):
            with locked(stage / "lock") as is_held:
                is_abandoned = is_held and not (stage / "replaced").exists()  # the only copy of an old output
            if is_abandoned:
                shutil.rmtree(stage)


def publish_with_data(staged: Path, destination: Destination) -> None:
    """An ONNX model's external data goes first, so that the model never stands without it."""
    if data_path(staged).exists():
        _check_free(destination.path, destination.source, destination.force)
        publish(data_path(staged), replace(destination, path=data_path(destination.path)))
    publish(staged, destination)


def publish(staged: Path, destination: Destination) -> None:
    """Give a finished file or folder its name. It lies in a subfolder of its stage."""
    path = destination.path
    _check_free(path, destination.source, destination.force)  # something may have appeared there meanwhile
    if not os.path.lexists(path) or not (staged.is_dir() or path.is_dir()):
        staged.replace(path)
        return
    # A folder cannot be renamed over another, so the old one steps aside first.
    replaced = staged.parent.with_name("replaced")
    try:
        path.rename(replaced)
        staged.rename(path)
    except BaseException:
        if os.path.lexists(replaced) and not os.path.lexists(path):
            replaced.rename(path)
        raise
    replaced.rename(replaced.with_name("discarded"))
