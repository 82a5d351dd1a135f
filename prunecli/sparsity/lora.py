"""LoRA adapters. A layer computes with W + BA, which is dense whatever is masked in W, B or A."""

import re
from collections.abc import Sequence

from prunecli.checkpoint.table import Checkpoint
from prunecli.errors import InputError
from prunecli.sparsity.kinds import LORA, LORA_FACTOR
from prunecli.sparsity.layer import Layer

_REMEDY = "Merge it into its base model first, as peft's `merge_and_unload` does, and prune that."


def require_base_model(checkpoint: Checkpoint) -> None:
    """Refuse an adapter that is on its own."""
    first = checkpoint.state_dicts[0]
    is_peft = first.path is not None and first.path.name.startswith("adapter_model")
    matrices = [key for key, tensor in first.tensors.items() if len(tensor.shape) > 1]
    if not first.config and (is_peft or 2 * sum(map(bool, map(LORA_FACTOR.search, matrices))) > len(matrices)):
        raise InputError(f"{checkpoint.source} is an adapter, not a whole model. {_REMEDY}")


def require_merged(layers: Sequence[Layer], checkpoint: Checkpoint) -> None:
    """Refuse to prune, or to pass as pruned, a layer that has an adapter on it."""
    factors = [layer.weight for layer in layers if layer.kind.dense_because == LORA]
    pruned = {(layer.weight.state_dict, layer.weight.layer_key) for layer in layers if layer.pattern}
    for factor in factors:
        path = re.split(LORA_FACTOR, factor.key)[0].rstrip(".")
        bases = [f"{path}.{inner}weight".lstrip(".") for inner in ("", "base_layer.", "base.", "linear.")]
        folder = factor.state_dict.folder
        # `from_pretrained` applies the adapter that lies beside a model.
        is_beside = folder and (folder / "adapter_config.json").exists() and any(d.folder == folder for d, _ in pruned)
        if (factor.state_dict.config and is_beside) or any((factor.state_dict, base) in pruned for base in bases):
            raise InputError(f"{factor.name} is a LoRA adapter, which makes its layer dense again. {_REMEDY}")
    if factors:
        require_base_model(checkpoint)
