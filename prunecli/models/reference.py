"""Building the module that a model reference names."""

import inspect
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from prunecli.errors import InputError
from prunecli.models.adapters import timm, torchvision
from prunecli.models.chain import Chain
from prunecli.usercode import blame, is_code_reference, load_code

Factory = Callable[..., Any]
_REGISTERED = re.compile(r"cfg|(timm|torchvision):[\w.-]+")
_LOADS_SOMETHING = re.compile(r"pretrained|weights|checkpoint|path|dir|file|url|hub|cache|device")


def is_registered(reference: object) -> bool:
    """Whether it names an architecture and nothing else, so that a checkpoint may carry it."""
    return isinstance(reference, str) and _REGISTERED.fullmatch(reference) is not None


def plain_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that a checkpoint may carry: numbers and bare words, under names that load nothing."""

    def is_plain(value: Any, depth: int = 0) -> bool:
        if isinstance(value, list | tuple):
            return depth < 3 and all(is_plain(item, depth + 1) for item in value)
        return (
            re.fullmatch(r"\w*", value) is not None if isinstance(value, str) else isinstance(value, int | float | None)
        )

    return {name: v for name, v in arguments.items() if is_plain(v) and not _LOADS_SOMETHING.search(name)}


def saved_arguments(factory: Factory, saved: Mapping[str, Any], trusted: bool) -> dict[str, Any]:
    """Those of Lightning's `hyper_parameters` that the user's class takes. Its code may import or open what a text
    names, so a file that is not trusted gives bare words only."""

    def is_bare(value: Any) -> bool:
        if isinstance(value, list | tuple | dict):
            return all(map(is_bare, value.values() if isinstance(value, dict) else value))
        return trusted or not isinstance(value, str) or re.fullmatch(r"[\w-]*", value) is not None

    parameters = inspect.signature(factory).parameters.values() if saved else ()
    takes_any = hasattr(factory, "load_from_checkpoint") and any(p.kind == p.VAR_KEYWORD for p in parameters)
    return {name: value for name, value in saved.items() if (takes_any or takes(factory, name)) and is_bare(value)}


def find_factory(reference: str | Factory) -> Factory:
    if not isinstance(reference, str):
        return reference
    library, _, name = reference.partition(":")
    if reference == "cfg":
        return Chain
    if library == "timm":
        return timm.factory(name, is_registered(reference))
    if library == "torchvision":
        return torchvision.factory(name)
    if not is_code_reference(reference):
        raise InputError(f"'{reference}' is not a model. Use timm:NAME, torchvision:NAME, cfg or file.py:Class.")
    return load_code(reference)


def takes(factory: Factory, parameter: str) -> bool:
    try:
        return parameter in inspect.signature(factory).parameters
    except ValueError:
        return False


def build(factory: Factory, arguments: Mapping[str, Any], label: str, initialise: bool = False) -> nn.Module:
    """A library's weights are left unwritten unless `initialise` is set, since a checkpoint is about to replace them.
    The user's own constructor may derive other values from its weights."""
    skipping = _Initialisation() if is_registered(label) and not initialise else nullcontext()
    with blame(f"Building {label}"), warnings.catch_warnings(), skipping:
        warnings.simplefilter("ignore", FutureWarning)
        module = factory(**arguments)
    if not isinstance(module, nn.Module):
        raise InputError(f"{label} returned {type(module).__name__}. It must return an nn.Module.")
    return module


class _Initialisation(TorchFunctionMode):
    """Skips in-place fills of weight matrices. The meta device would lose unsaved buffers and ties."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        target = args[0] if args else kwargs.get("tensor")
        name = getattr(func, "__name__", "")
        is_fill = name.endswith(("uniform_", "normal_")) or name in ("erfinv_", "mul_", "add_", "clamp_")
        if is_fill and isinstance(target, nn.Parameter) and target.ndim > 1:
            return target
        return func(*args, **kwargs)
