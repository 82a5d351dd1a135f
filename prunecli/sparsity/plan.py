"""Deciding for each weight its pattern, or the reason it stays as it is."""

from collections import Counter
from collections.abc import Mapping, Sequence

from prunecli.checkpoint.table import Checkpoint
from prunecli.config.schema import Selection, SparsifySpec
from prunecli.config.values import as_share
from prunecli.errors import InputError
from prunecli.globs import Named, matching, matching_any
from prunecli.pattern import NM, Pattern, Unstructured, parse_pattern
from prunecli.sparsity.kinds import UNKNOWN, Kind, classify, quantization_scale
from prunecli.sparsity.layer import Layer
from prunecli.sparsity.lora import require_merged
from prunecli.sparsity.sharing import protect_shared
from prunecli.sparsity.weights import Weight, find_weights

# What sparse tensor cores need of a half-precision layer, and so what Apex ASP requires.
_INPUT_MULTIPLE, _OUTPUT_MULTIPLE = 16, 8


def select_layers(
    checkpoint: Checkpoint,
    selection: Selection,
    pattern: Pattern,
    patterns: Mapping[str, Pattern],
    only_measures: bool = False,
) -> list[Layer]:
    """Symmetric int8 weights show their zeros, and so can be measured though not pruned."""
    weights: list[Weight] = []
    kinds: list[Kind] = []
    for state_dict in checkpoint.state_dicts:
        found = list(find_weights(state_dict))
        weights += found
        kinds += classify(state_dict, found)
    has_globs = selection.include or selection.exclude or selection.parameters or selection.axes or patterns
    items = list(map(_named, weights, kinds)) if has_globs else []
    included = matching_any(selection.include, items, "--include")
    excluded = matching_any(selection.exclude, items, "--exclude")
    forced = matching_any(selection.parameters, items, "parameters")
    axes = {i: axis for glob, axis in selection.axes.items() for i in matching(glob, items, "axes")}
    own_patterns = {i: own for glob, own in patterns.items() for i in matching(glob, items, "patterns")}

    layers = []
    for index, (weight, kind) in enumerate(zip(weights, kinds, strict=True)):
        own = own_patterns.get(index, pattern)
        if len(weight.values.shape) >= 2:
            kind = _as_specified(weight, kind, axes.get(index), index in forced)
            kind = _as_recorded(weight, kind, checkpoint, own, selection)
        reason = kind.dense_because or (None if only_measures and weight.is_symmetric else _storage_obstacle(weight))
        if reason is None and (index in excluded or (selection.include and index not in included)):
            reason = "excluded" if index in excluded else "not included"
        misfit = _misfit(weight, kind, own, selection) if reason is None else None
        layers.append(
            Layer(
                weight,
                kind,
                None if reason or misfit else own,
                reason or misfit,
                bool(misfit),
                is_excluded=index in excluded,
            )
        )
    return protect_shared(layers, checkpoint)


def require_coverage(layers: Sequence[Layer], checkpoint: Checkpoint) -> None:
    require_merged(layers, checkpoint)
    if any(layer.pattern for layer in layers):
        return
    matrices = [layer for layer in layers if len(layer.weight.values.shape) >= 2] or layers
    lines = [f"No tensor of {checkpoint.source} qualifies."]
    for reason, count in Counter(layer.skipped for layer in matrices).most_common(3):
        example = next(layer.weight.name for layer in matrices if layer.skipped == reason)
        lines.append(f"  {example}{f' and {count - 1} more' if count > 1 else ''}: {reason}")
    lines.append("Check the globs, or set input_multiple, output_multiple or parameters in the spec.")
    raise InputError("\n".join(lines))


def unjudged(layers: Sequence[Layer]) -> list[str]:
    """The layers that would have to hold a pattern, but whose stored numbers do not show it, as when quantized."""
    candidates = (layer for layer in layers if layer.skipped and not (layer.is_excluded or layer.kind.dense_because))
    weights = (layer.weight for layer in candidates if not layer.weight.is_symmetric)
    return [weight.name for weight in weights if _storage_obstacle(weight) not in (None, "empty")]


