"""Recurrent nets in a training step: a loop forwards and a loop backwards, where autograd would unroll both.

Everything that is not in those loops, such as the products with all the inputs, is left to autograd.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._base.errors import CaptureError
from ..._decompose import flow
from ..._decompose.higher_order import OPERATORS
from ..._decompose.registry import rule
from ..._decompose.rules import recurrent
from ..._decompose.rules.random import layers_with_dropout

Tensors = Sequence[Tensor]
# From a step's two products, the state before it and the gradients of the state after it: the gradients of
# those products, and what reaches the state before it directly.
Gradients = tuple[Tensor, Tensor, list[Any]]


def _lstm(from_input: Tensor, from_state: Tensor, before: Tensors, after: Tensors) -> Gradients:
    gates = (from_input + from_state).chunk(4, 1)
    entry, forget, candidate, exit_ = (
        gates[0].sigmoid(),
        gates[1].sigmoid(),
        gates[2].tanh(),
        gates[3].sigmoid(),
    )
    squashed = (forget * before[1] + entry * candidate).tanh()
    cell = after[1] + after[0] * exit_ * (1 - squashed * squashed)
    parts = [
        cell * candidate * entry * (1 - entry),
        cell * before[1] * forget * (1 - forget),
        cell * entry * (1 - candidate * candidate),
        after[0] * squashed * exit_ * (1 - exit_),
    ]
    return (both := torch.cat(parts, 1)), both, [0, cell * forget]


def _gru(from_input: Tensor, from_state: Tensor, before: Tensors, after: Tensors) -> Gradients:
    given, kept = from_input.chunk(3, 1), from_state.chunk(3, 1)
    reset, update = ((given[n] + kept[n]).sigmoid() for n in range(2))
    candidate = (given[2] + reset * kept[2]).tanh()
    new = after[0] * (1 - update) * (1 - candidate * candidate)
    gates = [new * kept[2] * reset * (1 - reset), after[0] * (before[0] - candidate) * update * (1 - update)]
    return torch.cat([*gates, new], 1), torch.cat([*gates, new * reset], 1), [after[0] * update]


def _plain(slope: Callable[[Tensor], Tensor]) -> Callable[..., Gradients]:
    def gradients(from_input: Tensor, from_state: Tensor, _: Tensors, after: Tensors) -> Gradients:
        return (both := after[0] * slope(from_input + from_state)), both, [0]

    return gradients


_GRADIENTS: dict[str, Callable[..., Gradients]] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": _plain(lambda x: 1 - x.tanh().square()),
    "rnn_relu": _plain(lambda x: x > 0),
}


def _states(
    scan: Any, cell: str, from_input: Tensor, live: Tensor, start: Tensors, weight: Tensor, bias: Any
) -> Any:
    """Each part of the state, after each step."""

    def step(state: Tensors, rows: Tensors) -> tuple[Tensors, Tensors]:
        new = recurrent.STEPS[cell](rows[0], F.linear(state[0], weight, bias), state)
        new = [torch.where(rows[1], *pair) for pair in zip(new, state, strict=True)]
        return new, new

    return scan(step, start, [from_input, live])[1]


def _gradients(
    scan: Any, cell: str, products: Tensors, live: Tensor, before: Tensors, after: Tensors, weight: Tensor
) -> Any:
    """Of the first state, then of both products at each step."""
    count = len(before)

    def step(later: Tensors, rows: Tensors) -> tuple[Tensors, Tensors]:
        total = [a + b for a, b in zip(later, rows[3 + count :], strict=True)]
        *found, direct = _GRADIENTS[cell](rows[1], rows[2], rows[3 : 3 + count], total)
        of_products = [torch.where(rows[0], each, 0) for each in found]
        direct[0] = direct[0] + of_products[1] @ weight
        return [torch.where(rows[0], *pair) for pair in zip(direct, total, strict=True)], of_products

    backwards = [each.flip(0) for each in (live, *products, *before, *after)]
    first, stacked = scan(step, [each.new_zeros(each.shape[1:]) for each in after], backwards)
    return [*first, *(each.flip(0) for each in stacked)]


def _eager_scan(body: Any, carried: Tensors, sequences: Tensors) -> tuple[Any, Any]:
    count = len(carried)

    def flat(*given: Tensor) -> list[Tensor]:
        return [each for part in body(given[:count], given[count:]) for each in part]

    results = OPERATORS["scan"].run(flat, carried, sequences, ())
    return list(results[:count]), list(results[count:])


def _operation(name: str, parameters: str, function: Any, shapes: Callable[..., Any]) -> Any:
    operation = torch.library.custom_op(
        f"fxkiln::{name}",
        lambda *args: function(_eager_scan, *args),
        mutates_args=(),
        schema=f"(str cell, {parameters}) -> Tensor[]",
    )
    operation.register_fake(lambda _, x, *rest: [x[0].new_empty(shape) for shape in shapes(x, *rest)])
    overload = getattr(torch.ops.fxkiln, name).default
    rule(overload)(lambda *args: function(flow.scan, *args))
    return overload


_STATES = _operation(
    "recurrent_states",
    "Tensor from_input, Tensor live, Tensor[] start, Tensor weight, Tensor? bias",
    _states,
    lambda from_input, live, start, *_: [(from_input.shape[0], *part.shape) for part in start],
)
_BACKWARD = _operation(
    "recurrent_gradients",
    "Tensor[] products, Tensor live, Tensor[] before, Tensor[] after, Tensor weight",
    _gradients,
    lambda products, live, before, *_: [*(part.shape[1:] for part in before), *(p.shape for p in products)],
)


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, cell: str, from_input: Any, live: Any, weight: Any, bias: Any, *start: Any
    ) -> Any:
        states = _STATES(cell, from_input, live, list(start), weight, bias)
        context.cell = cell
        context.save_for_backward(from_input, live, weight, bias, *start, *states)
        return tuple(states)

    @staticmethod
    def backward(context: Any, *after: Tensor) -> Any:
        from_input, live, weight, bias, *parts = context.saved_tensors
        pairs = zip(parts[: len(after)], parts[len(after) :], strict=True)
        before = [torch.cat([first.unsqueeze(0), rest]).narrow(0, 0, rest.shape[0]) for first, rest in pairs]
        products = [from_input, _linear(before[0], weight, bias)]
        *of_start, of_input, of_state = _BACKWARD(context.cell, products, live, before, list(after), weight)
        of_weight = _rows(of_state).t() @ _rows(before[0])
        return None, of_input, None, of_weight, None if bias is None else of_state.sum((0, 1)), *of_start


def _rows(x: Tensor) -> Tensor:
    """Through a copy, which costs nothing once it is compiled: a view would ask if a size is 1."""
    return x.clone(memory_format=torch.contiguous_format).view(x.shape[0] * x.shape[1], x.shape[2])


def _linear(x: Tensor, weight: Tensor, bias: Any) -> Tensor:
    return F.linear(_rows(x), weight, bias).view(*x.shape[:2], weight.shape[0])


def _direction(cell: str, x: Tensor, start: Tensors, weights: Tensors, has_biases: bool, live: Any) -> Any:
    biases = weights[2:4] if has_biases else (None, None)
    live = x.new_ones(x.shape[0], 1, 1, dtype=torch.bool) if live is None else live.unsqueeze(2)
    states = _Recurrence.apply(cell, _linear(x, weights[0], biases[0]), live, weights[1], biases[1], *start)
    return states[0], [part[-1] for part in states]


def differentiable(cell: str, x: Tensor, *rest: Any) -> Any:
    """Takes the arguments of `torch.lstm` and its kin. Autograd unrolls what this has no gradient for."""
    is_packed = isinstance(rest[2], list | tuple)
    hidden = rest[is_packed]
    is_projected = cell == "lstm" and hidden[0].shape[-1] != hidden[1].shape[-1]
    length = None if is_packed else x.shape[int(rest[-1])]
    is_short = isinstance(length, int) and length <= recurrent.MOST_UNROLLED
    if is_projected or is_short or x.dtype.itemsize < 4 or torch.is_autocast_enabled("cpu"):
        if is_packed:
            raise CaptureError("a step cannot take packed sequences in half precision, or with proj_size")
        return layers_with_dropout(getattr(torch, cell), x, *rest)
    return recurrent.with_dropout(
        functools.partial(recurrent.recurrent, direction=_direction), cell, x, *rest
    )
