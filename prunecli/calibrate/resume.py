"""The finished blocks of a calibration. On disk they free the memory, and let an interrupted run go on."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from prunecli.checkpoint.destination import claimed
from prunecli.checkpoint.formats import safetensors_file
from prunecli.checkpoint.formats.detect import open_file
from prunecli.checkpoint.live import from_torch
from prunecli.checkpoint.storage import HELD_OPEN
from prunecli.checkpoint.tensor import Tensor
from prunecli.errors import InputError


@dataclass(frozen=True)
class ResumeLog:
    folder: Path | None = None  # None keeps everything in memory
    identity: str = ""  # of the run: the entries of any other are of no use
    resources: ExitStack = field(default_factory=ExitStack)
    tensors: dict[str, Tensor] = field(default_factory=dict)  # by key in the checkpoint
    entries: list[Any] = field(default_factory=list)  # what the report needs of each block

    def add(self, tensors: Mapping[str, torch.Tensor], entry: Any) -> None:
        if self.folder is None:
            self.tensors.update({key: from_torch(tensor.clone()) for key, tensor in tensors.items()})
            self.entries.append(entry)
            return
        metadata = {"identity": self.identity, "entry": json.dumps(entry)}
        save_file(
            {key: tensor.cpu().contiguous().clone() for key, tensor in tensors.items()},
            self.folder / "partial",
            metadata,
        )
        (self.folder / "partial").replace(self.folder / str(len(self.entries)))
        self.read_next()

    def read_next(self) -> bool:
        assert self.folder is not None
        file = open_file(self.folder / str(len(self.entries)), self.resources, len(self.entries) < HELD_OPEN)
        records, metadata = safetensors_file.read_header(file)
        if metadata.get("identity") != self.identity:
            return False
        self.tensors.update(safetensors_file.tensors_of(records))
        self.entries.append(json.loads(metadata["entry"]))
        return True


def open_log(folder: Path | None, identity: str, resources: ExitStack) -> ResumeLog:
    log = ResumeLog(folder, identity, resources)
    with suppress(InputError):  # the first entry that is missing or damaged is where the work goes on
        while folder and log.read_next():
            pass
    return log


@contextmanager
def resume_folder(output: Path) -> Iterator[Path]:
    """Hidden beside the output. It outlasts any run that finishes a block but not the output."""
    folder = output.absolute().parent / f".{output.absolute().name}.calibrating"
    with claimed(output):
        folder.mkdir(exist_ok=True)
        is_wanted = True
        try:
            yield folder
            is_wanted = False
        finally:
            if not (is_wanted and (folder / "0").exists()):
                shutil.rmtree(folder, ignore_errors=True)
