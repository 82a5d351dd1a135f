"""Audio, masks and boxes."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers
from PIL import Image
from test_data import seen_by
from test_tables import Siamese
from texts import write_table
from torch import nn
from torchmetrics.functional.classification import multiclass_jaccard_index
from torchmetrics.functional.text import word_error_rate

import prunecli


def tone(pitch, rate, seconds=0.25):
    return 0.5 * np.sin(2 * np.pi * pitch * np.arange(int(seconds * rate)) / rate)


def test_audio_is_mixed_down_and_resampled(cli):
    for name, pitch, rate in (("high/a.FLAC", 900, 44100), ("low/b.wav", 200, 8000)):
        Path("clips", name).parent.mkdir(parents=True)
        soundfile.write(f"clips/{name}", np.outer(tone(pitch, rate), [1.5, 0.5]), rate)
    options = {"val": "clips", "input_shape": (1, 1, 2000)}
    with pytest.raises(prunecli.InputError, match=r"data\.sample_rate"):
        seen_by(nn.Conv1d(1, 2, 1), **options)
    Path("prunecli.yaml").write_text("data: {sample_rate: 16000}")
    x, y = seen_by(nn.Conv1d(1, 2, 1), **options)
    np.testing.assert_allclose(x[:, 0, 100:], [tone(pitch, 16000)[100:2000] for pitch in (900, 200)], atol=0.01)
    assert y.tolist() == [0, 1]


def test_a_ctc_model_gets_its_word_error_rate_and_learns(cli):
    Path("vocab.json").write_text(json.dumps({word: i for i, word in enumerate(["<pad>", "<unk>", "|", "A", "B"])}))
    tokenizer = transformers.Wav2Vec2CTCTokenizer("vocab.json", bos_token=None, eos_token=None)
    processor = transformers.Wav2Vec2Processor(transformers.Wav2Vec2FeatureExtractor(), tokenizer)
    processor.save_pretrained("model")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    convolutions = {"conv_dim": [16], "conv_stride": [400], "conv_kernel": [400], "num_conv_pos_embeddings": 4}
    config = transformers.Wav2Vec2Config(vocab_size=5, **sizes, **convolutions, apply_spec_augment=False, layerdrop=0)
    (model := transformers.Wav2Vec2ForCTC(config).eval()).save_pretrained("model")
    Path("clips").mkdir()
    texts, written = ["a, b", "B.", "ab a"], []
    for index, text in enumerate(texts):
        soundfile.write(
            f"clips/{index}.wav", waveform := tone(310 + 270 * index, 16000, 0.2 + index / 10), 16000, "FLOAT"
        )
        Path(f"clips/{index}.txt").write_text(text)
        logits = model(**processor(waveform, sampling_rate=16000, return_tensors="pt")).logits
        written += processor.batch_decode(logits.argmax(2))
    wanted = 100 * word_error_rate([text.replace("<unk>", " UNK ") for text in written], ["A B", "B", "AB A"]).item()
    write_table("list.csv", file_name=[f"clips/{index}.wav" for index in range(3)], transcription=texts)
    for data in ("clips", "list.csv"):
        assert cli.json("report", "model", "--val", data)["metrics"] == {"wer": pytest.approx(wanted)}
    report = cli.json("finetune", "model", "--train", "clips", "--steps", 30, "--lr", 0.02)
    assert report["training"]["loss"] < json.loads(Path(report["training"]["log"]).read_text().splitlines()[0])["loss"]
    Path("clips/1.txt").unlink()
    cli.fails("report", "model", "--val", "clips", saying="1.wav has no transcript")
    assert (
        cli.json("sparsify", "model", "--calibration", "clips", "--effort", "fast")["calibration"]["output_error"] > 0
    )


def write_pictures(folder, arrays, ending=""):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for index, array in enumerate(arrays):
        Image.fromarray(array).save(f"{folder}/{index}{ending}.png")


def test_masks_get_mean_iou_without_their_ignored_pixels(cli):
    generator, model = np.random.default_rng(0), nn.Conv2d(3, 3, 1)
    pixels, masks = (
        generator.integers(256, size=(6, 8, 8, 3), dtype=np.uint8),
        generator.choice(np.uint8([0, 0, 1, 2, 255]), (6, 8, 8)),
    )
    write_pictures("set/Images", pixels)
    write_pictures("set/masks", masks, "_mask")
    scores = model(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255)
    wanted = 100 * multiclass_jaccard_index(scores, torch.from_numpy(masks).long(), 3, ignore_index=255).item()
    metrics = prunecli.report(model, val="set", input_shape="1,3,8,8").metrics
    assert list(metrics)[:2] == ["miou", "top1"] and metrics["miou"] == pytest.approx(wanted)
    write_pictures("set/masks", np.where(masks == 255, 9, masks), "_mask")
    assert prunecli.report(model, val="set", input_shape="1,3,8,8", ignore_label=9).metrics == metrics
    with pytest.raises(prunecli.InputError, match="--ignore-label"):
        prunecli.report(model, val="set", input_shape="1,3,8,8")
    write_pictures("set/masks", pixels, "_mask")
    with pytest.raises(prunecli.InputError, match="holds colours"):
        prunecli.report(model, val="set", input_shape="1,3,8,8")


def test_two_images_and_their_mask_are_cropped_alike():
    blocks = np.random.default_rng(0).integers(2, size=(2, 16, 4, 4), dtype=np.uint8).repeat(20, 2).repeat(20, 3) * 255
    for name, arrays in (("A", blocks[0]), ("B", blocks[1]), ("label", blocks[0] & ~blocks[1])):
        write_pictures(f"changes/{name}", arrays)
    options = {"train": "changes", "val": "changes", "input_shape": ["1,3,72,72"] * 2}
    assert prunecli.finetune(Siamese(), **options, steps=20, lr=0.03).metrics["miou"] > 90


def test_boxes_of_a_datasets_images_are_not_padded():
    def count(model, batch):
        return sum(map(len, batch[1]))

    samples = [(torch.zeros(3, 4, 4), torch.ones(boxes, 4)) for boxes in (1, 3)]
    assert prunecli.report(nn.Conv2d(3, 1, 1), val=samples, metric=count).metrics == {"count": 4}


def test_detr_is_scored_by_class_names_on_its_own_boxes(cli):
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"])
    layers = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in (("layers", 1), ("ffn_dim", 16))}
    names = {0: "N/A", 1: "cat", 2: "dog"}
    config = transformers.DetrConfig(backbone_config=backbone, d_model=16, num_queries=1, id2label=names, **layers)
    model = transformers.DetrForObjectDetection(config).eval()
    model.class_labels_classifier.bias.data[2] = 9
    model.save_pretrained("model")
    (processor := transformers.DetrImageProcessor(size={"shortest_edge": 32, "longest_edge": 64})).save_pretrained(
        "model"
    )
    write_pictures("set/images", [np.full((40, 60, 3), 99, np.uint8)])
    box = model(**processor(Image.open("set/images/0.png"), return_tensors="pt")).pred_boxes[0, 0].tolist()
    Path("set/labels").mkdir()
    Path("set/data.yaml").write_text("train: images\nval: images\nnames: [Dog, cat]\ndownload: raise SystemExit")
    for label, score in ((0, 100), (1, 0)):
        Path("set/labels/0.txt").write_text(" ".join(map(str, [label, *box])))
        assert cli.json("report", "model", "--val", "set/data.yaml")["metrics"] == {"map": score, "map50": score}
    assert cli.json("finetune", "model", "--train", "set", "--steps", 2)["training"]["loss"] > 0
    Path("set/labels/0.txt").write_text("0 10 20 30 40")
    cli.fails("report", "model", "--val", "set", saying="0.txt, line 1")
