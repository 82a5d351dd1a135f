"""One run of a command: its settings, its open checkpoint, and where the output goes."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from prunecli.checkpoint.destination import Destination, choose_destination
from prunecli.checkpoint.reader import open_checkpoint
from prunecli.checkpoint.revision import STALE_OPTIMIZER
from prunecli.checkpoint.table import Checkpoint
from prunecli.checkpoint.writer import left_out_of
from prunecli.config.resolve import C, Config
from prunecli.errors import InputError, some_of
from prunecli.results import LeftOut, Report


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Job(Config[C]):
    checkpoint: Checkpoint
    resources: ExitStack  # closed when the command ends
    destination: Destination | None = None  # None if it changes a live module only; a dry run has one too

    @property
    def writes_to(self) -> Destination | None:
        return None if self.dry_run else self.destination

    @property
    def changes_form(self) -> bool:
        return self.destination is not None and self.destination.form != "same"

    def with_destination(self, destination: Destination) -> "Job[C]":
        """The data, the teacher and the spec are inputs too."""
        others = [getattr(self.settings, name, None) for name in ("teacher", "removed")]
        inputs = [self.data.train, self.data.val, self.data.calibration, self.spec_name, *others]
        for path in (Path(given).expanduser() for given in inputs if isinstance(given, str | os.PathLike)):
            if path.exists() and path.resolve().is_relative_to(destination.path.resolve()):
                raise InputError(f"The output would replace {path}, which is an input. Choose another with -o.")
        return replace(self, destination=destination)

    def with_output(self, tag: str, output: str | None) -> "Job[C]":
        """By default beside the input, with `tag` in its name."""
        if not (self.checkpoint.path or output):
            return self
        return self.with_destination(choose_destination(self.checkpoint, output, tag, self.force or self.dry_run))

    def finished(self, report: Report, written: Checkpoint | None, left_out: Mapping[str, str] | None = None) -> Report:
        """The report under this run's names. It lists all that the output lacks of `written`, and `left_out`."""
        destination, by_reason = self.destination, dict[str, list[str]]()
        left_out = left_out_of(written, destination.form) if written and destination else left_out or {}
        for name, reason in left_out.items():
            by_reason.setdefault(reason, []).append(name)
        notes = ["Optimizer state was dropped: it no longer matches the weights."] * (STALE_OPTIMIZER in by_reason)
        notes += [f"Left out ({reason}): {some_of(names, 12)}." for reason, names in by_reason.items()]
        notes += ["The adapter was merged into its base model."] * bool(self.checkpoint.origins)
        return replace(
            report,
            command=self.command,
            input=None if self.source is None else self.checkpoint.source,
            output=str(destination.path) if destination else None,
            spec=self.spec_name,
            dry_run=self.dry_run,
            left_out=tuple(LeftOut(*entry) for entry in left_out.items()),
            notes=(*notes, *report.notes),
        )


@contextmanager
def open_job(config: Config[C]) -> Iterator[Job[C]]:
    if config.source is None:
        remedy = f"Run `prunecli {config.command} model.pt`, or set `checkpoint` in the spec"
        raise InputError(f"No checkpoint given. {remedy}.")
    with ExitStack() as resources:
        checkpoint = open_checkpoint(config.source, config.settings.key, resources, config.quiet)
        # The spec's validation data is for the PyTorch model, and must not stand in the way of its ONNX file.
        is_scored = (
            not checkpoint.is_onnx or "val" in config.given or getattr(config.settings, "max_drop", None) is not None
        )
        config = config if is_scored else replace(config, data=replace(config.data, val=None))
        yield Job(**vars(config), checkpoint=checkpoint, resources=resources)
