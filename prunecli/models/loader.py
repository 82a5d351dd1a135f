"""A checkpoint and the model settings to a module that holds the checkpoint's weights."""

import copy
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn

from prunecli.checkpoint.live import read_module, to_torch
from prunecli.checkpoint.manifest import Manifest
from prunecli.checkpoint.table import Checkpoint
from prunecli.checkpoint.tensor import Shape, Tensor
from prunecli.errors import InputError, some_of
from prunecli.models import huggingface
from prunecli.models.binding import Binding, bind, mismatch, resized, shape_problems, tensors_of
from prunecli.models.inputs import Inputs, as_inputs, default_shape, random_inputs
from prunecli.models.reference import build, find_factory, is_registered, plain_arguments, takes
from prunecli.models.resize import assign
from prunecli.spec import ModelSpec, shapes_of
from prunecli.usercode import blame, importable, load_code


@dataclass(frozen=True, eq=False)
class Model:
    module: nn.Module
    copies: Sequence[Binding]  # the module holds the first
    shapes: Sequence[Shape]  # of its inputs; empty if unknown
    examples: Any  # the user's own inputs, or code that makes them
    record: Mapping[str, Any]  # what a manifest may say about it
    reference: str | None = None
    has_given_shape: bool = False
    folder: Path | None = None  # with its tokenizer or image settings

    @property
    def config(self) -> Mapping[str, Any]:
        return self.copies[0].state_dict.config

    @property
    def labels(self) -> dict[str, int]:
        """The class names that a Hugging Face model knows."""
        names = getattr(getattr(self.module, "config", None), "id2label", None) or {}
        return {name: int(label) for label, name in names.items()}

    @property
    def other_copies(self) -> str:
        return some_of([other.label for other in self.copies[1:]])

    @property
    def device(self) -> torch.device:
        return next(chain(self.module.parameters(), self.module.buffers())).device

    @property
    def can_run(self) -> bool:
        return bool(self.shapes) or self.examples is not None

    def name_on_disk(self, key: str) -> str:
        return self.copies[0].keys.get(key, key)

    def inputs(self, batch: int | None = None) -> Inputs:
        if self.examples is not None:
            return as_inputs(self.examples).copy_to(self.device)
        if not self.shapes:
            raise InputError(
                "The model's input is unknown. Add --input-shape with the batch, such as 1,3,224,224."
            )
        shapes = [(batch or shape[0], *shape[1:]) for shape in self.shapes]
        return random_inputs(self.module, shapes).copy_to(self.device)


def open_model(checkpoint: Checkpoint, settings: ModelSpec, live: nn.Module | None = None) -> Model:
    """`live` is the module that the checkpoint was read from, which holds its weights already."""
    manifest = checkpoint.manifest or Manifest()
    config = checkpoint.state_dicts[0].config
    reference, arguments = _reference(checkpoint, settings, manifest) if live is None else (live, {})
    shapes = shapes_of(settings.input_shape) or _recorded_shapes(manifest)
    holds_weights = live is not None
    if isinstance(reference, nn.Module):
        module = reference
    elif reference is not None:
        factory = find_factory(reference)
        if takes(factory, "cfg") and "cfg" not in arguments and (saved := checkpoint.cfg):
            arguments["cfg"] = list(saved)
        if reference == "cfg":
            arguments = _chain_arguments(arguments, shapes, checkpoint.state_dicts[0].tensors)
        module = build(factory, arguments, str(getattr(reference, "__name__", reference)))
    elif checkpoint.path and checkpoint.path.is_dir() and "model_type" in config:
        module, holds_weights = (
            huggingface.from_folder(checkpoint.path, config, _stored_dtype(checkpoint), arguments),
            True,
        )
    else:
        module = _unpickle(checkpoint, settings.trust_pickle)
    if isinstance(module, torch.jit.ScriptModule):
        raise InputError("A TorchScript module cannot be rebuilt. Name the Python class with --model.")

    copies = bind(module, checkpoint, by_order=reference == "cfg")
    if live is None:
        _check_fit(module, copies[0], manifest, checkpoint.source)
        assign(module, saved_values(module, copies[0], only_resized=holds_weights))
        _restore_groups(module, manifest)
        with blame("Moving the model to --device or --dtype"):
            dtype = getattr(torch, settings.dtype) if settings.dtype else None
            module.to(device=pick_device(settings.device), dtype=dtype).eval()

    name = reference if isinstance(reference, str) else None
    shapes = shapes or [shape for shape in [default_shape(module, name, config)] if shape]
    record = _record(name, arguments, shapes)
    folder = checkpoint.path if checkpoint.path and checkpoint.path.is_dir() else None
    examples = _examples(settings.example_inputs)
    return Model(module, copies, shapes, examples, record, name, settings.input_shape is not None, folder)


