"""The data that runs is the user's. The oracles are each model's own processor and tokenizer."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from oracles import save
from PIL import Image
from test_calibration import samples
from test_data import CHAIN, seen_by, write_images
from test_keeping import llama
from torch import nn

import prunecli

WORDS = ["<pad>", "</s>", "<s>", "<unk>", *"abcdefgh"]


def tokenizer_for(folder, single, pair=None, **options):
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    core.post_processor = tokenizers.processors.TemplateProcessing(single, pair, [("</s>", 1), ("<s>", 2)])
    made = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>", **options)
    made.save_pretrained(folder)
    return transformers.AutoTokenizer.from_pretrained(folder)


def reranker():
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.BertConfig(**sizes, vocab_size=len(WORDS), initializer_range=0.5, max_position_embeddings=64)
    (model := transformers.BertForSequenceClassification(config).eval()).save_pretrained("model")
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return model, tokenizer_for("model", "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", model_input_names=names)


def sentences(count, seed=0):
    generator = np.random.default_rng(seed)
    return [" ".join(generator.choice(WORDS[4:], generator.integers(2, 7))) for _ in range(count)]


def write_rows(**columns):
    rows = (json.dumps(dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True))
    Path("rows.jsonl").write_text("\n".join(rows))


def trained_on(x, *layers):
    model = nn.Sequential(*layers)
    with torch.no_grad():
        for _ in range(30):
            model(x)
    return model.eval()


def normed(width=16):
    return [nn.Linear(width, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 32), nn.BatchNorm1d(32)]


def test_samples_unlike_the_training_data_are_refused():
    x = 100 + 20 * samples(300, 16)
    model = trained_on(x, *normed())
    np.savez("noise.npz", x=np.random.default_rng(0).normal(100, 5, (64, 16)))
    with pytest.raises(prunecli.InputError, match="--trust-data"):
        prunecli.sparsify(model, calibration="noise.npz")
    assert prunecli.sparsify(model, calibration="noise.npz", trust_data=True, dry_run=True).passed
    np.savez("bytes.npz", x=x.clamp(0, 255).byte().numpy())
    assert prunecli.sparsify(model, calibration="bytes.npz", effort="fast").calibration.agreement > 70


def test_the_scale_of_bytes_is_checked_or_asked_for():
    x = torch.randint(256, (32, 3, 4, 4), dtype=torch.uint8)
    model = trained_on(x.float(), nn.Flatten(), *normed(48))
    np.savez("x.npz", x=x.numpy(), y=model(x.float()).argmax(1).numpy(), mask=np.ones(32))
    with pytest.raises(prunecli.InputError, match="--divide-by"):
        prunecli.report(model, val="x.npz")
    report = prunecli.report(model, val="x.npz", divide_by=1)
    assert report.metrics["top1"] == 100 and "not mask" in report.notes[0]
    np.savez("flat.npz", x=x.flatten(1).numpy(), y=np.zeros(32, int))
    with pytest.raises(prunecli.InputError, match="--divide-by"):
        prunecli.report(nn.Linear(48, 2), val="flat.npz")


def test_agreement_needs_enough_samples_and_classes():
    def agreement(count, y):
        np.savez("x.npz", x=samples(count, 16).numpy(), y=y[:count])
        return prunecli.sparsify(nn.Linear(16, 8), calibration="x.npz", effort="fast").calibration.agreement

    classes, values = np.arange(256) % 8, np.random.rand(256, 8)
    assert agreement(256, classes) > 50 and agreement(60, classes) is None and agreement(256, values) is None


@pytest.mark.parametrize("name", ["MobileViT", "EfficientNet", "Levit", "PoolFormer"])
def test_images_are_what_the_models_own_processor_makes(name):
    images = write_images("val", "ab")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    transformers.ViTForImageClassification(transformers.ViTConfig(**sizes)).save_pretrained("model")
    with pytest.raises(prunecli.InputError, match=r"preprocessor_config\.json"):
        seen_by("model", val="val")
    (processor := getattr(transformers, f"{name}ImageProcessor")()).save_pretrained("model")
    torch.testing.assert_close(seen_by("model", val="val")[0], processor(images, return_tensors="pt").pixel_values)


def test_numbered_class_folders_need_an_order_and_then_keep_it(cli):
    names = list(map(str, range(12)))
    write_images("train", names, size=(9, 9))
    flags = ("finetune", *CHAIN, "--model-arg", "head=12", "--from-scratch", "--train", "train", "--steps", 1)
    cli.fails(*flags, saying=",".join(names))
    cli.json(*flags, "--classes", ",".join(names), "-o", "model.pt")
    cli.json("slim", "model.pt", "--keep", 0.5)
    assert seen_by("model.slim.pt", val="train")[1][::2].tolist() == list(map(int, sorted(names)))


def test_a_folder_of_splits_is_not_one_of_classes(cli):
    write_images("data/train", "abc")
    write_images("data/val", "abc")
    cli.fails("finetune", *CHAIN, "--from-scratch", "--train", "data", saying="data/train")
    write_images("vehicles", ["bus", "car", "train"])
    cli.json("finetune", *CHAIN, "--from-scratch", "--train", "vehicles", "--steps", 1)


def test_images_are_read_as_a_viewer_shows_them():
    def seen():
        return seen_by(nn.Conv2d(1, 1, 1), input_shape=(1, 1, 8, 8), val="val")[0][:, 0] * 255

    upright = np.tile(np.arange(0, 256, 32, dtype=np.uint8), (8, 1))
    Path("val/a").mkdir(parents=True)
    Path("elsewhere").mkdir()
    Path("val/a/linked").symlink_to("../../elsewhere")
    Path("val/a/loop").symlink_to("..")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save("val/a/turned.png", exif=exif)
    Image.fromarray(upright.astype(np.uint16) * 257).save("val/a/deep.tif")
    for name in ("val/a/0.jfif", "val/a/1.avif", "elsewhere/2.png"):
        Image.fromarray(upright).save(name, quality=100)
    torch.testing.assert_close(seen(), torch.tensor(upright).float().expand(5, 8, 8), atol=3, rtol=0)
    for name, pixels in (("float.tif", np.float32), ("wide.tif", np.int32), ("phone.heic", np.uint8)):
        Image.fromarray(upright.astype(pixels)).save(f"val/a/{name}", "TIFF")
        with pytest.raises(prunecli.InputError, match=name):
            seen()
        Path("val/a", name).unlink()


def test_pairs_of_texts_are_tokenised_as_pairs(cli):
    model, tokenizer = reranker()
    first, second = sentences(40), sentences(40, seed=1)
    labels = model(**tokenizer(first, second, padding=True, return_tensors="pt")).logits.argmax(1).tolist()
    write_rows(text=first, text_pair=second, label=labels, source=first)
    report = cli.json("report", "model", "--val", "rows.jsonl")
    assert report["metrics"]["top1"] == 100 and len(set(labels)) == 2 and "source" in report["notes"][0]
    write_rows(text=first, target=second)
    cli.fails("sparsify", "model", "--val", "rows.jsonl", saying="line 1: the label")


@pytest.mark.parametrize("has_target", [True, False])
def test_a_decoder_reads_the_target_or_its_own_output(cli, has_target):
    sizes = {"d_model": 32, "d_ff": 32, "d_kv": 16, "num_layers": 1, "num_heads": 2, "vocab_size": len(WORDS)}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0)).eval()
    model.save_pretrained("model")
    tokenizer = tokenizer_for("model", "$A </s>", model_input_names=["input_ids", "attention_mask"])
    write_rows(text=["a b c"] * 4, **({"target": ["h g"] * 4} if has_target else {}))
    seen = []
    model.register_forward_pre_hook(lambda _, args, given: seen.append(given["decoder_input_ids"]), with_kwargs=True)
    Path("prunecli.yaml").write_text("data: {tokenizer: model}")
    written = model.generate(**tokenizer("a b c", return_tensors="pt"), max_length=64)[0].tolist()
    prunecli.sparsify(model, calibration="rows.jsonl", effort="fast")
    assert seen[-1][0].tolist() == ([0, 11, 10] if has_target else [token for token in written if token != 1])


def test_each_window_starts_as_the_tokenizer_starts_a_text():
    llama(0).save_pretrained("model")
    tokenizer = tokenizer_for("model", "<s> $A")
    Path("text.txt").write_text(text := " ".join(sentences(20)))
    (windows,) = seen_by("model", val="text.txt", seq_len=8)
    assert windows[0].tolist() == tokenizer(text).input_ids[:8] and (windows[:, 0] == 2).all()
    assert windows[:, 1:].flatten().tolist() == tokenizer(text).input_ids[1 : 1 + 7 * len(windows)]


SPAWNING = """
import multiprocessing, sys, torch, prunecli

