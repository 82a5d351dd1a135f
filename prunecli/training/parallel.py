"""Training in the several processes that `torchrun` starts, with DDP or FSDP2."""

import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

T = TypeVar("T")
_TRAINING_BYTES_PER_PARAMETER = 16  # weight, gradient and two moments


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1

    def total(self, values: Sequence[float]) -> list[float]:
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, device=self.device)
        dist.all_reduce(tensor)
        return tensor.tolist()

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def share_buffers(self, module: nn.Module) -> None:
        """Each process has BatchNorm statistics of its own; the first one's are evaluated and saved."""
        for buffer in module.buffers() if self.size > 1 else ():
            dist.broadcast(buffer, 0)


@contextmanager
def join_world(device: torch.device) -> Iterator[World]:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield World(device)
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    is_ours = not dist.is_initialized()
    if is_ours:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield World(device, dist.get_rank(), dist.get_world_size())
        with suppress(RuntimeError):  # a process that failed has said why itself
            dist.barrier()  # none returns before the output exists
    finally:
        if is_ours:
            # Whatever still holds the group keeps its threads alive, and they abort an exiting interpreter.
            gc.collect()
            dist.destroy_process_group()


def should_shard(module: nn.Module, world: World, choice: str) -> bool:
    if world.size == 1 or choice != "auto":
        return world.size > 1 and choice == "fsdp"
    needed = _TRAINING_BYTES_PER_PARAMETER * sum(parameter.numel() for parameter in module.parameters())
    return world.device.type == "cuda" and needed > torch.cuda.get_device_properties(world.device).total_memory / 2


def shard(module: nn.Module, world: World) -> None:
    """Each block of a stack is gathered only while it runs."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def blocks(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            is_block = isinstance(parent, nn.ModuleList | nn.Sequential) and not isinstance(child, nn.ModuleList)
            yield from [child] if is_block and any(child.children()) else blocks(child)

    for parameter in module.parameters():
        if not parameter.ndim:  # FSDP has no way to divide a scalar
            parameter.data = parameter.data.reshape(1)
    mesh = init_device_mesh(world.device.type, (world.size,))
    for block in (*dict.fromkeys(blocks(module)), module):
        fully_shard(block, mesh=mesh, reshard_after_forward=True)


def replicate(module: nn.Module, world: World, has_unused: bool) -> nn.Module:
    return module if world.size == 1 else nn.parallel.DistributedDataParallel(module, find_unused_parameters=has_unused)


def accumulating(runner: nn.Module, is_last: bool) -> AbstractContextManager[Any]:
    """DDP need not exchange gradients until a step's last batch."""
    is_replica = isinstance(runner, nn.parallel.DistributedDataParallel)
    return runner.no_sync() if is_replica and not is_last else nullcontext()  # type: ignore[operator]


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This process's shard, or the tensor itself."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Every process must call this together."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def like(value: torch.Tensor, template: torch.Tensor) -> torch.Tensor:
    """A whole tensor, sharded and laid out as the template is."""
    if not hasattr(template, "placements"):
        return torch.empty_like(template, dtype=value.dtype).copy_(value)
    from torch.distributed.tensor import distribute_tensor

    sharded: Any = template
    return distribute_tensor(value.to(template.device), sharded.device_mesh, sharded.placements)
