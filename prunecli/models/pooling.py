"""From a transformer's tokens to one embedding, as a sentence-transformers folder says. None of its code runs."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from prunecli.errors import InputError

Step = Callable[[torch.Tensor], torch.Tensor]
# As older folders name them, in the order that the library joins them.
_MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid", "SiLU")


@dataclass(frozen=True)
class Pooling:
    modes: Sequence[str]
    steps: Sequence[Step]  # Dense layers and Normalize
    longest: int | None  # in tokens
    lowers: bool
    problem: str | None = None  # what it has that prunecli cannot follow. That matters only once it is used
    weights: Mapping[str, torch.Tensor] = field(default_factory=dict)  # of the Dense layers, by their full names

    def __call__(self, states: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
        """[samples, tokens, features] and [samples, tokens] to [samples, features]."""
        if self.problem:
            raise InputError(f"{self.problem}. Remove modules.json to use the transformer's own output.")
        pooled = torch.cat([_pooled(mode, states, real.to(states.dtype)[..., None]) for mode in self.modes], 1)
        for step in self.steps:
            pooled = step(pooled)
        return pooled

    def prepared(self, text: str) -> str:
        return text.lower() if self.lowers else text


def _pooled(mode: str, states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    if mode == "max":
        return states.masked_fill(mask == 0, -1e4).amax(1)
    rank, count = mask.cumsum(1) * mask, mask.sum(1, keepdim=True)  # of each real token, from 1
    weights = {"cls": rank == 1, "lasttoken": rank == count, "weightedmean": rank}.get(mode, mask).to(states.dtype)
    total = weights.sum(1).clamp_min(1e-4)
    return (states * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def read_pooling(folder: Path | None) -> Pooling | None:
    """`folder` holds the transformer, at the top or in a subfolder."""
    root = next((own for own in ((folder, folder.parent) if folder else ()) if (own / "modules.json").is_file()), None)
    if folder is None or root is None:
        return None
    modes, steps, settings, weights = list[str](), list[Step](), dict[str, Any](), dict[str, torch.Tensor]()
    try:
        first, *rest = _read(root / "modules.json")
        if (root / first["path"]).resolve() != folder.resolve():
            return None
        settings = _read(path) if (path := folder / "sentence_bert_config.json").is_file() else {}
        for entry in rest:
            kind, home = entry["type"].rpartition(".")[2], root / Path(entry["path"]).name
            if kind == "Pooling":
                config = _read(home / "config.json")
                named = config.get("pooling_mode") or [
                    m for key, m in _MODES.items() if config.get(f"pooling_mode_{key}")
                ]
                modes = [named] if isinstance(named, str) else named
            elif kind in ("Normalize", "Dense"):
                steps.append(F.normalize if kind == "Normalize" else _dense(home, weights))
            else:
                raise KeyError(kind)
        if not modes or not set(modes) <= set(_MODES.values()):
            raise KeyError(f"the pooling {modes}")
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        return Pooling((), (), None, False, f"prunecli cannot follow {root / 'modules.json'} ({error})")
    longest = settings.get("max_seq_length")
    lowers = settings.get("do_lower_case") is True
    return Pooling(modes, steps, longest if type(longest) is int else None, lowers, None, weights)


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes())


def _dense(folder: Path, by_name: dict[str, torch.Tensor]) -> Step:
    from safetensors.torch import load_file

    config, path = _read(folder / "config.json"), folder / "model.safetensors"
    path = path if path.is_file() else folder / "pytorch_model.bin"
    weights = load_file(path) if path.suffix != ".bin" else torch.load(path, "cpu", weights_only=True)
    by_name[f"{folder.name}/{path.name}/linear.weight"] = weights["linear.weight"]
    name = config.get("activation_function", "Tanh").rpartition(".")[2]
    if name not in _ACTIVATIONS or config.get("use_residual"):
        raise KeyError(f"a Dense layer with {name} or a residual")
    return partial(_apply, weights["linear.weight"], weights.get("linear.bias"), getattr(torch.nn, name)())


def _apply(weight: torch.Tensor, bias: torch.Tensor | None, activation: Step, x: torch.Tensor) -> torch.Tensor:
    return activation(F.linear(x, weight.to(x), None if bias is None else bias.to(x)))
