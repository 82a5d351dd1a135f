"""Ultralytics' pickled models: importing the library offline, their input, their boxes and their loss."""

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from prunecli.errors import InputError
from prunecli.models.info import Boxes, Detector, ModelInfo, unwrapped

# The library reads these as it is imported. Otherwise it looks up hosts, installs packages and sends usage data.
_OFFLINE = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}
_LOWEST_SCORE, _OVERLAP = 0.001, 0.7  # as its validator has them


@contextmanager
def offline() -> Iterator[None]:
    """For whatever may import it. The import also limits the threads of every later child process."""
    before = {name: os.environ.get(name) for name in (*_OFFLINE, "OMP_NUM_THREADS")}
    os.environ.update(_OFFLINE)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})


def is_ultralytics(module: nn.Module) -> bool:
    return any(base.__module__ == "ultralytics.nn.tasks" for base in type(module).__mro__)


def describe(info: ModelInfo, module: Any, reference: str | None, config: Mapping[str, Any]) -> ModelInfo | None:
    if not is_ultralytics(module):
        return None
    size, head = _arguments(module).get("imgsz", 640), type(module.model[-1]).__name__
    side, names = max(size) if isinstance(size, list | tuple) else size, getattr(module, "names", {})
    has_boxes = head.endswith(("Detect", "Segment", "Pose"))
    return replace(
        info,
        library="ultralytics",
        task="classification" if head == "Classify" else "detection" if has_boxes else "regression",
        input_shape=(1, next(module.parameters()).shape[1], side, side),
        labels={str(name): label for label, name in (names.items() if isinstance(names, dict) else enumerate(names))},
        detector=Detector(_detect, _loss, range(module.model[-1].nc)) if has_boxes else None,
    )


def prepare(module: Any, widens: bool) -> None:
    """For a module of our own. The file holds frozen float16 weights, and a head that keeps the anchors of the last
    input and returns the feature maps, whose channels would then count as outputs."""
    head = (module.float() if widens else module).model[-1]
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(".dfl." not in name)  # that one holds the numbers 0 to 15
    if hasattr(head, "anchors"):
        vars(head).update(export=True, dynamic=True, shape=None)


def _arguments(module: Any) -> dict[str, Any]:
    arguments = getattr(module, "args", None) or {}
    return arguments if isinstance(arguments, dict) else vars(arguments)


def _detect(module: Any, images: torch.Tensor) -> list[Boxes]:
    from ultralytics.utils.nms import non_max_suppression

    output, head = module(images), module.model[-1]
    while isinstance(output, tuple | list):
        output = output[0]
    options = {"multi_label": True, "nc": head.nc, "max_time_img": 1e6, "end2end": getattr(head, "end2end", False)}
    found = non_max_suppression(output.float(), _LOWEST_SCORE, _OVERLAP, **options)
    size = torch.tensor(images.shape[:1:-1] * 2, device=images.device)
    return [
        {"boxes": (rows[:, :4] / size).clamp(0, 1), "scores": rows[:, 4], "labels": rows[:, 5].long()} for rows in found
    ]


def _loss(runner: Any, images: torch.Tensor, targets: Sequence[Boxes]) -> torch.Tensor:
    from ultralytics.utils import DEFAULT_CFG_DICT

    module = copy.copy(unwrapped(runner))
    if not type(module.model[-1]).__name__.endswith("Detect"):
        raise InputError("Boxes cannot train a model that predicts masks or poses too. Use Ultralytics' own training.")
    module.args = SimpleNamespace(**DEFAULT_CFG_DICT | _arguments(module))
    corners = torch.cat([own["boxes"] for own in targets])
    batch = {
        "batch_idx": torch.cat([torch.full_like(own["labels"], index) for index, own in enumerate(targets)]),
        "cls": torch.cat([own["labels"] for own in targets]),
        "bboxes": torch.cat([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]], 1),
    }
    total: torch.Tensor = module.init_criterion()(runner(images), batch)[0].sum()
    return total / len(images)
