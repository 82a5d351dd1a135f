"""The commands and their own flags. Each flag is a keyword of the function of the same name."""

from typing import Annotated

import typer

from prunecli.cli import options
from prunecli.cli.options import option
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
def sparsify(
    checkpoint: options.Checkpoint = None,
    output: options.Output = None,
    pattern: Annotated[
        str | None,
        option(
            "--pattern",
            metavar="PATTERN",
            help="m4n2_1d (default), N:M, m4n2_2d_best, m4n2_2d_greedy, unstructured, or file.py:function.",
        ),
    ] = None,
    density: Annotated[
        float | None,
        option("--density", metavar="SHARE", help="For unstructured: the share of weights to keep."),
    ] = None,
    scope: Annotated[
        str | None,
        option(
            "--scope", metavar="layer|global", help="For unstructured: a threshold a layer (default), or one."
        ),
    ] = None,
    importance: Annotated[
        str | None,
        option("--importance", metavar="magnitude|random", help="How to rank. Default: magnitude."),
    ] = None,
    include: options.Include = None,
    exclude: options.Exclude = None,
    model: options.Model = None,
    model_arg: options.ModelArg = None,
    input_shape: options.InputShape = None,
    trust_pickle: options.TrustPickle = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    val: options.Val = None,
    classes: options.Classes = None,
    seq_len: options.SeqLen = None,
    batch_size: options.BatchSize = None,
    metric: options.Metric = None,
    keep_removed: Annotated[
        bool | None,
        option("--keep-removed", help="Write the removed values to OUTPUT.removed, for `restore`."),
    ] = None,
    remask: Annotated[
        bool | None, option("--remask", help="Restore the removed values first, then prune.")
    ] = None,
    force: options.Force = False,
    dry_run: options.DryRun = False,
    key: options.Key = None,
    seed: options.Seed = None,
    config: options.Config = None,
    no_config: options.NoConfig = False,
    json: options.Json = False,
    quiet: options.Quiet = False,
    verbose: options.Verbose = False,
) -> int:
    """Zero weights in an N:M or unstructured pattern.

    Writes model.sparse.pt beside model.pt and prints the density report.
    """
    return run_job("sparsify", [checkpoint], locals())


@app.command()
def slim(
    checkpoint: options.Checkpoint = None,
    output: options.Output = None,
    keep: Annotated[
        float | None,
        option("--keep", metavar="SHARE", help="Keep this share of the channels: 0.7 keeps 70%."),
    ] = None,
    macs: Annotated[
        float | None,
        option("--macs", metavar="SHARE", help="Keep at most this share of the multiply-accumulates."),
    ] = None,
    params: Annotated[
        float | None, option("--params", metavar="SHARE", help="Keep at most this share of the parameters.")
    ] = None,
    cfg: Annotated[
        str | None, option("--cfg", metavar="WIDTHS", help="Slim to these widths, as 4,A,11,A.")
    ] = None,
    importance: Annotated[
        str | None,
        option(
            "--importance",
            metavar="NAME",
            help="bn (default; else l2), l2, l1, ln, random, file.py:function.",
        ),
    ] = None,
    scope: Annotated[
        str | None,
        option("--scope", metavar="global|layer", help="One ranking (default), or one share for all."),
    ] = None,
    round_to: Annotated[
        int | None,
        option(
            "--round-to", metavar="N", help="Round widths to this multiple. Default: 8 from 32, 16 from 128."
        ),
    ] = None,
    include: options.Include = None,
    exclude: options.Exclude = None,
    model: options.Model = None,
    model_arg: options.ModelArg = None,
    input_shape: options.InputShape = None,
    trust_pickle: options.TrustPickle = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    val: options.Val = None,
    classes: options.Classes = None,
    seq_len: options.SeqLen = None,
    batch_size: options.BatchSize = None,
    metric: options.Metric = None,
    force: options.Force = False,
    dry_run: options.DryRun = False,
    key: options.Key = None,
    seed: options.Seed = None,
    config: options.Config = None,
    no_config: options.NoConfig = False,
    json: options.Json = False,
    quiet: options.Quiet = False,
    verbose: options.Verbose = False,
) -> int:
    """Remove channels and write a smaller model.

    Writes model.slim.pt beside model.pt. Give one of --keep, --macs, --params and --cfg.
    """
    return run_job("slim", [checkpoint], locals())


