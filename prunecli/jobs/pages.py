"""Writing reports as an HTML page and as Markdown."""

import os
from collections.abc import Sequence
from pathlib import Path

from prunecli.checkpoint.destination import staging
from prunecli.errors import InputError
from prunecli.reporting import html as html_view
from prunecli.reporting import markdown as markdown_view
from prunecli.reporting.layout import PAGE_MARK
from prunecli.reporting.report import Report
from prunecli.spec import PathLike


def check_pages(pages: Sequence[PathLike | None], inputs: Sequence[object], force: bool) -> None:
    """An earlier page may be replaced. Anything else at that name is probably a slip."""
    paths = [Path(page).expanduser() for page in pages if page is not None]
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("--html and --markdown name the same file. Give each its own.")
    given = [Path(one).expanduser().resolve() for one in inputs if isinstance(one, str | os.PathLike)]
    for path in paths:
        if path.is_dir() or (path.exists() and any(map(path.resolve().is_relative_to, given))):
            raise InputError(f"{path} is a folder or an input. Name a new file for the page.")
        if path.is_file() and not (force or _is_job_summary(path)):
            with path.open("rb") as file:
                if (head := file.read(200)) and PAGE_MARK.encode() not in head:
                    raise InputError(
                        f"{path} exists and is not a page of prunecli's. Name another file, or add --force."
                    )


def write_pages(reports: Sequence[Report], html: PathLike | None, markdown: PathLike | None) -> None:
    for page, render in ((html, html_view.render), (markdown, markdown_view.render)):
        if page is None:
            continue
        path, text = Path(page).expanduser(), render(reports).encode()
        if _is_job_summary(path) or (path.exists() and not path.is_file()):  # /dev/stdout, say
            with path.open("ab") as file:
                file.write(text)
            continue
        with staging(path) as stage:
            (stage / "page").write_bytes(text)
            (stage / "page").replace(path)


def _is_job_summary(path: Path) -> bool:
    """GitHub Actions gathers what a step appends to this file."""
    return str(path) == os.environ.get("GITHUB_STEP_SUMMARY")
