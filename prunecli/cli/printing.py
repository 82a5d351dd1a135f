"""Running a job for the command line: results to stdout, errors to stderr."""

import json
import os
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from functools import partial
from typing import TYPE_CHECKING, Any

import prunecli
from prunecli.errors import InputError, exit_code_of, message_of, printable

if TYPE_CHECKING:
    from prunecli.results import Report


def run_job(command: str, checkpoints: Sequence[str | None], flags: Mapping[str, Any]) -> int:
    """Try every checkpoint; the highest exit code counts."""
    keywords = {name: value for name, value in flags.items() if value is not None and name not in ("json", "verbose")}
    if command == "finetune" and os.environ.get("RANK", "0") != "0":  # under torchrun, the first process reports
        return _attempt(command, checkpoints[0], keywords, flags["verbose"]).exit_code
    # One page covers all the checkpoints, and tells of those that could not be read too.
    pages = [keywords.pop(name, None) for name in ("html", "markdown") if command == "report"]
    if any(pages):
        from prunecli.reporting.pages import check_pages, write_pages

        keywords["pictures"] = True
        inputs = [*checkpoints, *map(keywords.get, ("baseline", "val"))]
        spec = keywords.get("config"), bool(flags["no_config"])
        if failure := _failure_of(partial(check_pages, pages, inputs, *spec), flags["verbose"]):
            return _finish([failure], flags)
    reports: list[Report] = []
    for checkpoint in checkpoints:
        report = _attempt(command, checkpoint, keywords, flags["verbose"])
        if not flags["json"] and not report.error:
            _print_text(report, flags["quiet"], flags["verbose"], is_first=not reports)
        reports.append(report)
    failure = _failure_of(partial(write_pages, reports, *pages), flags["verbose"]) if any(pages) else None
    return max(_finish(reports, flags), failure.exit_code if failure else 0)


def _finish(reports: Sequence["Report"], flags: Mapping[str, Any]) -> int:
    if flags["json"]:
        documents = [report.to_dict() for report in reports]
        several = {"schema": documents[0]["schema"], "reports": documents}
        _print(json.dumps(several if len(documents) > 1 else documents[0]))
    return max(report.exit_code for report in reports)


def print_usage_error(message: str, arguments: Sequence[str]) -> None:
    command = next((word for word in arguments[:1] if word in prunecli.__all__), "")
    message = f"{message} See `{f'prunecli {command}'.strip()} --help`."
    _print_error(message)
    if "--json" in arguments:
        _print(json.dumps(prunecli.Report(command, None, error=message, error_code=InputError.exit_code).to_dict()))


def _attempt(command: str, checkpoint: str | None, keywords: Mapping[str, Any], verbose: bool) -> "Report":
    try:
        with redirect_stdout(sys.stderr):  # whatever the user's code prints must not break the JSON
            report: Report = getattr(prunecli, command)(checkpoint, **keywords)
        return report
    except Exception as error:
        return _failed(command, checkpoint, error, verbose)


def _failure_of(step: Callable[[], None], verbose: bool) -> "Report | None":
    try:
        step()
    except Exception as error:
        return _failed("report", None, error, verbose)
    return None


def _failed(command: str, checkpoint: str | None, error: Exception, verbose: bool) -> "Report":
    if verbose:
        import traceback

        traceback.print_exc()
    _print_error(message_of(error))
    return prunecli.Report(command, checkpoint, error=message_of(error), error_code=exit_code_of(error))


def _print_text(report: "Report", quiet: bool, verbose: bool, is_first: bool) -> None:
    from prunecli.reporting import table

    width = max(shutil.get_terminal_size().columns, 60) if sys.stdout.isatty() else 80
    if not quiet:
        _print(("" if is_first else "\n") + table.render(report, width, verbose))
    elif not report.passed:
        _print("\n".join([printable(str(report.input)), *table.check_lines(report, width)]))


def _print(text: str) -> None:
    try:
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # `| head` has seen enough, which changes no verdict
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _print_error(message: str) -> None:
    print("Error: " + "\n".join(map(printable, message.split("\n"))), file=sys.stderr)
