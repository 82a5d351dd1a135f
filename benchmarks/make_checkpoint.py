"""Write one of the benchmarks' checkpoints, with random weights: make_checkpoint.py PATH."""

import sys
from pathlib import Path

import torch
import torchvision
from safetensors.torch import save_file


def decoder(blocks):
    """Llama's names and proportions in bfloat16, 103 MB a block."""
    width, hidden = 2048, 5632
    shapes = {f"self_attn.{name}_proj": (width, width) for name in "qkvo"}
    shapes |= {"mlp.gate_proj": (hidden, width), "mlp.up_proj": (hidden, width), "mlp.down_proj": (width, hidden)}
    block = {name: torch.randn(shape).mul_(0.02).bfloat16() for name, shape in shapes.items()}
    block["input_layernorm"] = torch.ones(width, dtype=torch.bfloat16)
    return {f"model.layers.{i}.{name}.weight": t.roll(i, -1) for i in range(blocks) for name, t in block.items()}


def convolutions(memory_format):
    """Only 3x3 convolutions, 450 MB: each group's four weights lie nine apart unless channels come last."""
    return {f"stage.{i}.weight": torch.randn(512, 512, 3, 3).to(memory_format=memory_format) for i in range(48)}


MAKERS = {
    "resnet50": lambda: torchvision.models.resnet50().state_dict(),
    "decoder-0.2gb": lambda: decoder(2),
    "decoder-2gb": lambda: decoder(20),
    "decoder-8gb": lambda: decoder(80),
    "convs": lambda: convolutions(torch.contiguous_format),
    "convs-channels-last": lambda: convolutions(torch.channels_last),
    "small-tensors": lambda: {f"layers.{i}.weight": torch.randn(32, 64) for i in range(10_000)},
}

if __name__ == "__main__":
    path = Path(sys.argv[1])
    torch.manual_seed(0)
    (save_file if path.suffix == ".safetensors" else torch.save)(MAKERS[path.stem](), path)
