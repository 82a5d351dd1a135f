"""Matching a module's tensors to a checkpoint's, whatever prefixes training added to the keys."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from prunecli.checkpoint.extra_state import is_extra
from prunecli.checkpoint.live import describe_module, extra_states
from prunecli.checkpoint.table import Checkpoint, ModuleInfo, StateDict
from prunecli.checkpoint.tensor import Shape, Tensor
from prunecli.errors import InputError
from prunecli.models.adapters import huggingface
from prunecli.models.resize import own_sizes
from prunecli.sparsity.kinds import dotless_ema_keys
from prunecli.sparsity.weights import find_weights

_WRAPPERS = re.compile(r"(^|(?<=\.))((module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.)+")
_LISTED = 5


@dataclass(frozen=True, eq=False)
class Binding:
    """One copy of the model's weights in a checkpoint."""

    state_dict: StateDict
    keys: Mapping[str, str]  # the module's key to the checkpoint's
    masks: Mapping[str, str]  # the module's key to a pruning mask that the module itself lacks
    followers: Mapping[str, Sequence[str]]  # the module's key to masks and the like, of the same shape
    problems: Sequence[str] = ()  # why it is not a whole copy
    pieces: Mapping[str, Sequence[str]] = field(default_factory=dict)  # the same as `keys`, for a tensor saved in parts

    extra: Mapping[str, str] = field(default_factory=dict)  # the same, for `_extra_state`

    def tensors(self) -> Iterator[Tensor]:
        """All that it stands for in the checkpoint."""
        saved = self.state_dict
        keys = [key for own in (*self.pieces.values(), *self.followers.values()) for key in own]
        yield from (saved.tensors[key] for key in (*self.keys.values(), *keys))

    def saved_keys(self, key: str) -> Sequence[str]:
        return [self.keys[key]] if key in self.keys else self.pieces.get(key, ())

    def with_tensors(self, changes: Mapping[str, Tensor]) -> "Binding":
        """What is tied to a changed tensor changes too."""
        saved = self.state_dict.tensors
        new = {saved[key]: tensor for key, tensor in changes.items()}
        tensors = {key: new.get(tensor, tensor) for key, tensor in saved.items()}
        return replace(self, state_dict=replace(self.state_dict, tensors=tensors))

    def name(self, key: str) -> str:
        return self.state_dict.prefix + self.keys[key]

    @property
    def label(self) -> str:
        key, saved = next(iter(self.keys.items()))
        prefix = saved.removesuffix(key).rstrip(".") if saved.endswith(key) else ""
        return ".".join(filter(None, [self.state_dict.place, prefix])) or "the state dict"

    def shape(self, key: str) -> Shape:
        return self.state_dict.tensors[self.keys[key]].shape


