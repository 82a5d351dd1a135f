"""Boxes. The detector's own library gives its loss and its detections."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from prunecli.config.schema import FinetuneSpec
from prunecli.models.info import Boxes, Detector
from prunecli.models.inputs import map_tensors
from prunecli.training.batches import split
from prunecli.training.tasks.task import Losses, Metrics, Task, Teacher
from prunecli.usercode import require_package

_CONFIDENT = 0.25  # from which a detection counts as a label
_PIXELS = 1000  # COCO's evaluation wants pixels, and overlaps do not depend on how many


@dataclass(frozen=True)
class Detection(Task):
    detector: Detector
    name: str = "detection"

    def losses(self, module: nn.Module, teacher: Teacher | None, batch: Any, settings: FinetuneSpec) -> Losses:
        """A teacher's confident detections serve as a second set of labels."""
        inputs, target = split(batch)
        with torch.no_grad():
            taught = confident(self.detector.detect(teacher.module, inputs)) if teacher else None
        own, imitating = (self.detector.loss(module, inputs, boxes) if boxes else None for boxes in (target, taught))
        return own, imitating

    def observe(self, module: nn.Module, batch: Any) -> tuple[Any, Any]:
        inputs, target = split(batch)
        return tuple(map_tensors((self.detector.detect(module, inputs), target), torch.Tensor.cpu))

    def scores(self, tallies: Sequence[Any]) -> Metrics:
        require_package("faster_coco_eval", "vision")
        metric = require_package("torchmetrics.detection", "vision").MeanAveragePrecision(backend="faster_coco_eval")
        metric.warn_on_many_detections = metric._to_sync = metric.sync_on_compute = False
        for sides in tallies:
            metric.update(*([{**own, "boxes": _PIXELS * own["boxes"].float()} for own in side] for side in sides))
        result = metric.compute()
        return {"map": 100 * float(result["map"]), "map50": 100 * float(result["map_50"])} if result["map"] >= 0 else {}


def confident(detections: Sequence[Boxes]) -> list[Boxes]:
    return [{key: own[key][own["scores"] > _CONFIDENT] for key in ("boxes", "labels")} for own in detections]
