"""Grouped matrix products, whose groups end at offsets that are read at run time."""

from typing import Any

import torch
from torch import Tensor

from ..._graph.nodes import GROUPED_MM
from .. import flow
from ..registry import NAMED_RULES, rule
from ..state import tracer
from .common import aten, pad_dim, positions


def _checked(ends: Tensor, length: Any) -> tuple[Tensor, Tensor]:
    """Where the groups start, and where they end."""
    if ends.dim() != 1 or ends.dtype not in (torch.int32, torch.int64) or int(ends.shape[0]) == 0:
        raise RuntimeError("the offsets must be a vector of i32 or i64, with one for each group")
    ends = ends.long()
    starts = pad_dim(ends[:-1], 0, 1, 0)
    is_valid = ((starts <= ends) & (ends <= length)).all()
    aten._assert_async(is_valid, "the offsets of a grouped product must ascend, and stay inside its operand")
    # The kernels run even if the guard fails, and their groups must not overlap.
    return starts * is_valid, ends


def by_rows(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Rows beyond the last group are zeros."""
    if x.dim() != 2 or matrices.dim() != 3 or matrices.shape[:2] != (ends.numel(), x.shape[1]):
        shapes = [list(part.shape) for part in (x, matrices, ends)]
        raise RuntimeError(f"shapes {shapes[0]} and {shapes[1]} cannot be multiplied in {shapes[2]} groups")
    if x.dtype != matrices.dtype:
        raise RuntimeError(f"the operands differ in dtype: {[x.dtype, matrices.dtype]}")
    starts, ends = _checked(ends, x.shape[0])
    recorder = tracer().recorder
    result = recorder.blank([x.shape[0], matrices.shape[2]], x.dtype)
    recorder.record(GROUPED_MM, (x, matrices, starts), {}, result)
    return torch.where(positions(result, 0) < ends[-1], result, 0)


def by_depth(x: Tensor, y: Tensor, ends: Tensor) -> Tensor:
    """A matrix for each group of the terms that are summed: the gradient of the matrices of `by_rows`."""
    if x.dim() != 2 or y.dim() != 2 or x.shape[1] != y.shape[0]:
        raise RuntimeError(f"shapes {list(x.shape)} and {list(y.shape)} cannot be multiplied in groups")

    def product(_: Any, edges: Any) -> tuple[list[Tensor], list[Tensor]]:
        example = tracer().recorder.sizes.example(y.shape[0]) // ends.shape[0]
        terms = edges[0] + torch.arange(tracer().scalars.size(edges[1] - edges[0], example=example + 1))
        return [], [x.t()[terms].t() @ y[terms]]

    return flow.scan(product, [], _checked(ends, y.shape[0]), most_unrolled=0)[1][0]


@rule(aten._grouped_mm.default)
def grouped_mm(x: Tensor, y: Tensor, ends: Tensor | None, bias: Tensor | None, dtype: Any) -> Tensor:
    if bias is not None or dtype not in (None, x.dtype):
        raise RuntimeError("a grouped product takes no bias, and has the dtype of its operands")
    if (ends is None) != (x.dim() == y.dim() == 3):
        raise RuntimeError("a grouped product takes offsets if, and only if, an operand is a matrix")
    if ends is None:
        return torch.bmm(x, y)
    if x.dim() == 3:
        return by_rows(y.t(), x.mT, ends).t()
    return by_rows(x, y, ends) if y.dim() == 3 else by_depth(x, y, ends)


NAMED_RULES["transformers::grouped_mm_fallback"] = by_rows
NAMED_RULES["transformers::grouped_mm_fallback_backward"] = lambda x, matrices, ends, gradient: (
    by_rows(gradient, matrices.mT, ends),
    by_depth(x.t(), gradient, ends),
)
