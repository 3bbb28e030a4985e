"""Functions that are traced in place of PyTorch's. None or NotImplemented leaves a call as it is."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._decompose.rules import recurrent
from ..._decompose.rules.interpolation import RESIZES
from ..._graph.recurrences import CELLS
from ..live.stand_ins import STAND_INS
from .attention import attention
from .pooling import max_pool2d
from .recurrences import differentiable


def _contiguous(x: Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor | None:
    """Whether a slice is contiguous depends on whether the batch has one item, which must stay open."""
    if not x._has_symbolic_sizes_strides:  # type: ignore[attr-defined]
        return None
    known = torch._prims_common.is_contiguous_for_memory_format_or_false(x, memory_format=memory_format)
    return x if known else x.clone(memory_format=memory_format)


def _cumulative_batch_norm(norm: Any, x: Tensor) -> Tensor:
    """The `forward` of a batch norm without momentum, which PyTorch's turns into a Python number."""
    norm._check_input_dim(x)
    running = norm.running_mean, norm.running_var
    own = [torch.zeros_like(statistic) for statistic in running]
    result = functional.batch_norm(x, own[0], own[1], norm.weight, norm.bias, True, 1.0, norm.eps)
    count = norm.num_batches_tracked.add_(1)
    for statistic, new in zip(running, own, strict=True):
        statistic.add_((new - statistic) / count)
    return result


@contextlib.contextmanager
def cumulative_batch_norms(modules: Iterable[Any]) -> Iterator[None]:
    norms = [m for m in modules if getattr(m.forward, "__func__", None) is torch.nn.BatchNorm1d.forward]
    norms = [m for m in norms if m.momentum is None and m.training and m.track_running_stats]
    for norm in norms:
        norm.forward = functools.partial(_cumulative_batch_norm, norm)
    try:
        yield
    finally:
        for norm in norms:
            del norm.forward


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    functional.scaled_dot_product_attention: attention,
    functional.max_pool2d: max_pool2d,
    Tensor.contiguous: _contiguous,
    **RESIZES,
    **STAND_INS,
    **{getattr(torch, cell): functools.partial(differentiable, cell) for cell in CELLS},
    torch._pack_padded_sequence: recurrent.pack,
    torch._pad_packed_sequence: recurrent.pad,
}
