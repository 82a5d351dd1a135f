"""Writing reports as an HTML page and as Markdown."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from prunecli.checkpoint.destination import staging
from prunecli.config.resolve import load_spec
from prunecli.config.values import PathLike
from prunecli.errors import InputError
from prunecli.reporting.layout import PAGE_MARK
from prunecli.results import Report

_FOLDERS = re.compile(r"(?<![^\s'(])/(?:[^\s/]+/)+")


def check_pages(
    pages: Sequence[PathLike | None], inputs: Sequence[object], config: PathLike | None, no_config: bool
) -> None:
    """An earlier page may be replaced, and nothing else."""
    paths = [Path(page).expanduser() for page in pages if page is not None]
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("--html and --markdown name the same file. Give each its own.")
    if not paths:
        return
    spec, spec_name = load_spec(config, no_config)
    inputs = [*inputs, spec_name, spec.checkpoint, spec.report.checkpoint, spec.report.baseline, spec.data.val]
    given = [Path(one).expanduser().resolve() for one in inputs if isinstance(one, str | os.PathLike)]
    for path in paths:
        if path.is_dir() or (path.exists() and any(map(path.resolve().is_relative_to, given))):
            raise InputError(f"{path} is a folder or an input. Name a new file for the page.")
        if path.is_file() and not _is_stream(path):
            with path.open("rb") as file:
                head = file.read(200)
            if head and not head.removeprefix(b"<!doctype html>\n").startswith(PAGE_MARK.encode()):
                raise InputError(f"{path} exists and is not a page of prunecli's. Move it, or name another file.")


def write_pages(reports: Sequence[Report], html: PathLike | None, markdown: PathLike | None) -> None:
    from prunecli.reporting import html as html_view
    from prunecli.reporting import markdown as markdown_view

    for page, render in ((html, html_view.render), (markdown, markdown_view.render)):
        if page is None:
            continue
        path, text = Path(page).expanduser(), render(_without_paths(reports)).encode()
        if _is_stream(path):
            with path.open("ab") as file:
                file.write(text)
            continue
        with staging(path) as stage:
            (stage / "page").write_bytes(text)
            (stage / "page").replace(path)


def _without_paths(reports: Sequence[Report]) -> list[Report]:
    """A page is passed around, and its reader needs only as much of a path as tells the checkpoints apart."""
    folders = [Path(report.input).parent for report in reports if report.input and Path(report.input).is_absolute()]
    common = os.path.join(os.path.commonpath(folders), "") if folders else "/"  # noqa: PTH118
    known = re.compile(rf"(?<![^\s'(]){re.escape(common)}" if common != "/" else "(?!)")

    def short(text: str) -> str:
        return _FOLDERS.sub("", known.sub("", text))

    return [
        replace(
            report,
            input=report.input and report.input.removeprefix(common),
            error=report.error and short(report.error),
            notes=tuple(map(short, report.notes)),
        )
        for report in reports
    ]


def _is_stream(path: Path) -> bool:
    """Such as /dev/stdout, or the file in which GitHub Actions gathers a step's summary. These are appended to."""
    is_device = str(path).startswith(("/dev/std", "/dev/fd/", "/proc/")) or (path.exists() and not path.is_file())
    return is_device or str(path) == os.environ.get("GITHUB_STEP_SUMMARY")
