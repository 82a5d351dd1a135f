"""`hf://org/name[@revision]` to a folder in the Hugging Face cache."""

from pathlib import Path
from typing import Any

from prunecli.checkpoint.folder import FOREIGN_FOLDERS, FOREIGN_SUFFIXES, holds_weights
from prunecli.errors import InputError, PruneError

SCHEME = "hf://"
_UNWANTED = (
    *(f"*{suffix}" for suffix in FOREIGN_SUFFIXES),
    *(f"{folder}/*" for folder in (*FOREIGN_FOLDERS, "original", "runs")),
    "consolidated*",
)
_PICKLED = ("*.bin", "*.bin.index*.json", "*.pt", "*.pth", "*.ckpt")


def model_name(reference: str) -> str:
    return reference.partition("@")[0].rstrip("/").rpartition("/")[2]


def download(reference: str, quiet: bool) -> Path:
    """Fetch one copy of the weights, safetensors if there are any, and the files that go with them."""
    from huggingface_hub import errors, snapshot_download, utils

    class Bar(utils.tqdm):  # type: ignore[misc, name-defined]
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": quiet or None, "delay": 0.5, "leave": False})

    repository, _, revision = reference.removeprefix(SCHEME).partition("@")
    try:
        for ignored in ([*_UNWANTED, *_PICKLED], [*_UNWANTED]):
            folder = Path(
                snapshot_download(
                    repository.rstrip("/"), revision=revision or None, ignore_patterns=ignored, tqdm_class=Bar
                )
            )
            if any(holds_weights(path.name) for path in folder.rglob("*")):
                break
    except errors.HFValidationError as error:
        raise InputError(f"'{reference}' is not of the form hf://org/name or hf://org/name@revision.") from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"{repository} has no revision '{revision}'. Check the part after the @.") from error
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if getattr(response, "status_code", None) in (401, 403, 404):
            raise InputError(
                f"{reference} does not exist or is not open to you. Check its name, or run `hf auth login`."
            ) from error
        raise PruneError(f"Cannot download {reference}, and it is not in the cache. Check the connection.") from error
    return folder
