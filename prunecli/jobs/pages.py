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
from prunecli.spec import PathLike, load_spec


def check_pages(
    pages: Sequence[PathLike | None], inputs: Sequence[object], config: PathLike | None, no_config: bool, force: bool
) -> None:
    """An earlier page may be replaced. Anything else at that name is probably a slip."""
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
                head = file.read(4096)
            if b"\0" in head or path.suffix == ".data":
                raise InputError(f"{path} holds binary data, which no page may replace. Name a new file for the page.")
            if head and not force and PAGE_MARK.encode() not in head[:200]:
                raise InputError(f"{path} exists and is not a page of prunecli's. Name another file, or add --force.")


def write_pages(reports: Sequence[Report], html: PathLike | None, markdown: PathLike | None) -> None:
    for page, render in ((html, html_view.render), (markdown, markdown_view.render)):
        if page is None:
            continue
        path, text = Path(page).expanduser(), render(reports).encode()
        if _is_stream(path):
            with path.open("ab") as file:
                file.write(text)
            continue
        with staging(path) as stage:
            (stage / "page").write_bytes(text)
            (stage / "page").replace(path)


def _is_stream(path: Path) -> bool:
    """Such as /dev/stdout, or the file in which GitHub Actions gathers a step's summary. These are appended to."""
    is_device = str(path).startswith(("/dev/std", "/dev/fd/", "/proc/")) or (path.exists() and not path.is_file())
    return is_device or str(path) == os.environ.get("GITHUB_STEP_SUMMARY")