def tensors_of(module: nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and saved buffers themselves; a tied one appears under each of its names."""
    state = module.state_dict(keep_vars=True)
    return {key: value for key, value in state.items() if torch.is_tensor(value) and not is_extra(key)}


def first_names(module: nn.Module) -> dict[str, torch.Tensor]:
    """The same, with a tied one under its first name only."""
    names: dict[torch.Tensor, str] = {}
    for key, tensor in tensors_of(module).items():
        names.setdefault(tensor, key)
    return {key: tensor for tensor, key in names.items()}


def bind(module: nn.Module, checkpoint: Checkpoint, by_order: bool = False) -> list[Binding]:
    """Everything in the checkpoint that has the module's keys. The first is whole, and among those that --key chose."""
    _materialise(module, checkpoint)
    tensors = tensors_of(module)
    if not tensors:
        raise InputError(f"{type(module).__name__} has no weights. Check the model.")
    is_folder = checkpoint.folder is not None
    bindings: list[Binding] = []
    for state_dict in (*checkpoint.state_dicts, *checkpoint.unchosen):
        if checkpoint.path and (is_folder or state_dict.config) and huggingface.is_hugging_face(module):
            converted = _bind_converted(module, tensors, state_dict)
            # A training script's own file may have the weights under a prefix.
            bindings += [converted] if converted.keys or not bindings else _bind_by_name(tensors, state_dict, ())
            continue
        found = list(_bind_by_name(tensors, state_dict, extra_states(module)))
        if by_order and all(binding.problems for binding in found):
            found = [*_bind_by_order(tensors, state_dict), *found]
        bindings += found
    chosen = [binding for binding in bindings if binding.state_dict in checkpoint.state_dicts]
    slimmed = checkpoint.manifest.slimmed if checkpoint.manifest else {}

    def misfit(binding: Binding) -> tuple[int, bool, int]:
        unexplained = [key for key in resized(tensors, binding) if binding.name(key) not in slimmed]
        # In a folder, the first set of weights is the one that its library loads.
        return len(binding.problems), binding.state_dict.path != checkpoint.state_dicts[0].path, len(unexplained)

    best = min(chosen, key=misfit)
    if best.problems:
        raise mismatch(checkpoint.source, [*best.problems, *shape_problems(tensors, best)])
    return [best, *(other for other in bindings if other is not best and other.keys)]


def _materialise(module: nn.Module, checkpoint: Checkpoint) -> None:
    """A lazy layer takes its shapes from the checkpoint, as it does in `load_state_dict`."""
    saved = {_bare(key): tensor for state_dict in checkpoint.state_dicts for key, tensor in state_dict.tensors.items()}
    for key, tensor in tensors_of(module).items():
        if isinstance(tensor, nn.UninitializedParameter | nn.UninitializedBuffer):
            shapes = (other.shape for name, other in saved.items() if f".{name}".endswith(f".{key}"))
            tensor.materialize(next(shapes, (1,)))
    for layer in module.modules():
        if isinstance(layer, nn.modules.lazy.LazyModuleMixin) and not layer.has_uninitialized_params():
            vars(layer).update(own_sizes(layer))


def module_paths(binding: Binding) -> dict[str, str]:
    """From the path of each module that has weights, or whose descendants have, to its path in the checkpoint."""
    paths = {key.rpartition(".")[0]: saved.rpartition(".")[0] for key, saved in binding.keys.items()}
    for _ in range(max((own.count(".") for own in paths), default=0)):
        paths = {own.rpartition(".")[0]: saved.rpartition(".")[0] for own, saved in paths.items() if "." in own} | paths
    wrapped = ".parametrizations."
    return {"": ""} | {
        f".{own}".partition(wrapped)[0][1:]: f".{saved}".partition(wrapped)[0][1:] for own, saved in paths.items()
    }


def pieces_of(module: nn.Module, binding: Binding, key: str, tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """By their keys in the checkpoint. A stack that has lost experts fills only the first."""
    base = f"{module.base_model_prefix}."
    saved = {piece.removeprefix(base): piece for piece in binding.pieces[key]}
    return {saved[name.removeprefix(base)]: own for name, own in huggingface.as_on_disk(module, {key: tensor}).items()}


def described_modules(module: nn.Module, copies: Sequence[Binding]) -> dict[StateDict, dict[str, ModuleInfo]]:
    layers = dict(module.named_modules(remove_duplicate=False))
    described: dict[StateDict, dict[str, ModuleInfo]] = {}
    for copy in copies:
        own = {saved: describe_module(layers[path]) for path, saved in module_paths(copy).items() if path in layers}
        described.setdefault(copy.state_dict, {}).update(own)
    return described


def shape_problems(tensors: Mapping[str, torch.Tensor], binding: Binding) -> list[str]:
    return [
        f"{binding.keys[key]}: {list(binding.shape(key))} in the checkpoint, {list(tensors[key].shape)} in the model"
        for key in resized(tensors, binding)
    ]


def mismatch(source: str, problems: Sequence[str]) -> InputError:
    rest = [f"and {len(problems) - _LISTED} more"] if len(problems) > _LISTED else []
    listing = "".join(f"\n  {line}" for line in (*problems[:_LISTED], *rest))
    return InputError(f"The model does not fit {source}:{listing}\nCheck --model, --model-arg and --key.")


def resized(tensors: Mapping[str, torch.Tensor], binding: Binding) -> list[str]:
    return [key for key in binding.keys if binding.shape(key) != tensors[key].shape]


def _bare(key: str) -> str:
    return _WRAPPERS.sub("", key)


def _bind_by_name(
    tensors: Mapping[str, torch.Tensor], state_dict: StateDict, states: Iterable[str]
) -> Iterator[Binding]:
    """`states` are the module's keys of extra state."""
    own = {_bare(key): key for key in tensors}
    originals = dotless_ema_keys({key: tensor.shape for key, tensor in state_dict.tensors.items()})
    aliases = {**state_dict.aliases, **{key: f"model_ema.{original[6:]}" for key, original in originals.items()}}
    saved = {_bare(aliases.get(key, key)): key for key in state_dict.tensors if key not in state_dict.cached}
    saved_states = {_bare(key): key for key in (*state_dict.tensors, *state_dict.extra) if is_extra(key)}
    saved = {bare: key for bare, key in saved.items() if bare not in saved_states}
    # The longest key is the least likely to end another by chance.
    anchor = max(own, key=lambda key: (key.endswith("weight"), len(key)))
    anchors = (anchor, f"{anchor}_orig")
    prefixes = {key[: -len(end)]: None for key in saved for end in anchors if f".{key}".endswith(f".{end}")}
    for prefix in prefixes or [""]:
        nested = tuple(other for other in prefixes if other != prefix and other.startswith(prefix))
        under = {
            key[len(prefix) :]: saved[key] for key in saved if key.startswith(prefix) and not key.startswith(nested)
        }
        keys = {own[key]: saved_key for key, saved_key in under.items() if key in own}
        extra = {saved_key: key for key, saved_key in under.items() if key not in own}
        binding = _complete(
            tensors, state_dict, keys, {key: own.get(bare.removesuffix("_orig")) for key, bare in extra.items()}
        )
        names = {key: prefix + _bare(key) for key in states}
        yield replace(binding, extra={key: saved_states[name] for key, name in names.items() if name in saved_states})


def _complete(
    tensors: Mapping[str, torch.Tensor], state_dict: StateDict, keys: dict[str, str], extra: dict[str, str | None]
) -> Binding:
    """Account for masks and Apex buffers, then list what is missing or left over.

    `extra` maps each unmatched key of the checkpoint to the module's key for it, if it is a `weight_orig`.
    """
    masks: dict[str, str] = {}
    followers: dict[str, list[str]] = {}
    owners = {saved_key: key for key, saved_key in keys.items()}
    for weight in find_weights(state_dict):
        key = owners.get(weight.key)
        if key is None and "mask" in weight.companions and (key := extra.get(weight.key)):
            keys[key], masks[key] = weight.key, weight.companions["mask"]
            del extra[weight.key]
        for role, name in weight.companions.items() if key else ():
            if key and name not in owners and role != "gain":
                followers.setdefault(key, []).append(name)
                extra.pop(name, None)
    present = {id(tensors[key]) for key in keys}
    problems = [
        f"{key}: missing from the checkpoint; {list(tensor.shape)} in the model"
        for key, tensor in tensors.items()
        if id(tensor) not in present and not key.endswith("num_batches_tracked")
    ]
    # Counters and index buffers come and go between library versions; weights do not.
    problems += [
        f"{key}: {list(tensor.shape)} in the checkpoint; not in the model"
        for key in extra
        if (tensor := state_dict.tensors[key]).dtype.layout
        and not key.endswith(("total_ops", "total_params", "masked_bias"))
    ]
    return Binding(state_dict, keys, masks, followers, problems)


def _bind_by_order(tensors: Mapping[str, torch.Tensor], state_dict: StateDict) -> Iterator[Binding]:
    """For the built-in chain, whose checkpoint was saved by the user's own class under other names."""
    keys = dict(zip(tensors, state_dict.tensors, strict=False))
    is_alike = all(key.rpartition(".")[2] == saved.rpartition(".")[2] for key, saved in keys.items())
    if is_alike and len(tensors) == len(state_dict.tensors):
        yield Binding(state_dict, keys, {}, {})


def _bind_converted(module: nn.Module, tensors: Mapping[str, torch.Tensor], state_dict: StateDict) -> Binding:
    """transformers renames some tensors as it loads them. Some it puts together from several."""
    base = f"{module.base_model_prefix}."
    saved = {key.removeprefix(base): key for key in state_dict.tensors}
    handles = {key: tensor.detach().to("meta") for key, tensor in tensors.items()}
    key_of = {id(handle): key for key, handle in handles.items()}
    keys = {key: saved[key.removeprefix(base)] for key in tensors if key.removeprefix(base) in saved}
    for name, handle in huggingface.as_on_disk(module, handles).items():
        if id(handle) in key_of and name.removeprefix(base) in saved:
            keys[key_of[id(handle)]] = saved[name.removeprefix(base)]
    keys = {key: keys[key] for key in tensors if key in keys}
    pieces = {}
    for key in (key for key in tensors if key not in keys and tensors[key].ndim > 1):
        names = [name.removeprefix(base) for name in huggingface.as_on_disk(module, {key: handles[key]})]
        if all(name in saved for name in names):
            pieces[key] = [saved[name] for name in names]
    return Binding(state_dict, keys, {}, {}, () if keys else [f"none of its keys are in {state_dict.place}"], pieces)
