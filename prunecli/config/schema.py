"""Every setting, declared once: its type, its checks, its default and, if it has one, its flag.

These are plain dataclasses, so a run without a spec file never pays for building a validator. They have no `eq` or
`repr`, since every start would pay for generating those.
"""

from collections.abc import Callable, Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Annotated, Any, NamedTuple

from prunecli.config import values
from prunecli.config.values import CODE, LIST, PATH, SettingError, at_least, one_of
from prunecli.pattern import MaskFunction

SLIM_TARGETS = ("keep", "macs", "params", "cfg", "speedup")
GRAPH_OPTIONS = ("fixed_batch", "dynamic_size")
ONNX_OPTIONS = ("int8", "max_drop", "opset", "input_names", "output_names")
_DATA_KINDS = "A folder of images or audio, a data.yaml, a table, a text, arrays, or file.py:function."
_GLOB = "a glob on tensor or module names, or type:Linear. Repeatable."

# A type's annotations are the checks on its value, and marks that say how a spec file writes it.
Share = Annotated[float | None, values.share]
Count = Annotated[int | None, at_least(1)]
Amount = Annotated[float | None, at_least(0)]
Fraction = Annotated[float | None, at_least(0, below=1)]
Globs = Annotated[tuple[str, ...], LIST]
File = Annotated[str | None, PATH]
Function = Annotated[str | Callable[..., Any] | None, CODE]
Dataset = Annotated[Any, PATH, CODE]  # a data reference, a Dataset or a DataLoader
Scope = Annotated[str | None, one_of("layer", "global")]


class Flag(NamedTuple):
    metavar: str | None  # None for a switch
    help: str
    keyword: str = ""  # if that is not the setting's name
    short: str = ""
    repeats: bool = False
    negates: bool = False  # it has a `--no-` form


def flag(metavar: str | None, help: str, default: Any = None, **options: Any) -> Any:
    """A setting that is also a flag of the command, and a keyword of its function."""
    metadata = {"flag": Flag(metavar, help, **options)}
    return (
        field(default_factory=dict, metadata=metadata) if default == {} else field(default=default, metadata=metadata)
    )


def switch(help: str, **options: Any) -> Any:
    return flag(None, help, False, **options)


def marks(setting: Field[Any]) -> tuple[Any, ...]:
    return getattr(setting.type, "__metadata__", ())


@dataclass(frozen=True, eq=False, repr=False)
class Settings:
    def validate(self) -> None:
        """Raise a SettingError for a value that has the right type but makes no sense."""
        for setting in fields(self):
            if (value := getattr(self, setting.name)) is not None:
                for check in filter(callable, marks(setting)):
                    check(setting.name, value)


@dataclass(frozen=True, eq=False, repr=False)
class Section(Settings):
    checkpoint: File = None
    key: str | None = flag("KEY", "Which state dict of a training checkpoint to use.")
    seed: Annotated[int | None, values.seed] = flag("N", "Seed for anything random. Default: 0.")


@dataclass(frozen=True, eq=False, repr=False)
class WritingSection(Section):
    output: File = flag("PATH", "Where to write; a suffix of another format converts.", short="-o")


@dataclass(frozen=True, eq=False, repr=False)
class LayerGlobs(Section):
    include: Globs = flag("GLOB", f"Only these: {_GLOB}", (), repeats=True)
    exclude: Globs = flag("GLOB", f"Not these: {_GLOB}", (), repeats=True)


@dataclass(frozen=True, eq=False, repr=False)
class Selection(LayerGlobs):
    """Which tensors count as prunable, and along which axis."""

    parameters: Globs = ()
    axes: Mapping[str, int] = field(default_factory=dict)
    input_multiple: Count = None
    output_multiple: Count = None


@dataclass(frozen=True, eq=False, repr=False)
class TimingSection(Section):
    runtime: Annotated[str | None, one_of("torch", "onnxruntime")] = flag(
        "NAME", "To time in: torch (default) or onnxruntime (default for .onnx)."
    )
    threads: Annotated[int | None, at_least(1, below=1025)] = flag("N", "To time with. Default: all cores.")


@dataclass(frozen=True, eq=False, repr=False)
class PruningSpec(WritingSection, LayerGlobs):
    effort: Annotated[str, one_of("fast", "default", "best")] = flag("LEVEL", "fast, default or best.", "default")
    max_drop: Amount = None


