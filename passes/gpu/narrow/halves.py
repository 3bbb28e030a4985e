"""Has an operand that a product would round to a half stored as one, by whatever kernel makes it."""

from ...loops import dtypes
from ...loops.buffer import Buffer
from ...loops.domain import indices_of, variables_for, volume
from ...loops.expr import Expr, Rewriter, cast, load
from ...loops.loop_pass import Replacement
from ...loops.nodes import Contraction, Map, Store
from ...step import Decline
from ..device import Device
from ..hopper.boxes import guarded_load
from ..precision import multiplied_as

# What has been stored, by its source and its type.
Halves = dict[tuple[Buffer, str], Buffer]


def with_stored_halves(node: Contraction, device: Device, made: Halves) -> Replacement | Decline | None:
    """The matrix units' kernels then copy it as it is, and read half as much."""
    half = multiplied_as([node.lhs, node.rhs], device, tf32=False)
    if node.at_load or not dtypes.is_half(half) or 1 in (node.m.extent, node.n.extent):
        return None
    for side in ("lhs", "rhs"):
        value: Expr = guarded_load(getattr(node, side))[0]
        if value.op != "round_to" or (read := guarded_load(value.args[0])[0]).op != "load":
            continue
        source = read.buffer
        if (
            source.is_constant
            or source.dtype != "f32"
            or source.numel.example > volume(read.variables).example
        ):
            continue
        if source.role not in ("temporary", "output"):
            return Decline("no kernel makes its operand, so rounding it ahead would take a launch")
        ahead = []
        if (source, half) not in made:
            variables = variables_for(source.shape)
            made[source, half] = Buffer(source.shape, half, order=source.order)
            store = Store(
                made[source, half], indices_of(variables), cast(load(source, indices_of(variables)), half)
            )
            ahead.append(Map(tuple(variables), [store], origins=node.origins[:1]))
        stored = Rewriter(exprs={read: load(made[source, half], read.indices)})(value.args[0])
        setattr(node, side, Rewriter(exprs={value: stored})(getattr(node, side)))
        return Replacement("stored as halves", [*ahead, node])
    return None
