"""The errors that prunecli raises on purpose, and the exit codes they stand for."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

EXIT_CHECK_FAILED = 1
# torch, ONNX Runtime and safetensors raise these as general errors, so only the text tells.
_NO_MEMORY = re.compile(
    r"out of memory|(can't|cannot|failed to) allocate memory|not enough memory|bad_alloc|_ALLOC_FAILED", re.IGNORECASE
)
_NO_DISK = re.compile(r"No space left on device|File too large|Disk quota exceeded")
_SHORT_WRITE = re.compile(r"PytorchStreamWriter failed writing|inline_container.*unexpected pos")


class PruneError(Exception):
    """The work failed for a reason other than what the user gave, such as a full disk."""

    exit_code = 3


class InputError(PruneError):
    """The call, the spec or an input is wrong, or the target cannot be reached."""

    exit_code = 2


class DamagedError(InputError):
    """A file contradicts its own format. Whoever knows the file's name adds it and the remedy."""


class ExhaustedError(PruneError):
    """Memory or disk ran out. That says nothing about the model or the data, so nothing may work around it."""


def exhaustion(error: BaseException) -> ExhaustedError | None:
    """What to raise instead, if this error or one behind it says that memory or disk ran out."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    for link in chain:
        if isinstance(link, ExhaustedError):
            return link
        text = "" if isinstance(link, PruneError) else str(link)[:2000]
        if isinstance(link, MemoryError) or type(link).__name__ == "OutOfMemoryError" or _NO_MEMORY.search(text):
            return ExhaustedError(
                f"Out of memory ({text.partition(chr(10))[0][:120] or 'MemoryError'}). "
                "Lower --batch-size, --samples or --input-shape, or choose another --device."
            )
        if (found := _NO_DISK.search(text)) or _SHORT_WRITE.search(text):
            reason = found[0] if found else "the disk is full"
            return ExhaustedError(f"Cannot write: {reason}. Make room beside the output and in TMPDIR, then retry.")
    return None


def raise_if_exhausted(error: BaseException) -> None:
    if (found := exhaustion(error)) is error:
        raise error
    if found:
        raise found from error


@contextmanager
def trying(kind: type[Exception] = Exception) -> Iterator[None]:
    """As `contextlib.suppress`, for a trial that may fail. Running out of memory or disk is no answer to one."""
    try:
        yield
    except kind as error:
        raise_if_exhausted(error)


def exit_code_of(error: Exception) -> int:
    return error.exit_code if isinstance(error, PruneError) else PruneError.exit_code


def message_of(error: Exception) -> str:
    if isinstance(error, PruneError):
        return str(error)
    if exhausted := exhaustion(error):
        return str(exhausted)
    if isinstance(error, OSError):
        place = f" ({error.filename})" if error.filename else ""
        return f"{error.strerror or error}{place}. Check the free space and permissions, then run it again."
    return f"{type(error).__name__}: {error}. This is unexpected; -v shows the traceback."


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence naming the nearest choice, with a leading space, or nothing."""
    import difflib

    nearest = difflib.get_close_matches(word, list(choices)[:2000], n=1, cutoff=0.5)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def some_of(names: Sequence[str], limit: int = 4) -> str:
    """The first few names, for a message that must stay short."""
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def printable(text: str) -> str:
    """Escape what a terminal would act on: names come from untrusted files."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