@dataclass(frozen=True, eq=False, repr=False)
class SparsifySpec(Selection, PruningSpec):
    pattern: Annotated[str | MaskFunction, CODE, values.pattern] = flag(
        "PATTERN", "m4n2_1d (default), N:M, m4n2_2d_best, m4n2_2d_greedy, unstructured, or code.", "m4n2_1d"
    )
    patterns: Annotated[Mapping[str, str | float], CODE, values.layer_patterns] = field(default_factory=dict)
    density: Share = flag("SHARE", "For unstructured: the share of weights to keep.")
    scope: Scope = flag("layer|global", "For unstructured: a threshold a layer (default), or one.")
    importance: Annotated[str | None, one_of("magnitude", "random", "reconstruction", "wanda")] = flag(
        "NAME", "magnitude (default) or random; with --calibration, reconstruction (default) or wanda."
    )
    permute: bool = switch(
        "Reorder channels first, so that N:M keeps more. Needs the model. Breaks adapters made for the old order.",
        negates=True,
    )
    max_drop: Amount = flag("POINTS", "Leave dense the layers that it takes to lose no more than this on --val.")
    keep_removed: bool = switch("Write the removed values to OUTPUT.removed, for `restore`.")
    remask: bool = switch("Restore the removed values first, then prune.")


@dataclass(frozen=True, eq=False, repr=False)
class SlimSpec(TimingSection, PruningSpec):
    speedup: Annotated[float | None, at_least(1)] = flag("X", "The best model that measures X times as fast here.")
    max_drop: Amount = flag("POINTS", "The fastest model that loses no more on --val. With a target, a condition.")
    keep: Share = flag("SHARE", "Keep this share of the channels: 0.7 keeps 70%.")
    macs: Share = flag("SHARE", "Keep at most this share of the multiply-accumulates.")
    params: Share = flag("SHARE", "Keep at most this share of the parameters.")
    cfg: Annotated[Any, values.cfg] = flag("WIDTHS", "Slim to these widths, as 4,A,11,A.")
    cut: Annotated[Any, values.cut] = flag(
        "KINDS",
        "What may go: channels,heads,experts,blocks,hidden. Default: channels; with --calibration, all that pays.",
    )
    layers: Annotated[Mapping[str, float], values.layer_shares] = field(default_factory=dict)
    importance: Annotated[Function, one_of("bn", "l2", "l1", "ln", "random", "reconstruction", "file.py:function")] = (
        flag(
            "NAME",
            "bn, l2, l1, ln, random, reconstruction (default with --calibration) or code. Default: bn, else l2.",
        )
    )
    scope: Scope = flag("global|layer", "One ranking (default), or the same share of every layer.")
    round_to: Count = flag("N", "Round widths to this multiple. Default: 8 from 32, 16 from 128.")

    @property
    def is_timed(self) -> bool:
        """Whether measured time is what the cut saves."""
        has_target = any(getattr(self, key) is not None for key in SLIM_TARGETS)
        return self.speedup is not None or (self.max_drop is not None and not has_target)

    def validate(self) -> None:
        first, *others = [key for key in SLIM_TARGETS if getattr(self, key) is not None] or ["keep"]
        if others:
            raise SettingError(others[0], f"and {first} are both targets. Give one of them.")
        is_counted = self.keep is not None or self.cfg is not None
        if is_counted and self.cut is not None and set(values.cut_kinds(self.cut)) != {"channels"}:
            raise SettingError(
                "cut", f"names more than channels, which is all that {first} counts. Use macs or params."
            )
        super().validate()


@dataclass(frozen=True, eq=False, repr=False)
class FinetuneSpec(WritingSection):
    epochs: Count = flag("N", "Passes over the data.")
    steps: Count = flag("N", "Optimizer steps, instead of epochs.")
    lr: Amount = flag("RATE", "The peak learning rate.")
    bn_l1: Annotated[float | str | None, values.strength] = flag("S|auto", "Pull BatchNorm scales to zero, for slim.")
    teacher: Annotated[Any, PATH] = flag("CHECKPOINT", "Distil from this dense checkpoint.")
    loss: Annotated[Function, values.code] = flag("CODE", "Your own loss(model, batch), as file.py:function.")
    grad_accum: Annotated[int, at_least(1)] = flag("N", "Batches in a step.", 1)
    from_scratch: bool = switch("Start from new weights.")
    optimizer: Annotated[str | None, CODE, one_of("sgd", "adamw", "adam", "package.module:Class")] = None
    momentum: Annotated[float, at_least(0, below=1)] = 0.9
    weight_decay: Amount = None
    schedule: Annotated[str, one_of("linear", "cosine", "constant")] = "linear"
    warmup: Fraction = None
    clip: Amount = None
    label_smoothing: Fraction = None
    teacher_weight: Annotated[float, values.share] = 0.5
    temperature: Amount = None
    precision: Annotated[str, one_of("auto", "float32", "bfloat16", "float16")] = "auto"
    parallel: Annotated[str, one_of("auto", "ddp", "fsdp")] = "auto"

    def validate(self) -> None:
        if self.epochs is not None and self.steps is not None:
            raise SettingError("steps", "and epochs both set the length. Give one of them.")
        super().validate()


