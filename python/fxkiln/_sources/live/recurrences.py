"""Keeps recurrent nets whole while a model is traced, where PyTorch would fix their length or fail."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from torch.nn.utils.rnn import PackedSequence

from ..._decompose.rules import recurrent
from ..._graph.recurrences import CELLS, RECURRENT


def _whole(cell: str, x: Tensor, *rest: Any) -> Any:
    is_packed = isinstance(rest[2], list | tuple)
    length = None if is_packed else x.shape[int(rest[-1])]
    # Even to find the shapes of its results, PyTorch would trace every step.
    if not isinstance(length, int) or length > recurrent.MOST_UNROLLED:
        return recurrent.with_dropout(RECURRENT, cell, x, *rest)
    return getattr(torch, cell)(x, *rest)


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    **{getattr(torch, cell): functools.partial(_whole, cell) for cell in CELLS},
    torch._pack_padded_sequence: recurrent.pack,
    torch._pad_packed_sequence: recurrent.pad,
}


def _packed_forward(net: Any, packed: PackedSequence, hidden: Any) -> Any:
    """PyTorch 2.13's own takes the number of sequences as a Python integer from a tensor."""
    data, batch_sizes, order, inverse = packed
    net._update_flat_weights()
    net.check_input(data, batch_sizes)
    if order is not None:
        batch_sizes.fxkiln_batch = order.shape[0]  # type: ignore[attr-defined]
    if hidden is None:
        shape = net.num_layers * (1 + net.bidirectional), recurrent.batch_of(batch_sizes)
        hidden = data.new_zeros(*shape, net.proj_size or net.hidden_size)
        hidden = (hidden, data.new_zeros(*shape, net.hidden_size)) if net.mode == "LSTM" else hidden
    else:
        hidden = net.permute_hidden(hidden, order)
    options = net.bias, net.num_layers, net.dropout, net.training, net.bidirectional
    output, *finals = getattr(torch, net.mode.lower())(data, batch_sizes, hidden, net._flat_weights, *options)
    final = net.permute_hidden(tuple(finals) if net.mode == "LSTM" else finals[0], inverse)
    return PackedSequence(output, batch_sizes, order, inverse), final


def _taking_packed(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def either(net: Any, input: Any, hx: Any = None) -> Any:
        is_traced = isinstance(input, PackedSequence) and is_fake(input.data)
        return _packed_forward(net, input, hx) if is_traced else forward(net, input, hx)

    return either


@contextlib.contextmanager
def tracing_packed_sequences() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for kind in (nn.LSTM, nn.GRU, nn.RNN):
            stack.enter_context(mock.patch.object(kind, "forward", _taking_packed(kind.forward)))
        yield
