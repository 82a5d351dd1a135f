"""The command line: flags go to one job, and its report is printed."""

import gc
import signal
import sys
from collections.abc import Sequence
from typing import Any

import typer

from prunecli.cli.commands import app
from prunecli.cli.printing import print_usage_error
from prunecli.errors import InputError

# click's, which later releases of Typer hold a copy of.
_USAGE_ERROR: Any = next(kind for kind in typer.BadParameter.__mro__ if kind.__name__ == "ClickException")


def run(arguments: Sequence[str]) -> int:
    """Run one command and return its exit code."""
    try:
        return int(app(list(arguments) or ["--help"], prog_name="prunecli", standalone_mode=False) or 0)
    except _USAGE_ERROR as error:
        print_usage_error(error.format_message(), arguments)
        return InputError.exit_code


def main() -> None:
    # A CI runner cancels with SIGTERM; unwinding like Ctrl-C removes the partial output.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # A checkpoint's table is many small objects that all live to the end; collecting often only rescans them.
    gc.set_threshold(200_000, 20, 20)
    exit_code = run(sys.argv[1:])
    gc.freeze()
    sys.exit(exit_code)
