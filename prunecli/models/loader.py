"""A checkpoint and the model settings to a module that holds the checkpoint's weights."""

import copy
import inspect
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from prunecli.checkpoint.formats.folder import is_torchscript
from prunecli.checkpoint.live import mark_pruned, mark_structure, read_module
from prunecli.checkpoint.manifest import Manifest
from prunecli.checkpoint.table import Checkpoint
from prunecli.checkpoint.tensor import Shape, Tensor
from prunecli.config.schema import ModelSpec
from prunecli.config.values import shapes_of
from prunecli.errors import InputError
from prunecli.globs import Named, matching_any
from prunecli.models.adapters import describe_model, diffusers, huggingface, ultralytics
from prunecli.models.binding import bind, first_names, resized, tensors_of
from prunecli.models.copies import Bystander, find_bystanders, find_copies
from prunecli.models.fit import (
    check_constants,
    check_depth,
    check_fit,
    check_heads,
    restore_attributes,
    restore_groups,
    restore_removals,
)
from prunecli.models.info import own_matrices
from prunecli.models.inputs import Inputs, as_inputs
from prunecli.models.model import Model, saved_values, stand_in
from prunecli.models.reference import build, find_factory, is_registered, plain_arguments, saved_arguments, takes
from prunecli.models.resize import assign, refresh
from prunecli.models.state import let_layers_resize, load_the_rest
from prunecli.sparsity.lora import require_base_model
from prunecli.usercode import blame, importable, load_code


def open_model(
    checkpoint: Checkpoint,
    settings: ModelSpec,
    live: nn.Module | None = None,
    streams: bool = False,
    only_runs: bool = False,
) -> Model:
    """`live` is the module that the checkpoint was read from, which holds its weights already.

    With `streams`, a language model's blocks stay on disk: see `streaming`.
    """
    if checkpoint.is_onnx:
        raise InputError(
            f"{checkpoint.source} is an ONNX model, which prunecli can mask and measure but not rebuild. "
            "Run this on the PyTorch checkpoint, then `prunecli export` it."
        )
    manifest = checkpoint.manifest or Manifest()
    config = checkpoint.state_dicts[0].config
    reference, arguments = _reference(checkpoint, settings, manifest) if live is None else (live, {})
    shapes = shapes_of(settings.input_shape) or _recorded_shapes(manifest)
    holds_weights = live is not None
    on_disk: Mapping[str, Sequence[str]] = {}
    if isinstance(reference, nn.Module):
        module = reference
    elif reference is not None and "model_type" in config and huggingface.is_model_class(find_factory(reference)):
        module = huggingface.from_checkpoint(checkpoint, _stored_dtype(checkpoint), arguments, find_factory(reference))
        holds_weights = True
    elif reference is not None:
        factory = find_factory(reference)
        if takes(factory, "cfg") and "cfg" not in arguments and (saved := checkpoint.cfg):
            arguments["cfg"] = list(saved)
        if not is_registered(reference) and checkpoint.files:
            arguments = saved_arguments(factory, checkpoint.files[0].arguments, settings.trust_pickle) | arguments
        if reference == "cfg":
            arguments = _chain_arguments(arguments, shapes, checkpoint.state_dicts[0].tensors)
        module = build(factory, arguments, str(getattr(reference, "__name__", reference)))
    elif diffusers.is_component(config):
        module = build(diffusers.factory(config), arguments, str(config["_class_name"]))
    elif "model_type" in config:
        dtype = _stored_dtype(checkpoint)
        empty = huggingface.without_weights(config, dtype) if streams and not arguments else None
        if empty and _is_all_saved(empty, checkpoint):
            module, on_disk = empty, own_matrices(empty, settings.blocks)
        else:
            module, holds_weights = huggingface.from_checkpoint(checkpoint, dtype, arguments), True
    else:
        require_base_model(checkpoint)
        module = _unpickle(checkpoint, settings.trust_pickle)
    if isinstance(module, torch.jit.ScriptModule) and not only_runs:
        raise InputError("A TorchScript module can be scored and timed, not rebuilt. Name its class with --model.")

    restore_removals(module, checkpoint)
    best, *others = bind(module, checkpoint, by_order=reference == "cfg")
    copies = [best, *find_copies(best, others)]
    rivals = [other for other in others if other not in copies and len(other.keys) >= len(best.keys)]
    if live is None:
        absent = {key for keys in on_disk.values() for key in keys}
        let_layers_resize(module, best)
        lost_widths = check_fit(module, best, manifest, checkpoint.source)
        if module is reference and "slim" in manifest.spec:
            check_depth(module, best, checkpoint.source)
        check_heads(module, best, manifest, settings.slimmed, checkpoint.source)
        if resized(tensors_of(module), best):
            restore_attributes(module, manifest)
        mark_structure(module, manifest)
        with blame(f"Loading {checkpoint.source} into the model"):
            assign(module, saved_values(module, best, holds_weights, absent))
        check_constants(module, set() if settings.slimmed else lost_widths, manifest, checkpoint.source)
        restore_groups(module, manifest)
        if reference is not None and not holds_weights:
            load_the_rest(module, best, checkpoint.source, settings.trust_pickle)
        names = {key: [best.state_dict.prefix + own for own in best.saved_keys(key)] for key in tensors_of(module)}
        mark_pruned(module, {key for key, own in names.items() if not manifest.tensors.keys().isdisjoint(own)})
        with blame("Moving the model to --device or --dtype"):
            _move(
                module.eval(), absent, pick_device(settings.device), settings.dtype and getattr(torch, settings.dtype)
            )

    name = reference if isinstance(reference, str) else None
    info = describe_model(module, name, config, settings.blocks, best.state_dict.folder)
    default = [info.input_shape] if info.input_shape else []
    # A recorded shape other than the default was given in an earlier run.
    is_given = settings.input_shape is not None or bool(shapes and shapes != default)
    shapes = shapes or default
    record = _record(name, arguments, shapes)
    examples, further = _examples(settings.example_inputs, module)
    return Model(
        module,
        info,
        copies,
        shapes,
        examples,
        record,
        name,
        is_given,
        best.state_dict.folder,
        on_disk,
        rivals,
        _related(find_bystanders(checkpoint, copies, rivals), settings.unrelated),
        further,
        classes=recorded_classes(checkpoint),
        was_slimmed=bool(manifest.slimmed or manifest.removed) or settings.slimmed,
        is_pickled=live is None and any(own.state_dict.modules for own in copies),
    )


