"""A shorter GELU, for results that are about to be rounded to 8 bits or to bf16 anyway."""

from collections.abc import Collection

from ..loops.buffer import Buffer
from ..loops.expr import Expr, Rewriter, select, walk
from ..loops.functions import at_least, gelu, polynomial
from ..loops.loop_pass import Log
from ..loops.nodes import Map, Node
from ..loops.program import Program

# Minimax fits to the eighth root of gelu(-t) / -t, for each of its forms. Each falls through zero and stays
# below it. The result is then off by at most 3e-6, or for the second 1.5e-5, times the lesser of 1 and |x|.
_ROOTS = {
    "none": (0.917004623, -0.091482851, -0.0317621612, -0.00105830161, 0.00191667994, -0.000187410876),
    "tanh": (0.917000775, -0.0913626424, -0.0323191723, -0.000148420085, 0.00152317713, -0.000161873938),
}


def short_gelu(x: Expr, form: str) -> Expr:
    tail = at_least(polynomial(abs(x), _ROOTS[form]), 0)
    for _ in range(3):
        tail *= tail
    return x * select(x < 0, tail, 1 - tail)


def shorten_activations(program: Program, rounding: Collection[Node], log: Log) -> None:
    """`rounding` has the products that round their operands."""
    readers, escaping, rounders = program.readers(), set(program.escaping), set(rounding)

    def is_only_rounded(buffer: Buffer) -> bool:
        return buffer.role == "temporary" and buffer not in escaping and rounders.issuperset(readers[buffer])

    for node in reversed(program.nodes):
        if not (isinstance(node, Map) and node.is_plain and is_only_rounded(node.stores[0].buffer)):
            continue
        value = node.stores[0].value
        if shorter := _shorter(value):
            node.rewrite(Rewriter(exprs=shorter))
            log.applied(node, "shorter GELU")
        elif _only_scales(value):
            rounders.add(node)


def _shorter(value: Expr) -> dict[Expr, Expr]:
    products = (each for each in walk([value]) if each.op == "mul" and each.dtype == "f32")
    return {
        each: short_gelu(x, form)
        for each in products
        for x in each.args
        for form in _ROOTS
        if each is gelu(x, form)
    }


def _only_scales(value: Expr) -> bool:
    """Whether it is a copy or a gate, which leave a small error small beside the result."""
    return value.op in ("load", "const") or (
        value.op in ("mul", "round_to") and all(map(_only_scales, value.args))
    )
