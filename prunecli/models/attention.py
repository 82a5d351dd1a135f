"""`nn.MultiheadAttention` with fewer heads. The stock class needs heads × head size to equal its input's width."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn


class NarrowAttention(nn.MultiheadAttention):
    """It has the stock class's parameters, arguments and results."""

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        key_padding_mask: torch.Tensor | None = None,
        need_weights: bool = True,
        attn_mask: torch.Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        is_time_first, fused, bias = query.ndim == 3 and not self.batch_first, self.in_proj_weight, self.in_proj_bias
        weights = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight) if fused is None else fused.chunk(3)
        parts = map(F.linear, (query, key, value), weights, [None] * 3 if bias is None else bias.chunk(3))
        parts = (part.transpose(0, 1) if is_time_first else part for part in parts)  # type: ignore[assignment]
        q, k, v = (part.unflatten(-1, (-1, self.head_dim)).transpose(-3, -2) for part in parts)  # [B, heads, T, size]
        mask = None if attn_mask is None else _additive(attn_mask, q.dtype)
        if mask is not None and mask.ndim == 3:
            mask = mask.view(*q.shape[:-1], -1)
        if key_padding_mask is not None:
            padding = _additive(key_padding_mask, q.dtype)[..., None, None, :]
            mask = padding if mask is None else mask + padding
        attention, dropout = None, self.dropout * self.training
        if need_weights:
            scores = q @ k.mT * self.head_dim**-0.5
            attention = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout)
            mixed, attention = attention @ v, attention.mean(-3) if average_attn_weights else attention
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal and mask is None)
        mixed = mixed.transpose(-3, -2).flatten(-2)
        mixed = mixed.transpose(0, 1) if is_time_first else mixed
        return F.linear(mixed, self.out_proj.weight, self.out_proj.bias), attention


def _additive(mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -torch.inf) if mask.dtype == torch.bool else mask


def can_narrow(layer: Any) -> bool:
    return type(layer) in (nn.MultiheadAttention, NarrowAttention) and layer.bias_k is None and not layer.add_zero_attn


def fit_attention(module: nn.Module) -> None:
    """Give each MultiheadAttention the sizes of its weights, and the class that can run them."""
    for layer in filter(can_narrow, module.modules()):
        assert isinstance(layer, nn.MultiheadAttention)
        (width, inner), fused = layer.out_proj.weight.shape, layer.in_proj_weight
        inputs = [(getattr(layer, f"{part}_proj_weight") if fused is None else fused).shape[1] for part in "qkv"]
        is_stock = inner == width == inputs[0]
        layer.__class__ = nn.MultiheadAttention if is_stock else NarrowAttention
        layer.num_heads, (layer.embed_dim, layer.kdim, layer.vdim) = inner // layer.head_dim, inputs
        layer._qkv_same_embed_dim = is_stock and fused is not None  # false turns off the encoder's fused kernel
    for encoder in module.modules():
        if isinstance(encoder, nn.TransformerEncoder) and NarrowAttention in map(type, encoder.modules()):
            encoder.use_nested_tensor = False
        if isinstance(encoder, nn.Transformer) and (first := next(filter(can_narrow, encoder.modules()), None)):
            encoder.d_model = first.embed_dim  # type: ignore[assignment]
