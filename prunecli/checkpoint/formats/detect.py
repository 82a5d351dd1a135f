"""Opening one weights file by its content, whatever it is called."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from prunecli.checkpoint.formats import safetensors_file, torch_legacy, torch_zip
from prunecli.checkpoint.storage import File, Reopened
from prunecli.checkpoint.table import WeightsFile
from prunecli.errors import DamagedError, InputError

_IMPOSTORS = {
    b"version https://git-lfs": "a Git LFS pointer, not the weights. Run `git lfs pull`",
    b"<": "an HTML page, not a checkpoint; the download probably failed. Download the raw file again",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"gguf": "a GGUF file. Use the model's PyTorch or safetensors weights",
    b"\x89hdf": "an HDF5 file. Use the model's PyTorch or safetensors weights",
    b"\x80": "a plain pickle or a damaged checkpoint. Save the model with torch.save",
}


def format_of(head: bytes) -> str | None:
    """From a file's first bytes. A zip archive may still turn out to be of another kind."""
    if head[4:9] == b"\0\0\0\0{":
        return "safetensors"
    if head.startswith(b"PK\x03\x04"):
        return "zip"
    return "legacy" if head.startswith(b"\x80") and torch_legacy.MAGIC in head[:32] else None


def open_weights(path: Path, resources: ExitStack, stays_open: bool = True) -> WeightsFile:
    with reading(path):
        file = open_file(path, resources, stays_open)
        if path.suffix == ".pt2":
            raise InputError("it is an exported program. Use the checkpoint that it came from")
        head = file.read(0, min(file.size, 512))
        if format_of(head) == "zip":
            weights = torch_zip.read(path, file, resources)
        elif format_of(head) == "safetensors":
            weights = safetensors_file.read(path, file)
        elif format_of(head) == "legacy":
            weights = torch_legacy.read(path, file)
        elif head.startswith(b"\x08") and path.suffix.lower() == ".onnx":
            from prunecli.checkpoint.formats import onnx_file

            weights = onnx_file.read(path, file, resources)
        else:
            raise InputError(f"it is {_identify(head)}")
        # `expand` makes tensors larger than their storage; a damaged stride can make one endless.
        views = {tensor for state_dict in weights.state_dicts for tensor in state_dict.tensors.values()}
        stored = sum(storage.size for storage in {view.storage for view in views})
        if sum(view.nbytes for view in views) > 8 * stored + (256 << 20):
            raise DamagedError("its tensors are far larger than the data that it holds")
        return weights


def open_file(path: Path, resources: ExitStack, stays_open: bool = True) -> File:
    if not path.is_file():
        raise InputError("it is not a regular file. Save it to disk first")
    if not stays_open:
        return File(Reopened(path.absolute(), path.stat().st_ino))
    return File(resources.enter_context(path.open("rb", buffering=0)))


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Add the file's name to what goes wrong while it is read."""
    try:
        yield
    except DamagedError as error:
        raise InputError(f"{path} is damaged: {error}. Download or save it again.") from error
    except InputError as error:
        raise InputError(f"Cannot read {path}: {error}.") from error
    except PermissionError as error:
        raise InputError(f"Cannot read {path}: permission denied. Check its owner and mode.") from error


def _identify(head: bytes) -> str:
    if not head:
        return "empty. Download or save it again"
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for signature, description in _IMPOSTORS.items():
        if text.startswith(signature):
            return description
    if head[257:262] == b"ustar":
        return "a tar archive. Unpack it, or if torch.load opens it, save it again with torch.save"
    return "neither a torch.save file nor safetensors nor .onnx, or it is truncated. Check the path and the download"
