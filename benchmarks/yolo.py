"""A small YOLO from training to export, scored by Ultralytics' own validator.

Usage: python benchmarks/yolo.py WORK_FOLDER [yolov8n|yolo11n] [train]

The images are drawn: up to four circles, squares and triangles on noise, 96 pixels a side. `train` stops once the
dense model is trained, which is done only once.
"""

import os
import sys
from pathlib import Path

import numpy as np
from harness import PRUNECLI, print_header, print_machine, print_row, run_once
from PIL import Image, ImageDraw

SIDE = 96
SPLITS = {"train": 1600, "val": 200, "test": 500}


def draw(generator):
    noise = generator.integers(0, 140, (6, 6, 3), np.uint8)
    image, rows = Image.fromarray(noise).resize((SIDE, SIDE), Image.BICUBIC), []
    for _ in range(generator.integers(1, 5)):
        kind, (width, height) = generator.integers(3), generator.integers(14, 36, 2)
        x, y = generator.integers(SIDE - width), generator.integers(SIDE - height)
        pen, colour = ImageDraw.Draw(image), tuple(generator.integers(110, 256, 3).tolist())
        if kind == 2:
            pen.polygon([(x + width // 2, y), (x, y + height - 1), (x + width - 1, y + height - 1)], colour)
        else:
            (pen.ellipse, pen.rectangle)[kind]((x, y, x + width - 1, y + height - 1), colour)
        rows.append(" ".join(map(str, [kind, *np.array([x + width / 2, y + height / 2, width, height]) / SIDE])))
    return image, "\n".join(rows)


def make_data(folder):
    generator = np.random.default_rng(0)
    for split, count in SPLITS.items():
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True)
        for index in range(count):
            image, rows = draw(generator)
            image.save(folder / f"images/{split}/{index}.png")
            (folder / f"labels/{split}/{index}.txt").write_text(rows)
    splits = "".join(f"{split}: images/{split}\n" for split in SPLITS)
    (folder / "data.yaml").write_text(f"{splits}names: [circle, square, triangle]\n")


def main(work, name="yolov8n", stop=None):
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0")
    from ultralytics import YOLO
    from ultralytics.utils.torch_utils import get_flops

    data, dense = work / "shapes/data.yaml", work / name / "weights/best.pt"
    if not data.exists():
        make_data(data.parent)
    common = {"data": data, "imgsz": SIDE, "plots": False, "workers": 0, "project": work, "exist_ok": True}
    if not dense.exists():
        recipe = {"epochs": 12, "batch": 16, "nbs": 16, "optimizer": "AdamW", "lr0": 0.002, "warmup_epochs": 1}
        YOLO(f"{name}.yaml").train(name=name, mosaic=0, scale=0.2, warmup_bias_lr=0, val=False, **recipe, **common)
    if stop:
        return
    images, train = data.parent / "images/train", ["--train", data, "--val", data]
    steps = [  # the output, the input, and the command
        ("dense", None, []),
        ("pulled", "dense", ["finetune", *train, "--bn-l1", "auto"]),
        ("slim", "pulled", ["slim", "--macs", 0.5]),
        ("tuned", "slim", ["finetune", *train]),
        ("calibrated", "dense", ["slim", "--macs", 0.5, "--calibration", images]),
        ("calibrated-tuned", "calibrated", ["finetune", *train]),
        ("sparse", "dense", ["sparsify", "--calibration", images]),
    ]
    print_machine()
    print_header("Model", "Command", "GFLOPs at 640", "mAP50-95 on the test images", "mAP50", "Whole command")
    paths = {output: work / f"{name}-{output}.pt" for output, _, _ in steps} | {"dense": dense}
    for output, source, command in steps:
        words = [PRUNECLI, *command, paths.get(source), "-o", paths[output], "--trust-pickle", "--force", "-q"]
        timing = run_once(words) if source else ""
        scores = YOLO(paths[output]).val(split="test", name="val", **common).box
        flops = get_flops(YOLO(paths[output]).model)
        print_row(output, *command[:1] or [""], f"{flops:.2f}", f"{scores.map:.3f}", f"{scores.map50:.3f}", timing)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), *sys.argv[2:]) if sys.argv[1:] else sys.exit(__doc__)