def _related(networks: Sequence[Sequence[Bystander]], unrelated: Sequence[str]) -> list[list[Bystander]]:
    everything = [bystander for network in networks for bystander in network]
    names = [Named((bystander.name,), ()) for bystander in everything]
    exempt = {everything[index] for index in matching_any(unrelated if names else (), names, "model.unrelated")}
    return [[bystander for bystander in network if bystander not in exempt] for network in networks]


def recorded_classes(checkpoint: Checkpoint) -> Sequence[str]:
    recorded = checkpoint.manifest.model.get("classes") if checkpoint.manifest else None
    saved = next((file.classes for file in checkpoint.files), None)
    names = recorded or saved or checkpoint.state_dicts[0].config.get("label_names")
    return names if isinstance(names, list | tuple) and all(type(name) is str for name in names) else ()


def _is_all_saved(module: nn.Module, checkpoint: Checkpoint) -> bool:
    """Whether each tensor is in the checkpoint, and a tied one only once. Else transformers must sort it out."""
    binding = bind(module, checkpoint)[0]
    saved = Counter(tensor for key, tensor in tensors_of(module).items() if binding.saved_keys(key))
    return all(saved[tensor] == 1 and binding.saved_keys(key) for key, tensor in first_names(module).items())


def _move(module: nn.Module, absent: Collection[str], device: Any, dtype: Any) -> None:
    """Stand-ins would be filled out on the way."""
    shapes = {tensor: tensor.shape for key, tensor in tensors_of(module).items() if key in absent}
    for tensor in shapes:
        tensor.data = tensor.new_empty(0)
    module.to(device=device, dtype=dtype)
    for tensor, shape in shapes.items():
        tensor.data = stand_in(shape, tensor)
    if device or dtype:
        refresh(module)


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
    info = describe_model(module, name, {}, settings.blocks)
    shapes = model.shapes or ([info.input_shape] if info.input_shape else [])
    return checkpoint, replace(model, info=info, shapes=shapes, record=_record(name, arguments, shapes), reference=name)


def _record(reference: str | None, arguments: Mapping[str, Any], shapes: Sequence[Shape]) -> dict[str, Any]:
    record: dict[str, Any] = {"input_shape": shapes} if shapes else {}
    if is_registered(reference) and plain_arguments(arguments) == arguments:
        record |= {"ref": reference, "args": arguments}
    return record


def copy_of(reference: Any, ready: Mapping[int, Any] | None = None) -> Any:
    """`ready` holds, by the id of a part of the module, what to take as its copy."""
    if not isinstance(reference, nn.Module):
        return reference
    # Pruning hooks and weight norm leave computed weights behind, which `deepcopy` refuses.
    computed = [value for layer in reference.modules() for value in vars(layer).values() if torch.is_tensor(value)]
    with blame("Copying the model"):
        return copy.deepcopy(reference, {id(value): value.detach() for value in computed} | dict(ready or {}))


