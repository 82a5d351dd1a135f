"""What a reader is asked for."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from prunecli.config.schema import DataSpec
from prunecli.config.values import column_map
from prunecli.models.model import Model

Role = Literal["train", "val", "calibration"]


@dataclass(frozen=True)
class Request:
    path: Path
    role: Role  # which part of a data set that has several
    model: Model
    settings: DataSpec
    resources: ExitStack

    @property
    def wants_labels(self) -> bool:
        """If there are any."""
        return self.role != "calibration"

    @property
    def columns(self) -> dict[str, str]:
        return column_map(self.settings.columns)
