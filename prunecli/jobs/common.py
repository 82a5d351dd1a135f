"""What the commands do alike before they start."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from prunecli.checkpoint.destination import Destination
from prunecli.checkpoint.reader import Source
from prunecli.checkpoint.table import Checkpoint
from prunecli.errors import InputError, printable
from prunecli.reporting.report import Calibration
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


def recovery_advice(
    checkpoint: Checkpoint, destination: Destination | None, record: Mapping[str, Any], calibration: Calibration | None
) -> str:
    warning = "The model now needs recovery. Pruning by itself costs accuracy, often nearly all of it."
    model = "" if "ref" in record or checkpoint.state_dicts[0].config else " --model MODEL"
    training = "prunecli.finetune"
    if destination and checkpoint.path:
        training = f"prunecli finetune {destination.path}{model} --train DATA --teacher {checkpoint.source}"
    if calibration:
        return f"If you have training data, more can be won back: {training}"
    return f"{warning} Prune with --calibration SAMPLES, which needs no labels, or train it: {training}"


def protect_inputs(destination: Destination | None, *inputs: object) -> None:
    """The data, the teacher and the spec are inputs too."""
    for path in (Path(given).expanduser() for given in inputs if isinstance(given, str | os.PathLike)):
        if destination and path.exists() and path.resolve().is_relative_to(destination.path.resolve()):
            raise InputError(f"The output would replace {path}, which is an input. Choose another with -o.")