def pick_device(name: str | None) -> Any:
    if name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if name is not None:
        with blame(f"Using --device {name}"):
            torch.ones((), device=name).item()
    return name and torch.device(name)


def _reference(checkpoint: Checkpoint, settings: ModelSpec, manifest: Manifest) -> tuple[Any, dict[str, Any]]:
    """From the user, else from the checkpoint, which may name a registered architecture but never code."""
    config, recorded = checkpoint.state_dicts[0].config, manifest.model
    reference = settings.ref
    arguments: Any = {}
    if is_registered(recorded.get("ref")) and reference in (None, recorded["ref"]):
        reference, arguments = recorded["ref"], recorded.get("args")
    elif reference is None and is_registered(f"timm:{config.get('architecture')}") and "architecture" in config:
        reference, arguments = f"timm:{config['architecture']}", config.get("model_args") or {}
        if isinstance(arguments, dict) and "num_classes" in config:
            arguments = {"num_classes": config["num_classes"], **arguments}
    return reference, plain_arguments(arguments if isinstance(arguments, dict) else {}) | dict(settings.args)


def _recorded_shapes(manifest: Manifest) -> list[Shape]:
    try:
        return shapes_of(manifest.model.get("input_shape"))
    except InputError:
        return []


def _chain_arguments(given: Mapping[str, Any], shapes: Sequence[Shape], saved: Mapping[str, Tensor]) -> dict[str, Any]:
    """The head's widths and the convolutions' kernel and bias show in the checkpoint."""
    if not shapes or "cfg" not in given:
        raise InputError("The cfg model needs --input-shape and --model-arg cfg=32,M,64 (or the same in the spec).")
    seen: dict[str, Any] = {"head": [tensor.shape[0] for tensor in saved.values() if len(tensor.shape) == 2]}
    if first := next((key for key, tensor in saved.items() if len(tensor.shape) > 2), None):
        seen |= {"kernel": saved[first].shape[-1], "bias": first.removesuffix("weight") + "bias" in saved}
    return seen | dict(given) | {"input_shape": list(shapes[0])}


def _stored_dtype(checkpoint: Checkpoint) -> torch.dtype:
    names = {tensor.dtype.name for tensor in checkpoint.state_dicts[0].tensors.values() if tensor.dtype.layout}
    dtype: torch.dtype = getattr(torch, names.pop()) if len(names) == 1 else torch.float32
    return dtype


def _unpickle(checkpoint: Checkpoint, trusted: bool) -> nn.Module:
    pickled = next((state_dict for state_dict in checkpoint.state_dicts if state_dict.modules), None)
    if pickled is None or checkpoint.path is None:
        raise InputError(
            f"{checkpoint.source} does not say which model it is. "
            "Add --model timm:NAME, torchvision:NAME, cfg or file.py:Class."
        )
    if not trusted:
        raise InputError(
            f"{checkpoint.source} is a pickled module, and opening it runs its code. "
            "Name its class with --model, or add --trust-pickle if you trust the file."
        )
    path = pickled.path or checkpoint.path
    place = pickled.place.removeprefix(path.relative_to(checkpoint.path).as_posix()).lstrip(".")
    try:
        with importable(Path.cwd()), ultralytics.offline(), path.open("rb") as file:
            is_script = is_torchscript(path)
            found = torch.jit.load(file, "cpu") if is_script else torch.load(file, "cpu", weights_only=False)
    except (ImportError, AttributeError) as error:
        where = "Run in the folder that holds it, or name it with --model"
        where = "Install prunecli's `yolo` extra" if getattr(error, "name", None) == "ultralytics" else where
        raise InputError(f"{checkpoint.source} needs a class that cannot be imported: {error}. {where}.") from error
    for part in place.split(".") if place else ():
        if isinstance(found, list | tuple):
            found = found[int(part)]
        else:
            found = found[part] if isinstance(found, Mapping) else getattr(found, part)
    assert isinstance(found, nn.Module)
    return found


def _examples(given: Any, module: nn.Module) -> tuple[Any, list[Inputs]]:
    """The first example, and the further ones that a generator yields. Those may start with a method's name."""
    with blame("Making the example inputs"):
        made = (
            (load_code(given) if isinstance(given, str) else given)()
            if isinstance(given, str) or callable(given)
            else given
        )
        first, *rest = made if inspect.isgenerator(made) else [made]

    def as_call(example: Any) -> Inputs:
        name = example[0] if isinstance(example, tuple) and example and isinstance(example[0], str) else ""
        if not callable(getattr(module, name.partition(".")[0], None)):
            return as_inputs(example)
        return replace(as_inputs(example[1] if len(example) == 2 else example[1:]), method=name)

    return first, list(map(as_call, rest))
