"""How far a pruned model is from the dense one, loaded by its own library. `calibration.py` runs this.

Usage: python benchmarks/divergence.py MODEL PRUNED WORK_FOLDER IMAGES PHOTOS

It prints KL(dense ‖ pruned) in nats, with its standard error over the images or windows, on data of the calibration's
kind and on data of another. That moves far less between runs than top-1 does.
"""

import sys
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from PIL import Image, ImageOps

import prunecli


def load(name, source):
    if not name.startswith("timm/"):
        config = transformers.AutoConfig.from_pretrained(source)
        return getattr(transformers, config.architectures[0]).from_pretrained(source, dtype=torch.float32)
    try:
        return timm.create_model(f"hf-hub:{name}" if source == name else f"local-dir:{source}", pretrained=True).eval()
    except RuntimeError:  # timm cannot load slimmed shapes
        return prunecli.load(source)


def image_batches(name, dense, files):
    """The centre 224 pixels of 256."""
    processor = None if name.startswith("timm/") else transformers.AutoImageProcessor.from_pretrained(name)
    moments = (
        (processor.image_mean, processor.image_std) if processor else map(dense.pretrained_cfg.get, ("mean", "std"))
    )
    mean, std = map(torch.tensor, moments)
    for start in range(0, len(files), 8):
        images = [ImageOps.fit(Image.open(file).convert("RGB"), (256, 256)) for file in files[start : start + 8]]
        yield ((torch.from_numpy(np.stack(images))[:, 16:240, 16:240] / 255 - mean) / std).permute(0, 3, 1, 2)


def log_probabilities(model, batch):
    output = model(batch) if torch.is_tensor(batch) else model(**batch)
    return getattr(output, "logits", output).log_softmax(-1)


def divergence(wanted, actual):
    """By sample; for text, the mean over its tokens."""
    return (wanted.exp() * (wanted - actual)).sum(-1).reshape(len(wanted), -1).mean(1)


def with_error(values):
    return f"{values.mean():.3f} ± {values.std() / len(values) ** 0.5:.3f}"


def on_images(name, dense, pruned, work, images, photos):
    classes = [line.split()[0] for line in (images / "classes.txt").read_text().splitlines()]
    for folder in (images / "val", photos):
        files = sorted(path for path in folder.rglob("*") if path.is_file())

        def outputs(model, files=files):
            return torch.cat([log_probabilities(model, batch) for batch in image_batches(name, dense, files)])

        if not (cached := work / f"{name.replace('/', '-')}-{len(files)}.pt").exists():
            torch.save(outputs(dense), cached)
        actual = torch.load(cached) if pruned is dense else outputs(pruned)
        if folder != photos:
            labels = torch.tensor([classes.index(file.parent.name) for file in files])
            yield f"{100 * (actual.argmax(1) == labels).float().mean():.1f}"
        yield with_error(divergence(torch.load(cached), actual))


def on_windows(dense, pruned, work):
    perplexities, divergences = [], []
    for text in (text for text in ("test", "manual") if (work / f"{text}.npz").exists()):
        losses, own = [], []
        for window in torch.from_numpy(np.load(work / f"{text}.npz")["x"]).split(1):
            wanted, actual = (log_probabilities(model, window) for model in (dense, pruned))
            losses.append(-actual[0, :-1].gather(1, window[0, 1:, None]).mean())
            own.append(divergence(wanted, actual))
        perplexities.append(f"{torch.stack(losses).mean().exp():.2f}")
        divergences.append(with_error(torch.cat(own)))
    return [", ".join(perplexities), *divergences]


def on_sentences(name, dense, pruned, work):
    """The dense model's predictions serve as labels."""
    tokenizer, lines = transformers.AutoTokenizer.from_pretrained(name), (work / "test.txt").read_text().splitlines()
    lines = lines[::6][:1000]
    batches = [
        tokenizer(lines[start : start + 16], padding=True, return_tensors="pt") for start in range(0, len(lines), 16)
    ]
    wanted, actual = (torch.cat([log_probabilities(model, batch) for batch in batches]) for model in (dense, pruned))
    return [
        f"{100 * (wanted.argmax(1) == actual.argmax(1)).float().mean():.1f}",
        with_error(divergence(wanted, actual)),
        "",
    ]


@torch.no_grad()
def main(name, source, work, images, photos):
    transformers.logging.disable_progress_bar()
    dense = load(name, name)
    pruned = dense if source == name else load(name, source)
    if getattr(dense, "main_input_name", None) != "input_ids":
        cells = on_images(name, dense, pruned, work, images, photos)
    else:
        cells = on_windows(dense, pruned, work) if dense.can_generate() else on_sentences(name, dense, pruned, work)
    print(" | ".join(cells))


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(Path, sys.argv[3:]))
