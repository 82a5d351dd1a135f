"""A trainer for Ultralytics' `YOLO.train` that keeps a pruned model's shapes and zeros."""

from typing import Any

import torch

from prunecli.errors import InputError
from prunecli.models.adapters.ultralytics import offline
from prunecli.training.masks import hold_zeros, pruned_weights
from prunecli.usercode import require_package

with offline():
    _Base: Any = require_package("ultralytics.models.yolo.detect", "yolo").DetectionTrainer


class YOLOTrainer(_Base):  # type: ignore[misc]
    """Use it as `YOLO("best.slim.pt").train(data="data.yaml", trainer=prunecli.YOLOTrainer)`."""

    def get_model(self, cfg: Any = None, weights: Any = None, verbose: bool = True) -> Any:
        """The stock trainer builds the dense network from its yaml, and copies the few weights that still fit."""
        if weights is None or self.args.task != "detect":
            raise InputError("This trainer goes on from a detector's .pt file. Open one with YOLO().")
        if (known := weights.model[-1].nc) != self.data["nc"]:
            raise InputError(f"The model has {known} classes and the data {self.data['nc']}. Train it before pruning.")
        weights.criterion = None  # it would keep the last run's settings
        return weights.float().requires_grad_()

    def build_optimizer(self, model: Any, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        optimizer: torch.optim.Optimizer = super().build_optimizer(model, *args, **kwargs)
        masked = pruned_weights(model)
        hold_zeros([parameter for name, parameter in model.named_parameters() if name in masked], optimizer)
        return optimizer
