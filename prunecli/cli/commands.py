"""The commands and their own flags. Each flag is a keyword of the function of the same name."""

from typing import Annotated, Any

import typer

from prunecli.cli.options import (
    CALIBRATION,
    CHECKPOINT_HELP,
    COMMON,
    DATA,
    DATA_HELP,
    LAYERS,
    MODEL,
    WRITING,
    Checkpoint,
    TorchCheckpoint,
    flag,
    with_flags,
)
from prunecli.cli.printing import run_job

# Plain help: Rich's takes longer to import than the rest of `--help` takes to run.
app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        print(f"prunecli {version('prunecli')}")
        raise typer.Exit


@app.callback()
def overview(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Compress trained PyTorch models. Every fraction is the share kept.

    Exit codes: 0 done, 1 a check failed, 2 wrong call or input, 3 any other failure.
    """


@app.command()
@with_flags(
    flag("pattern", str, "PATTERN", "m4n2_1d (default), N:M, m4n2_2d_best, m4n2_2d_greedy, unstructured, or code."),
    flag("density", float, "SHARE", "For unstructured: the share of weights to keep."),
    flag("scope", str, "layer|global", "For unstructured: a threshold a layer (default), or one."),
    flag(
        "importance",
        str,
        "NAME",
        "magnitude (default) or random; with --calibration, reconstruction (default) or wanda.",
    ),
    flag(
        "permute",
        bool,
        None,
        "Reorder channels first, so that N:M keeps more. Needs the model. Breaks adapters made for the old order.",
        opposite="/--no-permute",
    ),
    flag("keep_removed", bool, None, "Write the removed values to OUTPUT.removed, for `restore`."),
    flag("remask", bool, None, "Restore the removed values first, then prune."),
    *CALIBRATION + LAYERS + WRITING + MODEL + DATA + COMMON,
)
def sparsify(checkpoint: Checkpoint = None, **flags: Any) -> int:
    """Zero weights in an N:M or unstructured pattern.

    Writes model.sparse.pt beside model.pt and prints the density report.
    """
    return run_job("sparsify", [checkpoint], flags)


@app.command()
@with_flags(
    flag("keep", float, "SHARE", "Keep this share of the channels: 0.7 keeps 70%."),
    flag("macs", float, "SHARE", "Keep at most this share of the multiply-accumulates."),
    flag("params", float, "SHARE", "Keep at most this share of the parameters."),
    flag("cfg", str, "WIDTHS", "Slim to these widths, as 4,A,11,A."),
    flag(
        "importance",
        str,
        "NAME",
        "bn, l2, l1, ln, random, reconstruction or code. Default: reconstruction with --calibration, else bn or l2.",
    ),
    flag("scope", str, "global|layer", "One ranking (default), or the same share of every layer."),
    flag("round_to", int, "N", "Round widths to this multiple. Default: 8 from 32, 16 from 128."),
    *CALIBRATION + LAYERS + WRITING + MODEL + DATA + COMMON,
)
def slim(checkpoint: TorchCheckpoint = None, **flags: Any) -> int:
    """Remove channels and write a smaller model.

    Writes model.slim.pt beside model.pt. Give one of --keep, --macs, --params and --cfg.
    """
    return run_job("slim", [checkpoint], flags)


@app.command()
@with_flags(
    flag("train", str, "DATA", DATA_HELP),
    flag("epochs", int, "N", "Passes over the data."),
    flag("steps", int, "N", "Optimizer steps, instead of epochs."),
    flag("lr", float, "RATE", "The peak learning rate."),
    flag("bn_l1", str, "S|auto", "Pull BatchNorm scales to zero, to prepare for slim."),
    flag("teacher", str, "CHECKPOINT", "Distil from this dense checkpoint."),
    flag("loss", str, "CODE", "Your own loss(model, batch), as file.py:function."),
    flag("grad_accum", int, "N", "Batches in a step."),
    flag("from_scratch", bool, None, "Start from new weights."),
    flag("resume", bool, None, "Go on with an interrupted run."),
    *WRITING + MODEL + DATA + COMMON,
)
def finetune(checkpoint: TorchCheckpoint = None, **flags: Any) -> int:
    """Train a checkpoint, holding its masks.

    Writes model.tuned.pt beside model.pt. Under torchrun it trains in every process.
    """
    return run_job("finetune", [checkpoint], flags)


@app.command()
@with_flags(
    flag("check", str, "PATTERN", "Exit 1 unless every eligible tensor holds it."),
    flag("max_density", float, "SHARE", "Exit 1 if the eligible tensors are denser."),
    flag("baseline", str, "CHECKPOINT", "The checkpoint to compare with."),
    flag("max_drop", float, "POINTS", "Exit 1 if the score on --val falls further below the baseline's."),
    flag("latency", bool, None, "Time the model, and the baseline in turns with it."),
    flag("max_latency", float, "MS", "Exit 1 if the median run takes more milliseconds."),
    flag("runtime", str, "NAME", "To time in: torch (default) or onnxruntime (default for .onnx)."),
    flag("threads", int, "N", "To time with. Default: all cores."),
    flag("html", str, "FILE", "Write a self-contained page with charts."),
    flag("markdown", str, "FILE", "Write a summary for a pull request or a CI job."),
    *LAYERS + MODEL + DATA + COMMON,
)
def report(
    checkpoints: Annotated[
        list[str] | None, typer.Argument(metavar="CHECKPOINT...", help=CHECKPOINT_HELP, show_default=False)
    ] = None,
    **flags: Any,
) -> int:
    """Measure and check checkpoints."""
    return run_job("report", checkpoints or [None], flags)


@app.command()
@with_flags(
    flag("pack", bool, None, "Store N:M weights as values and indices: 56% of the bytes at 16 bits."),
    flag("apex_masks", bool, None, "Add the mask buffers that Apex ASP loads."),
    *WRITING + MODEL + COMMON,
)
def export(checkpoint: TorchCheckpoint = None, **flags: Any) -> int:
    """Write a model for a runtime, convert it, or pack it.

    The suffix of -o picks the format: .onnx, .pt2, .pt, .safetensors, or none for a folder.
    """
    return run_job("export", [checkpoint], flags)


@app.command()
@with_flags(
    flag("removed", str, "FILE", "The removed values. Default: CHECKPOINT.removed."), *WRITING + MODEL + DATA + COMMON
)
def restore(checkpoint: Checkpoint = None, **flags: Any) -> int:
    """Put back the weights that sparsify removed.

    Needs the file that `sparsify --keep-removed` wrote, or Apex ASP's buffers.
    """
    return run_job("restore", [checkpoint], flags)
