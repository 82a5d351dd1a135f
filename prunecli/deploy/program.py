"""A model as a `torch.export` program with a dynamic batch, which runs without the model's code."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.export import Dim, ExportedProgram

from prunecli.checkpoint.tensor import Shape
from prunecli.config.schema import ExportSpec
from prunecli.deploy import examples
from prunecli.deploy.failures import exporting
from prunecli.deploy.plain import Plain, as_builtins
from prunecli.errors import InputError, PruneError, raise_if_exhausted, trying
from prunecli.graph.trace import inference
from prunecli.models.adapters.torchvision import has_detector_forward
from prunecli.models.calling import keeping_modes
from prunecli.models.inputs import Inputs, tensors_in
from prunecli.models.model import Model
from prunecli.models.resize import assigned
from prunecli.usercode import blame

Tensors = tuple[torch.Tensor, ...]
_TOLERANCES = {torch.float16: 2e-2, torch.bfloat16: 1e-1}
_AXES = {3: ("channels", "length"), 4: ("channels", "height", "width"), 5: ("channels", "depth", "height", "width")}


@dataclass(frozen=True)
class Case:
    inputs: Tensors
    outputs: Sequence[torch.Tensor]  # PyTorch's


@dataclass(frozen=True)
class Program:
    exported: "ExportedProgram | Plain"  # the module itself, if only tracing can follow it
    input_names: Sequence[str]
    output_names: Sequence[str]
    cases: Sequence[Case]  # the first is the one that was traced
    is_dynamic: bool
    has_fixed_length: bool  # although the model itself takes text of any
    shapes: tuple[tuple[int | str, ...], ...]  # of the inputs, with a name for each size that may vary
    usual_shapes: Sequence[Shape]  # those that the model's MACs are counted at

    @property
    def weights(self) -> dict[str, Any]:
        exported = self.exported
        return exported.state_dict() if isinstance(exported, Plain) else {**exported.state_dict, **exported.constants}


def capture(model: Model, is_for_onnx: bool, settings: ExportSpec) -> Program:
    if (is_detector := _is_detector(model)) and not is_for_onnx:
        raise InputError(
            "torch.export cannot capture a torchvision detector, which picks boxes by value. Name a .onnx."
        )
    with keeping_modes(model.module):
        return (_for_tracing if is_detector else _capture)(model, settings)


def capture_at(model: Model, batch: int | None) -> Program:
    """With every size fixed, which exports several times sooner. It is for timing, and is not checked."""
    batch = batch or len(next(tensors_in(model.inputs().values)))
    if _is_detector(model):
        return capture(model, True, ExportSpec(fixed_batch=batch))
    example = examples.example(model, examples.tokenizer_of(model), batch, 0)
    with (
        assigned(model.module, {}),
        blame("Running the model (see --input-shape, or model.example_inputs in the spec)"),
    ):
        plain = Plain(model.module, example, model.info.pooling).eval()
        case = _case(plain, example)
    with assigned(model.module, {}):
        exported, shapes = _exported(plain.eval(), case.inputs, None), tuple(tuple(own.shape) for own in case.inputs)
    names = _names([], "input", len(shapes)), _names([], "output", len(case.outputs))
    return Program(exported, *names, [case], False, False, shapes, shapes)


def _is_detector(model: Model) -> bool:
    """torchvision's pick boxes by value, and have a path for ONNX's tracer. That would not notice a branch
    in anyone else's forward."""
    return has_detector_forward(model.module) and model.info.detector is not None


def _case(plain: Plain, inputs: Inputs) -> Case:
    tensors = tuple(tensors_in(inputs.values))
    with inference():
        return Case(tensors, list(tensors_in(plain(*(tensor.clone() for tensor in tensors)))))


def _sized_cases(plain: Plain, example: Inputs, settings: ExportSpec) -> list[Case]:
    if not settings.dynamic_size:
        return []
    if not any(map(examples.has_sides, tensors_in(example.values))):
        raise InputError("--dynamic-size is for images and signals, and the model takes neither. Drop it.")
    with assigned(plain, {}), blame("--dynamic-size needs a model that takes other sizes. Running it on a larger one"):
        return [_case(plain, examples.enlarged(example))]


def _usual_shapes(model: Model, case: Case, batch: int | None) -> list[Shape]:
    given = len(next(tensors_in(model.inputs().values)))
    return [(batch or given, *tensor.shape[1:]) if tensor.ndim else () for tensor in case.inputs]


def _for_tracing(model: Model, settings: ExportSpec) -> Program:
    example = examples.example(model, None, settings.fixed_batch or len(next(tensors_in(model.inputs().values))), 0)
    plain, batch = Plain(model.module.eval(), example, None).eval(), len(next(tensors_in(example.values)))
    with assigned(plain, {}), blame("Running the model (see --input-shape)"):
        cases = [_case(plain, examples.example(model, None, batch, seed)) for seed in range(2)]
        with inference():
            output = plain(*cases[0].inputs)
    cases += _sized_cases(plain, example, settings)
    sides = ("height", "width") if settings.dynamic_size else ()
    shapes = tuple((*own.shape[: own.ndim - len(sides)], *sides) for own in cases[0].inputs)
    parts = output if isinstance(output, list) and all(isinstance(own, Mapping) for own in output) else []
    keys = [f"{key}_{index}" if batch > 1 else str(key) for index, own in enumerate(parts) for key in own]
    names = _names([], "input", len(shapes)), _names(keys, "output", len(cases[0].outputs))
    return Program(plain, *names, cases, False, False, shapes, _usual_shapes(model, cases[0], batch))


