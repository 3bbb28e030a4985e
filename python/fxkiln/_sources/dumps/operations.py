"""Checks one call against the allow-list, and gives its arguments the types that it expects."""

import operator
from collections.abc import Callable
from keyword import iskeyword
from typing import Any

import torch

from ..._base.errors import ReadError
from . import targets
from .program import OpName, Statement, map_leaves, refs

_LONGEST_INTEGER_BITS = 64
_SEQUENCE_OPERATORS = (
    operator.getitem,
    operator.setitem,
    operator.add,
    operator.iadd,
    operator.eq,
    operator.ne,
)


class NotAllowed(Exception):
    """The operation is not one of PyTorch's tensor operations."""


def operation(statement: Statement, args: tuple[Any, ...]) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    function = targets.function(statement.target)
    if function is None:
        raise NotAllowed
    if function is getattr and not (
        len(args) == 2 and isinstance(args[1], str) and args[1] in targets.ATTRIBUTES
    ):
        raise NotAllowed
    if statement.target.startswith("operator.") or function is operator.pow:
        _check_arithmetic(function, statement)
    if function is operator.pow and args and isinstance(args[0], int | float) and args[0] < 0:
        return torch.pow, args  # FX would print it as -2 ** x again, and run that.
    if function in (torch.tensor, torch.as_tensor) and _is_list_of_computed_values(statement.args):
        return torch._refs.tensor, args  # The binding would read them while they are traced.
    if isinstance(function, torch._ops.OpOverload):
        # A listing prints the string "0" like the number.
        kinds = [str(argument.type) for argument in function._schema.arguments]
        args = tuple(
            str(value) if position < len(kinds) and kinds[position] == "str" else value
            for position, value in enumerate(args)
        )
    return function, args


def _is_list_of_computed_values(args: tuple[Any, ...]) -> bool:
    return len(args) == 1 and isinstance(args[0], list | tuple) and any(refs(args))


def check_arguments(statement: Statement) -> None:
    def check(leaf: Any) -> None:
        if isinstance(leaf, OpName):
            raise ReadError(
                f"{leaf.target[:80]!r} is not a value that an operation can take", line=statement.line
            )
        if isinstance(leaf, int) and leaf.bit_length() > _LONGEST_INTEGER_BITS:
            raise ReadError("an integer does not fit 64 bits", line=statement.line)

    map_leaves((statement.args, statement.kwargs), check)
    # Keywords are written into generated code.
    for keyword in statement.kwargs:
        if not (keyword.isascii() and keyword.isidentifier()) or iskeyword(keyword):
            raise ReadError(f"{keyword[:40]!r} is not the name of an argument", line=statement.line)


def _check_arithmetic(function: Callable[..., Any], statement: Statement) -> None:
    args = statement.args
    if function is operator.mul and len(args) == 2 and args[0] == [None]:
        return  # A model's default for something that each layer takes. The tracer bounds the count.
    if function not in _SEQUENCE_OPERATORS and any(isinstance(arg, list | tuple | str) for arg in args):
        raise ReadError("this operator needs tensors or numbers", line=statement.line)
