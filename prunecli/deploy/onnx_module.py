"""An ONNX file as a module that is called like the model that it came from, so that the same code scores both."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from prunecli.checkpoint.tensor import Shape
from prunecli.deploy.runtime import dtype_of, open_session
from prunecli.errors import InputError, some_of
from prunecli.models.inputs import Inputs, tensors_in
from prunecli.usercode import require_package

Feed = dict[str, Any]
_BOXES = {"boxes", "labels", "scores"}
_FILLERS = {"attention_mask": torch.ones_like, "token_type_ids": torch.zeros_like}


class Outputs(dict[str, torch.Tensor]):
    """By key or by attribute, as transformers' are."""

    def __getattr__(self, name: str) -> torch.Tensor:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class OnnxModule(nn.Module):
    def __init__(self, path: Path, record: Mapping[str, Any], device: str = "cpu") -> None:
        """`record` is the manifest's, with the names that the tensors had in the model."""
        super().__init__()
        self.session = open_session(path, None, device)
        self.device, self.dtype = torch.device("cpu"), torch.float32  # of the tensors that it is given
        self.given, made = self.session.get_inputs(), self.session.get_outputs()
        self.keys, self.output_keys = _names(record.get("inputs"), self.given), _names(record.get("outputs"), made)
        first = self.given[0].shape[:1] if self.given else []
        self.batch = first[0] if first and isinstance(first[0], int) else None
        nodes = require_package("onnx", "onnx").load(path, load_external_data=False).graph.node
        makers = {node.output[0]: node.op_type for node in nodes if node.output}
        self.endings = [makers.get(own.name) for own in made]

    @property
    def takes_tokens(self) -> bool:
        return any(dtype_of(own).kind == "i" for own in self.given[:1])

    @property
    def fixed_shapes(self) -> list[Shape]:
        shapes = [(self.batch or 1, *own.shape[1:]) for own in self.given]
        return shapes if all(isinstance(size, int) for shape in shapes for size in shape) else []

    def generate(self, **options: Any) -> None:
        raise InputError(
            "The ONNX graph takes one step, and cannot write texts to compare with the targets. "
            "Give --val without targets, which compares two models' predictions."
        )

    def standing_for(self, module: nn.Module) -> "OnnxModule":
        """Code that reads a detector's boxes looks at its config or its head."""
        vars(self).update({name: getattr(module, name) for name in ("config", "model") if hasattr(module, name)})
        return self

    def feeds(self, inputs: Inputs) -> Iterator[tuple[Feed, int]]:
        """With the number of samples in each. For a fixed batch size they are split, and the last is filled up."""
        named = {key: value for key, value in inputs.kwargs.items() if key in self.keys}
        others = list(tensors_in((inputs.args, [] if self.keys[0] in named else inputs.kwargs)))
        tensors = named | dict(zip([key for key in self.keys if key not in named], others, strict=False))
        first = tensors[self.keys[0]]
        tensors = {key: fill(first) for key, fill in _FILLERS.items() if key in self.keys} | tensors
        if missing := [key for key in self.keys if key not in tensors]:
            raise InputError(f"The ONNX model also takes {some_of(missing)}, which the data does not give.")
        size = self.batch or len(first)
        for start in range(0, len(first), size):
            rows = torch.arange(start, start + size) % len(first)
            parts = [tensors[key] for key in self.keys]
            parts = [own[rows] if self.batch and own.shape[:1] == first.shape[:1] else own for own in parts]
            feed = {g.name: _array(own, dtype_of(g)) for g, own in zip(self.given, parts, strict=True)}
            yield feed, min(size, len(first) - start)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        runs = [(self.session.run(None, feed), count) for feed, count in self.feeds(Inputs(args, kwargs))]
        if self.batch == 1 and set(self.output_keys) >= _BOXES:  # a detector's, for each image
            return [dict(zip(self.output_keys, map(torch.from_numpy, own), strict=True)) for own, _ in runs]
        outputs = []
        for index, ending in enumerate(self.endings):
            parts = [own[index] if count == self.batch or not self.batch else own[index][:count] for own, count in runs]
            outputs.append(_ended(torch.from_numpy(np.concatenate(parts) if parts[1:] else parts[0]), ending))
        if len(outputs) == 1 and self.output_keys != ["logits"] and "config" not in vars(self):
            return outputs[0]
        return (
            tuple(outputs)
            if self.output_keys[0] == "output_0"
            else Outputs(zip(self.output_keys, outputs, strict=True))
        )


def _array(tensor: torch.Tensor, dtype: np.dtype[Any]) -> Any:
    return np.ascontiguousarray(tensor.cpu().to(getattr(torch, dtype.name)).numpy()).reshape(tensor.shape)


def _ended(output: torch.Tensor, operator: str | None) -> torch.Tensor:
    """Probabilities are told from logits by the operation that made them, so it is done again in torch."""
    if operator == "Sigmoid":
        return output.logit().sigmoid()
    if operator == "Softmax" and output.ndim > 1:
        axes = (axis for axis in (-1, 1) if (output.float().sum(axis) - 1).abs().max() < 1e-2)
        return next((output.log().softmax(axis) for axis in axes), output)
    return output


def _names(recorded: Any, tensors: Sequence[Any]) -> list[str]:
    is_sound = isinstance(recorded, list) and len(recorded) == len(tensors)
    return list(map(str, recorded)) if is_sound else [tensor.name for tensor in tensors]
