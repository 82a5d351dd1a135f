"""Each example spec starts with the commands that use it; they must work as written."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import torchvision
from oracles import ROOT, Net, SignalNet, save
from torchvision.models.resnet import BasicBlock

MAKERS = {
    "model.pt": lambda: Net().state_dict(),
    "signals.pt": lambda: SignalNet().state_dict(),
    "resnet.pt": lambda: torchvision.models.ResNet(BasicBlock, [1, 1, 1, 1]).state_dict(),
}


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_example_spec(cli, path):
    shutil.copytree(ROOT / "configs", "configs")
    commands = [shlex.split(line) for line in re.findall(r"^#   prunecli (.*)$", path.read_text(), re.MULTILINE)]
    for name in MAKERS.keys() & set(commands[0]):
        save(MAKERS[name](), name)
    reports = [cli.json(*command) for command in commands]
    assert all(Path(report["output"]).exists() for report in reports if report["output"])
    assert any(report["before"] and report["totals"]["nonzero"] < report["before"]["nonzero"] for report in reports)
    if path.stem in ("tutorial", "retrain"):
        assert reports[-1]["metrics"]["top1"] > 90
