"""From measured layers to the rows and totals of a report."""

import re
from collections.abc import Iterator, Sequence

from prunecli.checkpoint.manifest import Manifest
from prunecli.checkpoint.table import Checkpoint
from prunecli.errors import some_of
from prunecli.pattern import parse_nm
from prunecli.results import Coverage, TensorReport, Totals, share
from prunecli.sparsity.layer import Layer
from prunecli.sparsity.sweep import Outcome
from prunecli.sparsity.weights import ROLE_NAMES

# A state dict does not say which tensors are buffers; these are the ones in common use.
_BUFFER = re.compile(
    r"running_(mean|var)|num_batches_tracked|position_ids|token_type_ids|inv_freq|relative_position_index"
    r"|attention_bias_idxs|masked_bias|(attn_|causal_)?mask|weight_[uv]|_[uv]"
)
Measured = Sequence[tuple[Layer, Outcome]]


def tensor_reports(measured: Measured, manifest: Manifest | None) -> tuple[TensorReport, ...]:
    return tuple(row for layer, outcome in measured for row in _rows(layer, outcome, manifest))


def _rows(layer: Layer, outcome: Outcome, manifest: Manifest | None) -> Iterator[TensorReport]:
    weight, kind, measurement = layer.weight, layer.kind, outcome.measurement
    values = weight.values
    pattern = retained = None
    recorded = manifest.tensors.get(weight.name) if manifest else None
    if recorded and recorded.nonzero == measurement.nonzero:
        retained = recorded.retained
        claimed = parse_nm(recorded.pattern)
        # The weights cannot tell a greedy mask from the best, but the claim counts only if they bear it out.
        if outcome.tally or (claimed and measurement.holds(claimed)):
            pattern = recorded.pattern
    if pattern is None and kind.axis is not None:
        pattern = measurement.pattern(values.numel)
    yield TensorReport(
        weight.name,
        values.shape,
        values.dtype.name,
        measurement.nonzero,
        share(measurement.nonzero, values.numel),
        kind.types[0] if kind.types else None,
        pattern,
        kind.axis,
        kind.assumed,
        retained,
        layer.skipped,
    )
    for role, count in outcome.companion_nonzero.items():
        tensor = weight.companion(role)
        name, density = weight.companion_name(role), share(count, tensor.numel)
        yield TensorReport(name, tensor.shape, tensor.dtype.name, count, density, skipped=ROLE_NAMES[role])


def totals(measured: Measured, size: int, before: bool = False) -> Totals:
    """Shared elements count once; buffers, masks and optimizer state do not count."""
    parameters = nonzero = 0
    for layer, outcome in measured:
        if _is_parameter(layer):
            parameters += layer.weight.values.numel
            nonzero += outcome.tally.nonzero_before if before and outcome.tally else outcome.measurement.nonzero
            if "gain" in layer.weight.companions:
                parameters += layer.weight.companion("gain").numel
                nonzero += outcome.companion_nonzero.get("gain", 0)
    return Totals(parameters, nonzero, share(nonzero, parameters), size)


def _is_parameter(layer: Layer) -> bool:
    if layer.alias or layer.kind.dense_because == "optimizer state":
        return False
    leaf = layer.weight.layer_key.rpartition(".")[2]
    is_causal_mask = leaf == "bias" and layer.weight.values.shape[:2] == (1, 1) and len(layer.weight.values.shape) == 4
    return layer.pattern is not None or not (_BUFFER.fullmatch(leaf) or is_causal_mask)


def coverage(measured: Measured) -> Coverage:
    distinct = [(layer, outcome) for layer, outcome in measured if not layer.alias]
    parameters = sum(layer.weight.values.numel for layer, _ in distinct)
    nonzero = sum(outcome.measurement.nonzero for _, outcome in distinct)
    tallies = [outcome.tally for _, outcome in distinct if outcome.tally]
    retained = share(sum(t.magnitude for t in tallies), sum(t.magnitude_before for t in tallies))
    return Coverage(len(measured), parameters, share(nonzero, parameters), round(retained, 6) if tallies else None)


def unread_notes(checkpoint: Checkpoint) -> tuple[str, ...]:
    """Name the tensors that have no plain elements to measure, such as sparse or distributed ones."""
    names = [
        f"{state_dict.prefix}{key} ({kind})"
        for state_dict in checkpoint.state_dicts
        for key, kind in state_dict.others.items()
        if kind != "not a tensor"
    ]
    return (f"Left as they are and not measured: {some_of(names)}.",) if names else ()


def unmeasured(checkpoint: Checkpoint, has_key: bool) -> list[str]:
    """The weights that no check can vouch for. --key chooses among a folder's files."""
    names = [
        state_dict.prefix + key
        for state_dict in checkpoint.state_dicts
        for key, kind in state_dict.others.items()
        if kind != "not a tensor" and "weight" in key.rpartition(".")[2]
    ]
    return names if has_key else [*checkpoint.unread, *names]
