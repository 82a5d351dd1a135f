"""Data references and scores, checked against each library's own preprocessing."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import timm
import tokenizers
import torch
import torchvision
import transformers
from oracles import SIGNAL_NET, SignalNet, randomised, save
from PIL import Image
from torch import nn

import prunecli

MODEL = ("--model", SIGNAL_NET, "--input-shape", "1,1,60")


def write_images(folder, classes, count=2, size=(90, 70)):
    generator = np.random.default_rng(0)
    for name in classes:
        Path(folder, name).mkdir(parents=True)
        for index in range(count):
            pixels = generator.integers(256, size=(*size[:: (-1) ** index], 3), dtype=np.uint8)
            Image.fromarray(pixels).save(Path(folder, name, f"{index}.{('png', 'JPG')[index % 2]}"), quality=95)
    return [Image.open(path) for path in sorted(Path(folder).glob("*/*"))]


def seen_by(checkpoint, **options):
    batches = []

    def spy(model, batch):
        batches.append(batch)
        return 0

    prunecli.report(checkpoint, metric=spy, **options)
    return [torch.cat(parts) for parts in zip(*batches, strict=True) if parts[0] is not None]


def test_timm_and_torchvision_preprocessing():
    images = write_images("val", "ab")
    model = timm.create_model("test_resnet")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    save(model.state_dict())
    x, y = seen_by("model.pt", model="timm:test_resnet", val="val")
    torch.testing.assert_close(x, torch.stack([transform(image) for image in images]))
    assert y.tolist() == [0, 0, 1, 1]

    save(torchvision.models.shufflenet_v2_x0_5().state_dict())
    transform = torchvision.models.ShuffleNet_V2_X0_5_Weights.DEFAULT.transforms()
    x, _ = seen_by("model.pt", model="torchvision:shufflenet_v2_x0_5", val="val")
    torch.testing.assert_close(x, torch.stack([transform(image) for image in images]))

    Path("prunecli.yaml").write_text("data: {size: 32, resize: 40, mean: 0.5, std: [1, 2, 4], interpolation: bicubic}")
    steps = torchvision.transforms
    crop = steps.Compose([steps.Resize(40, 3), steps.CenterCrop(32), steps.ToTensor(), steps.Normalize(0.5, (1, 2, 4))])
    x, _ = seen_by("model.pt", model="torchvision:shufflenet_v2_x0_5", val="val")
    torch.testing.assert_close(x, torch.stack([crop(image) for image in images]))


@pytest.mark.parametrize(
    ("processor", "options"),
    [("ViT", {"size": {"height": 32, "width": 32}}), ("ConvNext", {"size": {"shortest_edge": 32}, "crop_pct": 0.8})],
)
def test_hugging_face_preprocessing_and_labels(processor, options):
    images = write_images("val", ["cat", "dog"])
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.ViTConfig(**sizes, image_size=32, id2label={0: "dog", 1: "eel", 2: "cat"})
    transformers.ViTForImageClassification(config).save_pretrained("model")
    processor = getattr(transformers, f"{processor}ImageProcessor")(**options)
    processor.save_pretrained("model")
    x, y = seen_by("model", val="val")
    torch.testing.assert_close(x, processor(images, return_tensors="pt").pixel_values, atol=0.02, rtol=0)
    assert y.tolist() == [2, 2, 0, 0]


CHAIN = ("--model", "cfg", "--model-arg", "cfg=4,M", "--model-arg", "head=3", "--input-shape", "1,1,8,8")


def test_a_validation_folder_with_only_some_classes(cli):
    write_images("train", "abc", count=8)
    write_images("val", "bc")
    trained = cli.json("finetune", *CHAIN, "--from-scratch", "--train", "train", "--val", "val", "-o", "model.pt")
    assert cli.json("report", "model.pt", "--val", "val")["metrics"] == trained["metrics"]  # by the recorded classes
    torch.save(torch.load("model.pt"), "bare.pt")
    cli.fails("report", "bare.pt", *CHAIN, "--val", "val", saying="Add --classes")
    Path("classes.txt").write_bytes("a first\r\nb second\r\nc\r\n\r\n".encode("utf-8-sig"))
    assert cli.json("report", "model.pt", "--val", "val", "--classes", "classes.txt")["metrics"] == trained["metrics"]
    assert seen_by("model.pt", val="val", classes="c,a,b")[1].tolist() == [2, 2, 0, 0]
    cli.fails("report", "model.pt", "--val", "val", "--classes", "a,b,d", saying="does not list 'c'")


def test_unreadable_images_are_named_and_cost_no_work(cli):
    write_images("train", "abc", count=8)
    flags = ("finetune", *CHAIN, "--from-scratch", "--train", "train", "--epochs", 1)
    victim = Path("train/b/0.png")
    content = victim.read_bytes()
    victim.write_text("<html>")
    cli.fails(*flags, saying=str(victim))
    victim.write_bytes(content[:200])  # its header still reads
    assert str(victim) in cli.json(*flags)["notes"][0]
    Path("empty").mkdir()
    cli.fails(*flags, "--force", "--val", "empty", saying="holds no images")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.ones((9, 1, 50)), "y": np.zeros(9, int)}, "shapes [[4, 1, 50], [4]]"),
        ({"x": np.ones((9, 60)), "y": np.arange(9)}, "has the label 8"),
        ({"x": np.ones((9, 60)), "y": np.zeros(8, int)}, "Give each sample a y"),
        ({"x": np.ones((9, 60)), "y": np.full((9, 3), 0.5)}, "does not match the labels"),
        ({"x": np.ones((9, 60))}, "has no labels"),
        ({"x": np.ones((0, 60)), "y": np.zeros(0)}, "no samples"),
        ({"x": np.full((9, 60), np.nan), "y": np.zeros(9)}, "NaN"),
        ({"a": np.ones((9, 60)), "b": np.ones(9)}, "has a, b but no `x`"),
        ({"x": np.array([{}] * 9)}, "Cannot read"),
    ],
)
def test_bad_arrays_are_named_before_any_work(cli, arrays, message):
    save(SignalNet().state_dict())
    np.savez("bad.npz", **arrays)
    cli.fails("finetune", "model.pt", *MODEL, "--train", "bad.npz", saying=message)
    cli.fails("report", "model.pt", *MODEL, "--val", "bad.npz", saying=message.replace("[4", "[9"))
    assert sorted(path.name for path in Path().iterdir()) == ["bad.npz", "model.pt"]


def test_scores_before_and_after_and_the_gate(cli):
    model, x = randomised(SignalNet(classes=8)), torch.randn(301, 1, 60)
    model.out.bias.data -= model(x).mean(0).detach()
    save(model.state_dict())
    np.savez("val.npz", x=x.numpy(), y=(y := model(x).argmax(1)).numpy())
    flags = (*MODEL, "--model-arg", "classes=8", "--val", "val.npz")
    for job, target in (("slim", ("--keep", 0.5)), ("sparsify", ("--keep-removed",))):
        planned, report = (cli.json(job, "model.pt", *flags, *target, *dry) for dry in (["--dry-run"], []))
        top1 = 100 * (prunecli.load(report["output"], model=SignalNet(classes=8))(x).argmax(1) == y).sum().item() / 301
        assert report["metrics_before"]["top1"] == 100 > report["metrics"]["top1"] == pytest.approx(top1)
        assert planned["metrics"] == report["metrics"]
    assert cli.json("restore", "model.sparse.pt", *flags)["metrics"]["top1"] == 100
    gate = ("report", "model.sparse.pt", *flags, "--baseline", "model.pt", "--max-drop")
    cli.json(*gate, 100 - top1 + 0.1)
    cli.json(*gate, 100 - top1 - 0.1, code=1)
    cli.fails("report", "model.pt", "--max-drop", 1, saying="Add --baseline")


WORDS = ["<end>", *"abcdefg"]


def save_text_model(kind, **options):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(WORDS, range(8), strict=True)), "<end>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", pad_token="<end>")
    tokenizer.save_pretrained("model")
    sizes = {"vocab_size": 8, "n_embd": 16, "n_layer": 1, "n_head": 1, "n_positions": 64, "pad_token_id": 0}
    model = kind(transformers.GPT2Config(**sizes, initializer_range=0.2, **options)).eval()
    model.save_pretrained("model")
    return model


def test_perplexity_of_a_text_read_in_chunks(cli):
    model, ids = save_text_model(transformers.GPT2LMHeadModel), torch.randint(1, 8, (70_000,))
    Path("val.txt").write_text(" ".join(WORDS[i] for i in ids), encoding="utf-8-sig")
    windows = ids[: len(ids) // 48 * 48].view(-1, 48)
    report = cli.json("report", "model", "--val", "val.txt", "--seq-len", 48)
    assert report["metrics"]["perplexity"] == pytest.approx(
        math.exp(model(windows, labels=windows).loss.item()), rel=1e-4
    )
    cli.fails("report", "model", "--val", "val.txt", "--seq-len", 65, saying="64 positions")

    Path("val.jsonl").write_text('{"text": "a b"}\n\n{"text": "c d e f"}\n')
    assert seen_by("model", val="val.jsonl", seq_len=4)[0].tolist() == [[1, 2, 0, 3], [4, 5, 6, 0]]
    Path("val.jsonl").write_text('{"text": "a b"}\n{"body": "c"}\n')
    cli.fails("report", "model", "--val", "val.jsonl", saying="line 2")


def test_a_text_classifier(cli):
    save_text_model(transformers.GPT2ForSequenceClassification, id2label={0: "no", 1: "yes"})
    rows = [{"text": "c " * (i % 5) + "ab"[i % 2], "label": ("no", 1)[i % 2]} for i in range(64)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    report = cli.json("finetune", "model", "--train", "rows.jsonl", "--val", "rows.jsonl", "--lr", 0.01)
    assert report["metrics"]["top1"] == 100


def test_segmentation_from_an_iterable_of_dicts():
    x = torch.randn(24, 3, 4, 4)

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ({"image": image, "label": image.argmax(0)} for image in x)

    model = nn.Conv2d(3, 3, 1)
    report = prunecli.finetune(model, train=Stream(), val=Stream(), batch_size=8, epochs=20, lr=0.1)
    assert report.metrics["top1"] == pytest.approx(100 * (model(x).argmax(1) == x.argmax(1)).float().mean().item())
    assert report.metrics["top1"] > 90


def labelled(x, y):
    return torch.utils.data.TensorDataset(x, y)


@pytest.mark.parametrize(
    ("shape", "ending", "labels"),
    [
        ((1,), nn.Sigmoid(), lambda x: (x[:, 0] > 0).long()),
        ((1,), nn.Identity(), lambda x: (x > 0).float()),
        ((5,), nn.Identity(), lambda x: (x > 0).long()),
        ((1, 4, 4), nn.Identity(), lambda x: (x > 0).long()),
        ((1, 4, 4), nn.Sigmoid(), lambda x: (x[:, 0] > 0).float()),
        ((5,), nn.Identity(), lambda x: torch.eye(5)[x.argmax(1)]),
        ((5,), nn.Softmax(1), lambda x: x.argmax(1)),
        ((3, 4, 4), nn.Identity(), lambda x: x.argmax(1, keepdim=True)),
    ],
    ids=["sigmoid", "float", "multi-label", "mask", "sigmoid mask", "one-hot", "softmax", "pixels"],
)
def test_a_perfect_classifier_scores_100_whatever_the_labels_form(shape, ending, labels):
    x = 50 * torch.randn(64, *shape)
    metrics = prunecli.report(nn.Sequential(nn.PReLU(init=1), ending), val=labelled(x, labels(x))).metrics
    assert metrics["top1"] == 100 and metrics["loss"] < 0.1


def test_labels_that_are_already_the_next_tokens():
    model, tokens = save_text_model(transformers.GPT2LMHeadModel), torch.randint(8, (6, 9))
    paired = prunecli.report(model, val=labelled(tokens[:, :-1], tokens[:, 1:])).metrics
    assert paired["loss"] == pytest.approx(model(tokens, labels=tokens).loss.item(), rel=1e-5)


def test_sixteen_bit_images_are_scaled():
    Path("val/a").mkdir(parents=True)
    Image.fromarray(np.full((8, 8), 51 * 257, np.uint16)).save("val/a/0.png")
    x, _ = seen_by(nn.Conv2d(1, 1, 1), val="val", input_shape="1,1,8,8")
    torch.testing.assert_close(x, torch.full((1, 1, 8, 8), 0.2))


def test_a_baseline_borrows_the_model_and_its_input(cli):
    write_images("val", "ab")
    save(torchvision.models.squeezenet1_1(num_classes=2).state_dict())
    flags = ("--model", "torchvision:squeezenet1_1", "--model-arg", "num_classes=2", "--input-shape", "1,3,40,40")
    cli.json("finetune", "model.pt", *flags, "--train", "val", "--steps", 1, "--lr", 0)
    report = cli.json("report", "model.tuned.pt", "--baseline", "model.pt", "--val", "val", "--max-drop", 0)
    assert report["metrics"] == report["metrics_before"]
