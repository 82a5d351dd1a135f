"""What a weight is and which axis its inputs run along: from its module if known, else from the file."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from prunecli.checkpoint.table import ModuleInfo, StateDict, Usage
from prunecli.checkpoint.tensor import Shape
from prunecli.checkpoint.training_state import flat_moments
from prunecli.sparsity.weights import Weight

_ATTENTION = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")
_EXPERT_STACKS = ("gate_up_proj", "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")
_GPT2_LAYERS = ("c_attn", "c_fc", "c_proj", "q_attn")
_GPT2_TYPES = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_SCALES = ("weight_scale", "weight_scale_inv", "scale_weight", "weight_zero_point", "weight.absmax", "SCB")
_EMBEDDING = re.compile(
    r"(\w*_)?(emb|embs|embeds?|embeddings?|embedding_table|embedder|lookup|lut|codebook|tokens?)\d*"
    r"|embed_(tokens|positions|in)\w*|\w*embeddings?|wte|wpe|shared|relative_attention_bias|rel_pos_bias"
)
_HEAD = re.compile(r"lm_head|embed_out|vocab_projector|unembed\w*")
_MAYBE_HEAD = re.compile(r"(\w*_)?(head|out|output|decoder|logits|vocab|generator)(_\w*)?")
_TABLE = re.compile(r".*(pos_?emb|position|rel_pos|_token|embedding).*|pe")
_LINEAR = re.compile(r".*(proj|linear|dense|fc|attn|attention|mlp|ffn|feed_?forward|gate|head|classifier|qkv).*")
LORA_FACTOR = re.compile(r"(?<![^._])lora[._](?:embedding_)?(?:A|B|a|b|down|up)(?![^.])")
_BUFFER = re.compile(r"(\w*_)?(mask|bias)|tril")
_NORM = re.compile(r"(\w*(norm|grn)|ln)_?\w?\d*")
_TRANSPOSED = re.compile(r".*(deconv|conv_?t(r|rans\w*)?\d*$|transposed?|up_?conv|(^|_)tconv).*|ups")


class Kind(NamedTuple):
    types: tuple[str, ...]  # what `type:` globs match; the first is reported
    axis: int | None = None  # of the inputs
    output_axis: int = 0
    assumed: bool = False  # the file gave no evidence for the axis
    groups: int = 1  # of a transposed convolution, whose input axis runs over all of them
    dense_because: str | None = None


UNKNOWN = "not the weight of a Linear, convolution or attention layer"
_SMALL, _OUTPUT_HEAD = "a vector or a scalar", "a language model's output head"
LORA = "a LoRA factor: the weight that it is merged into becomes dense"


@dataclass(frozen=True)
class _Evidence:
    """What a whole state dict says about each of its tensors."""

    shapes: Mapping[str, Shape]  # by the name that the layer computes with
    expert_owners: frozenset[str]  # the prefixes of modules that have experts
    vocabularies: frozenset[Shape]
    gpt2_axis: int | None
    moments: set[str]
    has_config: bool  # a library's layers have the usual names


def classify(state_dict: StateDict, weights: Sequence[Weight]) -> Iterator[Kind]:
    if (usages := state_dict.usages) is not None:
        owners = _expert_owners(state_dict.tensors)
        return (_from_graph(w.key, usages.get(w.key, Usage(dense_because=_SMALL)), owners) for w in weights)
    shapes = {weight.layer_key: weight.values.shape for weight in weights}
    tables: set[Shape] = {
        shape
        for key, shape in shapes.items()
        if len(shape) == 2 and _EMBEDDING.fullmatch(_layer_name(key)) and key[:-6] + "bias" not in shapes
    }
    if type(size := state_dict.config.get("vocab_size")) is int:
        tables |= {shape for shape in shapes.values() if shape[:1] == (size,)}
    owners = _expert_owners(shapes)
    evidence = _Evidence(
        shapes,
        owners,
        frozenset(tables),
        _gpt2_axis(shapes, state_dict.config),
        flat_moments(state_dict.tensors),
        bool(state_dict.config),
    )
    originals = dotless_ema_keys(shapes)
    return (_kind(originals.get(weight.layer_key, weight.layer_key), weight, evidence) for weight in weights)


def _expert_owners(keys: Iterable[str]) -> frozenset[str]:
    return frozenset(key.partition("experts.")[0] for key in keys if "experts." in key)


def _special_role(key: str, expert_owners: frozenset[str]) -> str | None:
    """Why a Linear of this name stays dense."""
    prefix = key.removesuffix("weight")
    owner = re.sub(r"gate\.(wg\.)?$", "", prefix)
    if re.search(r"(^|[._])(router|shared_expert_gate)\.", prefix) or (owner != prefix and owner in expert_owners):
        return "an expert router"
    return _OUTPUT_HEAD if _HEAD.fullmatch(_layer_name(key)) else None


def _from_graph(key: str, usage: Usage, expert_owners: frozenset[str]) -> Kind:
    reason = usage.dense_because or ("no node reads it" if usage.axis is None else _special_role(key, expert_owners))
    return Kind(usage.types, usage.axis, usage.output_axis, False, usage.groups, reason)


def _layer_name(key: str) -> str:
    """The last part of a module's path that is not an index."""
    return next((part.lower() for part in reversed(key.split(".")[:-1]) if not part.isdigit()), "")


