"""The state from which an interrupted run goes on as if nothing had happened."""

import copy
import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from prunecli.checkpoint.destination import staging
from prunecli.checkpoint.live import extra_states
from prunecli.errors import InputError
from prunecli.models.binding import tensors_of
from prunecli.models.state import computed_keys, set_entries
from prunecli.training.parallel import like, whole

Weights = dict[str, Any]  # a state dict: tensors, and any extra state
_VERSION = 1


def copy_weights(module: nn.Module, keep: bool = True) -> Weights:
    """On the CPU, with ties kept. A process that does not `keep` them only helps to gather the shards."""
    copies: dict[torch.Tensor, torch.Tensor] = {}
    tensors = tensors_of(module)
    for tensor in dict.fromkeys(tensors.values()):
        gathered = whole(tensor.detach())
        if keep:
            copies[tensor] = gathered.to("cpu", copy=True)
    return (
        {key: copies[tensor] for key, tensor in tensors.items()} | copy.deepcopy(extra_states(module)) if keep else {}
    )


def are_finite(weights: Weights) -> bool:
    return all(tensor.isfinite().all() for tensor in weights.values() if torch.is_tensor(tensor))


@torch.no_grad()
def set_weights(module: nn.Module, weights: Weights) -> None:
    tensors = tensors_of(module)
    for key, tensor in tensors.items():
        if type(tensor) is torch.Tensor and tensor.shape != weights[key].shape:  # an observer sizes it as it trains
            tensor.resize_(weights[key].shape)
        tensor.copy_(like(weights[key], tensor))
    set_entries(module, {k: tensors[k] for k in computed_keys(module)} | {k: weights[k] for k in extra_states(module)})


def optimizer_states(optimizers: Sequence[torch.optim.Optimizer]) -> list[dict[str, Any]]:
    states = [optimizer.state_dict() for optimizer in optimizers]
    for state in states:
        state["state"] = {
            index: {name: whole(value).cpu() if torch.is_tensor(value) else value for name, value in own.items()}
            for index, own in state["state"].items()
        }
    return states


def set_optimizer_states(optimizers: Sequence[torch.optim.Optimizer], states: Sequence[dict[str, Any]]) -> None:
    for optimizer, state in zip(optimizers, states, strict=True):
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        for index, own in state["state"].items():
            for name, value in own.items():
                if torch.is_tensor(value) and value.ndim and value.shape == parameters[index].shape:
                    own[name] = like(value, parameters[index].detach())
        optimizer.load_state_dict(state)


def save_state(path: Path, identity: Mapping[str, Any], state: Mapping[str, Any]) -> None:
    with staging(path) as stage:
        torch.save({"version": _VERSION, "identity": dict(identity), **state}, stage / "state")
        (stage / "state").replace(path)


def load_state(path: Path, identity: Mapping[str, Any]) -> dict[str, Any]:
    remedy = "Repeat the first run's command, or start again with --force."
    try:
        state: dict[str, Any] = torch.load(path, weights_only=True)
        saved = state["identity"] if state["version"] == _VERSION else {}
    except (RuntimeError, pickle.UnpicklingError, EOFError, KeyError, TypeError, IndexError, OSError) as error:
        raise InputError(f"{path} is damaged, or holds more than plain data. Start again with --force.") from error
    for name, value in identity.items():
        if saved.get(name) != value:
            change = "has changed" if isinstance(value, list) else f"was {saved.get(name)} and is now {value}"
            raise InputError(f"Cannot resume: {name} {change}. {remedy}")
    return state
