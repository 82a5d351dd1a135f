"""What an ONNX file records of its model, so that it can be scored alone, and the description made from that."""

import json
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, get_args

import torch
from torch import nn

from prunecli.checkpoint.manifest import Manifest
from prunecli.checkpoint.table import Checkpoint
from prunecli.config.schema import ModelSpec, Section
from prunecli.config.values import shapes_of
from prunecli.deploy.onnx_module import OnnxModule
from prunecli.deploy.program import Program
from prunecli.errors import InputError
from prunecli.job import Job
from prunecli.models.adapters import describe_model, huggingface, timm
from prunecli.models.binding import Binding
from prunecli.models.info import ModelInfo, TaskName
from prunecli.models.loader import recorded_classes
from prunecli.models.model import Model
from prunecli.models.reference import is_registered
from prunecli.training.validation import Comparison, compare
from prunecli.usercode import blame

_TOKENIZER, _VOCABULARY = "tokenizer.json", ("vocab.txt", "vocab.json", "merges.txt")
_SIDE_FILES = (
    *(_TOKENIZER, *_VOCABULARY),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
    *("preprocessor_config.json", "processor_config.json", "modules.json", "sentence_bert_config.json"),
    "1_Pooling/config.json",
)
_MOST_BYTES = 8 << 20
_IMAGE_KEYS = ("input_size", "interpolation", "crop_pct", "crop_mode", "mean", "std")


def manifest_for(model: Model, program: Program) -> Manifest:
    """`program` must have its tensors' own names still."""
    record: dict[str, Any] = {"inputs": program.input_names, "outputs": program.output_names, "task": model.info.task}
    record |= {"input_shape": program.usual_shapes, "ref": model.record.get("ref"), "classes": list(model.classes)}
    images = timm.pretrained_cfg(model.module, model.config)
    config = _without_paths(model.config if model.info.library == "transformers" else {})
    config |= {"pretrained_cfg": {key: images[key] for key in _IMAGE_KEYS if key in images}} if images else {}
    return Manifest(model={**record, "config": config, "files": _side_files(model.folder) if model.folder else {}})


def _without_paths(settings: Any) -> Any:
    if not isinstance(settings, Mapping):
        return settings
    return {k: _without_paths(v) for k, v in settings.items() if not str(k).endswith(("name_or_path", "_file"))}


def _side_files(folder: Path) -> dict[str, str]:
    names = [name for name in _SIDE_FILES if (folder / name).is_file()]
    names = [name for name in names if name not in _VOCABULARY or _TOKENIZER not in names]
    if {_TOKENIZER, *_VOCABULARY}.isdisjoint(names):  # a tokenizer would load all the same, and know no word
        names = [name for name in names if "token" not in name]
    with suppress(ValueError):  # a damaged file is no reason not to export
        if sum((folder / name).stat().st_size for name in names) <= _MOST_BYTES:
            texts = {name: (folder / name).read_text("utf-8") for name in names}
            configs = {name: json.loads(text) for name, text in texts.items() if name.endswith("config.json")}
            return texts | {name: json.dumps(_without_paths(config)) for name, config in configs.items()}
    return {}


def compare_onnx(
    job: Job[Section], checkpoint: Checkpoint, like: Model | None, dense: Comparison | bool
) -> Comparison | None:
    """The data is read as `like` takes it, which is the PyTorch model if there is one."""
    assert checkpoint.path is not None
    record = checkpoint.manifest.model if checkpoint.manifest else {}
    module = OnnxModule(checkpoint.path, record, job.model.device or "cpu")
    like = like or _described(checkpoint, module, job.model, job.resources)
    return compare(job, like, dense, module=module.standing_for(like.module))


def _described(checkpoint: Checkpoint, module: OnnxModule, settings: ModelSpec, resources: ExitStack) -> Model:
    """For the data readers. Another exporter's file has its config.json and tokenizer beside it, if anywhere."""
    assert checkpoint.path is not None
    record, folder = checkpoint.manifest.model if checkpoint.manifest else {}, None
    config = record["config"] if isinstance(record.get("config"), dict) else {}
    with blame(f"Reading what {checkpoint.source} records of its model"):
        if record.get("files"):
            folder = Path(resources.enter_context(TemporaryDirectory()))
            (folder / "config.json").write_text(json.dumps(config))
            for name in record["files"].keys() & set(_SIDE_FILES):
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_text(record["files"][name], "utf-8")
        elif "config" not in record and (beside := checkpoint.path.with_name("config.json")).is_file():
            folder, config = beside.parent, json.loads(beside.read_bytes())
        shapes = shapes_of(settings.input_shape or record.get("input_shape")) or module.fixed_shapes
    reference = record.get("ref") if is_registered(record.get("ref")) else None
    skeleton = huggingface.without_weights(config, torch.float32, is_causal=False) if "model_type" in config else None
    if skeleton:
        info = describe_model(skeleton, None, config, (), folder)
    else:
        task = record.get("task") if record.get("task") in get_args(TaskName) else None
        library: Any = "torchvision" if str(reference).startswith("torchvision:") else "torch"
        info = ModelInfo(library, task, takes_tokens=module.takes_tokens)
    if info.task == "detection" and not info.detector:
        raise InputError(f"{checkpoint.source} does not say how to read its boxes. Add --baseline with its checkpoint.")
    binding = Binding(replace(checkpoint.state_dicts[0], config=config), {}, {}, {})
    like: nn.Module = skeleton or module
    is_given = settings.input_shape is not None or (bool(shapes) and shapes[0][1:] != (info.input_shape or ())[1:])
    return Model(
        like, info, [binding], shapes, None, {}, reference, is_given, folder, classes=recorded_classes(checkpoint)
    )
