"""What is traced in place of a function that PyTorch 2.13's tracers refuse, or get wrong."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.nn import functional
from torch.nn.modules import transformer

from ..._decompose.flex_attention import flex_attention


def _equal(x: Tensor, other: Tensor) -> Any:
    return x.shape == other.shape and (x == other).all().long().item() != 0


def _allclose(*args: Any, **kwargs: Any) -> Any:
    return torch.isclose(*args, **kwargs).all().long().item() != 0


def _in_dtype_of_input(loss: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The meta kernel promotes with the target, and eager does not."""
    result = loss(input, *args, **kwargs)
    return (
        result if result.dtype == input.dtype or torch.is_autocast_enabled("cpu") else result.to(input.dtype)
    )


def _addr(input: Tensor, vec1: Tensor, vec2: Tensor, **options: Any) -> Tensor:
    """Eager expands a 0-d `input` before it promotes, and the meta kernel does not."""
    return torch.addr(input.expand(vec1.shape[0], vec2.shape[0]), vec1, vec2, **options)


def _masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """The meta kernel bounds the result by the size of `input`, which a mask may stretch."""
    return torch.masked_select(*torch.broadcast_tensors(input, mask))


STAND_INS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((torch.equal, Tensor.equal), _equal),
    **dict.fromkeys((torch.allclose, Tensor.allclose), _allclose),
    **dict.fromkeys((torch.masked_select, Tensor.masked_select), _masked_select),
    **dict.fromkeys((torch.addr, Tensor.addr), _addr),
    **{
        loss: functools.partial(_in_dtype_of_input, loss)
        for loss in (functional.huber_loss, functional.soft_margin_loss)
    },
}


def _flex_attention(
    query: Tensor, key: Tensor, value: Tensor, score_mod: Any, block_mask: Any, *rest: Any
) -> Any:
    with TransformGetItemToIndex():
        return flex_attention(query, key, value, score_mod, block_mask[-1], *rest)


def _is_causal(mask: Any, is_causal: bool | None, size: Any) -> bool:
    """`nn.Transformer` looks at a mask to see if it is causal, which only lets eager skip reading it."""
    return is_causal is True


@contextlib.contextmanager
def traceable_layers() -> Iterator[None]:
    with (
        mock.patch.object(transformer, "_detect_is_causal_mask", _is_causal),
        # Without Dynamo, which gives up on a function that it has seen a few times in the process.
        mock.patch.multiple(
            "torch.nn.attention.flex_attention",
            _FLEX_ATTENTION_DISABLE_COMPILE_DEBUG=True,
            setup_compilation_env=contextlib.nullcontext,
            flex_attention_hop=_flex_attention,
        ),
    ):
        yield
