"""The totals that end a report."""

import json
from collections.abc import Callable, Sequence

from prunecli.errors import printable, some_of
from prunecli.reporting.layout import size_text, wrap
from prunecli.results import Calibration, Exported, Latency, ModelSummary, Proof, Report, Scales, Training


def summary_blocks(report: Report, width: int, verbose: bool) -> list[list[str]]:
    totals = [
        *_model(report.model if verbose else None, width),
        *_training(report.training, width, verbose),
        *_ranking(report, width, verbose),
        *_proof(report.proof, width),
    ]
    totals += _summary(report)
    totals += [*_calibration(report.calibration), *_metrics(report), *_budget(report, width, verbose)]
    totals += [*_latency(report.latency), *_export(report.export, width, verbose)]
    return [totals, _scales(report.scales) if report.scales and (report.scales.bn_l1 or verbose) else []]


def _model(model: ModelSummary | None, width: int) -> list[str]:
    if model is None:
        return []
    facts = [model.library, model.task, *(f"input {list(shape)}" for shape in model.input_shapes)]
    facts += [f"{model.batch_norms} BatchNorms", f"{model.other_norms} other norms"]
    lines = {"Model": ", ".join(filter(None, facts)), "Blocks": ", ".join(model.blocks) or "the whole model"}
    return [line for label, text in lines.items() for line in wrap(f"{label:<12}{text}", width, " " * 12)]


def _ranking(report: Report, width: int, verbose: bool) -> list[str]:
    if report.channels is None:
        return []
    counts = {"Channels": report.channels, "Heads": report.heads, "Experts": report.experts}
    cfg = json.dumps(report.cfg)
    threshold = "" if report.threshold is None else f", threshold {report.threshold:.4g}"
    label = "cfg" if report.takes_cfg else "Widths"
    cfg_lines = wrap(f"{label:<12}{cfg}", width, " " * 12)
    return [
        f"{'Importance':<12}{report.importance}{threshold}",
        *(
            f"{name:<12}{own.prunable:,} -> {own.kept:,} ({own.kept / own.prunable:.1%})"
            for name, own in counts.items()
            if own and own.prunable
        ),
        *_listed("Removed", report.removed, width, verbose),
        *(cfg_lines if verbose or len(cfg_lines) <= 5 else [f"{label:<12}-v or --json shows the list"]),
    ]


def _proof(proof: Proof | None, width: int) -> list[str]:
    if proof is None:
        return []
    inputs = f"{proof.examples} example{'s' * (proof.examples > 1)}" if proof.examples else "noise"
    text = f"{'Proved':<12}on {inputs}" + f" and {proof.samples} of your samples" * bool(proof.samples)
    text += f": {proof.exact_groups} groups by value"
    text += f", {proof.shape_only_groups} by shape alone" * bool(proof.shape_only_groups)
    text += f"; {some_of(proof.never_ran, 2)} never ran" * bool(proof.never_ran)
    return wrap(text, width, " " * 12)


def _summary(report: Report) -> list[str]:
    lines = []
    if covered := report.coverage:
        verb = "Pruned" if report.command == "sparsify" else "Eligible"
        retained = f", {covered.retained:.1%} of the magnitude left" if covered.retained is not None else ""
        tensors = f"{covered.tensors:,} tensor{'s' * (covered.tensors != 1)}"
        lines.append(f"{verb:<12}{tensors} at {covered.density:.1%} density{retained}")
    if moved := report.permutation:
        without = (
            ""
            if moved.retained_without is None or report.calibration
            else f"; without, {moved.retained_without:.1%} is left"
        )
        lines.append(f"{'Permuted':<12}{moved.reordered} of {moved.groups} channel groups{without}")
    before, after = report.before or report.totals, report.totals
    if before is None or after is None:
        return lines
    lines.append(_change("Parameters", before.parameters, after.parameters, "{:,}".format))
    if report.coverage or (report.training and report.training.masked_tensors):
        counts = dict.fromkeys(f"{totals.nonzero:,} ({totals.density:.1%})" for totals in (before, after))
        lines.append(f"{'Non-zero':<12}{' -> '.join(counts)}")
    if before.macs and after.macs:
        lines.append(_change("MACs", before.macs, after.macs, "{:,}".format))
    return [*lines, _change("Size", before.bytes, after.bytes, size_text)]


def _metrics(report: Report) -> list[str]:
    before, after = report.metrics_before or {}, report.metrics or {}
    return [
        printable(f"{name:<11} ") + " -> ".join(f"{scores[name]:.5g}" for scores in (before, after) if name in scores)
        for name in {**before, **after}
    ]


def _budget(report: Report, width: int, verbose: bool) -> list[str]:
    if (budget := report.budget) is None:
        return []
    lines = wrap(f"{'Budget':<12}within {budget.limit:g}: {budget}", width, " " * 12)
    return lines + (_listed("Left dense", budget.left_alone, width, verbose) if report.command == "sparsify" else [])


def _listed(label: str, names: Sequence[str], width: int, verbose: bool) -> list[str]:
    return wrap(f"{label:<12}{some_of(names, len(names) if verbose else 6)}", width, " " * 12) if names else []


