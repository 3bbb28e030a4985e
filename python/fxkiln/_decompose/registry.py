"""The table of decompositions.

A rule takes an operation's arguments in schema order, defaults filled in and keyword-only ones by
name, and computes its result with other PyTorch operations. It returns NotImplemented to leave the
call as it is, which is how the rule of a primitive accepts operands that are already legal.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

RULES: dict[Any, Callable[..., Any]] = {}
# For the operations of other libraries, which do not exist until those are imported.
NAMED_RULES: dict[str, Callable[..., Any]] = {}
REASONS: dict[Any, str] = {}


class Refusal(Exception):
    """Raised by a rule for operands it cannot handle. The text is shown to the user."""


def overloads(op: Any) -> list[Any]:
    """`op`, or every dispatched overload of a packet but those that write to `out` arguments."""
    if isinstance(op, torch._ops.OpOverload):
        return [op]
    found = (getattr(op, name) for name in op.overloads())
    return [
        overload
        for overload in found
        if torch._C._dispatch_has_kernel(overload.name())
        and not any(argument.is_out for argument in overload._schema.arguments)
    ]


def rule(*ops: Any, because: str = "") -> Callable[[Function], Function]:
    """`because` says what is wrong with PyTorch 2.13's own decomposition, if it has one and would be used."""

    def register(function: Function) -> Function:
        for op in ops:
            for overload in overloads(op):
                assert overload not in RULES, f"{overload} has two rules"
                RULES[overload] = function
                if because:
                    REASONS[overload] = because
        return function

    return register
