"""A slimmed model's score on its task, and its distance from the dense model. `slim_transformers.py` runs this.

Usage: python benchmarks/task_scores.py MODEL SLIMMED WORK_FOLDER DATA
"""

import copy
import csv
import difflib
import io
import subprocess
import sys
import wave
from pathlib import Path

import calibration
import divergence
import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from slim_transformers import MODELS

import prunecli

PROMPT = "translate English to German: "
SPEECH_DATASET = """
from pathlib import Path
from safetensors.torch import load_file
from torch.utils.data import StackDataset

def samples():
    return StackDataset(**load_file(Path(__file__).with_suffix(".safetensors")))
"""


def rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        options = {"delimiter": "\t", "quoting": csv.QUOTE_NONE} if path.suffix == ".tsv" else {}
        return [row for row in csv.reader(file, **options) if row[-1][0].isdigit()]


def spoken(sentences):
    """Whisper's input for each group of sentences, in one of several voices."""
    clips = []
    for index, text in enumerate(sentences):
        voice = ["en-us", "en-gb", "en-us+f3", "en-gb+f4"][index % 4]
        with wave.open(
            io.BytesIO(subprocess.check_output(["espeak-ng", "-v", voice, "-s", "150", "--stdout", text]))
        ) as file:
            sound, rate = np.frombuffer(file.readframes(1 << 22), np.int16) / 32768, file.getframerate()
        clips.append(np.fft.irfft(np.fft.rfft(sound), len(sound) * 16_000 // rate) * 16_000 / rate)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(MODELS["whisper"])
    return extractor(clips, sampling_rate=16_000, return_tensors="pt").input_features


def transcribed(model, features):
    options = {"language": "en", "task": "transcribe", "max_new_tokens": 100, "return_dict_in_generate": True}
    return model.generate(features, **options, force_unique_generate_call=True).sequences


def prepare(work, data):
    calibration.prepare(work, data / "wikitext-2")
    (work / "sst.txt").write_text("\n".join(row[0] for row in rows(data / "sst-2/train.tsv")))
    sentences = (data / "sts-b/sentences.txt").read_text().splitlines()
    (work / "translate.txt").write_text("\n".join(PROMPT + line for line in sentences))
    unseen = [row[0] for row in rows(data / "sts-b/test.csv")]
    save_file({"x": spoken([" ".join(unseen[start::400]) for start in range(40)])}, work / "speech-test.safetensors")
    features = spoken([" ".join(sentences[start :: len(sentences) // 5]) for start in range(0, 64 * 9, 9)])
    tokens = transcribed(divergence.load(MODELS["whisper"], MODELS["whisper"]), features)
    save_file({"input_features": features, "decoder_input_ids": tokens.contiguous()}, work / "speech.safetensors")
    (work / "speech.py").write_text(SPEECH_DATASET)


def batches(name, texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[name])
    return [
        tokenizer(texts[start : start + 32], padding=True, return_tensors="pt") for start in range(0, len(texts), 32)
    ]


def similarity(name, dense, slimmed, work, data):
    """100 × Spearman's correlation of mean-pooled cosines with the annotators' scores."""
    first, second, scores = zip(*rows(data / "sts-b/test.csv"), strict=True)

    def embedded(model):
        sums = [(model(**b)[0] * b["attention_mask"][..., None]).sum(1) for b in batches(name, [*first, *second])]
        return torch.nn.functional.normalize(torch.cat(sums))

    def ranks(values):
        _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
        return (counts.cumsum() - counts / 2)[inverse]

    wanted, actual = embedded(dense), embedded(slimmed)
    cosines = torch.linalg.vecdot(*actual.chunk(2)).numpy()
    yield f"{100 * np.corrcoef(ranks(cosines), ranks(np.array(scores, float)))[0, 1]:.1f}"
    yield f"1 − cosine {divergence.with_error(1 - torch.linalg.vecdot(wanted, actual))}"


def sentiment(name, dense, slimmed, work, data):
    texts, labels = zip(*rows(data / "sst-2/dev.tsv"), strict=True)
    inputs = batches(name, list(texts))
    wanted, actual = (torch.cat([divergence.log_probabilities(m, b) for b in inputs]) for m in (dense, slimmed))
    yield f"{100 * (actual.argmax(1) == torch.tensor(list(map(int, labels)))).float().mean():.1f}"
    yield f"KL {divergence.with_error(divergence.divergence(wanted, actual))}"


def generation(name, dense, slimmed, work, data):
    """The share of the dense model's words that the slimmed one writes too, in order, and of its whole outputs."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[name])

    def written(model):
        if name == "whisper":
            outputs = [transcribed(model, x) for x in load_file(work / "speech-test.safetensors")["x"].split(8)]
        else:
            texts = [PROMPT + row[0] for row in rows(data / "sts-b/test.csv")[::7]]
            outputs = [model.generate(**batch, max_new_tokens=64, num_beams=1) for batch in batches(name, texts)]
        return [text.split() for own in outputs for text in tokenizer.batch_decode(own, skip_special_tokens=True)]

    pairs = list(zip(written(dense), written(slimmed), strict=True))
    yield f"{100 * np.mean([difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs]):.1f}% of words agree"
    yield f"{100 * np.mean([wanted == actual for wanted, actual in pairs]):.0f}% of outputs are the same"


def language(name, dense, slimmed, work, data):
    if name != "smollm2":
        tokens = transformers.AutoTokenizer.from_pretrained(MODELS[name])((data / "wikitext-2/test.txt").read_text())
        windows = torch.tensor(tokens["input_ids"]).split(512)[:-1]
        (work := work / name).mkdir(exist_ok=True)
        np.savez(work / "test.npz", x=torch.stack(windows[:: len(windows) // 16][:16]).numpy())
    perplexities, *divergences = divergence.on_windows(dense, slimmed, work)
    yield from (perplexities, f"KL {', '.join(divergences)}")


def images(name, dense, slimmed, work, data):
    top, *divergences = divergence.on_images(
        MODELS[name], dense, slimmed, work, data / "imagenet-sample", data / "coco/images/val"
    )
    yield from (top, f"KL {', '.join(divergences)}")


TASKS = {"minilm": similarity, "distilbert": sentiment, "t5": generation, "whisper": generation}
TASKS |= {"smollm2": language, "distilgpt2": language}


def in_onnx_runtime(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options)
    names = [given.name for given in session.get_inputs()]

    def run(*args, **kwargs):
        given = dict(zip(names, args, strict=False)) | kwargs
        outputs = [
            torch.from_numpy(own) for own in session.run(None, {n: given[n].contiguous().numpy() for n in names})
        ]
        return outputs if outputs[1:] else outputs[0]

    return run


def main(name, source, work, data):
    dense = slimmed = divergence.load(MODELS[name], MODELS[name])
    if source.startswith("torch-pruning"):
        from torch_pruning_recipe import pruned_to

        slimmed = pruned_to(copy.deepcopy(dense), float(source.split()[1]))
    elif source.endswith(".onnx"):
        slimmed = in_onnx_runtime(source)
    elif source != "dense":
        try:
            slimmed = divergence.load(MODELS[name], source)
        except RuntimeError:  # from_pretrained cannot load layers of different widths
            slimmed = prunecli.load(source, dtype="float32")
            print("(prunecli.load) ", end="")
    with torch.no_grad():
        print(" | ".join(TASKS.get(name, images)(name, dense, slimmed, work, data)))


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    if sys.argv[1] == "prepare":
        prepare(*map(Path, sys.argv[2:]))
    else:
        main(*sys.argv[1:3], *map(Path, sys.argv[3:]))
