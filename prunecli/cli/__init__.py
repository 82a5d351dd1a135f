"""The command line: flags go to one job, and its report is printed."""

import gc
import signal
import sys
from collections.abc import Sequence

import typer

from prunecli.cli.commands import app
from prunecli.cli.printing import print_usage_error
from prunecli.errors import InputError


def run(arguments: Sequence[str]) -> int:
    """Run one command and return its exit code."""
    try:
        return int(app(list(arguments) or ["--help"], prog_name="prunecli", standalone_mode=False) or 0)
    except typer.TyperException as error:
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