@dataclass(frozen=True, eq=False, repr=False)
class ReportSpec(TimingSection, Selection):
    check: Annotated[str | None, values.check] = flag("PATTERN", "Exit 1 unless every eligible tensor holds it.")
    max_density: Share = flag("SHARE", "Exit 1 if the eligible tensors are denser.")
    baseline: Annotated[Any, PATH] = flag("CHECKPOINT", "The checkpoint to compare with.")
    max_drop: Amount = flag("POINTS", "Exit 1 if the score on --val falls further below the baseline's.")
    latency: bool = switch("Time the model, and the baseline in turns with it.")
    max_latency: Amount = flag("MS", "Exit 1 if the median run takes more milliseconds.")
    min_speedup: Amount = flag("X", "Exit 1 unless it measures X times as fast as the baseline.")
    max_macs: Share = flag("SHARE", "Exit 1 if it has more than this share of the baseline's MACs.")

    @property
    def is_timed(self) -> bool:
        return self.latency or self.max_latency is not None or self.min_speedup is not None


@dataclass(frozen=True, eq=False, repr=False)
class ExportSpec(WritingSection):
    pack: bool = switch("Store N:M weights as values and indices: 56% of the bytes at 16 bits.")
    apex_masks: bool = switch("Add the mask buffers that Apex ASP loads.")
    int8: bool = switch("ONNX with 8-bit weights and activations. A convolutional model needs --calibration.")
    max_drop: Amount = flag("POINTS", "With --int8, leave float the layers that it takes to lose no more on --val.")
    fixed_batch: Count = flag("N", "Fix the graph's batch size. Default: any.")
    dynamic_size: bool = switch("Let the sides of images, or the length of signals, vary too.")
    opset: Annotated[int | None, at_least(11, below=100)] = flag("N", "The ONNX opset. Default: the exporter's.")
    input_names: Annotated[Any, values.names] = flag("NAME,...", "For the ONNX graph's inputs, in order.")
    output_names: Annotated[Any, values.names] = flag("NAME,...", "For its outputs.")


@dataclass(frozen=True, eq=False, repr=False)
class RestoreSpec(WritingSection):
    removed: File = flag("FILE", "The removed values. Default: CHECKPOINT.removed.")


@dataclass(frozen=True, eq=False, repr=False)
class ModelSpec(Settings):
    ref: Function = flag("MODEL", "timm:NAME, torchvision:NAME, cfg, or file.py:Class.", keyword="model")
    args: Mapping[str, Any] = flag(
        "KEY=VALUE", "An argument for the model. Repeatable.", {}, keyword="model_arg", repeats=True
    )
    input_shape: Annotated[Any, values.shapes] = flag(
        "SIZES", "With the batch, as 1,3,224,224. Repeat for several inputs.", repeats=True
    )
    example_inputs: Annotated[Any, CODE] = None
    blocks: Globs = ()
    unrelated: Globs = ()
    slimmed: bool = switch("The checkpoint was slimmed from this model, though no manifest says so.")
    trust_pickle: bool = switch("Open a pickled module, which runs its code.")
    device: str | None = flag("DEVICE", "cpu, cuda, mps or auto.")
    dtype: Annotated[str | None, one_of("float32", "bfloat16", "float16", "float64")] = flag(
        "TYPE", "To compute in, and of an exported graph. A checkpoint keeps its types."
    )


@dataclass(frozen=True, eq=False, repr=False)
class ValidationData(Settings):
    val: Dataset = flag("DATA", f"Data to score on; without labels, against the dense model. {_DATA_KINDS}")
    classes: Annotated[Any, PATH] = flag("FILE", "The class names in output order.")
    columns: Annotated[Any, values.columns] = flag(
        "ROLE=NAME,...", "Which columns or keys hold what, as text=sentence,label=y, where their names do not tell."
    )
    ignore_label: Annotated[int | None, at_least(0, below=1 << 16)] = flag(
        "N", "The value of a mask's pixels that have no class. Default: 255."
    )
    seq_len: Annotated[int | None, at_least(2)] = flag("N", "Tokens in a window of text. Default: 512.")
    batch_size: Count = flag("N", "Samples in a batch.", short="-b")
    metric: Annotated[Function, values.code] = flag("CODE", "Your own score, as file.py:function.")
    divide_by: Annotated[float | None, at_least(1e-30)] = flag(
        "N", "Divide pixels or arrays by this: 255, or 1 to leave them as they are."
    )
    trust_data: bool = switch("Use samples that are unlike those the model's BatchNorms have seen.")


