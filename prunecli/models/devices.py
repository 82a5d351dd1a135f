"""What differs between a CPU and an accelerator: random numbers, rounding and room."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from prunecli.errors import ExhaustedError


def _accelerators() -> list[Any]:
    """Those in use. Asking CUDA for its state would start it."""
    return [torch.cuda] * torch.cuda.is_initialized() + [torch.mps] * torch.backends.mps.is_available()


def seed_torch(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    for accelerator in _accelerators():
        getattr(accelerator, "manual_seed_all", accelerator.manual_seed)(seed)


@contextmanager
def own_generators() -> Iterator[None]:
    """Leave torch's random numbers as they were, on every device."""
    states = [(torch.set_rng_state, torch.get_rng_state())]
    for accelerator in _accelerators():
        ending = "_all" * (accelerator is torch.cuda)
        states.append(
            (getattr(accelerator, f"set_rng_state{ending}"), getattr(accelerator, f"get_rng_state{ending}")())
        )
    try:
        yield
    finally:
        for restore, state in states:
            restore(state)


@contextmanager
def without_tf32() -> Iterator[None]:
    """A GPU convolves float32 with 10 bits of mantissa by default, which would hide small errors."""
    backends: Any = torch.backends
    switches = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    before = [switch.fp32_precision for switch in switches]
    try:
        for switch in switches:
            switch.fp32_precision = "ieee"
        yield
    finally:
        for switch, precision in zip(switches, before, strict=True):
            switch.fp32_precision = precision


def require_room(device: torch.device, needed: int) -> None:
    if device.type != "cuda":
        return
    # What torch has reserved is ours already.
    free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    if needed > free:
        raise ExhaustedError(
            f"Calibration needs about {needed / 1e9:.1f} GB, and {device} has {free / 1e9:.1f} GB free. "
            "Lower --samples or --effort, or add --device cpu."
        )
