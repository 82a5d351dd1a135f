"""Taking a batch apart, and naming what a model makes of it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from prunecli.data.padding import LABEL_KEYS
from prunecli.models.inputs import tensors_in


def split(batch: Any) -> tuple[Any, Any]:
    """The inputs and the target, which is None for unlabelled data."""
    if isinstance(batch, Mapping):
        inputs = {key: value for key, value in batch.items() if key not in LABEL_KEYS}
        target = next((batch[key] for key in LABEL_KEYS if key in batch), None)
        return next(iter(inputs.values())) if len(inputs) == 1 else inputs, target
    if isinstance(batch, tuple | list) and len(batch) > 1:
        return batch[0] if len(batch) == 2 else tuple(batch[:-1]), batch[-1]
    return batch[0] if isinstance(batch, tuple | list) else batch, None


def named_outputs(output: Any) -> dict[str, torch.Tensor]:
    """The first tensor of each part of a model's output, by the part's key or position."""
    parts = output._asdict() if hasattr(output, "_asdict") else getattr(output, "__dict__", {"0": output})
    parts = output if isinstance(output, Mapping) else {"0": output} if torch.is_tensor(output) else parts
    parts = dict(enumerate(output)) if type(output) in (tuple, list) else parts
    return {str(key): first for key, part in parts.items() if (first := next(tensors_in(part), None)) is not None}


def real_positions(inputs: Any, output: torch.Tensor) -> torch.Tensor | None:
    """[samples, tokens]: which of an output's tokens are not padding, if the batch says."""
    given = inputs if isinstance(inputs, Mapping) else {}
    mask = given.get("decoder_attention_mask", given.get("attention_mask"))
    return mask.bool() if torch.is_tensor(mask) and output.ndim == 3 and mask.shape == output.shape[:2] else None


class LastActivation(TorchFunctionMode):
    """Remembers the last sigmoid or softmax, since no output can show by its values that it is one."""

    result: torch.Tensor | None = None
    name = ""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in ("sigmoid", "softmax"):
            self.result, self.name = result, func.__name__
        return result

    def of(self, output: torch.Tensor) -> str | None:
        return self.name if self.result is not None and self.result.data_ptr() == output.data_ptr() else None
