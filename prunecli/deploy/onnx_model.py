"""Writing a program as ONNX, and running ONNX models."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import torch

from prunecli.checkpoint.onnx_graph import nodes_of
from prunecli.deploy.program import WRAPPED, Program, Tensors, exporting
from prunecli.deploy.runtime import open_session
from prunecli.errors import PruneError, some_of
from prunecli.models.huggingface import is_hugging_face
from prunecli.models.inputs import map_tensors
from prunecli.models.loader import copy_of
from prunecli.models.model import Model
from prunecli.pattern import parse_structured
from prunecli.reporting.report import TensorReport
from prunecli.usercode import require_package

_ONE_FILE_BYTES = 1_900_000_000  # protobuf stops at 2 GB


def for_onnx(model: Model) -> Model:
    """A copy, if the model must change for the exporter."""
    for package in ("onnx", "onnxscript", "onnxruntime"):
        require_package(package, "onnx")
    has_bfloat16 = any(weight.dtype == torch.bfloat16 for weight in model.module.parameters())
    if not (has_bfloat16 or is_hugging_face(model.module)):
        return model
    module, examples = copy_of(model.module), model.examples
    if is_hugging_face(module):  # the exporter takes the fused attention apart anyway, and gets its strides wrong
        for part in filter(is_hugging_face, module.modules()):
            part.config._attn_implementation = "eager"
    if has_bfloat16:  # ONNX Runtime has few kernels for it, and float32 holds those weights exactly
        module.float()
        examples = map_tensors(examples, lambda tensor: tensor.float() if tensor.is_floating_point() else tensor)
    return replace(model, module=module, examples=examples)


def write_onnx(program: Program, path: Path) -> None:
    onnx = require_package("onnx", "onnx")
    with exporting("The ONNX exporter"):
        converted: Any = torch.onnx.export(
            program.exported, input_names=program.input_names, output_names=program.output_names, verbose=False
        )
        is_large = sum(tensor.nbytes for tensor in program.exported.state_dict.values()) > _ONE_FILE_BYTES
        graph = converted.model.graph
        names: dict[str, str] = {}
        for value, name in zip(graph.inputs, program.input_names, strict=True):
            for size, meaning in zip(value.shape, ("batch", "sequence"), strict=False):
                if not isinstance(size, int):
                    names.setdefault(str(size), f"{name}_{meaning}" if meaning in names.values() else meaning)
        for value in list(graph.initializers.values()):
            value.name = value.name.removeprefix(WRAPPED)
        converted.save(path, external_data=is_large)
    model = onnx.load(path, load_external_data=False)
    for node in nodes_of(model.graph):
        del node.metadata_props[:]  # the user's class names and code
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        for dimension in value.type.tensor_type.shape.dim:
            if dimension.dim_param in names:
                dimension.dim_param = names[dimension.dim_param]
    path.write_bytes(model.SerializeToString())


def onnx_function(path: Path) -> Any:
    """From and to torch tensors."""
    session = open_session(path, None, "cpu")
    names = [given.name for given in session.get_inputs()]

    def run(*tensors: torch.Tensor) -> Tensors:
        feed = {name: tensor.cpu().numpy() for name, tensor in zip(names, tensors, strict=True)}
        return tuple(map(torch.from_numpy, session.run(None, feed)))

    return run


def check_survival(before: Sequence[TensorReport], after: Sequence[TensorReport]) -> None:
    """The exporter renames, transposes and folds weights, so they are matched by their sizes. A layer that does not
    run is dropped, which is no loss; one that turns up without its pattern is."""

    def sizes(rows: Sequence[TensorReport], with_pattern: bool) -> Counter[int]:
        return Counter(prod(row.shape) for row in rows if bool(parse_structured(row.pattern or "")) == with_pattern)

    lost = (sizes(before, True) - sizes(after, True)) & (
        sizes([row for row in after if row.axis is not None], False) - sizes(before, False)
    )
    if lost:
        names = [
            row.name
            for row in after
            if row.axis is not None and prod(row.shape) in lost and not parse_structured(row.pattern or "")
        ]
        raise PruneError(
            f"The N:M pattern does not hold in the ONNX weights {some_of(names)}, so nothing was written. "
            "Run sparsify with --model, which tells each layer's axis."
        )


def trtexec_line(path: Path, program: Program, is_sparse: bool) -> str:
    words = ["trtexec", f"--onnx={path}", f"--saveEngine={path.with_suffix('.engine')}", "--fp16"]
    words += ["--sparsity=enable"] * is_sparse
    for flag, batch in (("min", 1), ("opt", 8), ("max", 32)) if program.is_dynamic else ():
        named = zip(program.input_names, program.cases[0].inputs, strict=True)
        shapes = (f"{name}:{'x'.join(map(str, (batch, *t.shape[1:])))}" for name, t in named if t.shape[:1] == (2,))
        words.append(f"--{flag}Shapes={','.join(shapes)}")
    return shlex.join(words)
