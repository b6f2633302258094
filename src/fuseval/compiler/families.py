"""The families of aten ops that the compiler knows. An op in none of them runs in torch, as it was recorded."""

import enum
import functools
from typing import Any

import torch

from .tracing.schemas import schema_of


class Family(enum.Enum):
    FACTORY = enum.auto()  # makes a tensor from sizes and numbers
    POINTWISE = enum.auto()  # broadcasts its arguments, and treats each point by itself
    ALONG = enum.auto()  # works along the axes in `dim` or `dims`, and treats the others as a batch
    TRAILING = enum.auto()  # works on its last axes, and treats the first as a batch
    PRODUCT = enum.auto()  # a matrix product
    GATHER = enum.auto()  # reads at indices
    SCATTER = enum.auto()  # writes or adds at indices


def _numbered(*names: str) -> list[str]:
    return [name.format(axes) for name in names for axes in (1, 2, 3)]


_NAMES = {
    Family.FACTORY: [
        "arange",
        "empty",
        "empty_like",
        "empty_strided",
        "eye",
        "fill",
        "full",
        "full_like",
        "linspace",
        "new_empty",
        "new_empty_strided",
        "new_full",
        "new_ones",
        "new_zeros",
        "ones",
        "ones_like",
        "scalar_tensor",
        "zeros",
        "zeros_like",
    ],
    Family.POINTWISE: [
        "_to_copy",
        "_prelu_kernel",
        "bucketize",
        "celu",
        "complex",
        "conj_physical",
        "copy",
        "elu",
        "elu_backward",
        "floor_divide",
        "gelu",
        "gelu_backward",
        "hardsigmoid",
        "hardswish",
        "hardtanh",
        "hardtanh_backward",
        "leaky_relu",
        "leaky_relu_backward",
        "masked_fill",
        "mish",
        "mish_backward",
        "polar",
        "rsub",
        "silu",
        "silu_backward",
        "softplus",
        "softplus_backward",
        "softshrink",
        "threshold",
        "threshold_backward",
        "where",
    ],
    Family.ALONG: [
        "_fft_c2c",
        "_fft_c2r",
        "_fft_r2c",
        "_log_softmax",
        "_log_softmax_backward_data",
        "_safe_softmax",
        "_softmax",
        "_softmax_backward_data",
        "all",
        "amax",
        "amin",
        "aminmax",
        "any",
        "argmax",
        "argmin",
        "cat",
        "cumprod",
        "cumsum",
        "flip",
        "glu",
        "linalg_cross",
        "linalg_vector_norm",
        "logsumexp",
        "max",
        "mean",
        "median",
        "min",
        "nansum",
        "prod",
        "roll",
        "select_backward",
        "select_scatter",
        "slice_backward",
        "slice_scatter",
        "sort",
        "stack",
        "std",
        "std_mean",
        "sum",
        "topk",
        "unfold",
        "var",
        "var_mean",
    ],
    Family.TRAILING: [
        *[
            "_cdist_forward",
            "_linalg_det",
            "_native_batch_norm_legit_no_training",
            "_scaled_dot_product_cudnn_attention",
            "_scaled_dot_product_efficient_attention",
            "_scaled_dot_product_flash_attention",
            "_scaled_dot_product_flash_attention_for_cpu",
            "_upsample_bicubic2d_aa",
            "_upsample_bilinear2d_aa",
            "channel_shuffle",
            "col2im",
            "constant_pad_nd",
            "convolution",
            "cudnn_batch_norm",
            "diag_embed",
            "im2col",
            "instance_norm",
            "linalg_inv_ex",
            "native_batch_norm",
            "native_group_norm",
            "native_layer_norm",
            "native_layer_norm_backward",
            "pad",
            "pixel_shuffle",
            "pixel_unshuffle",
            "tril",
            "triu",
            "upsample_bicubic2d",
            "upsample_bilinear2d",
            "upsample_linear1d",
            "upsample_trilinear3d",
        ],
        *_numbered("avg_pool{}d", "_adaptive_avg_pool{}d", "max_pool{}d_with_indices", "adaptive_max_pool{}d"),
        *_numbered("upsample_nearest{}d", "_upsample_nearest_exact{}d", "reflection_pad{}d", "replication_pad{}d"),
        *_numbered("grid_sampler_{}d"),
    ],
    Family.PRODUCT: ["addmm", "addmv", "baddbmm", "bmm", "mm", "mv"],
    Family.GATHER: ["embedding", "gather", "index", "index_select"],
    Family.SCATTER: [
        "index_add",
        "index_copy",
        "index_put",
        "index_reduce",
        "scatter",
        "scatter_add",
        "scatter_reduce",
    ],
}
_FAMILIES = {name: family for family, names in _NAMES.items() for name in names}


@functools.cache
def family_of(op: Any) -> Family | None:
    if getattr(op, "namespace", None) != "aten":
        return None
    family = _FAMILIES.get(schema_of(op).name)
    return family or (Family.POINTWISE if torch.Tag.pointwise in op.tags else None)
