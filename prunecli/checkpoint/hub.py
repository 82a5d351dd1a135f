"""`hf://org/name[/subfolder][@revision]` to a folder in the Hugging Face cache, and loading from one."""

import glob
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from prunecli.checkpoint.formats.folder import FOREIGN, holds_weights, is_foreign
from prunecli.errors import InputError, PruneError, raise_if_exhausted, some_of
from prunecli.usercode import require_package

SCHEME = "hf://"
_PICKLED = re.compile(r".+\.(bin|pt|pth|ckpt)(\.index(\.\w+)?\.json)?")
_TRAINING_LEFTOVER = re.compile(r"(original|runs|checkpoint-\d+)/")


def model_name(reference: str) -> str:
    return reference.partition("@")[0].rstrip("/").rpartition("/")[2]


def download(reference: str, quiet: bool) -> tuple[Path, dict[str, str]]:
    """Fetch one copy of each component's weights and the files that go with them. Also says what it left, and why."""
    from huggingface_hub import errors, snapshot_download, utils

    class Bar(utils.tqdm):  # type: ignore[misc, name-defined]
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": quiet or None, "delay": 0.5, "leave": False})

    place, _, revision = reference.removeprefix(SCHEME).partition("@")
    parts = place.strip("/").split("/")
    repository, inside = "/".join(parts[:2]), "".join(f"{part}/" for part in parts[2:])
    malformed = InputError(f"'{reference}' is not of the form hf://org/name[/subfolder][@revision].")
    if ".." in parts:
        raise malformed
    try:
        listed, is_online = _list_files(repository, revision or None)
        names = [name.removeprefix(inside) for name in listed if name.startswith(inside)]
        left_out = {name: reason for name in names if (reason := _unwanted(name, names))}
        wanted = [name for name in names if name not in left_out]
        folder = Path(
            snapshot_download(
                repository,
                revision=revision or None,
                allow_patterns=[glob.escape(inside + name) for name in wanted if is_online],
                local_files_only=not is_online,
                tqdm_class=Bar,
                max_workers=1,  # on the listing's connection: httpcore2 2.19 cannot open one under a very long timeout
            ),
            inside,
        )
    except errors.HFValidationError as error:
        raise malformed from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"{repository} has no revision '{revision}'. Check the part after the @.") from error
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        raise_if_exhausted(error)
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404):
            raise InputError(
                f"{reference} does not exist or is not open to you. Check its name, or run `hf auth login`."
            ) from error
        raise PruneError(f"Cannot download {reference}, and it is not in the cache. Check the connection.") from error

    missing = [name for name in wanted if not (folder / name).exists()]
    cached = [name for name in names if (folder / name).exists() and holds_weights(PurePosixPath(name).name)]
    homes = {PurePosixPath(name).parent for name in cached}
    if lacking := [n for n in missing if holds_weights(PurePosixPath(n).name) and PurePosixPath(n).parent not in homes]:
        raise PruneError(f"Cannot download {some_of(lacking)} of {reference}. Check the connection.")
    if not folder.is_dir():
        raise InputError(f"{repository} has no folder '{inside}'. Check the path.")
    left_out |= dict.fromkeys(missing, "not in the cache, and the Hub cannot be reached")
    return folder, {name: reason for name, reason in left_out.items() if not (folder / name).exists()}


def _list_files(repository: str, revision: str | None) -> tuple[list[str], bool]:
    """From the Hub, or else as the cache remembers them, if it does. Also says whether the Hub answered."""
    import huggingface_hub as hub

    try:
        return hub.HfApi().list_repo_files(repository, revision=revision), True
    except Exception as error:  # no connection, offline mode, or no right to a model that may be cached all the same
        try:
            hub.snapshot_download(repository, revision=revision, allow_patterns=[], local_files_only=True)
        except hub.errors.LocalEntryNotFoundError as absent:
            raise (error if isinstance(error, hub.errors.HfHubHTTPError) else absent) from None
    with suppress(Exception):  # only recent releases of the library keep the listing
        return [file.path for file in hub.get_cached_repo_tree(repository, revision=revision)], False
    return [], False


def _unwanted(name: str, names: Sequence[str]) -> str | None:
    if is_foreign(name):
        return FOREIGN
    path = PurePosixPath(name)
    if _TRAINING_LEFTOVER.match(name) and any(holds_weights(other) for other in names if "/" not in other):
        return "not downloaded: a record of the training, beside the finished model"
    if not (_PICKLED.fullmatch(path.name) or path.name.startswith("consolidated")):
        return None
    beside = [other.name for other in map(PurePosixPath, names) if other.parent == path.parent and other != path]
    if path.name.startswith("consolidated"):
        is_second = any(holds_weights(other) and not other.startswith("consolidated") for other in beside)
    else:
        is_second = any(other.endswith(".safetensors") and _stem(other) == _stem(path.name) for other in beside)
    return "not downloaded: a second copy of the weights" if is_second else None


def _stem(name: str) -> str:
    """Equal for `model-00001-of-00002.safetensors` and `pytorch_model.bin`."""
    return re.sub(r"pytorch_|-\d+-of-\d+", "", name.partition(".")[0])


def names_hub_code(value: Any, key: str = "") -> bool:
    if isinstance(value, Mapping):
        return any(names_hub_code(item, f"{key}.{name}") for name, item in value.items())
    return "implementation" in key and "/" in str(value)


@contextmanager
def quietly() -> Iterator[None]:
    """transformers' load report would call a slimmed layer a mismatch."""
    log = require_package("transformers", "text").utils.logging
    level, had_bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity(logging.ERROR)
    log.disable_progress_bar()
    try:
        yield
    finally:
        log.set_verbosity(level)
        if had_bars:
            log.enable_progress_bar()