def _gpt2_axis(shapes: Mapping[str, Shape], config: Mapping[str, object]) -> int | None:
    """GPT-2's Conv1D and nanoGPT's Linear share their names; the layers that widen give it away."""
    for key, shape in shapes.items():
        if key.endswith(("c_attn.weight", "c_fc.weight")) and len(shape) == 2 and shape[0] != shape[1]:
            return 0 if shape[0] < shape[1] else 1
    return 0 if config.get("model_type") in _GPT2_TYPES else None


def dotless_ema_keys(shapes: Mapping[str, Shape]) -> dict[str, str]:
    """Stable Diffusion's EMA stores `model.a.b.weight` as `model_ema.abweight`."""
    if not any(key.startswith("model_ema.") for key in shapes):
        return {}
    originals = {"model_ema." + key[6:].replace(".", ""): key for key in shapes if key.startswith("model.")}
    return {original: key for original, key in originals.items() if shapes.get(original) == shapes[key]}


def _kind(key: str, weight: Weight, evidence: _Evidence) -> Kind:
    shape = weight.values.shape
    if weight.key in evidence.moments and key.rpartition(".")[0] not in weight.state_dict.modules:
        return Kind((), dense_because="optimizer state")
    if len(shape) < 2:
        return Kind((), dense_because=_SMALL)
    path, dot, leaf = key.rpartition(".")
    prefix, name = path + dot, _layer_name(key)
    module = weight.state_dict.modules.get(path)
    if "lora" in key and LORA_FACTOR.search(key):
        return Kind((), dense_because=LORA)
    if path.endswith("dfl.conv") and shape[0] == 1:
        return Kind((), dense_because="YOLO's fixed bins for a box's sides")
    if leaf in _ATTENTION and len(shape) == 2:
        return Kind(("MultiheadAttention",), 1)
    if len(shape) == 3 and re.search("expert|moe", path) and (leaf in _EXPERT_STACKS or leaf == "weight"):
        return _expert_stack(prefix, leaf, shape, evidence)
    if leaf != "weight":
        if _TABLE.fullmatch(leaf):
            return Kind((), dense_because="a position or token table")
        return Kind((), dense_because="a bias or a mask buffer" if _BUFFER.fullmatch(leaf) else UNKNOWN)

    bias = evidence.shapes.get(prefix + "bias")
    kind = _from_module(module, shape) if module else None
    if kind is None:
        kind = _from_file(path, name, shape, bias, evidence)
    if module:
        kind = kind._replace(types=(*kind.types, *module.classes))
    if kind.dense_because or len(shape) > 2:
        return kind
    is_outside_blocks = not re.search(r"(^|\.)\d+\.|att(n|ention)|mlp", path)
    if shape in evidence.vocabularies and is_outside_blocks and _MAYBE_HEAD.fullmatch(name):
        return kind._replace(dense_because=_OUTPUT_HEAD)
    return kind._replace(dense_because=_special_role(key, evidence.expert_owners))


def quantization_scale(weight: Weight) -> str | None:
    """The key of the scale that this weight's values are multiplied by, if there is one."""
    module, dot, _ = weight.key.rpartition(".")
    names = (*_SCALES, "scale", "scales") if weight.values.dtype.size == 1 else _SCALES[:4]
    keys = [module + dot + name for name in names] + [f"{weight.key}_scale", f"{weight.key}_scale_inv"]
    return next((key for key in keys if key in weight.state_dict.tensors), None)


def _from_module(module: ModuleInfo, shape: Shape) -> Kind | None:
    """Attributes rather than class names, since a pickle does not say what a class derives from."""
    attributes = module.attributes
    if "num_embeddings" in attributes:
        return Kind(("Embedding",), dense_because="an embedding table")
    if "normalized_shape" in attributes:
        return Kind(("LayerNorm",), dense_because="a norm's scale")
    if "transposed" in attributes and len(shape) > 2:
        groups = attributes.get("groups")
        return _convolution(shape, bool(attributes["transposed"]), groups=groups if groups and groups > 0 else 1)
    if "nf" in attributes and len(shape) == 2:
        return Kind(("Conv1D",), 0, 1)
    return Kind(("Linear",), 1) if "in_features" in attributes and len(shape) == 2 else None


