"""LSTM, GRU and RNN: for each layer and direction, one product of all the inputs and then a loop."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._graph.recurrences import CELLS, RECURRENT
from .. import flow
from ..registry import rule
from .common import aten, widened
from .random import layers_with_dropout

Tensors = Sequence[Tensor]

# Written out, a few steps fuse with what surrounds them, and CUDA can record them.
MOST_UNROLLED = 8


def _lstm(from_input: Tensor, from_state: Tensor, state: Tensors) -> list[Tensor]:
    entry, forget, candidate, exit_ = (from_input + from_state).chunk(4, 1)
    cell = forget.sigmoid() * state[1] + entry.sigmoid() * candidate.tanh()
    return [exit_.sigmoid() * cell.tanh(), cell]


def _gru(from_input: Tensor, from_state: Tensor, state: Tensors) -> list[Tensor]:
    given, kept = from_input.chunk(3, 1), from_state.chunk(3, 1)
    reset, update = ((given[n] + kept[n]).sigmoid() for n in range(2))
    candidate = (given[2] + reset * kept[2]).tanh()
    return [candidate + update * (state[0] - candidate)]


STEPS: dict[str, Callable[[Tensor, Tensor, Tensors], list[Tensor]]] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda from_input, from_state, _: [(from_input + from_state).tanh()],
    "rnn_relu": lambda from_input, from_state, _: [(from_input + from_state).relu()],
}


def _direction(
    cell: str, x: Tensor, start: Tensors, weights: Tensors, has_biases: bool, live: Tensor | None
) -> tuple[Tensor, list[Tensor]]:
    """`x` is by step, then by sequence. A sequence keeps its state at the steps where it is not `live`."""
    biases = weights[2:4] if has_biases else (None, None)
    projection = weights[2 + 2 * has_biases :]

    def step(state: Tensors, rows: Tensors) -> tuple[Tensors, Tensors]:
        from_state = F.linear(state[0].to(x.dtype), weights[1], biases[1])
        new = STEPS[cell](widened(rows[0]), widened(from_state), state)
        if projection:
            new[0] = widened(F.linear(new[0].to(x.dtype), projection[0]))
        if live is not None:
            new = [torch.where(rows[1].unsqueeze(1), *pair) for pair in zip(new, state, strict=True)]
        return new, [new[0].to(x.dtype)]

    sequences = [F.linear(x, weights[0], biases[0]), *([] if live is None else [live])]
    last, (outputs,) = flow.scan(step, [widened(part) for part in start], sequences, MOST_UNROLLED)
    return outputs, [part.to(x.dtype) for part in last]


def _layers(
    direction: Callable[..., Any],
    cell: str,
    x: Tensor,
    hidden: Tensors,
    weights: Tensors,
    has_biases: bool,
    directions: int,
    live: Any,
) -> list[Tensor]:
    count, finals = len(weights) // int(hidden[0].shape[0]), []
    for first in range(0, int(hidden[0].shape[0]), directions):
        outputs = []
        for number in range(first, first + directions):
            turned = (lambda t: t.flip(0)) if number > first else (lambda t: t)
            own, start = weights[number * count : (number + 1) * count], [part[number] for part in hidden]
            output, final = direction(
                cell, turned(x), start, own, has_biases, None if live is None else turned(live)
            )
            outputs.append(turned(output))
            finals.append(final)
        x = torch.cat(outputs, 2)
    return [x, *map(torch.stack, zip(*finals, strict=True))]


@rule(RECURRENT)
def recurrent(
    cell: str,
    x: Tensor,
    batch_sizes: Tensor | None,
    hidden: Tensors,
    weights: Tensors,
    has_biases: bool,
    layers: int,
    is_bidirectional: bool,
    batch_first: bool,
    direction: Callable[..., Any] = _direction,
) -> list[Tensor]:
    directions = 1 + is_bidirectional
    if x.dim() != 2 + (batch_sizes is None) or any(
        h.dim() != 3 or h.shape[0] != layers * directions for h in hidden
    ):
        raise RuntimeError(
            f"{[list(h.shape) for h in hidden]} is not a state for an input of {list(x.shape)}"
        )
    if batch_sizes is None:
        x = x.transpose(0, 1) if batch_first else x
        y, *finals = _layers(direction, cell, x, hidden, weights, has_biases, directions, None)
        return [y.transpose(0, 1) if batch_first else y, *finals]
    batch = hidden[0].shape[1]
    x_padded, live = _padded(x, batch_sizes, batch_sizes.shape[0], batch, 0)
    y, *finals = _layers(direction, cell, x_padded, hidden, weights, has_biases, directions, live)
    # Where each row of `x` was put.
    rows = torch.where(live, _rows_of(batch_sizes, batch), x.shape[0]).flatten()
    places = torch.zeros(x.shape[0] + 1, dtype=torch.int64).scatter(0, rows, torch.arange(rows.shape[0]))
    return [y.flatten(0, 1)[places[: x.shape[0]]], *finals]


def with_dropout(run: Callable[..., Any], cell: str, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """Takes the arguments of `torch.lstm` and its kin, for plain or packed input. `run` is as `recurrent`."""
    is_packed = isinstance(rest[2], list | tuple)
    batch_sizes, hidden, weights, *options = (*rest, False) if is_packed else (None, *rest)

    def plain(x: Tensor, hidden: Any, weights: Any, has_biases: bool, layers: int, *others: Any) -> Any:
        states = [hidden] if isinstance(hidden, Tensor) else list(hidden)
        return run(cell, x, batch_sizes, states, list(weights), has_biases, layers, *others[2:])

    result = layers_with_dropout(plain, x, hidden, weights, *options)
    return tuple(plain(x, hidden, weights, *options) if result is NotImplemented else result)


for _cell in CELLS:
    rule(getattr(aten, _cell), because="it writes out every step")(
        functools.partial(with_dropout, recurrent, _cell)
    )


def _rows_of(batch_sizes: Tensor, batch: Any) -> Tensor:
    return (batch_sizes.cumsum(0) - batch_sizes).unsqueeze(1) + torch.arange(batch)


def _padded(data: Tensor, batch_sizes: Tensor, length: Any, batch: Any, fill: Any) -> tuple[Tensor, Tensor]:
    """By step and sequence, with a mask of the places that hold data."""
    steps, longest = torch.arange(length), batch_sizes.shape[0]
    sizes = torch.where(steps < longest, batch_sizes[steps.clamp(max=longest - 1)], 0)
    is_valid = (sizes.sum() == data.shape[0]) & (sizes[0] == batch) & ((sizes >= 0) & (sizes <= batch)).all()
    aten._assert_async.msg(is_valid, "the batch sizes of a packed sequence do not fit its data")
    live = torch.arange(batch) < sizes.unsqueeze(1)
    rows = data[torch.where(live, _rows_of(sizes, batch), 0)]
    return rows.masked_fill(~live.view(*live.shape, *[1] * (data.dim() - 1)), fill), live


@rule(aten._pack_padded_sequence.default)
def pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x = x.transpose(0, 1) if batch_first else x
    is_valid = ((lengths > 0) & (lengths <= x.shape[0])).all()
    aten._assert_async.msg(is_valid, "the length of a sequence must be from 1 to that of its padded tensor")
    earlier = lengths[(torch.arange(lengths.shape[0]) - 1).clamp(min=0)]
    aten._assert_async.msg(
        (earlier >= lengths).all(), "the lengths must descend, unless enforce_sorted is False"
    )
    longest = lengths[0].item()
    torch._check(longest >= 1)
    torch._check(longest <= x.shape[0])
    data = x[torch.arange(x.shape[0]).unsqueeze(1) < lengths]
    batch_sizes = (torch.arange(longest).unsqueeze(1) < lengths).sum(1)
    batch_sizes.fxkiln_batch = x.shape[1]  # type: ignore[attr-defined]
    return data, batch_sizes


def batch_of(batch_sizes: Tensor) -> Any:
    """The number of sequences, which needs no reading if they were packed in this trace."""
    if not hasattr(batch_sizes, "fxkiln_batch"):
        batch = batch_sizes.fxkiln_batch = batch_sizes[0].item()  # type: ignore[attr-defined]
        torch._check(batch >= 1)
    return batch_sizes.fxkiln_batch  # type: ignore[attr-defined]


@rule(aten._pad_packed_sequence.default, because="it reads the batch sizes while it is traced")
def pad(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, fill: Any, length: Any
) -> tuple[Tensor, Tensor]:
    length = batch_sizes.shape[0] if isinstance(length, int) and length <= 0 else length
    x, live = _padded(data, batch_sizes, length, batch_of(batch_sizes), fill)
    return x.transpose(0, 1) if batch_first else x, live.sum(0)
