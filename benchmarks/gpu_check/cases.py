"""Small programs that between them reach every kind of GPU kernel, and each branch of its generator."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxkiln import Graph, capture
from fxkiln._base import dtypes

_EXAMPLES = {"m": 37, "n": 21, "k": 50}


@dataclass(frozen=True)
class Case:
    """`types` are as in 3x8xf32, with m, n or k for a dynamic size. `kind` is a kernel it must use."""

    kind: str
    function: Callable[..., Any]
    types: str

    def capture(self) -> Graph:
        arguments, dynamic = [], []
        dims = {name: torch.export.Dim(name) for name in _EXAMPLES}
        for spelled in self.types.split():
            *sizes, dtype = spelled.split("x")
            shape = [_EXAMPLES.get(size) or int(size) for size in sizes]
            arguments.append(torch.zeros(shape, dtype=getattr(torch, dtypes.LONG_NAMES[dtype])))
            dynamic.append({axis: dims[size] for axis, size in enumerate(sizes) if size in dims} or None)
        return capture(self.function, arguments, dynamic_shapes=tuple(dynamic) if any(dynamic) else None)


def _update(weight: Tensor, table: Tensor, rows: Tensor) -> Tensor:
    weight.sub_(table[rows])
    return weight.sum(0)


def _norm_gradients(x: Tensor, gradient: Tensor, weight: Tensor) -> Any:
    shape = [x.shape[-1]]
    _, mean, scale = torch.native_layer_norm(x, shape, weight, weight, 1e-5)
    return torch.ops.aten.native_layer_norm_backward(
        gradient, x, shape, mean, scale, weight, weight, [True] * 3
    )


def _softmax_gradient(x: Tensor, gradient: Tensor) -> Any:
    return torch.ops.aten._softmax_backward_data(gradient, x.softmax(-1), -1, x.dtype)


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(F.linear(x, weight, bias))


def _layer_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Any:
    total = x + residual
    return total, F.layer_norm(total, weight.shape, weight, weight)


def _attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v)


def _causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


def _biased(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    # The first query sees nothing, and the second nothing in its first tile of keys.
    rows, keys = (torch.arange(size, device=q.device) for size in bias.shape)
    hidden = (rows[:, None] == 0) | (rows[:, None] == 1) & (keys < 66)
    return F.scaled_dot_product_attention(q, k, v, bias.masked_fill(hidden, -math.inf))


def _windowed(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The queries are the last of the keys, and each sees the 400 up to itself."""
    keys = torch.arange(k.shape[-2], device=q.device)
    behind = keys[-q.shape[-2] :, None] - keys
    return F.scaled_dot_product_attention(q, k, v, (behind >= 0) & (behind < 400), enable_gqa=True)


def _attention_gradients(q: Tensor, k: Tensor, v: Tensor, gradient: Tensor) -> Any:
    aten = torch.ops.aten
    saved = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, True)
    return aten._scaled_dot_product_flash_attention_for_cpu_backward(gradient, q, k, v, *saved, 0.0, True)


