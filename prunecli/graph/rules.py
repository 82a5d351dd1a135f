"""The table of op rules, by ATen name. A composite operation that is not here is traced through its parts."""

import re

from prunecli.graph import attention_rules, layer_rules, recurrent_rules, shape_rules
from prunecli.graph.shape_rules import Rule

_POOLS = " ".join(
    f"avg_pool{n}d max_pool{n}d max_pool{n}d_with_indices adaptive_avg_pool{n}d adaptive_max_pool{n}d "
    f"_adaptive_avg_pool{n}d upsample_nearest{n}d _upsample_nearest_exact{n}d"
    for n in (1, 2, 3)
)
_RESAMPLERS = (
    "upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d "
    "_upsample_bilinear2d_aa _upsample_bicubic2d_aa"
)
_TABLE: dict[Rule, str] = {
    # Beside these, every operation that torch tags as pointwise.
    shape_rules.pointwise: (
        "relu relu6 hardtanh hardswish hardsigmoid leaky_relu elu celu selu gelu silu mish softplus threshold "
        "log_sigmoid softshrink hardshrink _prelu_kernel where masked_fill copy fill add sub mul div pow clamp "
        "floor_divide rsub"
    ),
    shape_rules.like_first: (
        "alias detach clone contiguous to _to_copy type_as lift_fresh dropout feature_dropout alpha_dropout "
        "feature_alpha_dropout native_dropout bernoulli uniform normal zero "
        "zeros_like ones_like empty_like full_like rand_like randn_like"
    ),
    shape_rules.filled: "zeros ones empty full new_zeros new_ones new_empty new_full rand randn",
    shape_rules.reshape: "view reshape _unsafe_view flatten unflatten squeeze unsqueeze",
    shape_rules.permute: "permute transpose t",
    shape_rules.expand: "expand repeat",
    shape_rules.concatenate: "cat",
    shape_rules.stack: "stack",
    shape_rules.split: "chunk split split_with_sizes unsafe_chunk unsafe_split",
    shape_rules.slice_: "slice",
    shape_rules.select: "select unbind",
    shape_rules.along_positions: "roll flip cumsum index_select",
    shape_rules.index: "index",
    shape_rules.write_rows: "index_add index_put",
    shape_rules.regions: "roi_align roi_pool",
    shape_rules.pad: "pad constant_pad_nd",
    shape_rules.spatial: f"{_POOLS} {_RESAMPLERS}",
    shape_rules.reduce: "sum mean amax amin max min var std var_mean std_mean norm linalg_vector_norm logsumexp",
    shape_rules.softmax: "softmax _softmax log_softmax _log_softmax",
    shape_rules.glu: "glu",
    shape_rules.pixel_shuffle: "pixel_shuffle pixel_unshuffle",
    layer_rules.convolution: "convolution",
    layer_rules.linear: "linear addmm mm matmul",
    attention_rules.batched_product: "bmm baddbmm _grouped_mm",
    attention_rules.attention: "scaled_dot_product_attention",
    attention_rules.top_k: "topk",
    recurrent_rules.recurrent: "lstm gru rnn_tanh rnn_relu",
    recurrent_rules.packing: "_pack_padded_sequence _pad_packed_sequence",
    layer_rules.deformable_convolution: "deform_conv2d",
    layer_rules.opaque_layer: "bilinear conv_tbc",
    layer_rules.vector_product: "mv addmv dot",
    layer_rules.embedding: "embedding",
    layer_rules.weight_norm: "_weight_norm",
    layer_rules.batch_norm: "batch_norm instance_norm",
    layer_rules.layer_norm: "layer_norm rms_norm",
    layer_rules.group_norm: "group_norm",
}
RULES = {name: rule for rule, names in _TABLE.items() for name in names.split()}

# These compute something new, through which no residual stream runs.
LAYERS = re.compile(r"conv|linear|mm$|matmul|attention|lstm|gru|rnn|embedding|_like$|^new_")
# A constant added to their first input comes out of these unchanged.
TRANSPARENT = frozenset(f"{_POOLS} {_RESAMPLERS} alias detach clone contiguous to dropout feature_dropout".split())
# These pick elements by value, so after them two slightly different models may go different ways.
SELECTING = frozenset({"topk", "sort", "argsort", "nonzero", "argmax", "argmin", "nms", "multinomial"})

# These have no rule, but they only look up or move a weight's elements and so add no MACs.
MOVING = re.compile(r"embedding|gather|scatter|index|take|masked|grid_sampler|fake_quant|searchsorted|bucketize")
