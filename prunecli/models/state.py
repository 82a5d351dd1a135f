"""The part of a checkpoint that only the model's own loading code can put in place."""

import io
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from prunecli.checkpoint.live import extra_states, packed_extra, to_torch
from prunecli.checkpoint.table import Extra
from prunecli.errors import InputError, some_of
from prunecli.models.binding import Binding, mismatch, resized, tensors_of
from prunecli.usercode import blame

# What unpickling may call. Each builds plain data, and none takes anything that it would call in turn.
_PLAIN = {
    "collections": ("OrderedDict", "Counter", "deque"),
    "builtins": ("set", "frozenset", "complex", "slice", "range", "bytearray", "bytes"),
    "__builtin__": ("set", "frozenset", "complex", "slice", "xrange", "bytearray", "bytes"),
    "_io": ("BytesIO",),
    "torch": ("Size", "device"),
}


def let_layers_resize(module: nn.Module, binding: Binding) -> None:
    """Some layers take their shapes from what they load, as a quantization observer does."""
    keys = resized(tensors_of(module), binding)
    for path in dict.fromkeys(key.rpartition(".")[0] for key in keys):
        layer = dict(module.named_modules(remove_duplicate=False)).get(path)
        if layer is None or type(layer)._load_from_state_dict.__module__.startswith("torch.nn."):
            continue
        own = {key.rpartition(".")[2]: saved for key, saved in binding.keys.items() if key.rpartition(".")[0] == path}
        values = {name: to_torch(binding.state_dict.tensors[saved]) for name, saved in own.items()}
        with blame(f"Loading {path or 'the model'}"):
            layer._load_from_state_dict(values, "", {"version": layer._version}, False, [], [], [])


def computed_keys(module: nn.Module) -> list[str]:
    """Those whose tensors `state_dict` makes anew, so that only `load_state_dict` can put them back."""
    own = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    return [key for key, tensor in tensors_of(module).items() if id(tensor) not in own]


def require_plain_weights(module: nn.Module) -> None:
    tensors = tensors_of(module)
    if keys := [key for key in computed_keys(module) if tensors[key].ndim > 1]:
        raise InputError(
            f"The model saves {some_of(keys, 2)} in another form than it holds them, so prunecli cannot change them "
            "in it. Save it without its state dict hook, or run `sparsify` without the model."
        )


def load_the_rest(module: nn.Module, binding: Binding, source: str, trusted: bool) -> None:
    """Extra state and computed entries, through `load_state_dict`. The module has its other tensors already."""
    saved = binding.state_dict
    values: dict[str, Any] = {
        key: to_torch(saved.tensors[binding.keys[key]]) for key in computed_keys(module) if key in binding.keys
    }
    for key in extra_states(module):
        if (name := binding.extra.get(key)) is None and saved.modules:
            raise InputError(f"{source} keeps {key} inside its pickled module. Drop --model, and add --trust-pickle.")
        if name is None:
            raise mismatch(source, [f"{key}: missing from the checkpoint"])
        is_tensor = name in saved.tensors
        values[key] = to_torch(saved.tensors[name]) if is_tensor else _unpacked(saved.extra[name], name, trusted)
    set_entries(module, values)


def set_entries(module: nn.Module, values: Mapping[str, Any]) -> None:
    if values:
        state = module.state_dict()
        state.update(values)
        with blame("The model's load_state_dict"):
            module.load_state_dict(state)


def changed_extra(binding: Binding, values: Mapping[str, Any]) -> dict[Extra, Extra]:
    """The stored extra state that these values, by the module's keys, replace."""
    stored = binding.state_dict.extra
    return {stored[name]: packed_extra(values[key]) for key, name in binding.extra.items() if name in stored}


def _unpacked(extra: Extra, name: str, trusted: bool) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> torch.Tensor:
            return to_torch(extra.tensors[index])

        def find_class(self, module: str, attribute: str) -> Any:
            if trusted or attribute in _PLAIN.get(module, ()):
                return super().find_class(module, attribute)
            if (found := _harmless(module, attribute)) is None:
                raise InputError(
                    f"{name} holds a {module}.{attribute}, and building that runs code from the file. "
                    "Add --trust-pickle if you trust it."
                )
            return found

    with blame(f"Reading {name}"):
        return Unpickler(io.BytesIO(extra.pickled)).load()


def _harmless(module: str, attribute: str) -> Any:
    """Stand-ins for what pickles of bytes, torch types and NumPy numbers call."""

    def numeric(*arguments: Any) -> Any:
        if (dtype := np.dtype(*arguments)).kind not in "biufcSU":
            raise pickle.UnpicklingError("an array of objects needs --trust-pickle")
        return dtype

    if module == "torch" and isinstance(dtype := vars(torch).get(attribute), torch.dtype):
        return dtype
    if (module, attribute) == ("_codecs", "encode"):
        return lambda text, encoding: text.encode("latin1")
    stand_ins = {
        "dtype": numeric,
        "ndarray": "ndarray",
        "_reconstruct": lambda *_: np.empty(0),
        "scalar": lambda dtype, data: np.frombuffer(data, dtype)[0],
        "_frombuffer": lambda data, dtype, shape, order: np.frombuffer(data, dtype).reshape(shape, order=order).copy(),
    }
    return stand_ins.get(attribute) if module.partition(".")[0] == "numpy" else None


def require_saved_weights(module: nn.Module, binding: Binding) -> None:
    """A library may add weights from elsewhere, such as an adapter beside the model. Training those would be lost."""
    saved = {tensor for key, tensor in tensors_of(module).items() if binding.saved_keys(key)}
    if names := [
        name for name, parameter in module.named_parameters() if parameter.ndim > 1 and parameter not in saved
    ]:
        raise InputError(
            f"The model has weights that its checkpoint cannot take back, such as {names[0]}. "
            "If they are an adapter's, merge it first, as peft's `merge_and_unload` does."
        )
