"""Trying other values in a transformers config. A key of a nested config is dotted: `text_config.head_dim`."""

import copy
import json
import re
from collections.abc import Iterator, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch import nn

from prunecli.checkpoint.hub import quietly
from prunecli.errors import trying

_BY_POSITION = re.compile(r"window|chunk|shift|layer_i|dilation")


def entries(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.to_dict().items():
        if key in config.sub_configs and isinstance(value, dict):
            yield from entries(getattr(config, key), f"{prefix}{key}.")
        else:
            yield prefix + key, value


def with_changes(config: Any, saved: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`saved` is the config as a dict or as its file has it, where a value may stand under a second name too."""
    result = copy.deepcopy(dict(saved))
    for key, value in changes.items():
        *parents, name = key.split(".")
        section = reduce(lambda outer, parent: outer.setdefault(parent, {}), parents, result)
        aliases = reduce(getattr, parents, config).attribute_map
        section.update({name: value} | {alias: value for alias in section if aliases.get(alias) == name})
    return result


def changed_config(module: Any, changes: Mapping[str, Any]) -> Any:
    """None if the config's class refuses these values."""
    with trying(), quietly():
        return type(module.config).from_dict(with_changes(module.config, module.config.to_dict(), changes))
    return None


def rebuilt(module: Any, changes: Mapping[str, Any]) -> nn.Module | None:
    """The model that the changed config describes, without weights."""
    with trying(), quietly(), torch.device("meta"):
        if config := changed_config(module, changes):
            built: nn.Module = type(module)(config)
            return built
    return None


def shapes_in(module: nn.Module) -> dict[str, tuple[int, ...]]:
    return {key: tuple(value.shape) for key, value in module.state_dict().items() if torch.is_tensor(value)}


def other_constant(module: nn.Module, built: nn.Module) -> str | None:
    """An attribute that the constructor derives from a width or a layer's position, as a scale, and that differs."""
    layers = dict(module.named_modules())
    for path, layer in built.named_modules():
        known = vars(layers[path]) if path in layers else {}
        for name, value in vars(layer).items():
            is_constant = type(value) in (float, bool) or (
                isinstance(value, int | str | None) and _BY_POSITION.search(name)
            )
            if is_constant and known.get(name, value) != value and not re.search("^_|drop|training|checkpoint", name):
                return f"{path}.{name}"
    return None


def without_alignment_heads(folder: Path) -> tuple[Path, str] | None:
    """Whisper times its words by the heads that this list names, by their layers and indices in the dense model."""
    with trying():
        settings = json.loads((path := folder / "generation_config.json").read_bytes())
        if settings.pop("alignment_heads", None):
            return path, json.dumps(settings, indent=2) + "\n"
    return None
