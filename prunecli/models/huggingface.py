"""Hugging Face models: building them, their names on disk, and the config keys that set MLP widths."""

import copy
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from prunecli.errors import InputError, some_of
from prunecli.models.reference import require_package
from prunecli.usercode import blame

_WIDTH_KEYS = (
    "intermediate_size",
    "ffn_dim",
    "encoder_ffn_dim",
    "decoder_ffn_dim",
    "ffn_hidden_size",
    "hidden_dim",
    "d_ff",
    "n_inner",
)


def is_hugging_face(module: nn.Module) -> bool:
    return any(base.__name__ == "PreTrainedModel" for base in type(module).__mro__)


def is_causal(module: nn.Module) -> bool:
    names = [base.__name__ for base in type(module).__mro__]
    return is_hugging_face(module) and any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in names)


def load_tokenizer(source: str | Path | None) -> Any:
    """From a folder, or from `hf://org/name`."""
    has_files = source and (str(source).startswith("hf://") or any(Path(source).glob("*token*")))
    if not source or not has_files:
        raise InputError("Text needs a tokenizer, and the model has none. Set data.tokenizer in the spec.")
    transformers = require_package("transformers", "text")
    with blame(f"Loading the tokenizer of {source}"), _quiet(transformers):
        return transformers.AutoTokenizer.from_pretrained(str(source).removeprefix("hf://"), trust_remote_code=False)


def from_folder(folder: Path, config: Mapping[str, Any], dtype: torch.dtype, arguments: Mapping[str, Any]) -> nn.Module:
    """Tensors whose shapes differ from the config's are left for the caller to load."""
    transformers = require_package("transformers", "text")
    if config.get("quantization_config") or _names_hub_code(config):
        raise InputError(f"{folder} is quantized or asks for code from the Hub. Use the plain model.")
    with blame(f"Loading {folder} with transformers"), _quiet(transformers):
        named = getattr(transformers, str((config.get("architectures") or [""])[0]), None)
        is_model = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
        loader: Any = named if is_model else transformers.AutoModel
        module, loading = loader.from_pretrained(
            folder,
            dtype=dtype,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **arguments,
        )
    # Speech models' `masked_spec_embed` only augments training data, and is often not saved.
    needed = {key for key, _ in module.named_parameters() if not key.endswith("masked_spec_embed")}
    if missing := sorted(needed & set(loading["missing_keys"])):
        raise InputError(f"{folder} lacks {some_of(missing)}. Check `architectures` in its config.json.")
    assert isinstance(module, nn.Module)
    return module


def _names_hub_code(value: Any, key: str = "") -> bool:
    if isinstance(value, Mapping):
        return any(_names_hub_code(item, f"{key}.{name}") for name, item in value.items())
    return "implementation" in key and "/" in str(value)


@contextmanager
def _quiet(transformers: Any) -> Iterator[None]:
    """Its load report would call a slimmed layer a mismatch."""
    log = transformers.utils.logging
    level, had_bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity(logging.ERROR)
    log.disable_progress_bar()
    try:
        yield
    finally:
        log.set_verbosity(level)
        if had_bars:
            log.enable_progress_bar()


def as_on_disk(module: nn.Module, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The state as `save_pretrained` would name and shape it. A tensor that is only renamed stays itself."""
    from transformers.core_model_loading import revert_weight_conversion

    model: Any = module
    with torch.no_grad():
        return dict(revert_weight_conversion(model, dict(tensors)))


def width_settings(config: Mapping[str, Any]) -> dict[str, int]:
    """The config's MLP widths, by key."""
    settings = {key: config[key] for key in _WIDTH_KEYS if type(config.get(key)) is int}
    if config.get("model_type") == "gpt2" and not settings:
        settings["n_inner"] = 4 * config.get("n_embd", 768)
    return settings


def rebuilds(module: nn.Module, changes: Mapping[str, int], shapes: Mapping[str, tuple[int, ...]]) -> bool:
    """Whether the module's class, given these changes to its config, has exactly these shapes."""
    config = copy.deepcopy(module.config)
    for key, width in changes.items():
        setattr(config, key, width)
    with torch.device("meta"):
        rebuilt = type(module)(config)
    return all(shapes.get(key, tensor.shape) == tensor.shape for key, tensor in rebuilt.state_dict().items())
