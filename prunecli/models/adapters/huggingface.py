"""transformers' models: describing and building them, and their names on disk."""

import copy
import inspect
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from prunecli.checkpoint import hub
from prunecli.checkpoint.formats.folder import PREFERRED
from prunecli.checkpoint.hub import quietly
from prunecli.checkpoint.live import to_torch
from prunecli.checkpoint.table import Checkpoint
from prunecli.checkpoint.tensor import Shape
from prunecli.errors import InputError, some_of
from prunecli.models.calling import call, keeping_modes
from prunecli.models.info import Boxes, Detector, ModelInfo, TaskName
from prunecli.models.structure import is_inside
from prunecli.usercode import blame, require_package

_CLASSIFYING_HEAD = re.compile(r"Classification|Segmentation|MaskedLM|ForCTC|MultipleChoice")
_TOKENS = 128


def describe(info: ModelInfo, module: Any, reference: str | None, config: Mapping[str, Any]) -> ModelInfo | None:
    if not is_hugging_face(module):
        return None
    parameters = inspect.signature(module.forward).parameters
    text, task = module.config.get_text_config(), _task(module)
    limits = (getattr(text, key, None) for key in ("max_position_embeddings", "max_target_positions"))
    return replace(
        info,
        library="transformers",
        task=task,
        positions=info.positions or next(filter(None, limits), None),
        is_multi_label=getattr(module.config, "problem_type", None) == "multi_label_classification",
        detector=Detector(_detect, _detection_loss, range(module.config.num_labels)) if task == "detection" else None,
        input_shape=_input_shape(module.main_input_name, module.config),
        input_name=module.main_input_name,
        takes_tokens=module.main_input_name == "input_ids",
        has_decoder=module.config.is_encoder_decoder and "decoder_input_ids" in parameters,
        options={"use_cache": False} if "use_cache" in parameters else {},
    )


def _task(module: Any) -> TaskName:
    # A multimodal model is a causal one as long as it gets text alone.
    is_multimodal = module.main_input_name == "input_ids" and module.config.get_text_config() is not module.config
    if _is_causal_class(type(module)) or (
        is_multimodal and module.can_generate() and not module.config.is_encoder_decoder
    ):
        return "language"
    if type(module).__name__.endswith("ForObjectDetection") and module.main_input_name == "pixel_values":
        return "detection"
    if module.config.is_encoder_decoder and module.can_generate():
        return "generation"
    if not _CLASSIFYING_HEAD.search(type(module).__name__):
        return "features"
    return "regression" if getattr(module.config, "problem_type", None) == "regression" else "classification"


def _detect(module: Any, inputs: Any) -> list[Boxes]:
    output = call(module, inputs, {})
    centres, sizes = output.pred_boxes.float().chunk(2, -1)
    boxes, logits = torch.cat([centres - sizes / 2, centres + sizes / 2], -1), output.logits.float()
    if logits.shape[-1] > module.config.num_labels:  # DETR's last class is "no object"
        scores, labels = logits.softmax(-1)[..., :-1].max(-1)
    else:  # its successors score each class alone, and a box may have several
        scores, best = logits.sigmoid().flatten(1).topk(logits.shape[1])
        boxes, labels = boxes.take_along_dim(best[..., None] // logits.shape[-1], 1), best % logits.shape[-1]
    return [
        dict(zip(("boxes", "scores", "labels"), own, strict=True)) for own in zip(boxes, scores, labels, strict=True)
    ]


def _detection_loss(module: Any, inputs: Any, targets: Sequence[Boxes]) -> torch.Tensor:
    corners = (own["boxes"].chunk(2, 1) for own in targets)
    labels = [
        {"class_labels": own["labels"], "boxes": torch.cat([(low + high) / 2, high - low], 1)}
        for own, (low, high) in zip(targets, corners, strict=True)
    ]
    loss: torch.Tensor = call(module, inputs, {"labels": labels}).loss
    return loss


@torch.no_grad()
def generate(module: Any, inputs: Mapping[str, torch.Tensor], steps: int, **options: Any) -> torch.Tensor:
    """Without sampling, and with the tokens that the decoder starts from."""
    given = {
        key: own.to(module.device, module.dtype if own.is_floating_point() else None) for key, own in inputs.items()
    }
    options |= {"do_sample": False, "num_return_sequences": 1, "return_dict_in_generate": True}
    with keeping_modes(module), quietly():
        written: torch.Tensor = module.eval().generate(**given, max_new_tokens=steps, **options)["sequences"]
    return written


def _input_shape(input_name: str, config: Any) -> Shape | None:
    if input_name == "input_ids":
        return (1, min(_TOKENS, getattr(config, "max_position_embeddings", None) or _TOKENS))
    if input_name == "pixel_values":
        size = getattr(config, "image_size", 224)
        return (1, getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size))
    if input_name == "input_features" and hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins"):
        return (1, config.num_mel_bins, 2 * config.max_source_positions)
    return (1, 16_000) if input_name == "input_values" else None


