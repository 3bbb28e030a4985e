"""The scalar operations that `apply` builds, and the operands that each takes."""

import inspect
from collections.abc import Sequence

from . import dtypes
from .functions import EXPANSIONS

REDUCTIONS = ("add", "mul", "max", "min", "max_of_numbers", "logaddexp")

_ON_FLOATS = {
    **dict.fromkeys(("neg", "sqrt", "floor", "ceil", "trunc", "round"), 1),
    "fma": 3,
    **{name: len(inspect.signature(function).parameters) for name, function in EXPANSIONS.items()},
}
_ON_INTEGERS = dict.fromkeys(("and", "or", "xor", "shl", "shr", "rem", "min", "max"), 2)
_ON_BOTH = {"abs": 1, **dict.fromkeys(("add", "sub", "mul", "div", "eq", "ne", "lt", "le"), 2)}
OPERAND_COUNTS = _ON_FLOATS | _ON_INTEGERS | _ON_BOTH


def misuse(op: str, types: Sequence[str]) -> str | None:
    """What is wrong with applying `op` to operands of these types, if anything."""
    if op in ("select", "guarded"):
        if len(types) != 3 or types[0] != "bool" or types[1] != types[2]:
            return f"{op} takes a bool and two values of one type, not {', '.join(types) or 'nothing'}"
        return None
    if op not in OPERAND_COUNTS:
        return f"there is no operation {op}"
    if len(types) != (count := OPERAND_COUNTS[op]):
        return f"{op} takes {count} operand{'s' * (count > 1)}, not {len(types)}"
    if len(set(types)) > 1:
        return f"{op} takes operands of one type, not {' and '.join(types)}"
    if op in (_ON_INTEGERS if dtypes.is_float(types[0]) else _ON_FLOATS):
        return f"{op} is not defined on {types[0]}"
    return None
