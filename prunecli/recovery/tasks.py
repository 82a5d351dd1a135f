"""What to do with a weight, given how the model turns out to use it."""

import torch

from prunecli.models.blocks import within
from prunecli.recovery.brief import Brief
from prunecli.recovery.energy import input_axis
from prunecli.recovery.events import Use
from prunecli.recovery.layers import Task
from prunecli.recovery.survey import Survey
from prunecli.recovery.twins import Twins


def task_for(use: Use, twins: Twins, brief: Brief, survey: Survey) -> Task | None:
    """None where no closed form applies, which leaves the layer to its block's gradient steps."""
    goal, tensor = brief.goals.get(use.name), twins.pruned_tensors[use.name]
    indices, dense = brief.indices.get(use.name, {}), twins.dense_tensors[use.name]
    is_part = use.weight.numel() != tensor.numel() or use.weight.ndim != tensor.ndim
    is_depthwise = use.convolution and 1 < use.convolution.groups == use.x.shape[1]
    if goal is None or input_axis(tensor, use) != goal.kind.axis or (indices and is_part) or is_depthwise:
        return None
    if indices:
        weight = dense if use.convolution or goal.kind.axis == 1 else dense.T
    else:
        weight = dense.as_strided(use.weight.shape, use.weight.stride(), use.weight.storage_offset())
    biases = (twins.pruned_tensors[name] for name in brief.biases)
    shifts_bias = use.bias is not None and any(use.bias is bias or use.bias._base is bias for bias in biases)
    is_normalised = survey.normalised.get(use.name) in brief.statistics
    is_centred = shifts_bias or is_normalised
    is_specialised = any(within(block, [use.name]) for block in survey.specialised)
    return Task(goal, weight, indices, shifts_bias, is_centred, not is_normalised, is_specialised, brief.importance)


def without_removed(dense: Use, brief: Brief) -> torch.Tensor | None:
    """A dense layer's input with only the channels that stay. None if it loses none, or has groups."""
    goal = brief.goals.get(dense.name)
    kept = brief.indices.get(dense.name, {}).get(goal.kind.axis or 0) if goal else None
    if kept is None or (dense.convolution and dense.convolution.groups > 1):
        return None
    return dense.x.index_select(1 if dense.convolution else -1, kept.to(dense.x.device))
