"""Keeps the work of a trace in proportion to its source.

One short call can ask for any amount of it: `unbind` of a long vector, a recurrent net of many
layers, `n ** n`. So calls are checked before they run, and the values that they give afterwards.
"""

import math
import operator
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .symbols import SYMBOLIC_TYPES

_STEPS = 20_000
_STEPS_FOR_EACH_NODE = 4
# A backstop for the loops that `_UNROLLINGS` does not foresee.
_CALLS = 50_000
_CALLS_FOR_EACH_NODE = 10_000
_CALLS_FOR_EACH_STEP = 50
_RANK = 64
_INTEGER_BITS = 128
_TERMS = 1000
_ATOMS = 4000
# A step of a recurrent layer is several operations.
_CELL = 4
_POWERS = (operator.pow, operator.ipow)
_SHIFTS = (operator.lshift, operator.ilshift)
_FORMATTING = (operator.mod, operator.imod)
_PRODUCTS = (operator.mul, operator.imul)


class TooLarge(Exception):
    """A call asks for more than any real graph does. The text is shown to the user."""


class Budget:
    """Counts the steps that operations are unrolled into, for a source of `nodes` nodes."""

    def __init__(self, nodes: float) -> None:
        self._limit = _STEPS + _STEPS_FOR_EACH_NODE * nodes
        self._spent = 0
        self._calls_left = _CALLS + _CALLS_FOR_EACH_NODE * nodes

    def spend(self, steps: int) -> None:
        self._spent += max(steps, 0)
        self._calls_left += _CALLS_FOR_EACH_STEP * max(steps, 0)
        if self._spent > self._limit:
            raise TooLarge(
                f"it is unrolled into {steps:,} results or steps, "
                f"and the limit for this whole graph is {self._limit:,}"
            )

    def spend_on(self, op: Any, args: Any) -> None:
        """`args` are those that the dispatcher gives, without trailing defaults."""
        if (count := _unrolling(op)) is not None:
            self.spend(_example(count(*args)))
        self._calls_left -= 1
        if self._calls_left < 0:
            raise TooLarge("it is unrolled into more operations than the limit for this whole graph")


def _example(size: Any) -> int:
    return size.node.hint or 0 if isinstance(size, torch.SymInt) else size  # type: ignore[no-any-return]


def _length(x: Tensor, dim: int) -> int:
    return _example(x.shape[dim]) if -x.dim() <= dim < x.dim() else 0


def _pieces(x: Tensor, size: Any, dim: int = 0) -> int:
    return 0 if isinstance(size, list | tuple) else _length(x, dim) // max(_example(size), 1)


def _sections(x: Tensor, sections: Any, *_: Any) -> Any:
    return 0 if isinstance(sections, list | tuple | Tensor) else sections


def _chunks(x: Tensor, chunks: int, dim: int = 0) -> int:
    return min(chunks, _length(x, dim) or chunks)


def _recurrent_layers(x: Tensor, *rest: Any) -> int:
    is_packed = isinstance(rest[2], list | tuple)  # Its batch sizes come first.
    return int(_CELL * rest[3 + is_packed] * (1 + rest[6 + is_packed]))


_UNROLLINGS: dict[str, Callable[..., Any]] = {
    "unbind": lambda x, dim=0: _length(x, dim),
    "split": _pieces,
    "chunk": _chunks,
    # A transposed convolution is one plain convolution for each phase of its stride.
    "convolution": lambda *args: math.prod(args[3]) if args[6] else 0,
    "convolution_backward": lambda *args: math.prod(args[4]),
    "polygamma": lambda order, x: order,
    "diff": lambda x, times=1, *_: times,
    "combinations": lambda x, length=2, *_: length * length,
    **dict.fromkeys(("tensor_split", "hsplit", "vsplit", "dsplit"), _sections),
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), _recurrent_layers),
}


@lru_cache(maxsize=4096)
def _unrolling(op: Any) -> Callable[..., Any] | None:
    name = op.overloadpacket.__name__.removeprefix("unsafe_").removesuffix("_copy")
    if name.startswith("special_") and "polynomial" in name:
        return lambda x, degree: 0 if isinstance(degree, Tensor) else _CELL * int(degree)
    return _UNROLLINGS.get(name)


def check_call(function: Any, operands: Any) -> None:
    """Refuses Python arithmetic whose result would be too large to compute at all."""
    if len(operands) != 2 or any(isinstance(operand, Tensor) for operand in operands):
        return
    left, right = map(_example, operands)
    if function in _FORMATTING:
        is_large = isinstance(left, str)
    elif function in _PRODUCTS and any(isinstance(side, list | tuple | str) for side in operands):
        is_large = any(isinstance(side, int) and side > _RANK for side in (left, right))
    elif isinstance(left, int) and isinstance(right, int):
        is_large = (function in _POWERS + _SHIFTS and right > _INTEGER_BITS) or (
            function is round and -right > _INTEGER_BITS
        )
    else:
        return
    if is_large:
        raise TooLarge("its result is too large")


def check_value(value: Any) -> None:
    """Refuses a value that the next few operations could double into one that fills the memory."""
    if isinstance(value, Tensor):
        if value.dim() > _RANK:
            raise TooLarge(f"its result has more than {_RANK} dimensions, which is the limit")
        if getattr(value, "_has_symbolic_sizes_strides", False):
            _check_product([size for size in value.shape if isinstance(size, torch.SymInt)])
    elif isinstance(value, SYMBOLIC_TYPES):
        _check_product([value])
        check_value(value.node.hint)
    elif isinstance(value, int) and value.bit_length() > _INTEGER_BITS:
        raise TooLarge(f"its result has more than {_INTEGER_BITS} bits, which is the limit")
    elif isinstance(value, list | tuple | str) and len(value) > _STEPS:
        raise TooLarge(f"its result has more than {_STEPS:,} items, which is the limit")


def _check_product(factors: list[Any]) -> None:
    measures = [_measure(factor.node._expr) for factor in factors]
    if math.prod(terms for terms, _ in measures) > _TERMS or sum(atoms for _, atoms in measures) > _ATOMS:
        raise TooLarge("it gives a size whose expression is longer than the limit")


@lru_cache(maxsize=4096)
def _measure(expr: Any) -> tuple[int, int]:
    """How many terms `expr` may have once PyTorch has multiplied it out, and how many atoms it has now."""
    if not expr.args:
        return 1, 1
    terms, counts = zip(*map(_measure, expr.args), strict=True)
    atoms = sum(counts)
    if expr.is_Pow and expr.exp.is_Integer:
        degree = min(abs(int(expr.exp)), _ATOMS)
        return math.comb(terms[0] + degree - 1, degree), atoms * degree
    return math.prod(terms) if expr.is_Mul else sum(terms) if expr.is_Add else 1, atoms