def dataset():
    class Local(torch.utils.data.Dataset):
        __len__ = lambda self: 16
        __getitem__ = lambda self, index: (torch.full((4,), float(index)), index % 2)
    return Local()

if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    for data in ("spawning.py:dataset", "x.npz"):
        prunecli.finetune(torch.nn.Linear(4, 2), train=data, steps=2)
"""


def test_loading_workers_that_are_spawned():
    Path("spawning.py").write_text(SPAWNING)
    Path("prunecli.yaml").write_text("data: {workers: 1}")
    np.savez("x.npz", x=np.ones((16, 4), "f"), y=np.arange(16) % 2)
    result = subprocess.run([sys.executable, "spawning.py"], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr[-2000:]


@pytest.mark.parametrize("changed", ["train", "val", "teacher"])
def test_a_run_resumes_only_on_what_it_started_with(changed):
    def write(name, last):
        x = samples(64, 16)
        x[-1] = last
        save(nn.Linear(16, 4).state_dict(), "teacher.pt") if name == "teacher" else None
        np.savez(f"{name}.npz", x=x.numpy(), y=np.arange(64) % 4)

    def stopping(model, batches):
        if Path("model.tuned.pt.resume").exists() and not Path("stopped").exists():
            Path("stopped").touch()
            raise KeyboardInterrupt
        return 0

    for name in ("train", "val", "teacher"):
        write(name, 0)
    save(nn.Linear(16, 4).state_dict())
    options = {"train": "train.npz", "val": "val.npz", "teacher": "teacher.pt", "metric": stopping, "epochs": 3}
    with pytest.raises(KeyboardInterrupt):
        prunecli.finetune("model.pt", model=nn.Linear(16, 4), **options)
    write(changed, 1)
    with pytest.raises(prunecli.InputError, match=f"Cannot resume: the {changed}"):
        prunecli.finetune("model.pt", model=nn.Linear(16, 4), resume=True, **options)
