"""Small helpers that several families of rules share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes
from torch.fx.experimental.symbolic_shapes import expect_true, statically_known_true

from ..._graph.own_primitives import GATHER_CLAMPED
from ..._graph.specs import HALF
from ..scalars import depends_on_data
from ..state import tracer

aten = torch.ops.aten
prims = torch.ops.prims


def is_known(condition: Any) -> bool:
    """Whether `condition` holds at every size. Unlike `bool`, it adds no constraint."""
    return statically_known_true(condition)


def holds(condition: Any) -> bool:
    """For what an operation demands of its sizes. If that depends on tensor values, each call checks it."""
    return bool(expect_true(condition) if depends_on_data(condition) else condition)


def widened(x: Tensor) -> Tensor:
    """`x` in the dtype that eager computes in."""
    return x.float() if x.dtype in HALF else x


def common_dtype(*operands: Any) -> torch.dtype:
    """The one that eager converts all of an elementwise operation's operands to, before any arithmetic."""
    return elementwise_dtypes(*operands, type_promotion_kind=ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT)[1]


def floating(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.to(torch.get_default_dtype())


def wrap_dim(dim: int, rank: int) -> int:
    if not -max(rank, 1) <= dim < max(rank, 1):
        raise IndexError(f"dimension {dim} is out of range for a tensor of rank {rank}")
    return dim % max(rank, 1)


def per_axis(values: Any, count: int) -> list[Any]:
    """An `int[N]` argument, which may be given as one number for every axis."""
    values = list(values) if isinstance(values, Sequence) else [values]
    return values * count if len(values) == 1 else values


def along(x: Tensor, dim: int, rank: int) -> Tensor:
    """The vector `x`, shaped to broadcast along `dim` of a tensor of rank `rank`."""
    return x.view([x.shape[0] if axis == dim % rank else 1 for axis in range(rank)])


def positions(x: Tensor, dim: int) -> Tensor:
    """Each element's index along `dim`, shaped to broadcast against `x`."""
    return along(torch.arange(x.shape[dim]), dim, x.dim())


def resized(shape: Sequence[Any], dim: int, *sizes: Any) -> list[Any]:
    """`shape` with `sizes` in place of dimension `dim`."""
    dim %= len(shape)
    return [*shape[:dim], *sizes, *shape[dim + 1 :]]


def pad_dim(x: Tensor, dim: int, before: Any, after: Any, value: Any = 0) -> Tensor:
    return aten.constant_pad_nd(x, [0, 0] * (x.dim() - 1 - dim % x.dim()) + [before, after], value)


def windows(x: Tensor, dim: int, size: int, stride: int, dilation: int) -> Tensor:
    """Sliding windows along `dim`, their taps in a new last dimension."""
    return x.unfold(dim, (size - 1) * dilation + 1, stride)[..., ::dilation]


def lowest(dtype: torch.dtype) -> Any:
    if dtype == torch.bool:
        return False
    return -torch.inf if dtype.is_floating_point else torch.iinfo(dtype).min


def highest(dtype: torch.dtype) -> Any:
    if dtype == torch.bool:
        return True
    return torch.inf if dtype.is_floating_point else torch.iinfo(dtype).max


def gather_clamped(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """For indices that a rule has made itself. A guard would compute them again, and keep them alive."""
    result = tracer().recorder.blank(index.shape, x.dtype)
    return tracer().recorder.record(GATHER_CLAMPED, (x, wrap_dim(dim, x.dim()), index), {}, result)
