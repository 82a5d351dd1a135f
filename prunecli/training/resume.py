"""The state from which an interrupted run goes on as if nothing had happened."""

import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from prunecli.checkpoint.destination import staging
from prunecli.errors import InputError
from prunecli.models.binding import tensors_of
from prunecli.training.parallel import like, whole

Weights = dict[str, torch.Tensor]
_VERSION = 1


def copy_weights(module: nn.Module, keep: bool = True) -> Weights:
    """On the CPU, with ties kept. A process that does not `keep` them only helps to gather the shards."""
    copies: dict[torch.Tensor, torch.Tensor] = {}
    tensors = tensors_of(module)
    for tensor in dict.fromkeys(tensors.values()):
        gathered = whole(tensor.detach())
        if keep:
            copies[tensor] = gathered.to("cpu", copy=True)
    return {key: copies[tensor] for key, tensor in tensors.items()} if keep else {}


@torch.no_grad()
def set_weights(module: nn.Module, weights: Weights) -> None:
    for key, tensor in tensors_of(module).items():
        tensor.copy_(like(weights[key], tensor))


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
        raise InputError(f"{path} is damaged. Start again with --force.") from error
    for name, value in identity.items():
        if saved.get(name) != value:
            raise InputError(f"Cannot resume: {name} was {saved.get(name)} and is now {value}. {remedy}")
    return state
