"""A model as a `torch.export` program with a dynamic batch, which runs without the model's code."""

import inspect
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from dataclasses import dataclass
from functools import partial
from io import StringIO
from typing import Any

import torch
from torch import nn
from torch.export import Dim, ExportedProgram

from prunecli.channels.trace import inference
from prunecli.errors import InputError, PruneError
from prunecli.models import huggingface
from prunecli.models.inputs import Inputs, map_tensors, takes_tokens, tensors_in
from prunecli.models.model import Model
from prunecli.training.evaluation import keeping_modes
from prunecli.usercode import blame

Tensors = tuple[torch.Tensor, ...]
WRAPPED = "wrapped_model."  # what `Plain` puts before the weights' names
_TOLERANCES = {torch.float16: 2e-2, torch.bfloat16: 1e-1}


@dataclass(frozen=True)
class Case:
    inputs: Tensors
    outputs: Sequence[torch.Tensor]  # PyTorch's


@dataclass(frozen=True)
class Program:
    exported: ExportedProgram
    input_names: Sequence[str]
    output_names: Sequence[str]
    cases: Sequence[Case]  # the first is the one that was traced
    is_dynamic: bool
    has_fixed_length: bool  # although the model itself takes text of any


class Plain(nn.Module):
    """Takes only tensors, by position, and returns them in builtin containers."""

    def __init__(self, model: nn.Module, example: Inputs) -> None:
        super().__init__()
        self.wrapped_model = model
        self.count, self.keys = len(example.args), list(example.kwargs)
        self.constants = [None if _has_tensors(value) else value for value in _flat(example)]
        self.layouts = [_layout(value) for value in _flat(example)]

    def forward(self, *tensors: torch.Tensor) -> Any:
        given = iter(tensors)
        values = [
            _filled(layout, given) if layout else constant
            for layout, constant in zip(self.layouts, self.constants, strict=True)
        ]
        return _plain(
            self.wrapped_model(*values[: self.count], **dict(zip(self.keys, values[self.count :], strict=True)))
        )


def _flat(inputs: Inputs) -> list[Any]:
    return [*inputs.args, *inputs.kwargs.values()]


def _has_tensors(value: Any) -> bool:
    return next(tensors_in(value), None) is not None


def _layout(value: Any) -> Any:
    """The value with `...` for each tensor; None if it has none."""
    return map_tensors(value, lambda tensor: ...) if _has_tensors(value) else None  # type: ignore[arg-type, return-value]


def _filled(layout: Any, tensors: Iterator[torch.Tensor]) -> Any:
    if isinstance(layout, Mapping):
        return {key: _filled(item, tensors) for key, item in layout.items()}
    if type(layout) in (list, tuple):
        return type(layout)(_filled(item, tensors) for item in layout)
    return next(tensors) if layout is ... else layout


def _plain(output: Any) -> Any:
    if isinstance(output, Mapping):
        return {key: _plain(value) for key, value in output.items() if _has_tensors(value)}
    if isinstance(output, list | tuple):
        return (list if isinstance(output, list) else tuple)(_plain(value) for value in output if _has_tensors(value))
    return output if isinstance(output, torch.Tensor) else tuple(tensors_in(output))


def capture(model: Model) -> Program:
    with keeping_modes(model.module):
        return _capture(model)


def _capture(model: Model) -> Program:
    module, example = model.module.eval(), _example(model, 2, 0)
    plain = Plain(module, example).eval()

    def case(inputs: Inputs) -> Case:
        tensors = tuple(tensors_in(inputs.values))
        with inference():
            return Case(tensors, list(tensors_in(plain(*(tensor.clone() for tensor in tensors)))))

    try:
        cases = [case(example), case(_example(model, 1, 1)), case(_example(model, 3, 2))]
    except Exception:  # its own code fixes the batch size
        with blame("Running the model (see --input-shape, or model.example_inputs in the spec)"):
            cases = [case(model.inputs())]
    tensors, is_dynamic = cases[0].inputs, len(cases) > 1
    is_text = takes_tokens(module)
    if is_text and is_dynamic:
        with suppress(Exception):
            cases.append(case(_shortened(example)))
    shapes = tuple(
        {0: Dim.DYNAMIC} | ({1: Dim.AUTO} if len(cases) > 3 and tensor.ndim == 2 else {})
        if is_dynamic and tensor.shape[:1] == (2,)
        else None
        for tensor in tensors
    )
    # Unwrapped, the weights keep their names.
    with inference():
        output = example.copy_to(model.device).run(module) if is_dynamic else model.inputs().run(module)
    is_plain = not example.kwargs and all(map(torch.is_tensor, example.args)) and torch.is_tensor(output)
    is_plain = is_plain and all(
        p.kind != p.VAR_POSITIONAL for p in inspect.signature(module.forward).parameters.values()
    )
    export = partial(
        torch.export.export, module if is_plain else plain, tensors, dynamic_shapes=shapes if is_plain else (shapes,)
    )
    with exporting("torch.export"):
        try:
            exported = export(strict=False)
        except Exception as error:
            try:  # it reads the code itself, and so knows `len(x)` for the batch size
                exported = export(strict=True)
            except Exception:
                raise error from error.__cause__
    for graph in (m.graph for m in exported.graph_module.modules() if isinstance(m, torch.fx.GraphModule)):
        for node in graph.nodes:
            node.meta.pop("stack_trace", None)  # it holds paths and lines of the user's code
    if has_fixed_length := len(cases) > 3 and not _is_dynamic(exported, 1):
        cases.pop()
    input_names = [str(name) for name in example.kwargs if torch.is_tensor(example.kwargs[name])]
    output_names = [str(name) for name in _plain(output)] if isinstance(output, Mapping) else []
    return Program(
        exported,
        _names(input_names, "input", len(tensors)),
        _names(output_names, "output", len(cases[0].outputs)),
        cases,
        is_dynamic,
        has_fixed_length,
    )


