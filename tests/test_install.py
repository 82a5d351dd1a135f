"""The package as users get it: built, installed elsewhere, and run outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from oracles import ROOT, Net, save


def run(*arguments, **options):
    return subprocess.run([str(word) for word in arguments], check=True, capture_output=True, text=True, **options)


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_outside_the_checkout(origin):
    shutil.copytree(ROOT / "prunecli", "source/prunecli", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")
    pip, offline = (sys.executable, "-m", "pip"), ("--no-deps", "--no-build-isolation", "--no-index")
    if origin == "wheel":
        run(*pip, "wheel", *offline, "./source")
        (requirement,) = Path().glob("*.whl")
    else:
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
        for step in (("init",), ("add", "."), (*identity, "commit", "-m", "source")):
            run("git", *step, cwd="source")
        requirement = f"git+{Path('source').resolve().as_uri()}"
    run(*pip, "install", *offline, "--target", "site", requirement)

    environment = os.environ | {"PYTHONPATH": str(Path("site").resolve())}
    save(Net().state_dict())
    run("site/bin/prunecli", "sparsify", "model.pt", env=environment)
    assert "PASS" in run("site/bin/prunecli", "report", "model.sparse.pt", "--check", "2:4", env=environment).stdout
    assert "/site/" in run(sys.executable, "-c", "import prunecli; print(prunecli.__file__)", env=environment).stdout
    assert Path("site/prunecli/py.typed").exists()