def fresh_model(settings: ModelSpec) -> tuple[Checkpoint, Model]:
    """A newly initialised model, and the checkpoint that it would be."""
    if settings.ref is None:
        raise InputError("--from-scratch needs a model. Add --model, or model.ref in the spec.")
    arguments, module = dict(settings.args), settings.ref
    if settings.ref == "cfg":
        arguments = _chain_arguments(arguments, shapes_of(settings.input_shape), {})
    if not isinstance(module, nn.Module):
        module = build(find_factory(settings.ref), arguments, str(settings.ref), initialise=True)
    checkpoint = read_module(module)
    model = open_model(checkpoint, settings, live=module)
    name = settings.ref if isinstance(settings.ref, str) else None
    shapes = model.shapes or [shape for shape in [default_shape(module, name, {})] if shape]
    return checkpoint, replace(model, shapes=shapes, record=_record(name, arguments, shapes), reference=name)


def _record(reference: str | None, arguments: Mapping[str, Any], shapes: Sequence[Shape]) -> dict[str, Any]:
    record: dict[str, Any] = {"input_shape": shapes} if shapes else {}
    if is_registered(reference) and plain_arguments(arguments) == arguments:
        record |= {"ref": reference, "args": arguments}
    return record


def copy_of(reference: Any) -> Any:
    if not isinstance(reference, nn.Module):
        return reference
    # Pruning hooks and weight norm leave computed weights behind, which `deepcopy` refuses.
    computed = [
        value for layer in reference.modules() for value in vars(layer).values() if torch.is_tensor(value)
    ]
    with blame("Copying the model"):
        return copy.deepcopy(reference, {id(value): value.detach() for value in computed})


def pick_device(name: str | None) -> Any:
    if name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    with blame(f"Using --device {name}"):
        return torch.tensor(float(torch.ones((), device=name)), device=name).device if name else None


def saved_values(
    module: nn.Module, binding: Binding, only_resized: bool = False
) -> dict[torch.Tensor, torch.Tensor]:
    tensors, saved = tensors_of(module), binding.state_dict.tensors
    values: dict[torch.Tensor, torch.Tensor] = {}
    for key, saved_key in binding.keys.items():
        tensor = tensors[key]
        if tensor not in values and not (only_resized and tensor.shape == binding.shape(key)):
            values[tensor] = to_torch(saved[saved_key]).to(tensor.device, tensor.dtype)
            if key in binding.masks:
                values[tensor] *= to_torch(saved[binding.masks[key]]).to(tensor.device, tensor.dtype)
    return values


def _reference(checkpoint: Checkpoint, settings: ModelSpec, manifest: Manifest) -> tuple[Any, dict[str, Any]]:
    """From the user, else from the checkpoint, which may name a registered architecture but never code."""
    config, recorded = checkpoint.state_dicts[0].config, manifest.model
    reference = settings.ref
    arguments: Any = {}
    if is_registered(recorded.get("ref")) and reference in (None, recorded["ref"]):
        reference, arguments = recorded["ref"], recorded.get("args")
    elif (
        reference is None and is_registered(f"timm:{config.get('architecture')}") and "architecture" in config
    ):
        reference, arguments = f"timm:{config['architecture']}", config.get("model_args") or {}
        if isinstance(arguments, dict) and "num_classes" in config:
            arguments = {"num_classes": config["num_classes"], **arguments}
    return reference, plain_arguments(arguments if isinstance(arguments, dict) else {}) | dict(settings.args)


def _recorded_shapes(manifest: Manifest) -> list[Shape]:
    try:
        return shapes_of(manifest.model.get("input_shape"))
    except InputError:
        return []


def _chain_arguments(
    given: Mapping[str, Any], shapes: Sequence[Shape], saved: Mapping[str, Tensor]
) -> dict[str, Any]:
    """The head's widths and the convolutions' kernel and bias show in the checkpoint."""
    if not shapes or "cfg" not in given:
        raise InputError(
            "The cfg model needs --input-shape and --model-arg cfg=32,M,64 (or the same in the spec)."
        )
    seen: dict[str, Any] = {"head": [tensor.shape[0] for tensor in saved.values() if len(tensor.shape) == 2]}
    if first := next((key for key, tensor in saved.items() if len(tensor.shape) > 2), None):
        seen |= {"kernel": saved[first].shape[-1], "bias": first.removesuffix("weight") + "bias" in saved}
    return seen | dict(given) | {"input_shape": list(shapes[0])}


