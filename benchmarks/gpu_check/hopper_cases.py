"""Small programs that between them reach each way in which a product on wgmma reads and writes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .cases import Case


def _merged_heads(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x.transpose(1, 2).flatten(2), weight)


def _projections(x: Tensor, *weights: Tensor) -> Any:
    return tuple(
        F.linear(x, weight).unflatten(-1, (2, -1)).transpose(1, 2).contiguous() for weight in weights
    )


def _gated(x: Tensor, weight: Tensor, gate: Tensor) -> Any:
    y = x @ weight
    return y * gate, (y + gate).float()


def _convolution(**options: Any) -> Any:
    """Of images and filters whose channels are last."""
    return lambda x, filters: (
        F.conv2d(x.movedim(-1, 1), filters.movedim(-1, 1), **options).movedim(1, -1).relu()
    )


_PRODUCTS: dict[str, tuple[Any, str]] = {
    "biased": (lambda x, y, z: F.gelu(F.linear(x, y, z)), "150x136x@ 200x136x@ 200x@"),
    "residual": (lambda x, y, z: x @ y + z, "mx72x@ 72x40x@ mx40x@"),
    "two_results": (_gated, "70x64x@ 64x48x@ 70x48x@"),
    "odd_columns": (F.linear, "mx32x@ nx32x@"),
    "dynamic_depth": (lambda x, y: x.T @ y, "kx72x@ kx40x@"),
    "transposed_result": (lambda x, y: F.linear(x, y).T.contiguous(), "100x48x@ 24x48x@"),
    "batched": (torch.bmm, "3x70x40x@ 3x40x56x@"),
    "slices": (lambda x, y: x[3:, 8:49] @ y[:41, 16:], "60x64x@ 48x64x@"),
    "merged_heads": (_merged_heads, "5x3x19x32x@ 40x96x@"),
    "projections": (_projections, "2xmx64x@ 64x64x@ 64x64x@ 32x64x@"),
    "split": (lambda x, y: F.linear(x, y).relu(), "8x2104x@ 24x2104x@"),
    "staged": (lambda x, y: x @ y.to(x.dtype), "330x323x@ 323x321xf32"),
}
_CONVOLUTIONS: dict[str, tuple[Any, str]] = {
    "padded": (_convolution(padding=1), "3x9x7x32x@ 40x3x3x32x@"),
    "strided": (_convolution(padding=1, stride=2), "2x12x10x24x@ 16x3x3x24x@"),
    "dilated": (_convolution(padding=(2, 0), dilation=2), "1xmxnx16x@ 24x3x1x16x@"),
    "grouped": (_convolution(padding=1, groups=2), "2x6x6x64x@ 32x3x3x32x@"),
    "split": (_convolution(padding=1, stride=2), "1x8x6x256x@ 24x3x3x256x@"),
    "channels_first": (lambda x, y: F.conv2d(x, y, padding=1), "2x64x22x22x@ 64x64x3x3x@"),
}
HOPPER = {
    f"{kind}_{name}_{dtype}": Case(kind, function, types.replace("@", dtype))
    for kind, cases in {"matmul": _PRODUCTS, "convolution": _CONVOLUTIONS}.items()
    for name, (function, types) in cases.items()
    for dtype in ("f16", "bf16")
    if dtype == "f16" or name in ("biased", "residual", "padded")
}
# Large enough to time, and for each workgroup to take several tiles.
HOPPER_LARGE = {
    "large_matmul_plain_bf16": Case("matmul", torch.mm, "4096x4096xbf16 4096x4096xbf16"),
    "large_matmul_shallow_f16": Case(
        "matmul", _PRODUCTS["residual"][0], "16384x512xf16 512x1024xf16 16384x1024xf16"
    ),
    "large_convolution_f16": Case("convolution", _convolution(padding=1), "32x28x28x128xf16 128x3x3x128xf16"),
}
