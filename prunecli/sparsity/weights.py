"""Grouping a state dict's tensors into weights, each with the tensors that must change along with it."""

import re
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from prunecli.checkpoint.table import StateDict
from prunecli.checkpoint.tensor import Tensor

Role = Literal["mask", "gain", "cache", "apex_mask", "apex_removed"]
APEX_REMOVED_SUFFIX = "_mma_pruned_p"
ROLE_NAMES: Mapping[Role, str] = {
    "mask": "a pruning mask",
    "gain": "the length of a weight-normed weight",
    "cache": "a module's last computed weight",
    "apex_mask": "an Apex ASP mask",
    "apex_removed": "weights that Apex ASP removed",
}
_PARAMETRIZED = re.compile(r"(.*\.)?parametrizations\.(\w+)\.original(1?)")


class Weight(NamedTuple):
    state_dict: StateDict
    key: str  # of the tensor that holds the values, such as `fc.weight_orig`
    layer_key: str  # the name that the layer computes with, such as `fc.weight`
    companions: Mapping[Role, str]
    obstacle: str | None = None  # why masking the values would not mask the layer

    @property
    def name(self) -> str:
        return self.state_dict.prefix + self.key

    @property
    def values(self) -> Tensor:
        return self.state_dict.tensors[self.key]

    @property
    def is_symmetric(self) -> bool:
        usage = (self.state_dict.usages or {}).get(self.key)
        return bool(usage and usage.is_symmetric)

    def companion_name(self, role: Role) -> str:
        return self.state_dict.prefix + self.companions[role]

    def companion(self, role: Role) -> Tensor:
        return self.state_dict.tensors[self.companions[role]]


def find_weights(state_dict: StateDict) -> Iterator[Weight]:
    """Every tensor is a weight here, unless it is another's companion."""
    weights = [_weight(state_dict, key) for key in state_dict.tensors]
    companions = {key for weight in weights for key in weight.companions.values()}
    return (weight for weight in weights if weight.key not in companions)


def _weight(state_dict: StateDict, key: str) -> Weight:
    tensors = state_dict.tensors
    values = tensors[key]
    if len(values.shape) < 2 or state_dict.usages is not None:
        return Weight(state_dict, key, state_dict.aliases.get(key, key) if state_dict.usages else key, {})
    layer_key, obstacle = state_dict.aliases.get(key, key), None
    candidates: dict[Role, str] = {}
    if key.endswith("_orig"):  # torch.nn.utils.prune with its mask, or spectral norm without
        layer_key = key.removesuffix("_orig")
        candidates = {"mask": f"{layer_key}_mask", "cache": layer_key}
    elif key.endswith("_v") and f"{key[:-2]}_g" in tensors:
        layer_key = key[:-2]
        candidates = {"gain": f"{layer_key}_g", "cache": layer_key}
    elif match := _PARAMETRIZED.fullmatch(key):
        layer_key, stem = (match[1] or "") + match[2], key.rpartition(".")[0]
        candidates = {"gain": f"{stem}.original0"} if match[3] else {"mask": f"{stem}.0.mask"}
        if f"{stem}.0._u" not in tensors and not any(name in tensors for name in candidates.values()):
            obstacle = "computed by a parametrization that may not keep zeros"
    module, dot, leaf = key.rpartition(".")
    candidates["apex_mask"] = f"{module}{dot}__{leaf}_mma_mask"
    candidates["apex_removed"] = f"{module}{dot}__{leaf}{APEX_REMOVED_SUFFIX}"
    companions = {role: name for role, name in candidates.items() if name in tensors}
    for role, name in companions.items():
        if not _fits(role, tensors[name], values):
            return Weight(state_dict, key, layer_key, {}, f"does not match the shape or type of {name}")
    return Weight(state_dict, key, layer_key, companions, obstacle)


def _fits(role: Role, companion: Tensor, values: Tensor) -> bool:
    if role == "gain":
        lengths = zip(companion.shape, values.shape, strict=False)
        is_slicewise = len(companion.shape) == len(values.shape) and sum(n > 1 for n in companion.shape) <= 1
        broadcasts = not companion.shape or (is_slicewise and all(n in (1, m) for n, m in lengths))
        return broadcasts and companion.dtype.layout is not None and companion.dtype.size > 1
    if companion.shape != values.shape or companion.geometry.may_repeat:
        return False
    if role == "apex_removed":
        return companion.dtype is values.dtype
    return companion.dtype.layout is not None or companion.dtype.is_integer