def _shortened(text: Inputs) -> Inputs:
    """A decoder's text by more than the encoder's, since the two need not be equally long."""

    def cut(value: Any, count: int) -> Any:
        return map_tensors(value, lambda tensor: tensor[:, :-count].contiguous() if tensor.ndim == 2 else tensor)

    return Inputs(
        cut(text.args, 1), {key: cut(value, 1 + key.startswith("decoder")) for key, value in text.kwargs.items()}
    )


def _is_dynamic(exported: ExportedProgram, axis: int) -> bool:
    given = [node.meta["val"] for node in exported.graph.nodes if node.name in exported.graph_signature.user_inputs]
    return all(tensor.ndim != 2 or isinstance(tensor.shape[axis], torch.SymInt) for tensor in given)


def _names(known: list[str], stem: str, count: int) -> list[str]:
    return known if len(known) == count else [stem] if count == 1 else [f"{stem}_{index}" for index in range(count)]


def _example(model: Model, batch: int, seed: int) -> Inputs:
    """A text encoder also gets an attention mask, without which it could not take padded batches."""
    inputs = model.inputs(batch, seed) if model.examples is None else model.inputs().with_batch(batch)
    takes_mask = "attention_mask" in inspect.signature(model.module.forward).parameters
    if (
        model.examples is not None
        or "input_ids" not in inputs.kwargs
        or not takes_mask
        or huggingface.is_causal(model.module)
    ):
        return inputs
    tokens = inputs.kwargs["input_ids"]
    mask = torch.ones_like(tokens)
    mask[0, max(tokens.shape[1] // 2, 1) :] = 0
    return Inputs((), {"input_ids": tokens, "attention_mask": mask, **inputs.kwargs})


@contextmanager
def exporting(exporter: str) -> Iterator[None]:
    """Exporters log whole graphs, and raise errors of many pages."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), redirect_stderr(StringIO()):
            warnings.simplefilter("ignore")
            yield
    except (OSError, PruneError):
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0][:300]
        remedy = "Take branches on values and fixed batch sizes out of its forward, or ship the checkpoint itself."
        raise InputError(f"{exporter} cannot capture the model: {type(cause).__name__}: {reason}\n{remedy}") from error
    finally:
        logging.disable(level)


def largest_error(cases: Sequence[Case], run: Any, runtime: str) -> float:
    """Relative to PyTorch's outputs. Raises if that is more than rounding explains."""
    largest = 0.0
    for case in cases:
        with exporting(runtime), inference():
            outputs = list(tensors_in(run(*(tensor.clone() for tensor in case.inputs))))
        for actual, expected in zip(outputs, case.outputs, strict=False):
            error = _error(actual.cpu(), expected.cpu())
            if not error <= _TOLERANCES.get(expected.dtype, 2e-3 if expected.is_cpu else 2e-2) or len(outputs) != len(
                case.outputs
            ):
                shapes = [list(tensor.shape) for tensor in case.inputs]
                raise PruneError(
                    f"On inputs of {shapes}, {runtime} differs from PyTorch by {error:.2%}, so nothing was written. "
                    "Look for randomness or state in the model's forward, or try --dtype float32."
                )
            largest = max(largest, error)
    return largest


def _error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    if actual.shape != expected.shape or not torch.equal(actual.isfinite(), expected.isfinite()):
        return float("inf")
    actual, expected = (tensor.double().nan_to_num(0, 0, 0) for tensor in (actual, expected))
    return float(torch.dist(actual, expected) / expected.norm().clamp_min(1e-12))
