"""Writing a program as ONNX, and running ONNX models."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch

from prunecli.checkpoint.formats.onnx_file import set_manifest
from prunecli.checkpoint.formats.onnx_graph import nodes_of
from prunecli.checkpoint.manifest import Manifest
from prunecli.deploy.program import WRAPPED, Program, Tensors, exporting
from prunecli.deploy.runtime import open_session
from prunecli.errors import PruneError, some_of
from prunecli.models.adapters.huggingface import is_hugging_face
from prunecli.models.inputs import map_tensors
from prunecli.models.loader import copy_of
from prunecli.models.model import Model
from prunecli.pattern import parse_nm
from prunecli.results import TensorReport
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
        pairs = (zip(value.shape, own, strict=True) for value, own in zip(graph.inputs, program.shapes, strict=True))
        names = {str(size): name for sizes in pairs for size, name in sizes if isinstance(name, str)}
        _name_weights(graph, program)
        converted.save(path, external_data=is_large)
    model = onnx.load(path, load_external_data=False)
    for node in nodes_of(model.graph):
        del node.metadata_props[:]  # the user's class names and code
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        for dimension in value.type.tensor_type.shape.dim:
            if dimension.dim_param in names:
                dimension.dim_param = names[dimension.dim_param]
    set_manifest(model, Manifest().dumps())
    path.write_bytes(model.SerializeToString())


def _name_weights(graph: Any, program: Program) -> None:
    """The exporter numbers the matrices that it transposes. Their names tell a layer's weight from a buffer."""
    stored = {**program.exported.state_dict, **program.exported.constants}
    sources: dict[bytes, str] = {}
    for name, tensor in stored.items():
        if torch.is_tensor(tensor) and tensor.ndim == 2 and tensor.dtype != torch.bfloat16:
            sources.setdefault(_border(tensor.detach().cpu().numpy()), name.removeprefix(WRAPPED))
    for value in list(graph.initializers.values()):
        name = value.name.removeprefix(WRAPPED)
        if value.name not in stored and len(value.const_value.shape) == 2:
            name = sources.get(_border(value.const_value.numpy().T), name)
        value.name = value.name if name in graph.initializers else name


def _border(matrix: Any) -> bytes:
    return np.concatenate([matrix[:1], matrix[-1:]]).tobytes() + str(matrix.shape).encode()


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
        return Counter(prod(row.shape) for row in rows if bool(parse_nm(row.pattern or "")) == with_pattern)

    lost = (sizes(before, True) - sizes(after, True)) & (
        sizes([row for row in after if row.axis is not None], False) - sizes(before, False)
    )
    if lost:
        names = [
            row.name
            for row in after
            if row.axis is not None and prod(row.shape) in lost and not parse_nm(row.pattern or "")
        ]
        raise PruneError(
            f"The N:M pattern does not hold in the ONNX weights {some_of(names)}, so nothing was written. "
            "Run sparsify with --model, which tells each layer's axis."
        )


def trtexec_line(path: Path, program: Program, is_sparse: bool, longest_text: int) -> str:
    """For TensorRT 10 and 11. The engine computes in the graph's own types."""
    words = ["trtexec", f"--onnx={path}", f"--saveEngine={path.with_suffix('.engine')}", "--stronglyTyped"]
    words += ["--sparsity=enable"] * is_sparse

    def extent(tensor: torch.Tensor, axis: int, size: int | str) -> tuple[int, ...]:
        """The least, the usual and the most."""
        traced = tensor.shape[axis]
        if isinstance(size, int) or not axis:
            return (size,) * 3 if isinstance(size, int) else (1, 8, 32)
        return (
            (traced // 2, traced, 10 * traced) if tensor.is_floating_point() else (1, traced, max(traced, longest_text))
        )

    for index, flag in enumerate(("min", "opt", "max")) if program.is_dynamic else ():
        shapes = (
            f"{name}:{'x'.join(str(extent(tensor, *pair)[index]) for pair in enumerate(shape))}"
            for name, tensor, shape in zip(program.input_names, program.cases[0].inputs, program.shapes, strict=True)
            if any(isinstance(size, str) for size in shape)
        )
        words.append(f"--{flag}Shapes={','.join(shapes)}")
    return shlex.join(words)
