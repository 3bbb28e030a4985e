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


SUBSTITUTES: dict[Any, Callable[..., Tensor | None]] = {
    functional.scaled_dot_product_attention: attention,
    functional.max_pool2d: max_pool2d,
    Tensor.contiguous: _contiguous,
}
