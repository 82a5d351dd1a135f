"""Running a model whose blocks stay on disk until their turn."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from prunecli.checkpoint.tensor import Tensor
from prunecli.models.binding import tensors_of
from prunecli.models.model import Model, read_weight, saved_values
from prunecli.models.resize import assigned


@contextmanager
def streaming(
    model: Model,
    changes: Mapping[str, Tensor],
    adapt: Callable[[str, torch.Tensor], torch.Tensor] = lambda key, value: value,
) -> Iterator[None]:
    """Each block reads its weights as it is entered, in the shapes that their stand-ins have now. `changes` go by their
    keys in the checkpoint's state dict."""
    binding, tensors = model.copies[0].with_tensors(changes), tensors_of(model.module)
    stand_ins = {key: tensors[key].data for key in model.absent}

    def load(keys: Sequence[str], *_: Any) -> None:
        with _disable_current_modes(), torch.inference_mode(False):  # reading is no part of the model's own work
            for key in keys:
                tensors[key].data = adapt(key, read_weight(model.module, binding, key, stand_ins[key])).to(tensors[key])

    def release(keys: Sequence[str], *_: Any) -> None:
        with _disable_current_modes(), torch.inference_mode(False):
            for key in keys:
                tensors[key].data = stand_ins[key]

    with ExitStack() as hooks:
        for path, keys in model.on_disk.items():
            block = model.module.get_submodule(path)
            hooks.enter_context(block.register_forward_pre_hook(partial(load, keys), prepend=True))
            hooks.enter_context(block.register_forward_hook(partial(release, keys), always_call=True))
        yield


@contextmanager
def holding(model: Model, changes: Mapping[str, Tensor]) -> Iterator[None]:
    """The module runs on the checkpoint's weights with these changes, wherever it keeps them."""
    values = saved_values(model.module, model.copies[0].with_tensors(changes), absent=model.absent)
    with assigned(model.module, values), streaming(model, changes):
        yield