def _from_file(path: str, name: str, shape: Shape, bias: Shape | None, evidence: _Evidence) -> Kind:
    if bias == shape or (_NORM.fullmatch(name) and bias != shape[:1]):
        return Kind(("LayerNorm",), dense_because="a norm's scale")
    if len(shape) > 5 or (bias is not None and len(bias) != 1):
        return Kind((), dense_because=UNKNOWN)
    outputs = bias[0] if bias else _next_norm_width(path, evidence)
    if len(shape) == 2:
        read = None if outputs else _next_layer_inputs(path, evidence)
        if bias is None and (_EMBEDDING.fullmatch(name) or read == shape[1] != shape[0]):
            return Kind(("Embedding",), dense_because="an embedding table")
        if bias and shape[0] != shape[1] and outputs in shape:
            return Kind(("Linear",), 1) if outputs == shape[0] else Kind(("Conv1D",), 0, 1)
        if name in _GPT2_LAYERS and evidence.gpt2_axis == 0:
            return Kind(("Conv1D",), 0, 1)
        # Without a bias, an embedding table looks the same.
        is_named = "emb" not in name and _LINEAR.fullmatch(path.lower())
        is_known = outputs or evidence.has_config or read == shape[0] != shape[1] or is_named
        return Kind(("Linear",), 1, assumed=not is_known or (name in _GPT2_LAYERS and evidence.gpt2_axis is None))
    if outputs and shape[1] and outputs != shape[0] and outputs % shape[1] == 0:
        groups = outputs // shape[1]
        if shape[0] % groups == 0 and (bias or groups == 1):
            return _convolution(shape, transposed=True, groups=groups)
    is_named_transposed = _TRANSPOSED.fullmatch(name) is not None
    if (outputs or _own_norm_width(path, evidence)) == shape[0] != shape[1]:
        # Only a grouped transposed convolution can also have as many outputs as its first axis is long.
        return _convolution(shape, transposed=False, assumed=is_named_transposed)
    return _convolution(shape, is_named_transposed, assumed=True)


def _next_norm_width(path: str, evidence: _Evidence) -> int | None:
    """In a Sequential, the BatchNorm after a layer has one channel for each of its outputs."""
    parent, dot, index = path.rpartition(".")
    if not (index.isdecimal() and len(index) < 9):
        return None
    shape = evidence.shapes.get(f"{parent}{dot}{int(index) + 1}.running_mean")
    return shape[0] if shape else None


def _next_layer_inputs(path: str, evidence: _Evidence) -> int | None:
    """For the first layer of a Sequential: the width that the next one reads, if its bias shows which that is."""
    parent, dot, index = path.rpartition(".")
    for following in (f"{parent}{dot}{number}." for number in range(1, 5) if index == "0"):
        if shape := evidence.shapes.get(following + "weight"):
            return shape[-1] if len(shape) < 3 and evidence.shapes.get(following + "bias") == shape[:1] else None
    return None


def _own_norm_width(path: str, evidence: _Evidence) -> int | None:
    """`bn1` follows `conv1` in most networks but precedes it in some, so this only ever confirms."""
    shape = evidence.shapes.get(re.sub(r"conv(\d*)$", r"bn\1", path) + ".running_mean")
    return shape[0] if shape else None


def _convolution(shape: Shape, transposed: bool, groups: int = 1, assumed: bool = False) -> Kind:
    if transposed:
        return Kind((f"ConvTranspose{len(shape) - 2}d",), 0, 1, assumed, groups)
    return Kind((f"Conv{len(shape) - 2}d",), 1, 0, assumed)


def _expert_stack(prefix: str, leaf: str, shape: Shape, evidence: _Evidence) -> Kind:
    """Experts stacked on axis 0 are (outputs, inputs) in Mixtral and Qwen, (inputs, outputs) in gpt-oss."""
    bias = evidence.shapes.get(f"{prefix}{leaf}_bias", ())
    up, down = (evidence.shapes.get(prefix + name, ()) for name in ("gate_up_proj", "down_proj"))
    axis = None
    if len(up) == len(down) == 3:
        axis = {(2 * down[2], down[1]): 2, (down[2], 2 * down[1]): 1}.get((up[1], up[2]))
    elif len(bias) == 2 and shape[1] != shape[2]:
        axis = 1 if bias[1] == shape[2] else 2
    return Kind(("Experts", "Linear"), axis or 2, 3 - (axis or 2), assumed=axis is None)
