"""One generic Torch-Pruning script for transformers: whole heads and MLP channels, by L2 importance."""

import copy

import torch
import torch_pruning
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from prunecli.models.inputs import tensors_in

QUERIES = {"q", "query", "q_proj", "q_lin", "query_proj", "qkv", "qkv_proj", "query_key_value", "Wqkv"}
KEYS_AND_VALUES = {"k", "v", "key", "value", "k_proj", "v_proj", "k_lin", "v_lin", "key_proj", "value_proj"}
COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head")


def head_counts(model):
    """By projection, with the attention module that holds it."""
    for module in model.modules():
        config = getattr(module, "config", getattr(model, "config", None))
        heads = next((getattr(own, name) for own in (module, config) for name in COUNTS if hasattr(own, name)), None)
        for name, layer in module.named_children():
            if isinstance(layer, nn.Linear) and name in QUERIES | KEYS_AND_VALUES:
                shared = name in KEYS_AND_VALUES and getattr(config, "num_key_value_heads", None)
                yield module, name, layer, shared or heads


def prune(model, inputs, ratio, only_heads=False):
    def run(model, inputs):
        return next(tensors_in(model(**inputs) if isinstance(inputs, dict) else model(inputs)))

    found = list(head_counts(model))
    heads, widths = {layer: count for *_, layer, count in found}, {layer: layer.out_features for *_, layer, _ in found}
    linears = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    widening = [] if only_heads else [layer for layer in linears if layer.out_features == 4 * layer.in_features]
    others = [layer for layer in model.modules() if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Embedding)]
    pruner = torch_pruning.pruner.MetaPruner(
        model,
        inputs,
        torch_pruning.importance.MagnitudeImportance(p=2),
        pruning_ratio=ratio,
        ignored_layers=[layer for layer in (*linears, *others) if layer not in heads and layer not in widening],
        num_heads=heads,
        prune_num_heads=True,
        prune_head_dims=False,
        head_pruning_ratio=ratio,
        forward_fn=run,
    )
    pruner.step()
    for module, name, layer, count in found:  # its examples leave these attributes to the user
        for attribute in (*COUNTS, "all_head_size", "attn_dim", "inner_dim") if name in QUERIES else ():
            if getattr(module, attribute, 0) >= count:
                setattr(module, attribute, getattr(module, attribute) * layer.out_features // widths[layer])
    return model.eval()


def pruned_to(dense, share):
    """The lowest ratio, in steps of a twelfth, that leaves this share of the Linear layers' MACs, give or take 2%."""
    takes_text = getattr(dense, "main_input_name", None) == "input_ids"
    inputs = {"input_ids": torch.randint(1000, (1, 128))} if takes_text else torch.randn(1, 3, 224, 224)

    def macs(model):
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            model(**inputs) if takes_text else model(inputs)
        return counter.get_total_flops()

    candidates = (prune(copy.deepcopy(dense), inputs, step / 12) for step in range(int(12 * (1 - share)), 12))
    return next(model for model in candidates if macs(model) <= 1.02 * share * macs(dense))
