"""What each operation implies about the types of its operands and result.

A rule states facts. With `guess`, it also states what is merely usual, such as that nothing broadcasts.
Rules see arguments with a Slot for each node, and may raise on arguments that they do not expect.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from ...._base.dtypes import FLOATS
from ..brackets import words
from .unknowns import Cell, Slot, Solver

_PREDICATES = words(
    """eq ne lt le gt ge isnan isinf isfinite logical_not logical_and logical_or logical_xor"""
)
_SCALAR_OPERATORS = words("""truediv floordiv mod and or xor invert pos iadd isub imul itruediv rsub""")


@dataclass
class Call:
    solver: Solver
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    out: Slot
    guess: bool

    def arg(self, position: int, keyword: str = "", default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(keyword, default)

    def sizes(self, position: int) -> list[Any]:
        """A size list, whether it is one argument or all the remaining ones."""
        first = self.arg(position, "size")
        if isinstance(first, Slot) and first.parts is not None:
            first = first.parts
        items = first if isinstance(first, list | tuple) else self.args[position:]
        return [(item.scalar or Cell()) if isinstance(item, Slot) else item for item in items]

    def same_dtype(self, *slots: Any) -> None:
        for slot in slots:
            if isinstance(slot, Slot):
                self.solver.equate(slot.dtype, self.out.dtype)

    def same_shape(self, slot: Slot) -> None:
        self.solver.equate(slot.shape, self.out.shape)


Rule = Callable[[Call], None]
_RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


@cache
def rule_for(name: str) -> Rule | None:
    if name in _RULES:
        return _RULES[name]
    if name.endswith("_copy"):
        return _RULES.get(name.removesuffix("_copy"))
    packet = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if isinstance(packet, torch._ops.OpOverloadPacket) else ()
    is_pointwise = any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in overloads)
    return _pointwise if is_pointwise or name in _SCALAR_OPERATORS else None


@rule("where masked_fill")
def _pointwise(call: Call) -> None:
    solver, out = call.solver, call.out
    operands = [
        arg for arg in (*call.args, *call.kwargs.values()) if isinstance(arg, Slot) and not arg.scalar
    ]
    mask = {"where": 0, "masked_fill": 1}.get(call.name)
    if mask is not None:
        solver.equate(call.args[mask].dtype, "bool")
    if call.name in _PREDICATES:
        solver.equate(out.dtype, "bool")
    if len(set(operands)) == 1:
        call.same_shape(operands[0])
    known = [operand.dims for operand in operands if operand.dims is not None]
    if known and (call.guess or len(known) == len(operands)):
        result = out.dims if out.dims is not None else solver.rank(out, max(map(len, known)))
        for dims in known:
            for dim, size in zip(reversed(dims), reversed(result), strict=False):
                if dim.value != 1 and (call.guess or dim.value is not None):
                    solver.equate(dim, size)
        for axis, size in enumerate(reversed(result), 1):
            if all(dims[-axis].value == 1 for dims in known if len(dims) >= axis):
                solver.equate(size, 1)
    if not call.guess:
        return
    values = [operand for operand in operands if mask is None or operand is not call.args[mask]]
    floating = next((value.dtype for value in values if value.dtype.value in FLOATS), None)
    for operand in operands:
        if operand.dims is None:
            call.same_shape(operand)
    for value in values:
        if call.name.startswith(("logical", "bitwise")) or call.name in ("and", "or", "xor", "invert"):
            solver.equate(value.dtype, "bool")
        elif floating is not None and value.dtype.value is None:
            solver.equate(value.dtype, floating)
        elif call.name not in _PREDICATES and (out.dtype.value or not any(v.dtype.value for v in values)):
            call.same_dtype(value)


@rule(
    """clone detach alias contiguous lift_fresh_copy lift_fresh lift cpu cuda tril triu flip roll normalize
    dropout dropout1d dropout2d dropout3d feature_dropout alpha_dropout _clone_dim_order
    fake_quantize_per_tensor_affine fake_quantize_per_channel_affine"""
)
def _copy(call: Call) -> None:
    call.same_shape(call.args[0])
    call.same_dtype(call.args[0])
    if call.guess and call.name.startswith("lift"):
        call.solver.rank(call.out, 0)  # Most lifted constants are Python numbers.


@rule(
    """to _to_copy convert_element_type type_as float half double bfloat16 long int bool softmax _softmax
    log_softmax _log_softmax _safe_softmax cumsum zeros_like ones_like full_like empty_like copy relu6
    hardswish hardtanh leaky_relu elu mish native_dropout _to_dim_order_copy"""
)
def _same_shape(call: Call) -> None:
    call.same_shape(call.args[0])


@rule("item _local_scalar_dense")
def _item(call: Call) -> None:
    if call.guess:
        call.solver.rank(call.args[0], 0)
