"""One batch through the dense model, to learn how it can best be run and what each block will cost."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from prunecli.calibrate.forward.activations import starts_with_class_token
from prunecli.calibrate.forward.events import Entry, Event, Exit, Listener, Normalising, Use, Watcher, announcing
from prunecli.calibrate.forward.im2col import arranged, row_count
from prunecli.calibrate.forward.pair import make_pair
from prunecli.calibrate.forward.runner import Runner
from prunecli.calibrate.gradient.losses import floats_in
from prunecli.calibrate.samples import Samples, size_of
from prunecli.config.schema import ModelSpec
from prunecli.errors import InputError, trying
from prunecli.models.binding import first_names
from prunecli.models.inputs import Inputs, tensors_in
from prunecli.models.loader import pick_device
from prunecli.models.model import Model
from prunecli.training.evaluation import describe_batch
from prunecli.training.objective import CPU_BFLOAT16_FROM
from prunecli.usercode import blame

_RESIDENT_ELEMENTS, _FEWEST_SAMPLES = 3 << 27, 8
_LAST_PART = 3  # a third
_TOLERANCE = 0.05  # of the outputs' spread; pruning itself moves them several times as far


@dataclass(frozen=True)
class LayerProfile:
    block: str | None
    rows: int  # in a batch
    groups: int
    outputs: int  # of a group
    columns: int

    @property
    def macs(self) -> int:
        return self.rows * self.groups * self.outputs * self.columns


@dataclass(eq=False)
class Profile:
    runner: Runner
    layers: dict[tuple[str, float], LayerProfile] = field(default_factory=dict)
    visits: Counter[tuple[str, float]] = field(default_factory=Counter)  # of layers, norms and blocks
    normalised: dict[str | None, str] = field(default_factory=dict)  # by weight, the BatchNorm right after it
    skips: dict[str, str] = field(default_factory=dict)  # by weight, which of its `Use.streams` its output is added to
    elements: dict[str, int] = field(default_factory=dict)  # by block in running order, its largest activation
    mutating: set[str] = field(default_factory=set)  # blocks that change their input in place
    sequence: list[tuple[str, bool]] = field(default_factory=list)  # each event's name, and whether it is an Exit
    outputs: list[torch.Tensor] = field(default_factory=list)
    has_class_token: bool = False
    takes_images: bool = False
    ends_in_linear: bool = False  # the model's first output is what its last Linear layer made
    head: str | None = None  # the weight whose outputs are the model's scores for its classes
    lacks_classes: bool = False  # the samples are too few to show most of those

    @property
    def macs(self) -> int:
        return sum(layer.macs * self.visits[place] for place, layer in self.layers.items())

    @property
    def deep_blocks(self) -> list[str]:
        """Those with several layers, in running order."""
        sizes = Counter(layer.block for layer in self.layers.values())
        return [block for block in self.elements if sizes[block] > 1]

    @property
    def late_vit_blocks(self) -> list[str]:
        """A vision transformer's last blocks. Their units stand for single concepts, most of which no sample shows,
        and whatever lowers the error on the samples' tokens there lets those units fade."""
        blocks = self.deep_blocks if self.has_class_token and self.takes_images else []
        return blocks[len(blocks) - len(blocks) // _LAST_PART :]


def with_head(profile: Profile, samples: Samples) -> Profile:
    """For a model that is known to give one class to each sample."""
    scores = profile.outputs[0]
    for (name, _), layer in list(profile.layers.items())[-1:] if profile.ends_in_linear else ():
        if scores.shape == (layer.rows, layer.outputs) and layer.outputs > 1 and profile.visits[name, 0.0] == 1:
            return replace(profile, head=name, lacks_classes=2 * layer.outputs > samples.count)
    return profile


def affordable(samples: Samples, profile: Profile) -> int:
    """How many samples' activations are reasonable to hold at once. A model's head gets them one batch at a time."""
    sizes = list(profile.elements.values())
    each = max(sizes[:-1] or sizes, default=1) * len(samples.held) / samples.held_count
    return max(int(_RESIDENT_ELEMENTS / max(each, 1)), _FEWEST_SAMPLES)


def profile_model(model: Model, samples: Samples, settings: ModelSpec) -> Profile:
    device = pick_device(settings.device or ("cuda" if torch.cuda.is_available() else None)) or model.device
    is_double = any(tensor.dtype == torch.float64 for tensor in model.module.parameters())
    plain = Runner(device, torch.float64 if is_double else torch.float32, model.info.options)
    batch = samples.held[0]
    with blame(f"Running the model on {describe_batch(batch.values, samples.name)}"):
        profile = _profile(model, plain, batch)
    if not any(output.isfinite().any() for output in profile.outputs):
        raise InputError(f"The model returns no finite numbers for {samples.name}. Check the checkpoint and the data.")
    if is_double or profile.macs < CPU_BFLOAT16_FROM * size_of(batch):
        return profile
    has_bfloat16 = (
        torch.cuda.is_bf16_supported(False) if device.type == "cuda" else torch.cpu._is_avx512_bf16_supported()
    )
    is_narrow = has_bfloat16 and device.type in ("cpu", "cuda") and settings.dtype not in ("float32", "float64")
    has_maps = any(tensor.ndim == 4 for tensor in model.module.parameters())
    for autocast, channels_last in dict.fromkeys([(is_narrow, has_maps), (is_narrow, False), (False, has_maps)]):
        with trying():  # such as a `view` that needs the usual layout
            runner = replace(profile.runner, autocast=torch.bfloat16 if autocast else None, channels_last=channels_last)
            if runner == profile.runner or _agree(_profile(model, runner, batch).outputs, profile.outputs):
                profile.runner = runner
                break
    return profile


def _agree(outputs: list[torch.Tensor], expected: list[torch.Tensor]) -> bool:
    actual, wanted = (torch.atleast_1d(tensors[0]).float().nan_to_num(0, 0, 0) for tensors in (outputs, expected))
    spread = wanted - (wanted.flatten(0, -2).mean(0) if wanted.ndim > 1 else wanted.mean())
    return actual.shape == wanted.shape and bool(torch.dist(actual, wanted) <= _TOLERANCE * spread.norm())


class _SkipFinder(Watcher):
    def __init__(self, module: torch.nn.Module, listener: Listener, skips: dict[str, str]) -> None:
        super().__init__(module, listener)
        self.skips = skips
        self.last: tuple[Use, torch.Tensor] | None = None

    def tracked(self, use: Use, output: torch.Tensor) -> torch.Tensor:
        self.last = use, output
        return output

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if self.last and "add" in getattr(func, "__name__", "") and len(args) == 2 and all(map(torch.is_tensor, args)):
            use, output = self.last
            for added, skip in (args, args[::-1]):
                if added.data_ptr() == output.data_ptr() and added.is_contiguous() and added.shape == skip.shape:
                    self.skips.update((use.name, kind) for kind, stream in use.streams.items() if stream is skip)
        return super().__torch_function__(func, types, args, kwargs)


def _profile(model: Model, runner: Runner, batch: Inputs) -> Profile:
    profile, pair = Profile(runner), make_pair(model, runner)
    pair.load(first_names(model.module).keys() - model.absent, {})
    inside: list[tuple[str, list[tuple[torch.Tensor, int]]]] = []

    def listen(event: Event) -> None:
        block = inside[-1][0] if inside else None
        if torch.is_inference_mode_enabled():
            raise InputError("The model's forward enters inference mode, where it cannot be calibrated. Remove that.")
        pair.follow(event)
        profile.sequence.append((event.name, isinstance(event, Exit)))
        if not isinstance(event, Exit):
            profile.visits[event.name, event.start if isinstance(event, Use) else 0.0] += 1
        if isinstance(event, Entry):
            profile.elements.setdefault(event.name, 0)
            inside.append((event.name, [(tensor, tensor._version) for tensor in tensors_in(event.inputs.values)]))
        elif isinstance(event, Exit):
            if any(tensor._version != version for tensor, version in inside.pop()[1]):
                profile.mutating.add(event.name)
        elif isinstance(event, Normalising):
            profile.normalised[event.after] = event.name
        else:
            shape = arranged(event.weight, event.convolution).flatten(2).shape
            layer = LayerProfile(block, row_count(event.x, event.convolution), *shape)
            if event.convolution is None and size_of(batch) > 1:
                profile.has_class_token |= starts_with_class_token(event.x, size_of(batch))
            profile.layers.setdefault((event.name, event.start), layer)
            if block is not None:
                profile.elements[block] = max(profile.elements[block], event.x.numel(), layer.macs // layer.columns)

    with announcing(pair.dense, model.info), (finder := _SkipFinder(pair.dense, listen, profile.skips)):
        batch = runner.prepared(batch, copy=True)
        output = replace(runner, changes_input=False)(pair.dense, batch)
    profile.runner = replace(runner, changes_input=any(tensor._version for tensor in tensors_in(batch.values)))
    pair.release(pair.dense_tensors)  # now, not when the collector finds them
    profile.takes_images = any(tensor.ndim > 3 for tensor in floats_in(batch.values))
    profile.outputs = floats_in(output)
    if finder.last and profile.outputs:
        use, made = finder.last
        profile.ends_in_linear = use.convolution is None and made.data_ptr() == profile.outputs[0].data_ptr()
    return profile
