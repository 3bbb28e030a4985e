"""The `prims` operations that PyTorch's decompositions are written in, back in terms of ATen."""

import math
from typing import Any

import torch
from torch import Tensor

from ..registry import rule
from ..state import tracer
from .common import aten, prims, resized
from .pointwise import as_operand

_SAME_NAME = """abs acos acosh asin asinh atan atanh cos cosh sin sinh tan tanh erf erfc exp exp2 expm1 log
    log10 log1p log2 neg reciprocal rsqrt sqrt sign signbit ceil floor round trunc bitwise_not add sub mul
    atan2 bitwise_and bitwise_or bitwise_xor eq ne lt le gt ge fmod remainder pow maximum minimum where
    amax amin as_strided reshape"""
_OTHER_NAME = {
    "shift_left": "bitwise_left_shift",
    "shift_right_arithmetic": "bitwise_right_shift",
    "transpose": "permute",
    "view_of": "alias",
    "view_of_dtype": "view",
    "squeeze": "squeeze",
    "conj": "alias",
    "conj_physical": "clone",
}
_NEEDS_TENSORS = ("atan2", "maximum", "minimum", "pow", "fmod", "remainder")


def _forward(name: str, op: Any) -> None:
    @rule(getattr(prims, name))
    def call(*args: Any, **_: Any) -> Any:
        if not isinstance(args[0], Tensor) or (name in _NEEDS_TENSORS and name != "pow"):
            args = (as_operand(args[0], args[1]), as_operand(args[1], args[0]))
        return op(*args)


for _name, _aten_name in ({name: name for name in _SAME_NAME.split()} | _OTHER_NAME).items():
    _forward(_name, getattr(aten, _aten_name))


@rule(prims.div)
def div(x: Any, y: Any) -> Tensor:
    x = as_operand(x, y)
    return torch.div(x, y, rounding_mode=None if x.is_floating_point() else "trunc")


@rule(prims.broadcast_in_dim)
def broadcast_in_dim(x: Tensor, shape: Any, kept: Any) -> Tensor:
    for dim in range(len(shape)):
        if dim not in kept:
            x = x.unsqueeze(dim)
    return x.expand(shape)


@rule(prims.collapse, prims.collapse_view)
def collapse(x: Tensor, start: int, end: int) -> Tensor:
    return x.view([*x.shape[:start], math.prod(x.shape[start : end + 1]), *x.shape[end + 1 :]])


@rule(prims.split_dim)
def split_dim(x: Tensor, dim: int, outer: Any) -> Tensor:
    return x.view(resized(x.shape, dim, outer, x.shape[dim] // outer))


@rule(prims.sum)
def sum_(x: Tensor, dims: Any, *, output_dtype: Any) -> Tensor:
    return x.sum(list(dims), dtype=output_dtype or x.dtype) if dims else x


@rule(prims.prod)
def prod(x: Tensor, dims: Any, *, output_dtype: Any) -> Tensor:
    for dim in sorted(dims, reverse=True):
        x = x.prod(dim, dtype=output_dtype or x.dtype)
    return x


@rule(prims.var)
def var(x: Tensor, dims: Any, correction: Any, *, output_dtype: Any) -> Tensor:
    return torch.var_mean(x, list(dims), correction=correction)[0]


rule(prims.isfinite)(lambda x: ~(x.isnan() | x.isinf()))
rule(prims.fmax)(lambda x, y: torch.where(y.isnan() | (x > y), x, y))
rule(prims.fmin)(lambda x, y: torch.where(y.isnan() | (x < y), x, y))
rule(prims.cbrt)(lambda x: x.sign() * x.abs().pow(1 / 3))
rule(prims.device_put)(lambda x, *_: x)
rule(prims.copy_strided)(lambda x, strides: tracer().copy(x, strides))
rule(prims.empty, prims.empty_permuted)(lambda shape, *_, dtype, **__: torch.zeros(shape, dtype=dtype))


@rule(prims.hypot)
def hypot(x: Tensor, y: Tensor) -> Tensor:
    large, small = torch.maximum(x.abs(), y.abs()), torch.minimum(x.abs(), y.abs())
    length = torch.where(large == 0, 0.0, large * (1 + (small / large).square()).sqrt())
    return torch.where(x.isinf() | y.isinf(), math.inf, length)
