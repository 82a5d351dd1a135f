"""Ultralytics' checkpoints, judged by its own loader, validator, exporter and trainer."""

import os
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import yaml
from oracles import holds, randomised
from PIL import Image

import prunecli

os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")
ultralytics = pytest.importorskip("ultralytics")
DetectionModel = pytest.importorskip("ultralytics.nn.tasks").DetectionModel
# The blocks of YOLOv8 and YOLO11, in a network of one scale.
NETWORK = """
nc: 2
backbone:
  - [-1, 1, Conv, [16, 3, 2]]
  - [-1, 1, Conv, [32, 3, 2]]
  - [-1, 1, C2f, [32, True]]
  - [-1, 1, Conv, [64, 3, 2]]
  - [-1, 1, C3k2, [64, False, 0.25]]
  - [-1, 1, SPPF, [128, 5]]
  - [-1, 1, C2PSA, [128]]
head:
  - [[6], 1, Detect, [nc]]
"""
TRUST = "--trust-pickle"
QUIET = {"imgsz": 32, "plots": False, "workers": 0, "project": "runs", "verbose": False}


def save_detector(name="best.pt", key="model"):
    """As its trainer leaves it: in float16, frozen, and with the anchors of the last batch."""
    model = randomised(DetectionModel(yaml.safe_load(NETWORK), verbose=False))
    model.args, model.names = {"imgsz": 32}, {0: "cat", 1: "dog"}
    model.model[-1].cv2[0][-1].bias.data.copy_(-torch.arange(16.0).repeat(4))
    model.model[-1].cv3[0][-1].weight.data *= 30
    model.model[-1].cv3[0][-1].bias.data.zero_()
    model(torch.rand(2, 3, 32, 32))
    torch.save({"model": None, "ema": None, key: model.half().requires_grad_(False), "train_args": model.args}, name)


@pytest.fixture(autouse=True)
def data():
    save_detector()
    generator, model = np.random.default_rng(0), ultralytics.YOLO("best.pt")
    for kind in ("images", "labels"):
        Path("set", kind).mkdir(parents=True)
    for index in range(8):
        Image.fromarray(generator.integers(256, size=(4, 4, 3), dtype=np.uint8)).resize((32, 32)).save(
            f"set/images/{index}.png"
        )
    found = [own.boxes for own in model("set/images", conf=0.001, imgsz=32, rect=False, verbose=False)]
    threshold = torch.cat([boxes.conf for boxes in found]).quantile(0.7)
    for index, boxes in enumerate(boxes[boxes.conf > threshold] for boxes in found):
        np.savetxt(f"set/labels/{index}.txt", np.c_[boxes.cls, boxes.xywhn], "%g")
    Path("set/data.yaml").write_text("train: images\nval: images\nnames: [cat, dog]")


def test_a_detector_from_its_checkpoint_to_onnx(cli):
    save_detector("last.pt", "ema")
    data = ("--train", "set/data.yaml", "--steps", 2)
    report = cli.json("slim", "last.pt", TRUST, "--macs", 0.6, "--calibration", "set/data.yaml", "--effort", "fast")
    assert report["totals"]["macs"] <= 0.6 * report["before"]["macs"]
    cli.json("sparsify", "last.slim.pt", TRUST, "-o", "sparse.pt")
    cli.json("finetune", "sparse.pt", TRUST, *data, "--teacher", "last.pt", "-o", "tuned.pt")
    assert cli.json("report", "tuned.pt", "--check", "2:4")["checks"][0]["passed"]
    assert sorted(path.name for path in Path("set").iterdir()) == ["data.yaml", "images", "labels"]
    model, x = ultralytics.YOLO("tuned.pt").model, torch.rand(1, 3, 32, 32)
    assert model.model[2].c == model.model[2].cv1.conv.out_channels // 2 < 16
    assert model.model[-1].dfl.conv.weight.flatten().tolist() == list(range(16))
    cli.json("export", "tuned.pt", TRUST, "-o", "ours.onnx")
    for path in ("ours.onnx", ultralytics.YOLO("tuned.pt").export(format="onnx", imgsz=32, simplify=False)):
        session = onnxruntime.InferenceSession(path)
        (output,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
        np.testing.assert_allclose(output, model(x)[0], atol=2e-3)


def test_ultralytics_own_predictions_as_labels_score_100(cli):
    assert cli.json("report", "best.pt", TRUST, "--val", "set/data.yaml")["metrics"] == {"map": 100, "map50": 100}
    Path("set/data.yaml").write_text("val: images\nnames: [dog, cat]")
    assert cli.json("report", "best.pt", TRUST, "--val", "set")["metrics"]["map"] <= 50
    assert cli.json("report", "best.pt", TRUST, "--baseline", "best.pt", "--val", "set/images")["metrics"]["map"] == 100


def test_the_trainer_keeps_shapes_and_masks(cli, monkeypatch):
    monkeypatch.setattr("ultralytics.utils.checks.check_pip_update_available", lambda: False)
    cli.json("slim", "best.pt", TRUST, "--keep", 0.7, "--round-to", 16)
    cli.json("sparsify", "best.slim.pt", "-o", "sparse.pt")
    before, model = ultralytics.YOLO("sparse.pt").model.state_dict(), ultralytics.YOLO("sparse.pt")
    model.train(
        data="set/data.yaml",
        trainer=prunecli.YOLOTrainer,
        epochs=1,
        batch=4,
        nbs=4,
        amp=False,
        warmup_epochs=0,
        **QUIET,
    )
    after, key = model.model.state_dict(), "model.3.conv.weight"
    assert {k: v.shape for k, v in after.items()} == {k: v.shape for k, v in before.items()}
    assert holds(after[key]) and not torch.equal(after[key], before[key])
