"""The operations of a director, whose values are whole buffers."""

from collections.abc import Callable, Sequence
from typing import Any

from iree.compiler import ir

from .. import torch_ir
from ..loops.buffer import Buffer
from ..loops.control import Branch, Call, Control, Loop, Measure
from ..loops.index import Index

OPERATIONS = frozenset({"fxkiln.call", "fxkiln.branch", "fxkiln.loop", "fxkiln.measure"})


def lower_step(
    op: ir.Operation, operands: Sequence[Buffer], results: Sequence[Buffer], size: Callable[[str], Index]
) -> Control:
    def strings(name: str) -> list[str]:
        listed: Any = ir.ArrayAttr(op.attributes[name]) if name in op.attributes else ()
        return [ir.StringAttr(item).value for item in listed]

    functions, sizes = strings("functions"), tuple(map(size, strings("sizes")))
    match torch_ir.op_name(op):
        case "fxkiln.measure":
            return Measure(tuple(operands), sizes)
        case "fxkiln.call":
            return Call(tuple(operands), functions[0], tuple(results))
        case "fxkiln.branch":
            return Branch(tuple(operands[1:]), functions[0], tuple(results), operands[0], functions[1], sizes)
    return Loop(tuple(operands), functions[0], *sizes)