def _convolution(x: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return F.conv2d(F.conv2d(x, first, stride=2, padding=1).relu(), second, padding=1)


def _separable(x: Tensor, pointwise: Tensor, depthwise: Tensor) -> Tensor:
    expanded = F.conv2d(x, pointwise, pointwise[:, 0, 0, 0]).clamp(0, 6)
    return F.conv2d(expanded, depthwise, padding=1, groups=depthwise.shape[0]).relu()


def _pooled(x: Tensor, filters: Tensor) -> Tensor:
    return F.max_pool2d(F.conv2d(x, filters, padding=1), 3, 2, 1)


def _products(dtype: str) -> dict[str, Case]:
    cases: dict[str, tuple[Callable[..., Any], str]] = {
        "linear": (_linear, "256x72x@ 256x72x@ 256x@"),
        "plain": (torch.mm, "250x40x@ 40x128x@"),
        "transposed": (lambda x, y: (x.T @ y).T.contiguous(), "136x128x@ 136x120x@"),
        "unaligned": (torch.bmm, "3x33x67x@ 3x67x19x@"),
        "dynamic_rows": (_linear, "mx64x@ 48x64x@ 48x@"),
        "dynamic": (torch.mm, "mxkx@ kxnx@"),
        "few_rows": (_linear, "3x200x@ 96x200x@ 96x@"),
        "siblings": (lambda x, y, z: (x @ y, (x @ z).relu()), "mx32x@ 32x40x@ 32x9x@"),
        "deep": (lambda x, y: (x @ y.T).relu(), "8x2100x@ 24x2100x@"),
    }
    made = {f"matmul_{name}": Case("matmul", *case) for name, case in cases.items()}
    made["convolution"] = Case("convolution", _convolution, "2x3x17x15x@ 16x3x3x3x@ 24x16x3x3x@")
    made["convolution_separable"] = Case("convolution", _separable, "mx8x19x14x@ 40x8x1x1x@ 40x1x3x3x@")
    made["convolution_pooled"] = Case("convolution", _pooled, "2x3x21x30x@ 7x3x3x3x@")
    made["attention"] = Case("attention", _attention, "1x2x70x64x@ 1x2x130x64x@ 1x2x130x64x@")
    made["attention_causal"] = Case("attention", _causal, "2xmx2x32x@ 2xmx2x32x@ 2xmx2x32x@")
    made["attention_biased"] = Case("attention", _biased, "1x2x9x20x@ 1x2x99x20x@ 1x2x99x12x@ 9x99x@")
    made["attention_wide"] = Case("attention", _attention, "1x1x20x160x@ 1x1x24x160x@ 1x1x24x136x@")
    return {
        f"{name}_{dtype}": Case(c.kind, c.function, c.types.replace("@", dtype)) for name, c in made.items()
    }


ELEMENTWISE = {
    "vectors": Case("elementwise", lambda x, y: F.silu(x * y) + x.tanh().floor(), "30x64xf32 64xf32"),
    "scalars": Case("elementwise", lambda x, y: (x / y.abs().sqrt(), x > y), "mx7xf16 mx1xf16"),
    "narrow_types": Case(
        "elementwise", lambda x, y, z: (x * 3 + y, z.float() * 2, ~(x > y)), "24xi8 24xu8 24xbf16"
    ),
    "remainders": Case("elementwise", lambda x, y: (x % y, x // y, (x * 41) % 41), "30x8xf32 8xf32"),
    "odd_lengths": Case("elementwise", lambda x, y: (~x, x * y), "1x77xbool bf16"),
    "transpose": Case("elementwise", lambda x, y: x.permute(0, 2, 1) + y, "3x20x24xf32 3x24x20xf32"),
    "join": Case(
        "elementwise",
        lambda x, y: (torch.cat([x, y], 1), F.pad(x, (3, 1, 2, 0)).roll(2, 0)),
        "5x8xf32 5x12xf32",
    ),
    "join_alike": Case("elementwise", lambda x, y, z: torch.cat([x, y, z], 1), "9x16xf32 9x16xf32 9x16xf32"),
    "gather": Case("check", lambda x, i: (x[i], x[:, i]), "9x12xf32 mxi64"),
    "update": Case("check", _update, "5x16xf32 9x16xf32 5xi64"),
    "pool": Case("elementwise", lambda x: F.max_pool2d(x, 3, 2, 1), "1x4x9x9xf32"),
    "hash": Case(
        "elementwise", lambda x: x + torch.arange(4096, device=x.device) * 1000003 % 8191, "4096xi64"
    ),
}
ROWS = {
    "layer_norm": Case("rows", _layer_norm, "13x384xf32 13x384xf32 384xf32"),
    "layer_norm_f16": Case("rows", _layer_norm, "mx1000xf16 mx1000xf16 1000xf16"),
    "layer_norm_backward": Case("rows", _norm_gradients, "50x96xf32 50x96xf32 96xf32"),
    "softmax": Case("rows", lambda x: x.softmax(-1), "70x197xf32"),
    "softmax_long": Case("rows", lambda x: x.log_softmax(-1), "3x9001xf32"),
    "softmax_backward": Case("rows", _softmax_gradient, "mxnxf32 mxnxf32"),
    "group_norm": Case("rows", lambda x: F.group_norm(x.permute(0, 3, 1, 2), 2), "2x5x6x8xf32"),
    "columns": Case("rows", lambda x: (x.sum(0), x.amax(0)), "300x70xf32"),
    "split": Case("rows", lambda x: x.square().sum(), "300001xf32"),
    "split_variance": Case("rows", lambda x: torch.var_mean(x + 100, (0, 2)), "mx3x2000xf32"),
    "argmax": Case("rows", lambda x: (x.argmax(1), (x > 3).any(1)), "6x700xf16"),
    "scan": Case("scan", lambda x, i: (x.cumsum(1), i.cumsum(0)), "3x1001xf32 mx5xi64"),
}
SCATTERS = {
    "scatter_ordered": Case("scatter", lambda x, i, y: x.index_add(0, i, y), "9x24xf32 mxi64 mx24xf32"),
    "scatter_atomic": Case("scatter", lambda x, i, y: x.index_add(0, i, y), "9x6xf32 700xi64 700x6xf32"),
    "scatter_maximum": Case(
        "scatter", lambda x, i, y: x.scatter_reduce(0, i, y, "amax"), "40xf32 900xi64 900xf32"
    ),
    "scatter_last": Case("scatter", lambda x, i, y: x.scatter(1, i, y), "2x30xf32 2x600xi64 2x600xf32"),
    "scatter_i64": Case("scatter", lambda x, i, y: x.index_add(0, i, y), "9x3xi64 700xi64 700x3xi64"),
    "scatter_i8": Case("scatter", lambda x, i, y: x.index_add(0, i, y), "9x3xi8 700xi64 700x3xi8"),
    "sort": Case("scatter", lambda x: x.sort(dim=1, stable=True)[1], "4x50xf32"),
}
DOUBLES = {
    "rows_f64": Case("rows", lambda x: x.softmax(-1).log(), "5x300xf64"),
    "scatter_f64": Case("scatter", lambda x, i, y: x.index_add(0, i, y), "9x3xf64 700xi64 700x3xf64"),
    "matmul_f64": Case("matmul", torch.mm, "70x33xf64 33x68xf64"),
    "attention_f64": Case("attention", _attention, "1x2x20x16xf64 1x2x40x16xf64 1x2x40x16xf64"),
}
SINGLES = _products("f32") | {"matvec": Case("rows", _linear, "1x300xf32 70x300xf32 70xf32")}
HALVES = _products("f16") | {
    name: case
    for name, case in _products("bf16").items()
    if name.split("_")[1] in ("bf16", "dynamic", "plain")
}
HALVES |= {
    "attention_windowed_f16": Case("attention", _windowed, "1x1x140x32xf16 1x1x700x32xf16 1x1x700x32xf16"),
    "attention_decoding_f16": Case("attention", _windowed, "1x8x1x64xf16 1x2x900x64xf16 1x2x900x64xf16"),
    "attention_gradients_f16": Case("attention", _attention_gradients, " ".join(["1x1x150x32xf16"] * 4)),
}
CASES = ELEMENTWISE | ROWS | SCATTERS | DOUBLES | SINGLES | HALVES
# A device that passes these can run every kind of kernel.
ONE_OF_EACH = (
    *("vectors", "odd_lengths", "layer_norm", "matmul_linear_f32", "matmul_linear_f16", "attention_f16"),
    *("convolution_f32", "convolution_separable_f32", "gather", "update", "scatter_atomic", "scan"),
)

# Large enough to time, and to reach the tiles that only a device with many processors chooses.
LARGE = {
    "large_map": Case("elementwise", lambda x, y: F.gelu(x + y), "4096x4096xf32 4096xf32"),
    "large_layer_norm": Case("rows", _layer_norm, "8192x1024xf16 8192x1024xf16 1024xf16"),
    "large_softmax": Case("rows", lambda x: x.softmax(-1), "4096x4096xf32"),
    "large_scatter": Case(
        "scatter", lambda x, i, y: x.index_add(0, i, y), "999x512xf32 16384xi64 16384x512xf32"
    ),
    "large_matmul_f32": Case("matmul", _linear, "2048x2048xf32 2048x2048xf32 2048xf32"),
    "large_matmul_f16": Case("matmul", _linear, "4096x4096xf16 4096x4096xf16 4096xf16"),
    "large_attention_f16": Case("attention", _attention, " ".join(["4x16x1024x64xf16"] * 3)),
    "large_causal_f16": Case("attention", _causal, " ".join(["2x4096x16x128xf16"] * 3)),
    "large_decoding_f16": Case("attention", _windowed, "4x32x1x128xf16 4x8x4096x128xf16 4x8x4096x128xf16"),
}