def _capture(model: Model, settings: ExportSpec) -> Program:
    module, tokenizer, fixed = model.module.eval(), examples.tokenizer_of(model), settings.fixed_batch
    example = examples.example(model, tokenizer, fixed or 2, 0)
    plain = Plain(module, example, model.info.pooling).eval()
    case, is_dynamic, runs_at_any, shorter = partial(_case, plain), not fixed, True, list[Case]()
    with assigned(module, {}):  # what the model caches for one shape must not reach the export
        try:
            others = (examples.example(model, tokenizer, fixed or size, size) for size in (1, 3))
            cases = [case(example), *map(case, others)]
        except Exception as error:  # its own code fixes the batch size
            raise_if_exhausted(error)
            example, is_dynamic, runs_at_any = example if fixed else model.inputs(), False, False
            with blame("Running the model (see --input-shape, or model.example_inputs in the spec)"):
                cases = [case(example)]
        tensors = cases[0].inputs
        with trying():
            if runs_at_any and any(examples.is_sequence(model, tensor) for tensor in tensors):
                shorter.append(case(examples.shortened(example)))
    cases += _sized_cases(plain, example, settings)

    def open_sizes(tensor: torch.Tensor) -> dict[int, Any] | None:
        sizes = {0: Dim.DYNAMIC} if is_dynamic and tensor.shape[:1] == (2,) else {}
        sizes |= {1: Dim.AUTO} if shorter and examples.is_sequence(model, tensor) else {}
        sides = range(2, tensor.ndim) if settings.dynamic_size and examples.has_sides(tensor) else ()
        return sizes | dict.fromkeys(sides, Dim.DYNAMIC) or None

    with assigned(module, {}), inference():
        output = example.copy_to(model.device).run(module)
    # Unwrapped, the weights keep their names.
    is_bare = not example.kwargs and all(map(torch.is_tensor, example.args)) and torch.is_tensor(output)
    is_bare &= all(p.kind != p.VAR_POSITIONAL for p in inspect.signature(module.forward).parameters.values())
    shapes = tuple(map(open_sizes, tensors))
    exported = _exported(module, tensors, shapes) if is_bare else _exported(plain, tensors, (shapes,))
    keywords = [str(key) for key, value in example.kwargs.items() if torch.is_tensor(value)]
    named = _named_shapes(exported, input_names := _names(keywords, "input", len(tensors)))
    lengths = [shape[1] for shape, tensor in zip(named, tensors, strict=True) if examples.is_sequence(model, tensor)]
    has_fixed_length = bool(shorter) and any(type(length) is int for length in lengths)
    cases += [] if has_fixed_length else shorter
    with blame("Running the model on its tokenizer's output"):
        cases += map(
            case, examples.real_pairs(tokenizer, example, has_fixed_length or not shorter) if runs_at_any else ()
        )
    output_names = [str(name) for name in as_builtins(output)] if isinstance(output, Mapping) else []
    output_names += ["sentence_embedding"] * (len(output_names) == len(cases[0].outputs) - 1 and bool(plain.pooling))
    output_names = _names(output_names, "output", len(cases[0].outputs))
    usual = _usual_shapes(model, cases[0], fixed)
    return Program(exported, input_names, output_names, cases, is_dynamic, has_fixed_length, named, usual)


def _exported(module: nn.Module, tensors: Tensors, shapes: Any) -> ExportedProgram:
    export = partial(torch.export.export, module, tensors, dynamic_shapes=shapes)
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
    return exported


def _named_shapes(exported: ExportedProgram, input_names: Sequence[str]) -> tuple[tuple[int | str, ...], ...]:
    """Sizes that must be equal get one name."""
    given = [node.meta["val"] for node in exported.graph.nodes if node.name in exported.graph_signature.user_inputs]
    names: dict[str, str] = {}
    for tensor, name in zip(given, input_names, strict=True):
        meanings = _AXES.get(tensor.ndim, ["sequence", *(f"side_{axis}" for axis in range(2, tensor.ndim))])
        for size, meaning in zip(tensor.shape, ("batch", *meanings), strict=False):
            if not str(size).isdecimal():
                is_second = meaning != "batch" and meaning in names.values()
                names.setdefault(str(size), f"{name}_{meaning}" if is_second else meaning)
    return tuple(tuple(names.get(str(size)) or int(size) for size in tensor.shape) for tensor in given)


def _names(known: list[str], stem: str, count: int) -> list[str]:
    return known if len(known) == count else [stem] if count == 1 else [f"{stem}_{index}" for index in range(count)]


def largest_error(cases: Sequence[Case], run: Any, runtime: str) -> float:
    """Relative to PyTorch's outputs. Raises if that is more than rounding explains."""
    largest = 0.0
    for case in cases:
        with exporting(runtime, "cannot run the export"), inference():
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
