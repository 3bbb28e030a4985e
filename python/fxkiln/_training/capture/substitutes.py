"""Functions that are traced in place of PyTorch's. Each returns None to leave a call as it is."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .attention import attention
from .pooling import max_pool2d


def _contiguous(x: Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor | None:
    """Whether a slice is contiguous depends on whether the batch has one item, which must stay open."""
    if not x._has_symbolic_sizes_strides:  # type: ignore[attr-defined]
        return None
    known = torch._prims_common.is_contiguous_for_memory_format_or_false(x, memory_format=memory_format)
    return x if known else x.clone(memory_format=memory_format)


def cumulative_batch_norm(norm: Any, x: Tensor) -> Tensor:
    """The `forward` of a batch norm without momentum, which PyTorch's turns into a Python number."""
    norm._check_input_dim(x)
    running = norm.running_mean, norm.running_var
    own = [torch.zeros_like(statistic) for statistic in running]
    result = functional.batch_norm(x, own[0], own[1], norm.weight, norm.bias, True, 1.0, norm.eps)
    count = norm.num_batches_tracked.add_(1)
    for statistic, new in zip(running, own, strict=True):
        statistic.add_((new - statistic) / count)
    return result


def averages_cumulatively(module: Any) -> bool:
    is_batch_norm = type(module).forward is torch.nn.BatchNorm1d.forward
    return is_batch_norm and module.momentum is None and module.training and module.track_running_stats


SUBSTITUTES: dict[Any, Callable[..., Tensor | None]] = {
    functional.scaled_dot_product_attention: attention,
    functional.max_pool2d: max_pool2d,
    Tensor.contiguous: _contiguous,
}