def _named(weight: Weight, kind: Kind) -> Named:
    names = [weight.name, weight.key, weight.layer_key]
    if weight.state_dict.place:
        names.append(f"{weight.state_dict.place}.{weight.key}")
    return Named(tuple(dict.fromkeys(names)), kind.types)


def _as_specified(weight: Weight, kind: Kind, axis: int | None, forced: bool) -> Kind:
    # A glob in `axes` may sweep up embeddings and buffers by accident; only `parameters` unlocks those.
    if forced or (axis is not None and kind.dense_because == UNKNOWN):
        kind = kind._replace(dense_because=None, axis=1 if kind.axis is None else kind.axis)
    if axis is None or kind.dense_because:
        return kind
    rank = len(weight.values.shape)
    if not -rank <= axis < rank:
        raise InputError(f"axes gives {weight.name} axis {axis}, but it has {rank} axes. Count from 0.")
    return _on_axis(kind, axis % rank)


def _on_axis(kind: Kind, axis: int) -> Kind:
    if axis == kind.axis:
        return kind._replace(assumed=False)
    if kind.axis is not None and axis == kind.output_axis:
        output_axis = kind.axis
    else:
        output_axis = 1 if axis == 2 and not kind.types else 0
    return kind._replace(axis=axis, output_axis=output_axis, assumed=False, groups=1)


def _as_recorded(weight: Weight, kind: Kind, checkpoint: Checkpoint, pattern: Pattern, selection: Selection) -> Kind:
    """The manifest may settle an axis that the file leaves open, but never exempt a layer by doing so."""
    recorded = checkpoint.manifest.tensors.get(weight.name) if checkpoint.manifest else None
    if not kind.assumed or recorded is None or recorded.axis != kind.output_axis:
        return kind
    turned = _on_axis(kind, recorded.axis)
    return kind if _misfit(weight, turned, pattern, selection) else turned._replace(assumed=True)


def _storage_obstacle(weight: Weight) -> str | None:
    values = weight.values
    if values.dtype.layout is None:
        return f"{'integer or quantized' if values.dtype.is_integer else 'unsupported'} type {values.dtype.name}"
    if quantization_scale(weight):
        return "quantized, with a separate scale"
    if not values.numel:
        return "empty"
    return "a view that repeats its elements" if values.geometry.may_repeat else weight.obstacle


def _misfit(weight: Weight, kind: Kind, pattern: Pattern, selection: Selection) -> str | None:
    assert kind.axis is not None
    shape = weight.values.shape
    # Unstructured sparsity has no hardware to suit.
    is_free = pattern.name == "unstructured"
    input_steps = [selection.input_multiple or (1 if is_free else _INPUT_MULTIPLE)]
    output_steps = [selection.output_multiple or (1 if is_free else _OUTPUT_MULTIPLE)]
    if isinstance(pattern, NM):
        input_steps.append(pattern.m)
        output_steps.append(pattern.m if pattern.two_way else 1)
    for side, length, steps in (
        ("inputs", shape[kind.axis] // kind.groups, input_steps),
        ("outputs", shape[kind.output_axis], output_steps),
    ):
        for step in steps:
            if length % step:
                return f"{side} ({length}) are not a multiple of {step}"
    return None


def patterns_of(settings: SparsifySpec) -> tuple[Pattern, dict[str, Pattern]]:
    """The default, and those of single layers by glob."""
    pooled = settings.scope == "global"
    default = parse_pattern(settings.pattern, settings.density, pooled)
    patterns = {
        glob: parse_pattern(str(choice), settings.density, pooled)
        if (share := as_share(choice)) is None
        else Unstructured(share)
        for glob, choice in settings.patterns.items()
    }
    uses_density = any(isinstance(pattern, Unstructured) for pattern in (default, *patterns.values()))
    if (settings.density is not None or settings.scope) and not uses_density:
        raise InputError(f"--density and --scope do not apply to {default.name}. Add --pattern unstructured.")
    return default, patterns
