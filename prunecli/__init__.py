"""Compress trained PyTorch models. Each function does what the command of the same name does."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from prunecli.errors import InputError, PruneError

if TYPE_CHECKING:
    from prunecli.jobs.export import export
    from prunecli.jobs.finetune import finetune
    from prunecli.jobs.load import load
    from prunecli.jobs.report import report
    from prunecli.jobs.restore import restore
    from prunecli.jobs.slim import slim
    from prunecli.jobs.sparsify import sparsify
    from prunecli.reporting.report import Report
    from prunecli.training.masks import keep_sparse
    from prunecli.training.penalty import bn_penalty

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
_HOMES = {
    "Report": "reporting.report",
    "bn_penalty": "training.penalty",
    "export": "jobs.export",
    "finetune": "jobs.finetune",
    "keep_sparse": "training.masks",
    "load": "jobs.load",
    "slim": "jobs.slim",
    "report": "jobs.report",
    "restore": "jobs.restore",
    "sparsify": "jobs.sparsify",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'prunecli' has no attribute '{name}'")
    return getattr(import_module(f"prunecli.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
