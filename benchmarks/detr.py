"""facebook/detr-resnet-50 after pruning, scored through its own processor and COCO's evaluation.

Usage: python benchmarks/detr.py WORK_FOLDER COCO

COCO holds images and boxes in Ultralytics' layout, with a data.yaml. Its training images calibrate.
"""

import sys
from pathlib import Path

import numpy as np
import yaml
from harness import PRUNECLI, print_header, print_machine, print_row, run_once

NAME = "facebook/detr-resnet-50"
SIZE = {"shortest_edge": 384, "longest_edge": 512}


def mean_average_precision(source, coco):
    import torch
    import transformers
    from PIL import Image
    from torchmetrics.detection import MeanAveragePrecision
    from torchvision.ops import box_convert

    import prunecli

    is_slimmed = str(source).endswith("slim")  # no config describes a slimmed backbone
    model = prunecli.load(source) if is_slimmed else transformers.DetrForObjectDetection.from_pretrained(source)
    processor = transformers.AutoImageProcessor.from_pretrained(source, size=SIZE)
    names, metric = (
        yaml.safe_load((coco / "data.yaml").read_text())["names"],
        MeanAveragePrecision(backend="faster_coco_eval"),
    )
    for path in sorted((coco / "images/val").iterdir()):
        image, boxes = Image.open(path).convert("RGB"), coco / "labels/val" / f"{path.stem}.txt"
        rows = np.array(boxes.read_text().split() if boxes.exists() else [], np.float32).reshape(-1, 5)
        with torch.no_grad():
            output = model(**processor(image, return_tensors="pt"))
        labels = torch.tensor([model.config.label2id[names[int(label)]] for label in rows[:, 0]], dtype=torch.long)
        corners = box_convert(torch.from_numpy(rows[:, 1:]), "cxcywh", "xyxy") * torch.tensor(image.size * 2)
        found = processor.post_process_object_detection(output, 0.0, [image.size[::-1]])
        metric.update(found, [{"boxes": corners, "labels": labels}])
    result = metric.compute()
    return f"{100 * result['map']:.1f}", f"{100 * result['map_50']:.1f}"


def main(work, coco):
    work.mkdir(parents=True, exist_ok=True)
    options = ["--calibration", coco / "data.yaml", "--effort", "fast", "--input-shape", "1,3,384,384", "-q"]
    timings = {NAME: ""}
    for command in (["sparsify"], ["slim", "--macs", 0.7, "--scope", "global"]):
        output = work / f"detr.{command[0]}"
        timings[output] = (
            "" if output.exists() else run_once([PRUNECLI, *command, f"hf://{NAME}", *options, "-o", output])
        )
    print_machine()
    print_header("Model", "mAP", "mAP50", "Whole command")
    for source, timing in timings.items():
        print_row(Path(source).name, *mean_average_precision(source, coco), timing)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:])) if sys.argv[2:] else sys.exit(__doc__)
