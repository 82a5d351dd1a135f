"""The errors that prunecli raises on purpose, and the exit codes they stand for."""

from collections.abc import Iterable, Sequence

EXIT_CHECK_FAILED = 1


class PruneError(Exception):
    """The work failed for a reason other than what the user gave, such as a full disk."""

    exit_code = 3


class InputError(PruneError):
    """The call, the spec or an input is wrong, or the target cannot be reached."""

    exit_code = 2


class DamagedError(InputError):
    """A file contradicts its own format. Whoever knows the file's name adds it and the remedy."""


def exit_code_of(error: Exception) -> int:
    return error.exit_code if isinstance(error, PruneError) else PruneError.exit_code


def message_of(error: Exception) -> str:
    if isinstance(error, PruneError):
        return str(error)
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
