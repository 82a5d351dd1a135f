"""A model as a `torch.export` program with a dynamic batch, which runs without the model's code."""

import inspect
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from functools import partial
from io import StringIO
from typing import Any

import torch
from torch import nn
from torch.export import Dim, ExportedProgram

from prunecli.deploy import examples
from prunecli.errors import InputError, PruneError, raise_if_exhausted, trying
from prunecli.graph.trace import inference
from prunecli.models.inputs import Inputs, map_tensors, tensors_in
from prunecli.models.model import Model
from prunecli.models.pooling import Pooling
from prunecli.models.resize import assigned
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
    shapes: tuple[tuple[int | str, ...], ...]  # of the inputs, with a name for each size that may vary


class Plain(nn.Module):
    """Takes only tensors, by position, and returns them in builtin containers."""

    def __init__(self, model: nn.Module, example: Inputs, pooling: Pooling | None) -> None:
        super().__init__()
        self.pooling = pooling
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
        keywords: dict[str, Any] = dict(zip(self.keys, values[self.count :], strict=True))
        output = _plain(self.wrapped_model(*values[: self.count], **keywords))
        if self.pooling and "attention_mask" in keywords:
            output["sentence_embedding"] = self.pooling(output["last_hidden_state"], keywords["attention_mask"])
        return output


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
    module, tokenizer = model.module.eval(), examples.tokenizer_of(model)
    example = examples.example(model, tokenizer, 2, 0)
    plain = Plain(module, example, model.info.pooling).eval()

    def case(inputs: Inputs) -> Case:
        tensors = tuple(tensors_in(inputs.values))
        with inference():
            return Case(tensors, list(tensors_in(plain(*(tensor.clone() for tensor in tensors)))))

    with assigned(module, {}):  # what the model caches for one shape must not reach the export
        try:
            cases = [case(example), *(case(examples.example(model, tokenizer, size, size)) for size in (1, 3))]
        except Exception as error:  # its own code fixes the batch size
            raise_if_exhausted(error)
            with blame("Running the model (see --input-shape, or model.example_inputs in the spec)"):
                cases = [case(model.inputs())]
        tensors, is_dynamic = cases[0].inputs, len(cases) > 1
        varying = examples.lengths_vary(model, example) if is_dynamic else [False] * len(tensors)
        with trying():
            cases += [case(examples.shortened(example))] if any(varying) else []
    varying = [varies and len(cases) > 3 for varies in varying]
    shapes = tuple(
        {0: Dim.DYNAMIC} | ({1: Dim.AUTO} if varies else {}) if is_dynamic and tensor.shape[:1] == (2,) else None
        for tensor, varies in zip(tensors, varying, strict=True)
    )
    # Unwrapped, the weights keep their names.
    with assigned(module, {}), inference():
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
            raise_if_exhausted(error)
            try:  # it reads the code itself, and so knows `len(x)` for the batch size
                exported = export(strict=True)
            except Exception:
                raise error from error.__cause__
    for graph in (m.graph for m in exported.graph_module.modules() if isinstance(m, torch.fx.GraphModule)):
        for node in graph.nodes:
            node.meta.pop("stack_trace", None)  # it holds paths and lines of the user's code
    input_names = _names(
        [str(k) for k, value in example.kwargs.items() if torch.is_tensor(value)], "input", len(tensors)
    )
    named = _named_shapes(exported, input_names)
    if has_fixed_length := any(varies and type(shape[1]) is int for varies, shape in zip(varying, named, strict=True)):
        cases.pop()
    with blame("Running the model on its tokenizer's output"):
        cases += map(case, examples.real_pairs(tokenizer, example, len(cases) < 4)) if is_dynamic else ()
    output_names = [str(name) for name in _plain(output)] if isinstance(output, Mapping) else []
    output_names += ["sentence_embedding"] * (len(output_names) == len(cases[0].outputs) - 1 and bool(plain.pooling))
    return Program(
        exported,
        input_names,
        _names(output_names, "output", len(cases[0].outputs)),
        cases,
        is_dynamic,
        has_fixed_length,
        named,
    )


def _named_shapes(exported: ExportedProgram, input_names: Sequence[str]) -> tuple[tuple[int | str, ...], ...]:
    """Sizes that must be equal get one name."""
    given = [node.meta["val"] for node in exported.graph.nodes if node.name in exported.graph_signature.user_inputs]
    names: dict[str, str] = {}
    for tensor, name in zip(given, input_names, strict=True):
        for size, meaning in zip(tensor.shape, ("batch", "sequence"), strict=False):
            if not str(size).isdecimal():
                is_second = meaning != "batch" and meaning in names.values()
                names.setdefault(str(size), f"{name}_{meaning}" if is_second else meaning)
    return tuple(tuple(names.get(str(size)) or int(size) for size in tensor.shape) for tensor in given)


def _names(known: list[str], stem: str, count: int) -> list[str]:
    return known if len(known) == count else [stem] if count == 1 else [f"{stem}_{index}" for index in range(count)]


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
        raise_if_exhausted(error)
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
