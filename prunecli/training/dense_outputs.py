"""The dense model's outputs on the validation data, for a pruned model to be compared with."""

import pickle
from dataclasses import dataclass, field
from typing import IO, Any


@dataclass(eq=False)
class DenseOutputs:
    """The first model that is evaluated fills it. A batch is known by the checksum of its inputs."""

    file: IO[bytes]  # a scratch file
    has_text: bool  # whether to compare language models too, which have a score without it
    is_filled: bool = False
    is_needed: bool = False  # the data has no labels
    starts: dict[int, int] = field(default_factory=dict)

    def add(self, key: int, outputs: Any) -> None:
        self.starts[key] = self.file.seek(0, 2)
        pickle.dump(outputs, self.file)

    def get(self, key: int) -> Any:
        if key not in self.starts:
            return None
        self.file.seek(self.starts[key])
        return pickle.load(self.file)
