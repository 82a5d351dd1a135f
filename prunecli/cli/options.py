"""The flags that several commands share."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

Command = Callable[..., int]
CHECKPOINT_HELP = "A torch.save, safetensors or ONNX file, a model folder, or hf://org/name."
DATA_HELP = "An image folder, .npz, .safetensors, .txt, .jsonl, or file.py:function."
_GLOB_HELP = "a glob on tensor or module names, or type:Linear. Repeatable."
Checkpoint = Annotated[str | None, typer.Argument(metavar="CHECKPOINT", help=CHECKPOINT_HELP, show_default=False)]


_TORCH_HELP = "A torch.save or safetensors file, a model folder, or hf://org/name."
TorchCheckpoint = Annotated[str | None, typer.Argument(metavar="CHECKPOINT", help=_TORCH_HELP, show_default=False)]


def flag(
    name: str, kind: Any, metavar: str | None, help: str, short: str = "", opposite: str = ""
) -> inspect.Parameter:
    """A flag that is None unless given, so that the spec's value stands. It becomes the keyword `name`."""
    spellings = [*filter(None, [short]), "--" + name.replace("_", "-") + opposite]
    option = typer.Option(*spellings, help=help, metavar=metavar, show_default=False)
    annotation: Any = Annotated[kind | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def with_flags(*flags: inspect.Parameter) -> Callable[[Command], Command]:
    """Show Typer these flags in the place of a command's `**flags`."""

    def decorate(command: Command) -> Command:
        parameters = [next(iter(inspect.signature(command).parameters.values())), *flags]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


WRITING = (
    flag("output", str, "PATH", "Where to write; a suffix of another format converts.", "-o"),
    flag("force", bool, None, "Replace an earlier output of prunecli's."),
    flag("dry_run", bool, None, "Print the report and write nothing."),
)
LAYERS = (
    flag("include", list[str], "GLOB", f"Only these: {_GLOB_HELP}"),
    flag("exclude", list[str], "GLOB", f"Not these: {_GLOB_HELP}"),
)
MODEL = (
    flag("model", str, "MODEL", "timm:NAME, torchvision:NAME, cfg, or file.py:Class."),
    flag("model_arg", list[str], "KEY=VALUE", "An argument for the model. Repeatable."),
    flag("input_shape", list[str], "SIZES", "With the batch, as 1,3,224,224. Repeat for several inputs."),
    flag("slimmed", bool, None, "The checkpoint was slimmed from this model, though no manifest says so."),
    flag("trust_pickle", bool, None, "Open a pickled module, which runs its code."),
    flag("device", str, "DEVICE", "cpu, cuda, mps or auto."),
    flag("dtype", str, "TYPE", "To compute in, and of an exported graph. A checkpoint keeps its types."),
)
DATA = (
    flag("val", str, "DATA", f"Data to score on. {DATA_HELP}"),
    flag("classes", str, "FILE", "The class names in output order."),
    flag("seq_len", int, "N", "Tokens in a window of text. Default: 512."),
    flag("batch_size", int, "N", "Samples in a batch.", "-b"),
    flag("metric", str, "CODE", "Your own score, as file.py:function."),
    flag("divide_by", float, "N", "Divide pixels or arrays by this: 255, or 1 to leave them as they are."),
    flag("trust_data", bool, None, "Use samples that are unlike those the model's BatchNorms have seen."),
)
CALIBRATION = (
    flag("calibration", str, "DATA", f"Unlabelled samples to repair the pruned model with. {DATA_HELP}"),
    flag("samples", int, "N", "How many of them to use. Default: 256, or 16,384 tokens; 4x that at best effort."),
    flag("effort", str, "LEVEL", "fast, default or best."),
)
COMMON = (
    flag("key", str, "KEY", "Which state dict of a training checkpoint to use."),
    flag("seed", int, "N", "Seed for anything random. Default: 0."),
    flag("config", str, "FILE", "The spec. Default: ./prunecli.yaml.", "-c"),
    flag("no_config", bool, None, "Ignore ./prunecli.yaml."),
    flag("json", bool, None, "Print the report as one JSON object."),
    flag("quiet", bool, None, "Print only errors and failed checks.", "-q"),
    flag("verbose", bool, None, "List every tensor, and show tracebacks.", "-v"),
)