def _stored_dtype(checkpoint: Checkpoint) -> torch.dtype:
    names = {tensor.dtype.name for _, tensor in checkpoint.named_tensors() if tensor.dtype.layout}
    dtype: torch.dtype = getattr(torch, names.pop()) if len(names) == 1 else torch.float32
    return dtype


def _unpickle(checkpoint: Checkpoint, trusted: bool) -> nn.Module:
    place = next((state_dict.place for state_dict in checkpoint.state_dicts if state_dict.modules), None)
    if place is None or checkpoint.path is None:
        raise InputError(
            f"{checkpoint.source} does not say which model it is. "
            "Add --model timm:NAME, torchvision:NAME, cfg or file.py:Class."
        )
    if not trusted:
        raise InputError(
            f"{checkpoint.source} is a pickled module, and opening it runs its code. "
            "Name its class with --model, or add --trust-pickle if you trust the file."
        )
    try:
        with importable(Path.cwd()), checkpoint.path.open("rb") as file:
            found = torch.load(file, map_location="cpu", weights_only=False)
    except (ImportError, AttributeError) as error:
        where = f"Run in the folder that holds it, or use --model (Python is {sys.executable})"
        raise InputError(
            f"{checkpoint.source} needs a class that cannot be imported: {error}. {where}."
        ) from error
    for part in place.split(".") if place else ():
        if isinstance(found, list | tuple):
            found = found[int(part)]
        else:
            found = found[part] if isinstance(found, Mapping) else getattr(found, part)
    assert isinstance(found, nn.Module)
    return found


def _check_fit(module: nn.Module, binding: Binding, manifest: Manifest, source: str) -> None:
    """A checkpoint may be narrower than the model where slimming can have made it so.

    Saving again drops the manifest, so the shapes must tell: slimming keeps kernels, inputs and outputs.
    """
    tensors = tensors_of(module)
    problems = shape_problems(tensors, binding)
    is_narrower = all(
        len(binding.shape(key)) == tensors[key].ndim
        and all(
            0 < saved <= own or saved == own
            for saved, own in zip(binding.shape(key), tensors[key].shape, strict=True)
        )
        for key in binding.keys
    )
    if is_narrower and all(key in manifest.slimmed for key in map(binding.name, resized(tensors, binding))):
        return
    if not is_narrower or not _could_be_slimmed(module, tensors, binding):
        raise mismatch(source, problems)


def _could_be_slimmed(module: nn.Module, tensors: Mapping[str, torch.Tensor], binding: Binding) -> bool:
    """Outputs that a layer lost, another must have lost as inputs, and the other way round."""
    lost: dict[bool, set[tuple[int, int]]] = {
        True: set(),
        False: set(),
    }  # by "is an output": size, and how many
    for key in resized(tensors, binding):
        own, saved = tensors[key].shape, binding.shape(key)
        layer = (
            module.get_submodule(key.rpartition(".")[0]) if key.endswith("weight") and len(own) > 1 else None
        )
        if layer is not None and own[2:] != saved[2:]:
            return False
        inputs_first = (
            getattr(layer, "transposed", False) or hasattr(layer, "nf") or isinstance(layer, nn.Embedding)
        )
        for axis in (0, 1) if layer is not None else ():
            if saved[axis] != own[axis]:
                lost[axis == inputs_first].add((own[axis], saved[axis]))

    # The same share is lost across a flatten or a chunk; a concatenation loses the sum of its parts.
    def is_share(first: tuple[int, int], second: tuple[int, int]) -> bool:
        return first[0] * second[1] == first[1] * second[0]

    joined = [sizes for sizes in lost[False] if not any(is_share(sizes, made) for made in lost[True])]
    unread = [made for made in lost[True] if not any(is_share(made, sizes) for sizes in lost[False])]
    return all(any(made[0] < sizes[0] for sizes in joined) for made in unread) and all(
        any(made[0] < sizes[0] for made in lost[True]) for sizes in joined
    )


def _restore_groups(module: nn.Module, manifest: Manifest) -> None:
    """A grouped convolution slimmed to one input a group, and slimmed again, has shed groups unseen."""
    for path, layer in module.named_modules():
        groups = manifest.groups.get(path)
        if groups and isinstance(layer, nn.modules.conv._ConvNd) and 0 < groups < layer.groups:
            side = "out_channels" if layer.transposed else "in_channels"
            vars(layer).update({"groups": groups, side: layer.weight.shape[1] * groups})


def _examples(given: Any) -> Any:
    if isinstance(given, str) or callable(given):
        with blame("Making the example inputs"):
            return (load_code(given) if isinstance(given, str) else given)()
    return given
