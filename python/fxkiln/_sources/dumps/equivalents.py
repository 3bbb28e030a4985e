"""Operations that dumps call but the dispatcher lacks, written with those that it has."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def quantize_per_tensor(x: Tensor, scale: Any, zero_point: Any, low: Any, high: Any, dtype: Any) -> Tensor:
    return (torch.round(x.float() * (1.0 / scale)) + zero_point).clamp(low, high).to(dtype)


def dequantize_per_tensor(x: Tensor, scale: Any, zero_point: Any, *_: Any, out_dtype: Any = None) -> Tensor:
    return (x.to(out_dtype or torch.float32) - zero_point) * scale


def quantize_per_channel(x: Tensor, scales: Tensor, zero_points: Tensor, axis: int, *limits: Any) -> Tensor:
    return quantize_per_tensor(x, _along(scales, axis, x), _along(zero_points, axis, x), *limits)


def dequantize_per_channel(
    x: Tensor, scales: Tensor, zero_points: Tensor | None, axis: int, *_: Any, out_dtype: Any = None
) -> Tensor:
    centred = x if zero_points is None else x - _along(zero_points, axis, x)
    return (centred * _along(scales, axis, x)).to(out_dtype or torch.float32)


def _along(values: Tensor, axis: int, x: Tensor) -> Tensor:
    return values.reshape([-1 if position == axis % x.dim() else 1 for position in range(x.dim())])


def copy_in_dim_order(x: Tensor, *, dtype: Any = None, **_: Any) -> Tensor:
    return x.to(dtype or x.dtype, copy=True)


def interpolate(x: Tensor, size: Any, scale_factor: Any, mode: str, *options: Any) -> Tensor:
    """TorchScript's builtin. ONNX imports pass align_corners=False even where it does not apply."""
    align_corners, *rest = options
    return F.interpolate(x, size, scale_factor, mode, align_corners or None, *rest)  # type: ignore[no-any-return]


EQUIVALENTS: dict[tuple[str, str], Any] = {
    ("quantized_decomposed", "quantize_per_tensor"): quantize_per_tensor,
    ("quantized_decomposed", "dequantize_per_tensor"): dequantize_per_tensor,
    ("quantized_decomposed", "quantize_per_channel"): quantize_per_channel,
    ("quantized_decomposed", "dequantize_per_channel"): dequantize_per_channel,
    ("dim_order_ops", "_to_dim_order_copy"): copy_in_dim_order,
    ("dim_order_ops", "_clone_dim_order"): copy_in_dim_order,
    ("aten", "__interpolate"): interpolate,
}
