"""What `--calibration` keeps, and what it costs, on pretrained models.

Usage: python benchmarks/calibration.py WORK_FOLDER IMAGES PHOTOS TEXTS CASE...

IMAGES holds calibration/, val/ and classes.txt of ImageNet images, cropped to 256x256. PHOTOS holds photographs from
elsewhere, such as COCO's. TEXTS holds WikiText-2's
valid.txt and test.txt. A case is a model's name here and then a command, as "resnet18 slim --macs 0.72
--calibration", with the data left out. The commands `dense` and `sparsegpt PYTHON DTYPE` are the references.
"""

import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from harness import PRUNECLI, print_header, print_machine, print_row, remove, run_once, script

MODELS = {
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet50": "timm/resnet50.a1_in1k",
    "mobilenetv2": "timm/mobilenetv2_100.ra_in1k",
    "deit": "timm/deit_small_patch16_224.fb_in1k",
    "vit": "google/vit-base-patch16-224",
    "distilbert": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
WINDOW = 512


def prepare(work, texts):
    """Windows of tokens to score on, and sentences for the classifier."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODELS["smollm2"])
    wiki = {name: (texts / f"{name}.txt").read_text() for name in ("valid", "test")}
    manual = "\n".join(topics[name] for name in sorted(topics))
    for name, text, count in (("valid", wiki["valid"], 32), ("test", wiki["test"], 16), ("manual", manual, 8)):
        tokens = np.array(tokenizer(text, verbose=False)["input_ids"])
        windows = tokens[: len(tokens) // WINDOW * WINDOW].reshape(-1, WINDOW)
        np.savez(work / f"{name}.npz", x=windows[np.arange(count) * (len(windows) // count)])
    for name, text in wiki.items():
        sentences = [part.strip() + " ." for line in text.splitlines() for part in line.split(" . ")]
        (work / f"{name}.txt").write_text("\n".join(s for s in sentences if 8 < len(s.split()) < 40))


def main(work, images, photos, texts, cases):
    work.mkdir(parents=True, exist_ok=True)
    (work / "spec.yaml").write_text("data: {size: 224, resize: 256}")  # the centre of each image, unscaled
    if not (work / "test.txt").exists():
        subprocess.run(script("calibration.py", "prepare", work, texts), check=True)
    print_machine()
    print_header("Case", "Top-1 or perplexity", "KL", "KL on other data", "Whole command")
    for case in cases:
        name, command, *flags = case.split()
        source, output, timing = f"hf://{MODELS[name]}", work / "output", ""
        remove(output)
        if command == "sparsegpt":
            timing = run_once(
                [flags[0], *script("sparsegpt.py", MODELS[name], work / "valid.npz", flags[1], output)[1:]]
            )
        elif command != "dense":
            data = {"smollm2": texts / "valid.txt", "distilbert": work / "valid.txt"}.get(name, images / "calibration")
            flags = [word for flag in flags for word in ((flag, data) if flag == "--calibration" else (flag,))]
            timing = run_once([PRUNECLI, command, source, *flags, "-o", output, "-c", work / "spec.yaml", "-q"])
        scoring = script(
            "divergence.py", MODELS[name], MODELS[name] if command == "dense" else output, work, images, photos
        )
        print_row(case, subprocess.check_output(scoring, text=True).strip(), timing)


if __name__ == "__main__":
    # Whatever imports torch gets a process of its own, or the timed ones would inherit its peak memory.
    match sys.argv[1:]:
        case ["prepare", *folders]:
            prepare(*map(Path, folders))
        case [work, images, photos, texts, *cases]:
            main(*map(Path, (work, images, photos, texts)), cases)
        case _:
            sys.exit(__doc__)