def is_hugging_face(module: nn.Module) -> bool:
    return is_model_class(type(module))


def is_model_class(kind: Any) -> bool:
    return isinstance(kind, type) and any(base.__name__ == "PreTrainedModel" for base in kind.__mro__)


def _is_causal_class(kind: type) -> bool:
    return any(base.__name__.endswith(("ForCausalLM", "LMHeadModel")) for base in kind.__mro__)


def has_tokenizer(source: str | Path | None) -> bool:
    return bool(source and (str(source).startswith(hub.SCHEME) or any(Path(source).glob("*token*"))))


def load_tokenizer(source: str | Path | None) -> Any:
    """From a folder, or from `hf://org/name`."""
    if not has_tokenizer(source):
        raise InputError("Text needs a tokenizer, and the model has none. Set data.tokenizer in the spec.")
    transformers = require_package("transformers", "text")
    with blame(f"Loading the tokenizer of {source}"), quietly():
        return transformers.AutoTokenizer.from_pretrained(str(source).removeprefix("hf://"), trust_remote_code=False)


def load_image_processor(source: str | Path) -> Any:
    transformers = require_package("transformers", "text")
    with blame(f"Loading the image processor of {source}"), quietly():
        name = str(source).removeprefix(hub.SCHEME)
        return transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)


def load_feature_extractor(folder: Path | None) -> Any:
    if not (folder and any(folder.glob("*processor_config.json"))):
        raise InputError(
            "The model has no preprocessor_config.json to say how it hears audio. Put that file beside it."
        )
    transformers = require_package("transformers", "text")
    with blame(f"Loading the feature extractor of {folder}"), quietly():
        return transformers.AutoFeatureExtractor.from_pretrained(folder, trust_remote_code=False)


def has_own_class(config: Mapping[str, Any]) -> bool:
    """Whether the config names a model class that transformers does not have, or has in another version."""
    auto_map, names = config.get("auto_map"), config.get("architectures")
    is_mapped = isinstance(auto_map, dict) and any(str(key).startswith("AutoModel") for key in auto_map)
    return is_mapped or bool(names and _named_class(require_package("transformers", "text"), config) is None)


