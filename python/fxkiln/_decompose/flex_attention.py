"""`flex_attention` as two products round a softmax, which `fuse-attention` then makes one kernel.

As in eager, only the functions decide what is masked. The table of blocks is not read.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .rules import attention
from .rules.common import aten


def _at_every_score(function: Callable[..., Tensor], leading: int, shared: Sequence[Any]) -> Any:
    """`function` takes `leading` scores, then one batch, head, query and key, then `shared`."""

    def mapped(*operands: Tensor) -> Tensor:
        return function(*operands, *shared)

    for axis in reversed(range(4)):
        mapped = torch.vmap(mapped, (*[0] * leading, *(0 if n == axis else None for n in range(4))))
    return mapped


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    mask_mod: Callable[..., Tensor],
    scale: Any,
    kernel_options: Any,
    score_operands: Sequence[Any] = (),
    mask_operands: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and each row's log-sum-exp and largest score, both to base 2."""
    scores = attention.scores(query, key, None, False, scale)
    places = [torch.arange(size) for size in scores.shape]
    modified = _at_every_score(score_mod, 1, score_operands)(scores, *places).to(scores.dtype)
    logits = torch.where(_at_every_score(mask_mod, 0, mask_operands)(*places), modified, -math.inf)
    result = attention.weighted(aten._safe_softmax(logits, -1), query, value)
    return result, logits.logsumexp(-1) / math.log(2), logits.amax(-1) / math.log(2)
