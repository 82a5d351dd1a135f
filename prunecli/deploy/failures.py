"""What an exporter's error of many pages comes down to, and what to do about it."""

import logging
import re
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path

from prunecli.errors import InputError, PruneError, raise_if_exhausted

_TOOLS = {"torch", "onnxscript", "onnx_ir", "onnxruntime", "onnx", "prunecli"}
_AS_IT_IS = "or ship the checkpoint itself."
# The first that matches an error's type and text explains it.
_CAUSES = (
    (
        r"GuardOnDataDependent|DataDependentOutput|[Dd]ata-dependent",
        "its forward branches on a tensor's values, or takes a size from them",
        f"Write that step with torch.where or torch.cond, {_AS_IT_IS}",
    ),
    (
        r"No ONNX function found for .*?op='([\w.:]+)'|Exporting the operator '([\w.:]+)'",
        "ONNX has no operator for {}",
        f"Export a .pt2, or replace that operation, {_AS_IT_IS}",
    ),
    (
        r"Constraints violated|ConstraintViolation",
        "its forward fixes a size that the export lets vary",
        f"Add --fixed-batch or drop --dynamic-size, {_AS_IT_IS}",
    ),
    (
        r"\.numpy\(\)|\.tolist\(\)|Cannot access data pointer",
        "its forward takes a tensor's values out of torch",
        f"Keep that step in torch, {_AS_IT_IS}",
    ),
)


@contextmanager
def exporting(tool: str, failure: str = "cannot capture the model") -> Iterator[None]:
    """Exporters log whole graphs too."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), redirect_stderr(StringIO()), redirect_stdout(StringIO()):
            warnings.simplefilter("ignore")
            yield
    except (OSError, PruneError):
        raise
    except Exception as error:
        raise_if_exhausted(error)
        raise InputError(f"{tool} {failure}: {_explained(error)}") from error
    finally:
        logging.disable(level)


def _explained(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    text = f"{type(error).__name__}: {str(error).strip()}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_models(Path(frame.filename))]
    place = "".join(f", in `{own.name}` at {Path(own.filename).name}:{own.lineno}" for own in frames[-1:])
    for pattern, cause, remedy in _CAUSES:
        if found := re.search(pattern, text[:2000]):
            return f"{cause.format(next(filter(None, found.groups()), ''))}{place}.\n{remedy}"
    return f"{text.partition(chr(10))[0][:300]}{place}\n-v shows the traceback. Try another format, {_AS_IT_IS}"


def _is_models(path: Path) -> bool:
    is_standard = path.parent == Path(logging.__file__).parents[1]
    return path.is_file() and not is_standard and _TOOLS.isdisjoint(path.parts[:-1])
