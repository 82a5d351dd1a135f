"""Compress trained PyTorch models. Each function does what the command of the same name does."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from prunecli.errors import InputError, PruneError

if TYPE_CHECKING:
    from prunecli.commands.export import export
    from prunecli.commands.finetune import finetune
    from prunecli.commands.load import load
    from prunecli.commands.report import report
    from prunecli.commands.restore import restore
    from prunecli.commands.slim import slim
    from prunecli.commands.sparsify import sparsify
    from prunecli.results import Report
    from prunecli.training.masks import keep_sparse
    from prunecli.training.penalty import bn_penalty
    from prunecli.training.yolo_trainer import YOLOTrainer as YOLOTrainer

__all__ = [
    "InputError",
    "PruneError",
    "Report",
    "bn_penalty",
    "export",
    "finetune",
    "keep_sparse",
    "load",
    "report",
    "restore",
    "slim",
    "sparsify",
]

# Imported on first use, so that `--help` does not wait for NumPy.
_HOMES = {"Report": "results", "bn_penalty": "training.penalty", "keep_sparse": "training.masks"}


def __getattr__(name: str) -> Any:
    if name == "YOLOTrainer":  # not in `__all__`, since it needs an extra
        return import_module("prunecli.training.yolo_trainer").YOLOTrainer
    if name not in __all__:
        raise AttributeError(f"module 'prunecli' has no attribute '{name}'")
    return getattr(import_module(f"prunecli.{_HOMES.get(name, f'commands.{name}')}"), name)


def __dir__() -> list[str]:
    return __all__