def _calibration(done: Calibration | None) -> list[str]:
    if done is None:
        return []
    samples = f"{done.samples:,} {'synthetic ' * done.synthetic}samples ({done.held_out} held out)"
    lines = [f"{'Calibration':<12}{samples}, {done.effort} effort, {done.device}, {done.precision}"]
    if done.estimated_seconds is not None and done.estimated_bytes is not None:
        duration = (
            f"{done.estimated_seconds / 60:.0f} minutes"
            if done.estimated_seconds > 100
            else f"{done.estimated_seconds + 1:.0f} s"
        )
        lines.append(f"{'Estimate':<12}about {duration} and {size_text(done.estimated_bytes)} of memory")
    if done.agreement is not None:
        lines.append(f"{'Agreement':<12}{done.agreement:.1f}% of the held-out predictions equal the dense model's")
    if done.output_error is not None:
        lines.append(
            f"{'Error':<12}{done.output_error:.1%} of the held-out outputs"
            + ", on synthetic samples; real ones will differ" * done.synthetic
        )
    if done.seconds is not None:
        resumed = f", going on after block {done.resumed_blocks}" if done.resumed_blocks else ""
        lines.append(f"{'Took':<12}{done.seconds:.1f} s{resumed}")
    return lines


def _latency(timed: Latency | None) -> list[str]:
    if timed is None:
        return []
    threads = f"{timed.threads} thread{'s' * (timed.threads > 1)}"
    setting = f"{timed.runtime} on {timed.device}, batch {timed.batch_size}, {threads}"
    spread = f"80% of {timed.runs} runs took {timed.low:.4g} to {timed.high:.4g}"
    lines = [f"{'Latency':<12}{timed.milliseconds:.4g} ms; {spread}"]
    if timed.baseline_milliseconds:
        spread = f"{timed.baseline_low:.4g} to {timed.baseline_high:.4g}"
        verdict = f"the model is {timed.speedup:.2f} times as fast"
        lines.append(f"{'Baseline':<12}{timed.baseline_milliseconds:.4g} ms ({spread}); {verdict}")
    return [*lines, f"{'Timed with':<12}{setting}"]


def _export(exported: Exported | None, width: int, verbose: bool) -> list[str]:
    if exported is None:
        return []
    lines = [f"{'Packed':<12}{exported.packed_tensors:,} tensors"] * bool(exported.packed_tensors)
    if exported.largest_error is not None:
        for index, (name, shape) in enumerate(zip(exported.inputs, exported.shapes, strict=True)):
            lines.append(f"{'' if index else 'Inputs':<12}{name} [{', '.join(map(str, shape))}]")
        lines += _listed("Outputs", exported.outputs, width, verbose)
    if int8 := exported.int8:
        lines.append(
            f"{'int8':<12}{int8.layers} of {int8.layers + len(int8.float_layers)} layers, {int8.method} ranges"
        )
        lines += _listed("Left float", int8.float_layers, width, verbose)
        lines.append(f"{'Checked':<12}the outputs are {exported.largest_error:.1%} from the float model's")
    elif exported.largest_error is not None:
        lines.append(f"{'Checked':<12}the outputs are within {exported.largest_error:.1e} of PyTorch's")
    if exported.sparse_tensors:
        lines.append(f"{'N:M':<12}holds in {exported.sparse_tensors:,} of the ONNX weights")
    return list(map(printable, lines + [f"{'TensorRT':<12}{exported.trtexec}"] * bool(exported.trtexec)))


def _training(training: Training | None, width: int, verbose: bool) -> list[str]:
    if training is None:
        return []
    processes = f" in {training.processes} processes" if training.processes > 1 else ""
    lines = [
        f"{'Training':<12}{training.steps:,} steps of {training.batch_size} samples ({training.epochs:.3g} epochs)",
        f"{'Optimizer':<12}{training.optimizer}, peak rate {training.lr:.3g}",
        f"{'Device':<12}{training.device}{processes}, {training.precision}",
    ]
    if training.masked_tensors:
        names = some_of(training.held, len(training.held) if verbose else 3)
        lines += wrap(f"{'Masks':<12}held on {training.masked_tensors} tensors: {names}", width, " " * 12)
    if training.kept_step is not None:
        best = f"; step {training.kept_step:,} scored best and was kept" * (training.kept_step < training.steps)
        lines.append(f"{'Took':<12}{training.seconds:.1f} s{best}")
    if training.log:
        lines.append(f"{'Log':<12}{training.log}")
    return list(map(printable, lines))


def _scales(scales: Scales) -> list[str]:
    labels = [*(f"< {edge:g}" for edge in scales.edges), f">= {scales.edges[-1]:g}"]
    total = sum(scales.counts)
    bars = [
        f"  {label:>8} {count:>6,} {'#' * round(50 * count / total)}".rstrip()
        for label, count in zip(labels, scales.counts, strict=True)
    ]
    verdict = f"{scales.free:.0%} of the channels are under 1% of their layer's largest: free to cut."
    return [f"BatchNorm scales, after a penalty of {scales.bn_l1:.3g}", *bars, verdict]


def _change(label: str, before: int, after: int, show: Callable[[int], str]) -> str:
    change = "" if show(before) == show(after) else f" -> {show(after)} ({after / max(before, 1):.1%})"
    return f"{label:<12}{show(before)}{change}"
