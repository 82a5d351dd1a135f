"""What 2:4 and slimming gain on a CUDA GPU, on random weights in bfloat16.

Usage: python benchmarks/gpu.py WORK_FOLDER
"""

import copy
import sys
from pathlib import Path

import torch
import torchvision
from harness import print_header, print_row
from torch import nn
from torch.utils.benchmark import Timer

import prunecli


def milliseconds(model, x):
    with torch.inference_mode():
        return 1e3 * Timer("model(x)", globals={"model": model, "x": x}).blocked_autorange(min_run_time=0.5).median


def mlp(width):
    return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)).bfloat16()


def sparse_kernels(work):
    print_header("MLP's width", "Tokens", "Layers converted", "Dense", "`accelerate=True`", "Speed-up")
    for width in (1024, 4096, 8192):
        with torch.device("cuda"):
            dense = mlp(width)
        prunecli.sparsify(dense, output=work / "mlp.pt", force=True, quiet=True)
        for tokens in (16, 8192):
            fast = prunecli.load(work / "mlp.pt", model=dense, accelerate=True, input_shape=(tokens, width))
            converted = sum(isinstance(weight, torch.sparse.SparseSemiStructuredTensor) for weight in fast.parameters())
            x = torch.randn(tokens, width, dtype=torch.bfloat16, device="cuda")
            before, after = milliseconds(dense, x), milliseconds(fast, x)
            print_row(
                width, tokens, f"{converted} of 2", f"{before:.2f} ms", f"{after:.2f} ms", f"{before / after:.2f}×"
            )


def slimming():
    print_header("ResNet-50, batch", "Dense", "`--macs 0.5`", "Speed-up")
    dense = torchvision.models.resnet50().eval()
    for norm in (module for module in dense.modules() if isinstance(module, nn.BatchNorm2d)):
        nn.init.uniform_(norm.weight)
    prunecli.slim(slimmed := copy.deepcopy(dense), macs=0.5, input_shape=(1, 3, 224, 224), quiet=True)
    placement = {"device": "cuda", "dtype": torch.bfloat16, "memory_format": torch.channels_last}
    for batch in (1, 256):
        x = torch.randn(batch, 3, 224, 224).to(**placement)
        before, after = (milliseconds(model.to(**placement), x) for model in (dense, slimmed))
        print_row(batch, f"{before:.2f} ms", f"{after:.2f} ms", f"{before / after:.2f}×")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    sparse_kernels(Path(sys.argv[1]))
    slimming()
