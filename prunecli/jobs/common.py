"""What the commands do alike before they start."""

import os
import sys
from pathlib import Path

from prunecli.checkpoint.destination import Destination
from prunecli.checkpoint.reader import Source
from prunecli.errors import InputError, printable
from prunecli.spec import PathLike, Section, Spec, load_spec


def find_spec(config: PathLike | None, no_config: bool, quiet: bool) -> tuple[Spec, str | None]:
    spec, name = load_spec(config, no_config)
    if name and not quiet:
        print(f"Using the spec {printable(name)}", file=sys.stderr)
    return spec, name


def choose_source(given: "Source | None", settings: Section, command: str) -> Source:
    source = settings.checkpoint if given is None else given
    if source is None:
        raise InputError(f"No checkpoint given. Run `prunecli {command} model.pt`, or set `checkpoint` in the spec.")
    return source


def protect_inputs(destination: Destination | None, *inputs: object) -> None:
    """The data, the teacher and the spec are inputs too."""
    for path in (Path(given).expanduser() for given in inputs if isinstance(given, str | os.PathLike)):
        if destination and path.exists() and path.resolve().is_relative_to(destination.path.resolve()):
            raise InputError(f"The output would replace {path}, which is an input. Choose another with -o.")
