"""What the commands that can use a model do alike. torch is imported only once there is one."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypedDict

from prunecli.checkpoint.reader import Source
from prunecli.checkpoint.table import Checkpoint
from prunecli.errors import InputError
from prunecli.spec import ModelSpec, override

if TYPE_CHECKING:
    from prunecli.models.loader import Model


class ModelFlags(TypedDict, total=False):
    """The keywords that describe the model."""

    model: "str | Callable[..., Any] | None"  # a reference, a class or function, or a module
    model_arg: Mapping[str, Any] | Sequence[str] | None
    input_shape: str | Sequence[Any] | None
    example_inputs: Any
    trust_pickle: bool | None
    device: str | None
    dtype: str | None


def model_settings(from_spec: ModelSpec, flags: ModelFlags) -> ModelSpec:
    given: dict[str, Any] = dict(flags)
    if unknown := given.keys() - ModelFlags.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument '{min(unknown)}'")
    reference, arguments = given.pop("model", None), given.pop("model_arg", None) or {}
    if not isinstance(arguments, Mapping):
        from prunecli.spec_file import parse_assignment

        arguments = dict(map(parse_assignment, [arguments] if isinstance(arguments, str) else arguments))
    # The spec's arguments belong to the spec's model.
    inherited = from_spec.args if reference is None or from_spec.ref in (None, reference) else {}
    return override(from_spec, ref=reference, args={**inherited, **arguments}, **given)


def model_of(checkpoint: Checkpoint, source: Source, settings: ModelSpec) -> "Model":
    from prunecli.models.loader import open_model

    if isinstance(source, str | os.PathLike):
        return open_model(checkpoint, settings)
    return open_model(checkpoint, settings, live=source)


def with_model(checkpoint: Checkpoint, source: Source, settings: ModelSpec) -> tuple[Checkpoint, int | None]:
    """If the user describes the model, the checkpoint with its layers' kinds, and its MACs if it can run."""
    is_described = settings.ref is not None or settings.input_shape or settings.example_inputs is not None
    if not is_described and not (settings.trust_pickle and checkpoint.state_dicts[0].modules):
        if settings.args:
            raise InputError("--model-arg needs a model. Add --model.")
        return checkpoint, None
    from prunecli.channels.trace import trace
    from prunecli.models.binding import described_modules

    model = model_of(checkpoint, source, settings)
    modules = described_modules(model.module, model.copies)
    state_dicts = tuple(
        replace(d, modules={**d.modules, **modules.get(d, {})}) for d in checkpoint.state_dicts
    )
    macs = trace(model, with_training=False).macs if model.can_run else None
    return replace(checkpoint, state_dicts=state_dicts), macs
