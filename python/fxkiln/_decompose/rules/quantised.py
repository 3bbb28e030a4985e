"""The operations of quantised models, as arithmetic whose structure `narrow-weights` then recognises.

`OPERATIONS` also lets a dump call those of PT2E and torchao where their libraries are not loaded.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ..registry import NAMED_RULES, Refusal, rule
from .common import aten

Bounds = int | None


def _number(value: Any) -> Any:
    """Eager takes `item()` of a tensor here, so its dtype and rank do not reach the result."""
    return value.reshape(()).float() if isinstance(value, Tensor) else value


def quantize_per_tensor(x: Tensor, scale: Any, zero_point: Any, low: Any, high: Any, dtype: Any) -> Tensor:
    whole = torch.round(x.float() * _number(1.0 / scale)) + _number(zero_point)
    return whole.clamp(_number(low), _number(high)).to(dtype)


def dequantize_per_tensor(x: Tensor, scale: Any, zero_point: Any, *_: Any, out_dtype: Any = None) -> Tensor:
    return (x.to(out_dtype or torch.float32) - _number(zero_point)) * _number(scale)


def quantize_per_channel(
    x: Tensor, scales: Tensor, zero_points: Tensor, axis: int, low: int, high: int, dtype: Any
) -> Tensor:
    whole = torch.round(x.float() * (1.0 / _along(scales, axis, x))) + _along(zero_points, axis, x)
    return whole.clamp(low, high).to(dtype)


def dequantize_per_channel(
    x: Tensor, scales: Tensor, zero_points: Tensor | None, axis: int, *_: Any, out_dtype: Any = None
) -> Tensor:
    centred = x if zero_points is None else x - _along(zero_points, axis, x)
    return (centred * _along(scales, axis, x)).to(out_dtype or torch.float32)


def _along(values: Tensor, axis: int, x: Tensor) -> Tensor:
    return values.reshape([-1 if position == axis % x.dim() else 1 for position in range(x.dim())])


def dequantize_per_channel_group(
    x: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    low: int,
    high: int,
    dtype: Any,
    group_size: int = 128,
    output_dtype: Any = torch.float32,
) -> Tensor:
    groups = x.unflatten(1, (-1, min(group_size, x.shape[1])))
    shape = (*groups.shape[:2], 1)
    centred = groups if zero_points is None else groups - zero_points.reshape(shape)
    return (centred * scales.reshape(shape)).flatten(1).to(output_dtype)


def choose_qparams(x: Tensor, low: int, high: int, eps: float, dtype: Any) -> tuple[Tensor, Tensor]:
    least, most = x.amin().clamp(max=0).reshape(1), x.amax().clamp(min=0).reshape(1)
    scale = ((most - least) / float(high - low)).float().clamp(min=eps)
    return scale.double(), (low - torch.round(least / scale).int()).clamp(low, high).long()


def choose_qparams_symmetric(x: Tensor, low: int, high: int, eps: float, dtype: Any) -> tuple[Tensor, Tensor]:
    scale = (x.abs().amax().reshape(1) / ((high - low) / 2)).float().clamp(min=eps)
    return scale.double(), torch.full([1], 128 if dtype == torch.uint8 else 0)


def _blocks(x: Tensor, block_size: Sequence[int]) -> tuple[Tensor, list[Any]]:
    """`x` with each axis split into blocks and their elements, and the shape of a value for each block."""
    counts = [size // block for size, block in zip(x.shape, block_size, strict=True)]
    split = [size for pair in zip(counts, block_size, strict=True) for size in pair]
    return x.reshape(split), [size for count in counts for size in (count, 1)]


def _bounds(dtype: Any, low: Bounds, high: Bounds) -> tuple[int, int]:
    return torch.iinfo(dtype).min if low is None else low, torch.iinfo(dtype).max if high is None else high


def quantize_affine(
    x: Tensor,
    block_size: Sequence[int],
    scale: Tensor,
    zero_point: Tensor,
    output_dtype: Any,
    quant_min: Bounds = None,
    quant_max: Bounds = None,
) -> Tensor:
    blocks, shape = _blocks(x, block_size)
    whole = torch.round(blocks * (1.0 / scale.reshape(shape))) + zero_point.reshape(shape)
    return whole.clamp(*_bounds(output_dtype, quant_min, quant_max)).reshape(x.shape).to(output_dtype)


def dequantize_affine(
    x: Tensor,
    block_size: Sequence[int],
    scale: Tensor,
    zero_point: Tensor | None,
    input_dtype: Any,
    quant_min: Bounds = None,
    quant_max: Bounds = None,
    output_dtype: Any = torch.float32,
) -> Tensor:
    blocks, shape = _blocks(x.to(output_dtype), block_size)
    centred = blocks if zero_point is None else blocks - zero_point.reshape(shape).to(output_dtype)
    return (centred * scale.reshape(shape)).reshape(x.shape).to(output_dtype)


def choose_qparams_affine(
    x: Tensor,
    mapping_type: str,
    block_size: Sequence[int],
    target_dtype: Any,
    quant_min: Bounds = None,
    quant_max: Bounds = None,
    eps: float | None = None,
    scale_dtype: Any = None,
    zero_point_dtype: Any = None,
    keepdim: bool = False,
) -> tuple[Tensor, Tensor]:
    (low, high), (blocks, shape) = _bounds(target_dtype, quant_min, quant_max), _blocks(x, block_size)
    axes, floor = list(range(1, blocks.dim(), 2)), torch.finfo(x.dtype).tiny if eps is None else eps
    least, most = blocks.amin(axes).clamp(max=0), blocks.amax(axes).clamp(min=0)
    if mapping_type == "ASYMMETRIC":
        scale = ((most - least) / float(high - low)).clamp(min=floor)
        zero = (low - torch.round(least / scale)).clamp(low, high).to(zero_point_dtype or torch.int32)
    else:
        clipped = torch.maximum(-least, most) / ((high - low) / 2)
        scale = clipped if mapping_type == "SYMMETRIC" else torch.maximum(least / low, most / high)
        scale = scale.clamp(min=floor)
        zero = torch.full_like(scale, int((high + low + 1) / 2), dtype=zero_point_dtype)
    kept = [n for n, block in zip(shape[::2], block_size, strict=True) if keepdim or n != 1 or block == 1]
    return scale.reshape(kept).to(scale_dtype or x.dtype), zero.reshape(kept)


_OF_PT2E = (
    *(quantize_per_tensor, dequantize_per_tensor, quantize_per_channel, dequantize_per_channel),
    *(dequantize_per_channel_group, choose_qparams, choose_qparams_symmetric),
)
OPERATIONS: dict[tuple[str, str], Callable[..., Any]] = {
    **{("quantized_decomposed", each.__name__): each for each in _OF_PT2E},
    **{
        ("torchao", each.__name__): each
        for each in (quantize_affine, dequantize_affine, choose_qparams_affine)
    },
}
# Some of their own Python bodies read tensors' values, which cannot be traced.
NAMED_RULES.update(
    (f"quantized_decomposed::{each.__name__}{overload}", each)
    for each in _OF_PT2E
    for overload in ("", ".tensor", ".tensor2")
)


@rule(aten._weight_int8pack_mm)
def weight_int8pack_mm(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    return (x @ (weight.to(x.dtype) * scales.reshape(-1, 1)).t()).to(x.dtype)


def _unpacked(packed: Tensor, block: int, is_split: bool) -> Tensor:
    """Blocks of rows are stored column by column. A byte holds neighbours, or rows half a block apart."""
    rows, depth = packed.shape[0], 2 * packed.shape[1]
    whole, parts = rows // block * block, []
    for first, count, size, axis in (
        (0, whole, block, 2 if is_split else 3),
        (whole, rows % block, rows % block, 3),
    ):
        if count:
            stored = packed[first : first + count].reshape(-1, depth, size // 2)
            halves = torch.stack([stored, stored >> 4], axis).flatten(2)
            parts.append(halves.transpose(1, 2).reshape(count, depth))
    return torch.cat(parts) & 15


def _packing() -> tuple[int, bool]:
    """PyTorch chooses it by the processor's vectors."""
    with _disable_current_modes():
        values = torch.randint(16, (144, 8), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
        packed = aten._convert_weight_to_int4pack_for_cpu(values, 1)
        for layout in ((block, is_split) for block in (64, 32, 16) for is_split in (True, False)):
            if torch.equal(_unpacked(packed, *layout).int(), values):
                return layout
    raise Refusal("PyTorch packs 4-bit weights for this processor in an unknown way")


@rule(aten._weight_int4pack_mm_for_cpu)
def weight_int4pack_mm(x: Tensor, packed: Tensor, group_size: int, scales_and_zeros: Tensor) -> Tensor:
    groups = _unpacked(packed, *_packing()).unflatten(1, (-1, group_size)).to(x.dtype)
    scales, zeros = scales_and_zeros.transpose(0, 1).split(1, -1)
    return x @ ((groups - 8) * scales + zeros).flatten(1).t()
