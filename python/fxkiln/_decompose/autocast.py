"""CUDA autocast as explicit casts, since the dispatcher applies it only to tensors on a GPU."""

from collections.abc import Sequence
from typing import Any

import torch

_HALF = frozenset(
    """_convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d
    convolution prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm
    chain_matmul linalg_multi_dot lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
    scaled_dot_product_attention multi_head_attention_forward""".split()  # noqa: SIM905
)
_SINGLE = frozenset(
    """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow softplus
    layer_norm native_layer_norm group_norm rms_norm frobenius_norm nuclear_norm cosine_similarity
    poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss kl_div l1_loss
    smooth_l1_loss huber_loss mse_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss
    triplet_margin_loss multi_margin_loss binary_cross_entropy_with_logits cross_entropy
    cross_entropy_loss dist pdist cdist renorm logsumexp interpolate upsample_nearest1d
    upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d upsample_trilinear3d
    upsample_bicubic2d prod softmax log_softmax cumprod cumsum linalg_vector_norm linalg_matrix_norm
    sum norm normalize""".split()  # noqa: SIM905
)
_WIDEST = frozenset(
    """addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler grid_sample index_put tensordot
    scatter_add""".split()  # noqa: SIM905
)

CASTABLE = (torch.float16, torch.bfloat16, torch.float32)


def _name(target: Any) -> str:
    if isinstance(target, torch._ops.OpOverload):
        target = target.overloadpacket
    return target if isinstance(target, str) else getattr(target, "__name__", "")


def operand_dtype(
    target: Any, operands: Sequence[torch.dtype], region: torch.dtype | None, annotated: torch.dtype | None
) -> torch.dtype | None:
    """The dtype that autocast gives the floating-point operands of a call, or None to leave them.

    `region` is the half dtype of the enclosing CUDA autocast region. A dump of a region's inside has
    none, and shows the casts only by the `annotated` dtype of the result.
    """
    name = _name(target)
    if not any(dtype in CASTABLE for dtype in operands):
        return None
    if annotated is not None:
        if name in _HALF and annotated in CASTABLE:
            return annotated
        widened = annotated == torch.float32 and (name in _SINGLE or name in _WIDEST)
        return annotated if widened else None
    if region is None:
        return None
    if name in _HALF:
        return region
    if name in _SINGLE or (name in _WIDEST and torch.float32 in operands):
        return torch.float32
    return None
