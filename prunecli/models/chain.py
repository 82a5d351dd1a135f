"""The built-in `cfg` model: a chain of convolutions and pools, then Linear layers."""

from collections.abc import Sequence

import torch
from torch import nn

from prunecli.errors import InputError

_MAX_LAYERS = 1000


class Chain(nn.Module):
    """A number in `cfg` is a convolution with BatchNorm and ReLU; "A" and "M" are average and max pools.

    `head` lists the widths of the Linear layers, the last being the number of outputs. `input_shape`
    includes the batch, and its length makes the network 1-D, 2-D or 3-D.
    """

    def __init__(
        self,
        cfg: Sequence[int | str],
        input_shape: Sequence[int],
        head: Sequence[int] | int,
        kernel: int = 3,
        padding: int = 0,
        bias: bool = True,
        pool_kernel: int = 2,
        pool_stride: int | None = None,
        global_pool: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        rank, head = len(input_shape) - 2, [head] if isinstance(head, int) else head
        is_valid = all(entry in ("A", "M") or (type(entry) is int and entry > 0) for entry in (*cfg, *head))
        if rank not in (1, 2, 3) or not head or not is_valid or len(cfg) + len(head) > _MAX_LAYERS:
            raise InputError(
                "The cfg model needs an input shape of 3 to 5 sizes, a cfg of widths, A and M, and head widths."
            )

        def layer(name: str, *arguments: object, **options: object) -> nn.Module:
            built: nn.Module = getattr(nn, f"{name}{rank}d")(*arguments, **options)
            return built

        self.features = nn.Sequential()
        width, size = input_shape[1], torch.tensor(input_shape[2:], device="cpu")
        for entry in cfg:
            if isinstance(entry, str):
                self.features.append(layer("AvgPool" if entry == "A" else "MaxPool", pool_kernel, pool_stride))
                size = (size - pool_kernel) // (pool_stride or pool_kernel) + 1
            else:
                convolution = layer("Conv", width, entry, kernel, padding=padding, bias=bias)
                self.features.extend([convolution, layer("BatchNorm", entry), nn.ReLU()])
                width, size = entry, size + 2 * padding - kernel + 1
            if size.min() < 1:
                raise InputError(f"An input of {list(input_shape)} shrinks to nothing in this cfg. Add padding.")
        self.pool = layer("AdaptiveAvgPool", 1) if global_pool else nn.Identity()
        self.classifier = nn.Sequential()
        width *= 1 if global_pool else int(size.prod())
        for hidden in head[:-1]:
            self.classifier.extend([nn.Linear(width, hidden), nn.ReLU(), nn.Dropout(dropout)])
            width = hidden
        self.classifier.append(nn.Linear(width, head[-1]))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.classifier(self.pool(self.features(x)).flatten(1))
        return logits
