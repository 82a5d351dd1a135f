"""Training speed beside a plain PyTorch loop, the cost of holding masks, and memory as the data grows.

Usage: python benchmarks/training.py WORK_FOLDER [speed] [masks] [memory]. The data is generated.
"""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

from harness import PRUNECLI, print_header, print_machine, print_row, run_once

WORK = Path(sys.argv[1])
CHAIN = {"cfg": [32, "M", 64, 64, "M", 128, 128], "padding": 1, "bias": False, "global_pool": True, "head": 10}
CASES = {  # the model, its arguments, the input, the batch size and the steps to time
    "arrays.npz": ("cfg", CHAIN, (1, 1, 28, 28), 128, 120),
    "images": ("torchvision:resnet18", {"num_classes": 10}, (1, 3, 224, 224), 32, 15),
}


def in_child(*words):
    """This process stays small, since a child inherits its peak memory."""
    return subprocess.check_output([sys.executable, __file__, WORK, "--child", *words], text=True)


def make_data():
    import numpy as np
    from PIL import Image

    generator = np.random.default_rng(0)
    np.savez(WORK / "arrays", x=generator.random((15_360, 1, 28, 28), np.float32), y=np.arange(15_360) % 10)
    for index in range(480):
        coarse = Image.fromarray(generator.integers(256, size=(60, 80, 3), dtype=np.uint8))
        (folder := WORK / "images" / str(index % 10)).mkdir(parents=True, exist_ok=True)
        coarse.resize((500, 375), Image.Resampling.BICUBIC).save(folder / f"{index}.jpg", quality=90)
        for copy in range(20):
            (many := WORK / "images-20x" / folder.name).mkdir(parents=True, exist_ok=True)
            (many / f"{index}-{copy}.jpg").hardlink_to(folder / f"{index}.jpg")
    words = ["".join(generator.choice(list("etaoinshr"), 4)) for _ in range(5000)]
    text = " ".join(generator.choice(words, 400_000))
    (WORK / "text.txt").write_text(text)
    (WORK / "text-20x.txt").write_text(text * 20)


def plain_loop(name, variant):
    """The loop of PyTorch's tutorials; the tuned variant adds channels-last and a loading process."""
    import numpy as np
    import torch
    from torchvision import datasets, transforms

    from prunecli.models.reference import find_factory

    reference, arguments, shape, batch_size, steps = CASES[name]
    model = find_factory(reference)(**arguments, **{"input_shape": shape} if reference == "cfg" else {})
    if name == "images":
        augment = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
        dataset = datasets.ImageFolder(WORK / name, transforms.Compose([*augment, transforms.Normalize(0.45, 0.22)]))
    else:
        dataset = torch.utils.data.TensorDataset(*map(torch.from_numpy, np.load(WORK / name).values()))
    is_tuned = variant == "tuned"
    model.to(memory_format=torch.channels_last if is_tuned else torch.contiguous_format)
    loader = torch.utils.data.DataLoader(
        dataset, batch_size, shuffle=True, num_workers=int(is_tuned and name == "images")
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=5e-4)
    start = time.perf_counter()
    for x, y in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    print(steps * batch_size / (time.perf_counter() - start))


def our_loop(name, precision):
    import prunecli

    reference, arguments, shape, batch_size, steps = CASES[name]
    (spec := WORK / "spec.yaml").write_text(json.dumps({"finetune": {"precision": precision}}))
    model = {"model": reference, "model_arg": arguments, "input_shape": shape, "from_scratch": True}
    where = {"output": WORK / "out.pt", "force": True, "config": spec, "quiet": True}
    report = prunecli.finetune(train=WORK / name, batch_size=batch_size, steps=steps, **model, **where)
    print(steps * batch_size / report.training.seconds)


def mask_cost(name):
    """The time that the hooks add to `optimizer.step`, as a share of a whole bfloat16 step."""
    import torch

    import prunecli
    from prunecli.models.reference import find_factory

    reference, arguments, shape, batch_size, _ = CASES[name]
    model = find_factory(reference)(**arguments, **{"input_shape": shape} if reference == "cfg" else {})
    prunecli.sparsify(model.to(memory_format=torch.channels_last), no_config=True)
    optimizer = torch.optim.SGD(model.parameters(), 0, momentum=0.9, fused=True)
    x = torch.randn(batch_size, *shape[1:])

    def timed(work):
        return statistics.median(-time.perf_counter() + (work(), time.perf_counter())[1] for _ in range(7))

    def step():
        with torch.autocast("cpu"):
            loss = model(x).sum()
        loss.backward()
        optimizer.step()

    whole, bare = timed(step), timed(optimizer.step)
    prunecli.keep_sparse(model, optimizer)
    print((timed(optimizer.step) - bare) / whole)


def speed():
    print_header("Samples a second", "prunecli", "prunecli, float32", "Plain loop", "Tuned loop", "Speed-up")
    for name in CASES:
        runs = (("our_loop", "auto"), ("our_loop", "float32"), ("plain_loop", "plain"), ("plain_loop", "tuned"))
        rates = [float(in_child(function, name, variant)) for function, variant in runs]
        print_row(name, *(f"{rate:.0f}" for rate in rates), f"{rates[0] / rates[2]:.2f}×")


def masks():
    print_header("Case", "Holding masks, as a share of a step")
    for name in CASES:
        print_row(name, f"{float(in_child('mask_cost', name)):.2%}")


def memory():
    print_header("Data", "5 steps", "With 20 times the data")
    images = ("--from-scratch", "--model", "torchvision:resnet18", "--model-arg", "num_classes=10", "-b", 16)
    text = ("hf://distilbert/distilgpt2", "--seq-len", 64, "-b", 2)
    for names, flags in ((("images", "images-20x"), images), (("text.txt", "text-20x.txt"), text)):
        common = ("--steps", 5, "-o", WORK / "out.pt", "--force", "-q", "--no-config")
        print_row(names[0], *(run_once([PRUNECLI, "finetune", *flags, "--train", WORK / n, *common]) for n in names))


if __name__ == "__main__" and "--child" in sys.argv:
    globals()[sys.argv[3]](*sys.argv[4:])
elif __name__ == "__main__":
    if not WORK.exists():
        WORK.mkdir(parents=True)
        in_child("make_data")
    print_machine()
    for part in [part for part in (speed, masks, memory) if part.__name__ in sys.argv[2:]] or (speed, masks, memory):
        part()
