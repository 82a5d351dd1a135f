"""Operations that use their weights inside one call, taken in steps so that a `Watcher` sees each weight's input."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F

from prunecli.calibrate.forward.im2col import convolution_of
from prunecli.usercode import require_package

if TYPE_CHECKING:
    from prunecli.calibrate.forward.events import Watcher

_ATTENTION = inspect.signature(F.multi_head_attention_forward)


def _attention(watcher: "Watcher", function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """With an identity for the last projection, the call yields that projection's input."""
    given = _ATTENTION.bind(*args, **kwargs).arguments
    sources, fused, bias = (
        [given[key] for key in ("query", "key", "value")],
        given["in_proj_weight"],
        given["in_proj_bias"],
    )
    weights = [given[f"{part}_proj_weight"] for part in "qkv"] if fused is None else fused.chunk(3)
    for x, weight, own_bias in zip(sources, weights, [None] * 3 if bias is None else bias.chunk(3), strict=True):
        watcher.use(weight, own_bias, x)
    weight, bias = given["out_proj_weight"], given["out_proj_bias"]
    given.update(out_proj_weight=torch.eye(weight.shape[1]).to(weight), out_proj_bias=None)
    mixed, attention = function(**given)
    return watcher.put_out(watcher.use(weight, bias, mixed), F.linear(mixed, weight, bias)), attention


def _recurrent(watcher: "Watcher", function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """One layer at a time. The recurrent weights read the layer's own outputs, which change as they are fitted; so
    those count as routed, and the dense model's are used."""
    # A packed sequence comes with its batch sizes, and a padded one with `batch_first`.
    rest, layout = (args[:8], args[8:]) if isinstance(args[3], bool) else (args, ())
    x, *lengths, state, weights, has_biases, layers, _, is_training, is_bidirectional = rest
    directions, each = 1 + is_bidirectional, 4 if has_biases else 2
    if kwargs or len(weights) != each * directions * layers:  # it has projections
        return function(*args, **kwargs)
    finals = []

    def run(first: int, own: Sequence[torch.Tensor]) -> Any:
        rows = slice(first, first + directions)
        start = state[rows] if torch.is_tensor(state) else [part[rows] for part in state]
        return function(
            x, *lengths, start, own, len(own) == 4 * directions, 1, 0.0, is_training, is_bidirectional, *layout
        )

    for first in range(0, layers * directions, directions):
        cells = [list(weights[index * each : (index + 1) * each]) for index in range(first, first + directions)]
        uses = [[watcher.use(cell[0], cell[2] if has_biases else None, x)] for cell in cells]
        with torch.no_grad():
            outputs = run(first, [weight for cell in cells for weight in cell])[0].chunk(directions, -1)
        for cell, own, output in zip(cells, uses, outputs, strict=True):
            own.append(watcher.use(cell[1], cell[3] if has_biases else None, output, is_routed=True))
            biases = cell[2:] or [cell[0].new_zeros(len(cell[0]))] * 2
            cell[2:] = [watcher.tracked(use, bias) if use else bias for use, bias in zip(own, biases, strict=True)]
        x, *final = run(first, [weight for cell in cells for weight in cell])
        finals.append(final)
    return x, *map(torch.cat, zip(*finals, strict=True))


def deformable(watcher: "Watcher", layer: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """With each position's taps laid out as a tile, it is a plain convolution whose stride is its kernel."""
    deform_conv2d = require_package("torchvision", "vision").ops.deform_conv2d

    given, weight = dict(zip(("input", "offset", "mask"), args, strict=False), **kwargs), layer.weight
    channels, (height, width) = given["input"].shape[1], weight.shape[2:]
    taps = torch.eye(height * width).to(weight).view(-1, 1, height, width).repeat(channels, 1, 1, 1)
    read = deform_conv2d(**given, weight=taps, stride=layer.stride, padding=layer.padding, dilation=layer.dilation)
    tiles = read.unflatten(1, (channels, height, width)).permute(0, 1, 4, 2, 5, 3).flatten(4).flatten(2, 3)
    plain = (tiles, weight, layer.bias, (height, width), 0, 1, layer.groups)
    use = watcher.use(weight, layer.bias, tiles, convolution_of("conv2d", plain, {})[3])
    return watcher.put_out(use, F.conv2d(*plain))


STEPS: Mapping[str, Callable[..., Any]] = {
    "multi_head_attention_forward": _attention,
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), _recurrent),
}
