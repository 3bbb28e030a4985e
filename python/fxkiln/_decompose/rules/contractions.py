"""Matrix products as `mm`, `bmm`, `addmm` and `baddbmm`."""

import math
from typing import Any

import torch
from torch import Tensor

from ..._graph.specs import HALF
from ..registry import rule
from ..state import tracer
from .common import aten, is_known, widened


def _rows(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _product(op: Any, x: Tensor, y: Tensor, *before: Tensor, **factors: Any) -> Tensor:
    rank = 3 if op in (aten.bmm.default, aten.baddbmm.default) else 2
    if x.dim() != rank or y.dim() != rank or x.shape[-1] != y.shape[-2] or x.shape[:-2] != y.shape[:-2]:
        raise RuntimeError(f"shapes {list(x.shape)} and {list(y.shape)} cannot be multiplied")
    if any(other.dtype != x.dtype for other in (y, *before)):
        raise RuntimeError(f"the operands differ in dtype: {[part.dtype for part in (*before, x, y)]}")
    result = tracer().recorder.blank([*x.shape[:-1], y.shape[-1]], x.dtype)
    for bias in before:
        bias.expand(result.shape)  # Raises if it does not broadcast.
    return tracer().recorder.record(op, (*before, x, y), factors, result)


rule(aten.mm.default)(lambda x, y: _product(aten.mm.default, x, y))
rule(aten.bmm.default)(lambda x, y: _product(aten.bmm.default, x, y))
rule(aten.mm.dtype, aten.bmm.dtype)(lambda x, y, dtype: x.to(dtype) @ y.to(dtype))
rule(aten._int_mm)(lambda x, y: x.int() @ y.int())
rule(aten.mv, because="it is a sum of products, which the matrix kernels would not see")(torch.matmul)


def _scaled_sum(bias: Tensor, product: Tensor, beta: Any, alpha: Any) -> Tensor:
    if not product.is_floating_point():
        beta, alpha = int(beta), int(alpha)
    total = widened(product) if alpha == 1 else widened(product) * alpha
    # With beta 0 the bias is ignored even where it is NaN.
    if beta != 0:
        total = total + (bias if beta == 1 else widened(bias) * beta)
    return total.to(product.dtype)


def _is_scaled_unrounded(x: Tensor, *factors: Any) -> bool:
    """A product of halves may overflow before it is scaled, so it stays one primitive with its factors."""
    return x.dtype in HALF and all(isinstance(factor, int | float) for factor in factors)


@rule(aten.addmm.default)
def addmm(bias: Tensor, x: Tensor, y: Tensor, *, beta: Any, alpha: Any) -> Tensor:
    if beta == 1 and alpha == 1:
        return _product(aten.addmm.default, x, y, bias)
    if _is_scaled_unrounded(x, beta, alpha):
        return _product(aten.addmm.default, x, y, bias, beta=beta, alpha=alpha)
    return _scaled_sum(bias, x @ y, beta, alpha)


@rule(aten.baddbmm.default)
def baddbmm(bias: Tensor, x: Tensor, y: Tensor, *, beta: Any, alpha: Any) -> Tensor:
    if _is_scaled_unrounded(x, beta, alpha):
        return _product(aten.baddbmm.default, x, y, bias, beta=beta, alpha=alpha)
    return _scaled_sum(bias, torch.bmm(x, y), beta, alpha)


@rule(aten.addbmm)
def addbmm(bias: Tensor, x: Tensor, y: Tensor, *, beta: Any, alpha: Any) -> Tensor:
    return addmm(bias, x.transpose(0, 1).flatten(1), y.flatten(0, 1), beta=beta, alpha=alpha)


def broadcast_shape(first: Any, second: Any) -> list[Any]:
    rank = max(len(first), len(second))
    first, second = ([1] * (rank - len(shape)) + list(shape) for shape in (first, second))
    return [b if is_known(a == 1) else a for a, b in zip(first, second, strict=True)]


@rule(aten.matmul, aten.linalg_matmul, because="it makes one product or a batch of them, as the strides fall")
def matmul(x: Tensor, y: Tensor) -> Tensor:
    if y.dim() == 1:
        return matmul(x, y.unsqueeze(-1)).squeeze(-1)
    if x.dim() == 1:
        return matmul(x.unsqueeze(0), y).squeeze(-2)
    if y.dim() == 2:
        return torch.mm(_rows(x), y).view(*x.shape[:-1], y.shape[-1])
    batch = broadcast_shape(x.shape[:-2], y.shape[:-2])
    x, y = (part.expand(*batch, -1, -1).reshape(math.prod(batch), *part.shape[-2:]) for part in (x, y))
    return torch.bmm(x, y).view(*batch, x.shape[-2], y.shape[-1])


@rule(aten.linear, because="for some strides it splits off the bias, and rules out a dynamic size of 1")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if bias is not None and weight.dim() == 2 and bias.dim() == 1:
        return torch.addmm(bias, _rows(x), weight.t()).view(*x.shape[:-1], weight.shape[0])
    product = matmul(x, weight.t())
    return product if bias is None else product + bias


@rule(aten.bilinear, because="it needs _trilinear, which has none")
def bilinear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outer = (x.unsqueeze(-1) * y.unsqueeze(-2)).flatten(-2)
    return linear(outer, weight.flatten(1), bias)


@rule(aten._cdist_forward)
def cdist(x: Tensor, y: Tensor, p: float, compute_mode: Any) -> Tensor:
    difference = x.unsqueeze(-2) - y.unsqueeze(-3)
    is_empty = x.shape[-1] == 0 or is_known(difference.numel() == 0)
    return difference.sum(-1) if is_empty else torch.linalg.vector_norm(difference, p, -1)


@rule(aten._pdist_forward)
def pdist(x: Tensor, p: float) -> Tensor:
    first, second = torch.triu_indices(x.shape[0], x.shape[0], 1)
    return cdist(x, x, p, None)[first, second]
