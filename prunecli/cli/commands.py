"""The commands. Their flags come from the schema, and each is a keyword of the function of the same name."""

import inspect
from collections.abc import Callable
from dataclasses import Field, dataclass
from functools import cache
from typing import Annotated, Any, get_args

import typer

from prunecli.cli.printing import run_job
from prunecli.config.schema import COMMANDS, Settings, flags_of, marks, switch

Command = Callable[..., int]
_ANY_HELP = "A torch.save, safetensors or ONNX file, a model folder, or hf://org/name."
_TORCH_HELP = "A torch.save or safetensors file, a model folder, or hf://org/name."
Checkpoint = Annotated[str | None, typer.Argument(metavar="CHECKPOINT", help=_ANY_HELP, show_default=False)]
Checkpoints = Annotated[list[str] | None, typer.Argument(metavar="CHECKPOINT...", help=_ANY_HELP, show_default=False)]
TorchCheckpoint = Annotated[str | None, typer.Argument(metavar="CHECKPOINT", help=_TORCH_HELP, show_default=False)]

# Plain help: Rich's takes longer to import than the rest of `--help` takes to run.
app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@dataclass(frozen=True, eq=False, repr=False)
class _Printing(Settings):
    json: bool = switch("Print the report as one JSON object.")
    verbose: bool = switch("List every tensor, describe the model, and show tracebacks.", short="-v")


@cache
def _parameter(keyword: str, setting: Field[Any]) -> inspect.Parameter:
    """A flag is None unless it is given, so that the spec's value stands."""
    flag, name = setting.metadata["flag"], keyword.replace("_", "-")
    declared = get_args(setting.type)[0] if marks(setting) else setting.type
    plain = next((kind for kind in (bool, int, float) if declared in (kind, kind | None)), str)
    kind: Any = list[str] if flag.repeats else plain
    spellings = [*filter(None, [flag.short]), f"--{name}" + f"/--no-{name}" * flag.negates]
    option = typer.Option(*spellings, help=flag.help, metavar=flag.metavar, show_default=False)
    annotation: Any = Annotated[kind | None, option]
    return inspect.Parameter(keyword, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def command(function: Command) -> Command:
    """Show Typer the command's flags in the place of its `**flags`."""
    groups = (*COMMANDS[function.__name__], _Printing)
    parameters = [next(iter(inspect.signature(function).parameters.values()))]
    flags = {keyword: setting for group in groups for keyword, setting in flags_of(group).items()}
    parameters += [_parameter(*entry) for entry in flags.items()]
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return app.command()(function)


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


@command
def sparsify(checkpoint: Checkpoint = None, **flags: Any) -> int:
    """Zero weights in an N:M or unstructured pattern.

    Writes model.sparse.pt beside model.pt and prints the density report.
    """
    return run_job("sparsify", [checkpoint], flags)


@command
def slim(checkpoint: TorchCheckpoint = None, **flags: Any) -> int:
    """Remove channels and write a smaller model.

    Writes model.slim.pt beside model.pt. Give --speedup or --max-drop, or one of --keep, --macs, --params and --cfg.
    """
    return run_job("slim", [checkpoint], flags)


@command
def finetune(checkpoint: TorchCheckpoint = None, **flags: Any) -> int:
    """Train a checkpoint, holding its masks.

    Writes model.tuned.pt beside model.pt. Under torchrun it trains in every process.
    """
    return run_job("finetune", [checkpoint], flags)


@command
def report(checkpoints: Checkpoints = None, **flags: Any) -> int:
    """Measure and check checkpoints."""
    return run_job("report", checkpoints or [None], flags)


@command
def export(checkpoint: TorchCheckpoint = None, **flags: Any) -> int:
    """Write a model for a runtime, quantize it, convert it, or pack it.

    The suffix of -o picks the format: .onnx, .pt2, .pt, .safetensors, or none for a folder.
    """
    return run_job("export", [checkpoint], flags)


@command
def restore(checkpoint: Checkpoint = None, **flags: Any) -> int:
    """Put back the weights that sparsify removed.

    Needs the file that `sparsify --keep-removed` wrote, or Apex ASP's buffers.
    """
    return run_job("restore", [checkpoint], flags)
