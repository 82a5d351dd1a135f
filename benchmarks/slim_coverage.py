"""Which architectures `slim --keep 0.7` handles, and how fast, beside Torch-Pruning on one thread.

Usage: python benchmarks/slim_coverage.py (LIST_FILE | families | MODEL...) [--no-peers]

A list has one model reference a line. `families` takes one small model of each timm and torchvision family.
A model counts when it loses a tenth of its parameters, reloads from the written file with the same
outputs, and takes a training step. Needs `pip install torch-pruning`.
"""

import copy
import re
import signal
import sys
import tempfile
import time
import warnings
from contextlib import suppress
from pathlib import Path

import timm
import torch
import torchvision
from harness import print_header, print_machine, print_row
from torch import nn

import prunecli
from prunecli.models.adapters import describe_model
from prunecli.models.inputs import tensors_in
from prunecli.models.reference import find_factory

SMALL_FIRST = (
    "zepto atto femto pico nano xxs xxt micro tiny _ti mini xs x0_ 0_5 b0 _t small _s 11 18 26 50 base _b"
).split()
PEER_TIME_LIMIT_S = 30


def families():
    by_family = {f"timm:{name}": timm.list_models(module=name) for name in timm.list_modules()}
    for name in torchvision.models.list_models():
        family = torchvision.models.get_model_builder(name).__module__
        if "quantization" not in family:
            by_family.setdefault(f"torchvision:{family}", []).append(name)

    def smallness(name):
        rank = next((i for i, word in enumerate(SMALL_FIRST) if word in name), len(SMALL_FIRST))
        return name.startswith("test_"), rank, [int(n) for n in re.findall(r"\d+", name)]

    return [f"{family.partition(':')[0]}:{min(names, key=smallness)}" for family, names in by_family.items() if names]


def quick_shape(model, reference):
    """The model's own input, or 320 pixels a side where that is larger and the model takes any size."""
    shape = describe_model(model, reference, {}, ()).input_shape
    smaller = (*shape[:-2], *(min(side, 320) for side in shape[-2:]))
    with suppress(Exception), torch.no_grad():
        if smaller != shape:
            model(torch.randn(smaller))
        return smaller
    return shape


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


def training_step(model, inputs):
    targets = {"boxes": torch.tensor([[10.0, 10, 90, 90]]), "labels": torch.tensor([1])}
    targets |= {"masks": torch.ones(1, 224, 224, dtype=torch.uint8), "keypoints": torch.ones(1, 17, 3)}
    is_detector = "detection" in type(model).__module__
    outputs = model.train()(*inputs, *[[targets] * 2] * is_detector)
    sum(output.float().mean() for output in tensors_in(outputs)).backward()
    torch.optim.SGD(model.parameters(), 1e-3).step()


def with_prunecli(model, reference, shapes, inputs):
    dense = count(model)
    options = {"keep": 0.7, "input_shape": shapes, "no_config": True, "quiet": True}
    with tempfile.TemporaryDirectory() as folder:
        torch.save(model.state_dict(), path := Path(folder, "model.pt"))
        report = prunecli.slim(path, model=reference, **options)
        if any("--importance l2" in note for note in report.notes):
            report = prunecli.slim(path, model=reference, importance="l2", force=True, **options)
        reloaded, importance = prunecli.load(report.output), report.importance
        torch.save(reloaded.state_dict(), path)  # as after the user's own training, without the manifest
        reloaded = prunecli.load(path, model=reference)
    start = time.perf_counter()
    prunecli.slim(model, importance=importance, **options)
    seconds = time.perf_counter() - start
    with torch.no_grad():
        torch.testing.assert_close(*(list(tensors_in(m.eval()(*inputs))) for m in (model, reloaded)))
    training_step(reloaded, inputs)
    return count(reloaded) / dense, seconds, importance


def with_torch_pruning(model, reference, shapes, inputs):
    """One generic script: L2 importance, 30% of every layer, output layers and attention heads declared."""
    import torch_pruning

    dense, example = count(model), tuple(x[:1] for x in inputs)
    with torch.no_grad():
        before = [output.shape[1:] for output in tensors_in(model(*example))]
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    classes = {shape[0] for shape in before if shape}
    heads = {layer: layer.num_heads for layer in model.modules() if isinstance(layer, nn.MultiheadAttention)}
    attention = [m for m in model.modules() if hasattr(m, "num_heads") and isinstance(getattr(m, "qkv", 0), nn.Linear)]
    start = time.perf_counter()
    torch_pruning.pruner.MagnitudePruner(
        model,
        example,
        torch_pruning.importance.MagnitudeImportance(p=2),
        pruning_ratio=0.3,
        ignored_layers=[layer for layer in layers if len(layer.weight) in classes],
        num_heads=heads | {block.qkv: block.num_heads for block in attention},
    ).step()
    seconds = time.perf_counter() - start
    with torch.no_grad():
        assert [output.shape[1:] for output in tensors_in(model(*example))] == before, "the output changed its shape"
    return count(model) / dense, seconds, "l2"


def attempt(method, model, *arguments):
    """The time if it succeeded, and the table's cell."""
    try:
        share, seconds, importance = method(copy.deepcopy(model), *arguments)
    except prunecli.InputError as error:
        return None, "refused: " + " ".join(str(error).split())[:200]
    except Exception as error:
        return None, f"FAILED: {type(error).__name__}: {' '.join(str(error).split())[:100]}"
    return seconds if share <= 0.9 else None, f"{share:.0%} left ({importance}), {seconds:.2f} s"


def too_slow(number, frame):
    raise TimeoutError("over its time limit")


def main(words):
    references = [word for word in words if ":" in word]
    if words[0] == "families":
        references = families()
    elif not references:
        references = re.findall(r"^\w+:\S+", Path(words[0]).read_text(), re.MULTILINE)
    signal.signal(signal.SIGALRM, too_slow)
    print_header("Model", "prunecli", "Torch-Pruning")
    times = []
    for reference in references:
        torch.manual_seed(0)
        model = find_factory(reference)().eval()
        shapes = [quick_shape(model, reference)] * (2 if "raft" in reference else 1)
        inputs = [torch.randn(2, *shape[1:]) for shape in shapes]
        ours, peer = attempt(with_prunecli, model, reference, shapes, inputs), (None, "")
        if "--no-peers" not in words:
            signal.alarm(PEER_TIME_LIMIT_S)
            peer = attempt(with_torch_pruning, model, reference, shapes, inputs)
            signal.alarm(0)
        print_row(reference, ours[1], peer[1])
        times.append((ours[0], peer[0]))
    handled = [sum(seconds is not None for seconds in column) for column in zip(*times, strict=True)]
    both = [pair for pair in times if None not in pair]
    print(f"\nOf {len(times)} models, prunecli handles {handled[0]} and Torch-Pruning {handled[1]}.")
    print(f"On the {len(both)} that both handle: {sum(t for t, _ in both):.1f} s and {sum(t for _, t in both):.1f} s.")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print_machine()
    main(sys.argv[1:])
