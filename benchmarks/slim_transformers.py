"""What `slim --calibration` keeps of pretrained transformers, on each one's own task.

Usage: python benchmarks/slim_transformers.py WORK_FOLDER DATA CASE...

DATA holds imagenet-sample/ (calibration/, val/ and classes.txt), coco/images/val/, wikitext-2/ (valid.txt, test.txt),
sst-2/ (train.tsv, dev.tsv) and sts-b/ (sentences.txt, test.csv). Speech is spoken by espeak-ng. A case is a name
here and then flags, as "minilm --macs 0.33 --scope global". In place of flags, `dense` scores the model as it is, and
`torch-pruning SHARE` after that library has cut its heads and MLPs to this share of the MACs.
"""

import subprocess
import sys
from pathlib import Path

from harness import PRUNECLI, print_header, print_machine, print_row, remove, run_once, script

MODELS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "deit-s": "timm/deit_small_patch16_224.fb_in1k",
    "deit-b": "timm/deit_base_patch16_224.fb_in1k",
    "vit": "google/vit-base-patch16-224",
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet50": "timm/resnet50.a1_in1k",
    "mobilenetv2": "timm/mobilenetv2_100.ra_in1k",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilgpt2": "distilbert/distilgpt2",
    "t5": "google-t5/t5-small",
    "whisper": "openai/whisper-tiny",
}


def samples_for(name, work, data):
    made = {"distilbert": "sst.txt", "smollm2": "valid.npz", "t5": "translate.txt", "whisper": "speech.py:samples"}
    given = {"minilm": "sts-b/sentences.txt", "distilgpt2": "wikitext-2/valid.txt"}
    return work / made[name] if name in made else data / given.get(name, "imagenet-sample/calibration")


def main(work, data, cases):
    work.mkdir(parents=True, exist_ok=True)
    (work / "spec.yaml").write_text("data: {size: 224, resize: 256}")  # the centre of each image, unscaled
    if not (work / "speech.py").exists():
        subprocess.run(script("task_scores.py", "prepare", work, data), check=True)
    print_machine()
    print_header("Case", "Score", "Distance from the dense model", "Whole command")
    for case in cases:
        (name, *flags), output, timing = case.split(), work / "output", ""
        source = " ".join(flags) if flags[0] in ("dense", "torch-pruning") else output
        if source == output:
            remove(output)
            options = ["--calibration", samples_for(name, work, data), "-o", output, "-c", work / "spec.yaml", "-q"]
            timing = run_once([PRUNECLI, "slim", f"hf://{MODELS[name]}", *flags, *options])
        scores = subprocess.check_output(script("task_scores.py", name, source, work, data), text=True)
        print_row(case, scores.strip(), timing)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]) if sys.argv[3:] else sys.exit(__doc__)
