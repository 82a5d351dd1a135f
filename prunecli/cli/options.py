"""The flags that several commands share."""

from typing import Annotated, Any

import typer


def option(*names: str, help: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


CHECKPOINT_HELP = "A torch.save or safetensors file, a model folder, or hf://org/name."
Checkpoint = Annotated[
    str | None, typer.Argument(metavar="CHECKPOINT", help=CHECKPOINT_HELP, show_default=False)
]
Config = Annotated[
    str | None, option("-c", "--config", metavar="FILE", help="The spec. Default: ./prunecli.yaml.")
]
NoConfig = Annotated[bool, option("--no-config", help="Ignore ./prunecli.yaml.")]
Json = Annotated[bool, option("--json", help="Print the report as one JSON object.")]
Quiet = Annotated[bool, option("-q", "--quiet", help="Print only errors and failed checks.")]
Verbose = Annotated[bool, option("-v", "--verbose", help="List every tensor, and show tracebacks.")]
Key = Annotated[str | None, option("--key", metavar="KEY", help="Which state dict to use. Default: all.")]
Seed = Annotated[int | None, option("--seed", metavar="N", help="Seed for anything random. Default: 0.")]

Output = Annotated[
    str | None,
    option("-o", "--output", metavar="PATH", help="Where to write; a suffix of another format converts."),
]
Force = Annotated[bool, option("--force", help="Replace an existing output.")]
DryRun = Annotated[bool, option("--dry-run", help="Print the report and write nothing.")]

_GLOB_HELP = "a glob on tensor or module names, or type:Linear. Repeatable."
Include = Annotated[list[str] | None, option("--include", metavar="GLOB", help=f"Only these: {_GLOB_HELP}")]
Exclude = Annotated[list[str] | None, option("--exclude", metavar="GLOB", help=f"Not these: {_GLOB_HELP}")]

Model = Annotated[
    str | None, option("--model", metavar="MODEL", help="timm:NAME, torchvision:NAME, cfg, or file.py:Class.")
]
ModelArg = Annotated[
    list[str] | None,
    option("--model-arg", metavar="KEY=VALUE", help="An argument for the model. Repeatable."),
]
InputShape = Annotated[
    list[str] | None,
    option(
        "--input-shape", metavar="SIZES", help="With the batch, as 1,3,224,224. Repeat for several inputs."
    ),
]
TrustPickle = Annotated[
    bool | None, option("--trust-pickle", help="Open a pickled module, which runs its code.")
]
Device = Annotated[str | None, option("--device", metavar="DEVICE", help="cpu, cuda, mps or auto.")]
Dtype = Annotated[
    str | None, option("--dtype", metavar="TYPE", help="To compute in; the output keeps its types.")
]

DATA_HELP = "An image folder, .npz, .safetensors, .txt, .jsonl, or file.py:function."
Val = Annotated[str | None, option("--val", metavar="DATA", help=f"Data to score on. {DATA_HELP}")]
Classes = Annotated[str | None, option("--classes", metavar="FILE", help="The class names in output order.")]
SeqLen = Annotated[
    int | None, option("--seq-len", metavar="N", help="Tokens in a window of text. Default: 512.")
]
BatchSize = Annotated[int | None, option("-b", "--batch-size", metavar="N", help="Samples in a batch.")]
Metric = Annotated[
    str | None, option("--metric", metavar="CODE", help="Your own score, as file.py:function.")
]