def from_checkpoint(
    checkpoint: Checkpoint, dtype: torch.dtype, arguments: Mapping[str, Any], given: Any = None
) -> nn.Module:
    """`given` is the user's own class. Tensors whose shapes differ from the config's are left for the caller."""
    transformers = require_package("transformers", "text")
    state_dict = checkpoint.state_dicts[0]
    folder, config = state_dict.folder or checkpoint.path, state_dict.config
    if config.get("quantization_config") or hub.names_hub_code(config):
        raise InputError(f"{folder} is quantized or asks for code from the Hub. Use the plain model.")
    if given is None and has_own_class(config):
        raise InputError(
            f"{checkpoint.source} names a model class of its own, and prunecli runs no code from a checkpoint unasked. "
            "Give it as --model FILE.py:CLASS, or choose a built-in one as --model transformers:CLASS."
        )
    preferred = next((folder / name for name in PREFERRED if folder and (folder / name).exists()), None)
    with blame(f"Loading {folder} with transformers"), quietly():
        named = given or _named_class(transformers, config)
        loader, source = named or transformers.AutoModel, folder
        if preferred is None or state_dict.path != preferred:  # transformers cannot read it, or would read another
            values = {**config, **arguments}
            settings = given.config_class.from_dict(values) if given else _settings(transformers, values)
            weights = {key: to_torch(tensor) for key, tensor in state_dict.tensors.items()}
            loader, source = named or transformers.MODEL_MAPPING[type(settings)], None
            arguments = {"config": settings, "state_dict": weights}
        module, loading = loader.from_pretrained(
            source,
            dtype=dtype,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **arguments,
        )
    # Speech models' `masked_spec_embed` only augments training data, and is often not saved.
    needed = {key for key, _ in module.named_parameters() if not key.endswith("masked_spec_embed")}
    removed = checkpoint.manifest.removed if checkpoint.manifest else ()
    if missing := sorted(key for key in needed & set(loading["missing_keys"]) if not is_inside(key, removed)):
        raise InputError(f"{folder} lacks {some_of(missing)}. Check `architectures` in its config.json.")
    assert isinstance(module, nn.Module)
    return module


def without_weights(config: Mapping[str, Any], dtype: torch.dtype, is_causal: bool = True) -> nn.Module | None:
    """A model whose parameters take no memory. None if it cannot be built so, or is not as causal as is asked."""
    transformers = require_package("transformers", "text")
    named = _named_class(transformers, config)
    if named is None or (is_causal and not _is_causal_class(named)) or config.get("quantization_config"):
        return None
    if hub.names_hub_code(config) or has_own_class(config):
        return None

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    # Building all of it on the meta device would lose the buffers that it computes and never saves.
    with blame("Building the model with transformers"), quietly():
        settings = _settings(transformers, config)
        with nn.modules.module.register_module_parameter_registration_hook(to_meta), _NoMatrices():
            module: nn.Module = named._from_config(settings, dtype=dtype)
    if any(buffer.is_meta for buffer in module.buffers()):
        return None
    for parameter in module.parameters():
        zeros = torch.zeros((), dtype=parameter.dtype).expand(parameter.shape)
        torch.utils.swap_tensors(parameter, nn.Parameter(zeros, parameter.requires_grad))
    return module


class _NoMatrices(TorchFunctionMode):
    """Allocating each weight only to free it would leave the heap as large as the model."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.empty and (empty := func(*args, **{**(kwargs or {}), "device": "meta"})).ndim > 1:
            return empty
        return func(*args, **(kwargs or {}))


def _settings(transformers: Any, config: Mapping[str, Any]) -> Any:
    return transformers.CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(dict(config)))


def _named_class(transformers: Any, config: Mapping[str, Any]) -> Any:
    named = getattr(transformers, str((config.get("architectures") or [""])[0]), None)
    return named if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel) else None


@contextmanager
def separate_experts(module: Any) -> Iterator[None]:
    """Each expert runs as Linear layers of its own, which the fused kernels would hide."""
    configs = {id(m.config): m.config for m in module.modules() if hasattr(m, "is_transposed") and hasattr(m, "config")}
    before = [(config, config._experts_implementation) for config in configs.values()]
    try:
        for config, _ in before:
            config._experts_implementation = "eager"
        yield
    finally:
        for config, implementation in before:
            config._experts_implementation = implementation


def as_on_disk(module: nn.Module, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The state as `save_pretrained` would name and shape it. A tensor that is only renamed stays itself."""
    if find_spec("transformers.core_model_loading") is None:  # before release 5, names were the same in both
        return dict(tensors)
    from transformers.core_model_loading import revert_weight_conversion

    model: Any = module
    with torch.no_grad():
        return dict(revert_weight_conversion(model, dict(tensors)))


def saved_config(module: Any) -> dict[str, Any]:
    """As in config.json; empty for a model of another kind."""
    if not is_hugging_face(module):
        return {}
    return {**json.loads(module.config.to_json_string()), "architectures": [type(module).__name__]}
