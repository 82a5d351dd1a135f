"""A checkpoint reference to a Checkpoint."""

import os
import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from prunecli.checkpoint import adapter, hub, manifest
from prunecli.checkpoint.formats.detect import open_weights
from prunecli.checkpoint.formats.folder import is_data, read_folder
from prunecli.checkpoint.table import Checkpoint, StateDict
from prunecli.errors import InputError, some_of, suggestion

if TYPE_CHECKING:
    from torch import nn

Source: TypeAlias = "str | os.PathLike[str] | nn.Module"


def open_checkpoint(source: Source, key: str | None, resources: ExitStack, quiet: bool = True) -> Checkpoint:
    """Read a checkpoint's table; its files stay open until `resources` closes."""
    if not isinstance(source, str | os.PathLike):
        from prunecli.checkpoint.live import read_module

        return read_module(source)
    name = os.fspath(source)
    path, not_fetched = hub.download(name, quiet) if name.startswith(hub.SCHEME) else (Path(name).expanduser(), {})
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a long name)
        raise InputError(f"{name} does not exist.{_hint(name, path)}")
    if adapter.is_adapter(path):
        folder, base = adapter.merged(path, resources, quiet)
        checkpoint = replace(read_folder(name, folder, resources), origins=(path, base))
    elif path.is_dir():
        checkpoint = read_folder(name, path, resources)
    else:
        file = open_weights(path, resources)
        checkpoint = Checkpoint(name, file.state_dicts, path, (file,))
    if not any(state_dict.tensors for state_dict in checkpoint.state_dicts):
        raise InputError(f"{name} holds no state dict. Save model.state_dict(), alone or inside a dict.")
    beside_first = (file for file in checkpoint.files if file.path.parent == checkpoint.files[0].path.parent)
    carrier = next((file for file in beside_first if file.manifest), checkpoint.files[0])
    recorded, state_dicts = manifest.loads(carrier.manifest, name), _told_apart(checkpoint.state_dicts)
    if recorded and path.is_dir():
        own = next((state_dict for state_dict in state_dicts if state_dict.path == carrier.path), state_dicts[0])
        recorded = recorded.with_prefix(own.prefix)
    if recorded and recorded.config and not path.is_dir():
        state_dicts = tuple(replace(state_dict, config=recorded.config) for state_dict in state_dicts)
    chosen = _choose(state_dicts, key, name)
    return replace(
        checkpoint,
        state_dicts=chosen,
        unchosen=tuple(other for other in state_dicts if other not in chosen),
        manifest=recorded,
        left_out={**checkpoint.left_out, **not_fetched},
    )


def _hint(name: str, path: Path) -> str:
    siblings = [sibling.name for sibling in path.parent.iterdir()] if os.path.isdir(path.parent) else None  # noqa: PTH112
    if siblings is None and re.fullmatch(r"[\w-]+/[\w.-]+", name):
        return f" Check the path; a Hugging Face model is written hf://{name}."
    return suggestion(path.name, siblings or ()) or " Check the path."


def _told_apart(state_dicts: Sequence[StateDict]) -> tuple[StateDict, ...]:
    if len(state_dicts) == 1:
        return tuple(state_dicts)
    counts: dict[str, int] = {}
    told_apart = []
    for state_dict in state_dicts:
        count = counts[state_dict.place] = counts.get(state_dict.place, 0) + 1
        place = state_dict.place + (f"#{count}" if count > 1 else "")
        told_apart.append(replace(state_dict, place=place, prefix=f"{place}/" if place else ""))
    return tuple(told_apart)


def _choose(state_dicts: tuple[StateDict, ...], key: str | None, source: str) -> tuple[StateDict, ...]:
    if key is None:
        return tuple(state_dict for state_dict in state_dicts if not is_data(state_dict))
    exact = [state_dict for state_dict in state_dicts if state_dict.place == key]
    chosen = exact or [other for other in state_dicts if other.place.startswith((f"{key}.", f"{key}/"))]
    if not chosen:
        places = [state_dict.place for state_dict in state_dicts if state_dict.place]
        remedy = f"It has {some_of(places, 8)}." if places else "It is a bare state dict; drop --key."
        raise InputError(f"{source} has no state dict under '{key}'. {remedy}")
    return tuple(chosen)