@dataclass(frozen=True, eq=False, repr=False)
class CalibrationData(Settings):
    calibration: Dataset = flag(
        "DATA", f"Unlabelled samples to repair the pruned model with, or `synthetic` if you have none. {_DATA_KINDS}"
    )
    samples: Count = flag(
        "N", "How many of them to use. Default: 256, or 16,384 tokens; more for slim's short lines and at best effort."
    )


@dataclass(frozen=True, eq=False, repr=False)
class TrainingData(Settings):
    train: Dataset = flag("DATA", _DATA_KINDS)


@dataclass(frozen=True, eq=False, repr=False)
class DataSpec(CalibrationData, ValidationData, TrainingData):
    task: Annotated[str | None, one_of("classification", "language", "regression", "features")] = None
    output: str | None = None
    workers: Annotated[int | None, at_least(0)] = None
    tokenizer: File = None
    sample_rate: Count = None
    size: Count = None
    resize: Count = None
    interpolation: Annotated[str | None, one_of("bilinear", "bicubic", "nearest", "lanczos")] = None
    mean: Annotated[tuple[float, ...], LIST] = ()
    std: Annotated[tuple[float, ...], LIST, values.divisors] = ()
    augment: bool | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Spec(Section):
    sections: Annotated[frozenset[str], values.DERIVED] = frozenset()  # that the file has
    data: DataSpec = field(default_factory=DataSpec)
    export: ExportSpec = field(default_factory=ExportSpec)
    finetune: FinetuneSpec = field(default_factory=FinetuneSpec)
    model: ModelSpec = field(default_factory=ModelSpec)
    slim: SlimSpec = field(default_factory=SlimSpec)
    sparsify: SparsifySpec = field(default_factory=SparsifySpec)
    report: ReportSpec = field(default_factory=ReportSpec)
    restore: RestoreSpec = field(default_factory=RestoreSpec)


# The rest are of one run, and no spec holds them.
@dataclass(frozen=True, eq=False, repr=False)
class Options(Settings):
    config: File = flag("FILE", "The spec. Default: ./prunecli.yaml.", short="-c")
    no_config: bool = switch("Ignore ./prunecli.yaml.")
    quiet: bool = switch("Print only errors and failed checks.", short="-q")


@dataclass(frozen=True, eq=False, repr=False)
class WritingOptions(Options):
    force: bool = switch("Replace an earlier output of prunecli's.")
    dry_run: bool = switch("Print the report and write nothing.")


@dataclass(frozen=True, eq=False, repr=False)
class TrainingOptions(WritingOptions):
    resume: bool = switch("Go on with an interrupted run.")


@dataclass(frozen=True, eq=False, repr=False)
class PageOptions(Options):
    html: File = flag("FILE", "Write a self-contained page with charts.")
    markdown: File = flag("FILE", "Write a summary for a pull request or a CI job.")


# The settings whose flags each command takes.
COMMANDS: Mapping[str, tuple[type[Settings], ...]] = {
    "sparsify": (SparsifySpec, CalibrationData, ModelSpec, ValidationData, WritingOptions),
    "slim": (SlimSpec, CalibrationData, ModelSpec, ValidationData, WritingOptions, PageOptions),
    "finetune": (TrainingData, FinetuneSpec, ModelSpec, ValidationData, TrainingOptions),
    "report": (ReportSpec, ModelSpec, ValidationData, PageOptions),
    "export": (ExportSpec, CalibrationData, ModelSpec, ValidationData, WritingOptions),
    "restore": (RestoreSpec, ModelSpec, ValidationData, WritingOptions),
}


def flags_of(group: type[Settings]) -> dict[str, Field[Any]]:
    """By keyword, those of the class itself before those that it inherits."""
    names = [name for base in group.__mro__ for name in vars(base).get("__annotations__", ())]
    settings = sorted((item for item in fields(group) if item.metadata), key=lambda item: names.index(item.name))
    return {item.metadata["flag"].keyword or item.name: item for item in settings}
