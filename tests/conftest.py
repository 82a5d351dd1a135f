import json
import os
from dataclasses import dataclass

import pytest
import torch
from hypothesis import HealthCheck, settings

from prunecli.cli import run

settings.register_profile(
    "quick",
    max_examples=int(os.environ.get("PRUNECLI_EXAMPLES", 40)),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
torch.set_num_threads(1)  # the tests run in two processes


@dataclass(frozen=True)
class Result:
    code: int
    out: str
    err: str


class Cli:
    """Runs commands in this process, in the test's own folder."""

    def __init__(self, capsys):
        self.capsys = capsys

    def __call__(self, *arguments):
        self.capsys.readouterr()
        code = run([str(argument) for argument in arguments])
        return Result(code, *self.capsys.readouterr())

    def json(self, *arguments, code=0):
        result = self(*arguments, "--json", "-v")
        assert result.code == code, result.err + result.out[:2000]
        report = json.loads(result.out)
        return report | {"by_name": {tensor["name"]: tensor for tensor in report.get("tensors", [])}}

    def fails(self, *arguments, saying, code=2):
        result = self(*arguments)
        assert result.code == code, result.err + result.out
        assert saying in " ".join(result.err.split())
        assert "Traceback" not in result.err
        assert len(result.err.splitlines()) <= 8
        return result


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture
def cli(capsys):
    return Cli(capsys)