@app.command()
def finetune(
    checkpoint: options.Checkpoint = None,
    output: options.Output = None,
    train: Annotated[str | None, option("--train", metavar="DATA", help=options.DATA_HELP)] = None,
    epochs: Annotated[int | None, option("--epochs", metavar="N", help="Passes over the data.")] = None,
    steps: Annotated[
        int | None, option("--steps", metavar="N", help="Optimizer steps, instead of epochs.")
    ] = None,
    lr: Annotated[float | None, option("--lr", metavar="RATE", help="The peak learning rate.")] = None,
    bn_l1: Annotated[
        str | None,
        option("--bn-l1", metavar="S|auto", help="Pull BatchNorm scales to zero, to prepare for slim."),
    ] = None,
    teacher: Annotated[
        str | None, option("--teacher", metavar="CHECKPOINT", help="Distil from this dense checkpoint.")
    ] = None,
    loss: Annotated[str | None, option("--loss", metavar="CODE", help="Your own loss(model, batch).")] = None,
    grad_accum: Annotated[int | None, option("--grad-accum", metavar="N", help="Batches in a step.")] = None,
    from_scratch: Annotated[bool | None, option("--from-scratch", help="Start from new weights.")] = None,
    resume: Annotated[bool, option("--resume", help="Go on with an interrupted run.")] = False,
    model: options.Model = None,
    model_arg: options.ModelArg = None,
    input_shape: options.InputShape = None,
    trust_pickle: options.TrustPickle = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    val: options.Val = None,
    classes: options.Classes = None,
    seq_len: options.SeqLen = None,
    batch_size: options.BatchSize = None,
    metric: options.Metric = None,
    force: options.Force = False,
    dry_run: options.DryRun = False,
    key: options.Key = None,
    seed: options.Seed = None,
    config: options.Config = None,
    no_config: options.NoConfig = False,
    json: options.Json = False,
    quiet: options.Quiet = False,
    verbose: options.Verbose = False,
) -> int:
    """Train a checkpoint, holding its masks.

    Writes model.tuned.pt beside model.pt. Under torchrun it trains in every process.
    """
    return run_job("finetune", [checkpoint], locals())


@app.command()
def report(
    checkpoints: Annotated[
        list[str] | None,
        typer.Argument(metavar="CHECKPOINT...", help=options.CHECKPOINT_HELP, show_default=False),
    ] = None,
    check: Annotated[
        str | None, option("--check", metavar="PATTERN", help="Exit 1 unless every eligible tensor holds it.")
    ] = None,
    max_density: Annotated[
        float | None,
        option("--max-density", metavar="SHARE", help="Exit 1 if the eligible tensors are denser."),
    ] = None,
    baseline: Annotated[
        str | None, option("--baseline", metavar="CHECKPOINT", help="The checkpoint to compare with.")
    ] = None,
    max_drop: Annotated[
        float | None,
        option("--max-drop", metavar="POINTS", help="Exit 1 if the score on --val falls further."),
    ] = None,
    include: options.Include = None,
    exclude: options.Exclude = None,
    model: options.Model = None,
    model_arg: options.ModelArg = None,
    input_shape: options.InputShape = None,
    trust_pickle: options.TrustPickle = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    val: options.Val = None,
    classes: options.Classes = None,
    seq_len: options.SeqLen = None,
    batch_size: options.BatchSize = None,
    metric: options.Metric = None,
    key: options.Key = None,
    seed: options.Seed = None,
    config: options.Config = None,
    no_config: options.NoConfig = False,
    json: options.Json = False,
    quiet: options.Quiet = False,
    verbose: options.Verbose = False,
) -> int:
    """Measure the density and patterns of checkpoints."""
    return run_job("report", checkpoints or [None], locals())


@app.command()
def restore(
    checkpoint: options.Checkpoint = None,
    output: options.Output = None,
    removed: Annotated[
        str | None,
        option("--removed", metavar="FILE", help="The removed values. Default: CHECKPOINT.removed."),
    ] = None,
    force: options.Force = False,
    dry_run: options.DryRun = False,
    key: options.Key = None,
    seed: options.Seed = None,
    config: options.Config = None,
    no_config: options.NoConfig = False,
    json: options.Json = False,
    quiet: options.Quiet = False,
    verbose: options.Verbose = False,
) -> int:
    """Put back the weights that sparsify removed.

    Needs the file that `sparsify --keep-removed` wrote, or Apex ASP's buffers.
    """
    return run_job("restore", [checkpoint], locals())
