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
from prunecli.config.schema import ExportSpec
from prunecli.config.values import name_list
from prunecli.deploy.failures import exporting
from prunecli.deploy.plain import WRAPPED, Plain
from prunecli.deploy.program import Program, Tensors
from prunecli.deploy.runtime import open_session
from prunecli.errors import InputError, PruneError, some_of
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
            if getattr(part.config, "_experts_implementation", None):  # the one that gathers, and has no loop
                part.config._experts_implementation = "batched_mm"
    if has_bfloat16:  # ONNX Runtime has few kernels for it, and float32 holds those weights exactly
        module.float()
        examples = map_tensors(examples, lambda tensor: tensor.float() if tensor.is_floating_point() else tensor)
    return replace(model, module=module, examples=examples)


def renamed(program: Program, settings: ExportSpec) -> Program:
    names = {key: name_list(getattr(settings, key)) or getattr(program, key) for key in ("input_names", "output_names")}
    for key, own in names.items():
        if len(own) != len(usual := getattr(program, key)):
            raise InputError(f"--{key.replace('_', '-')} needs a name for each of {some_of(usual, 8)}.")
    if shared := set(names["input_names"]) & set(names["output_names"]):
        raise InputError(f"An input and an output cannot both be called {min(shared)}. Rename one.")
    return replace(program, input_names=names["input_names"], output_names=names["output_names"])


def write_onnx(program: Program, path: Path, opset: int | None = None, manifest: Manifest | None = None) -> None:
    onnx = require_package("onnx", "onnx")
    options = {"input_names": program.input_names, "output_names": program.output_names, "opset_version": opset}
    with exporting("The ONNX exporter"):
        names = (_traced if isinstance(program.exported, Plain) else _converted)(program, path, options)
    model = onnx.load(path, load_external_data=False)
    if opset and (written := next(own.version for own in model.opset_import if not own.domain)) != opset:
        raise InputError(f"The exporter cannot write this model at opset {opset}. It can at {written}.")
    for node in nodes_of(model.graph):
        del node.metadata_props[:]  # the user's class names and code
        node.doc_string = ""
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        for dimension in value.type.tensor_type.shape.dim:
            if dimension.dim_param in names:
                dimension.dim_param = names[dimension.dim_param]
    save_marked(model, path, manifest or Manifest())


def save_marked(model: Any, path: Path, manifest: Manifest) -> None:
    set_manifest(model, manifest.dumps())
    path.write_bytes(model.SerializeToString())


def _converted(program: Program, path: Path, options: dict[str, Any]) -> dict[str, str]:
    """Returns the names for the exporter's symbols."""
    converted: Any = torch.onnx.export(_with_plain_attention(program.exported), verbose=False, **options)
    is_large = sum(own.nbytes for own in program.weights.values() if torch.is_tensor(own)) > _ONE_FILE_BYTES
    graph = converted.model.graph
    pairs = (zip(value.shape, own, strict=True) for value, own in zip(graph.inputs, program.shapes, strict=True))
    names = {str(size): name for sizes in pairs for size, name in sizes if isinstance(name, str)}
    _name_weights(graph, program)
    converted.save(path, external_data=is_large)
    return names


def _with_plain_attention(exported: Any) -> Any:
    """The exporter knows the fused attention only with an axis for the heads."""
    fused = torch.ops.aten.scaled_dot_product_attention.default
    if all(node.meta["val"].ndim == 4 for node in exported.graph.nodes if node.target is fused):
        return exported
    return exported.run_decompositions({fused: torch.export.default_decompositions()[fused]})


def _traced(program: Program, path: Path, options: dict[str, Any]) -> dict[str, str]:
    axes = {name: {0: "detections"} for name in program.output_names}
    for name, shape in zip(program.input_names, program.shapes, strict=True):
        axes[name] = {axis: size for axis, size in enumerate(shape) if isinstance(size, str)}
    torch.onnx.export(program.exported, program.cases[0].inputs, str(path), dynamo=False, dynamic_axes=axes, **options)
    return {}


def _name_weights(graph: Any, program: Program) -> None:
    """The exporter numbers the matrices that it transposes. Their names tell a layer's weight from a buffer."""
    stored = program.weights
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
        if tensor.is_floating_point():
            return traced // 2, traced, (10 if tensor.ndim < 4 else 2) * traced
        return 1, traced, max(traced, longest_text)

    is_open = any(isinstance(size, str) for shape in program.shapes for size in shape)
    for index, flag in enumerate(("min", "opt", "max")) if is_open else ():
        shapes = (
            f"{name}:{'x'.join(str(extent(tensor, *pair)[index]) for pair in enumerate(shape))}"
            for name, tensor, shape in zip(program.input_names, program.cases[0].inputs, program.shapes, strict=True)
            if any(isinstance(size, str) for size in shape)
        )
        words.append(f"--{flag}Shapes={','.join(shapes)}")
    return shlex.join(words)
