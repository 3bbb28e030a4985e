"""A scan of a few long lines -> scans of their parts, a scan of the parts' totals, and the two combined.

One workgroup takes a whole line otherwise. Floats are combined in another order.
"""

from dataclasses import replace

from ...loops.buffer import Buffer
from ...loops.domain import extents_of, indices_of, volume
from ...loops.expr import Expr, guarded, load, nonneg, substitute
from ...loops.functions import combine
from ...loops.index import Var, as_index, ceil_div
from ...loops.loop_pass import Log, LoopPass, Replacement, replace_nodes
from ...loops.nodes import Map, Node, Scan, Store, identity
from ...loops.program import Program
from ...step import Decline
from ..backend import GpuBackend

_PART, _SHORTEST = 2**11, 2**15


def split_scans(program: Program, backend: GpuBackend, log: Log) -> None:
    def rule(node: Node) -> Replacement | Decline | None:
        if not isinstance(node, Scan) or node.at_load or node.axis.extent.example < _SHORTEST:
            return None
        if volume(loop for loop in node.variables if loop != node.axis).example >= backend.parallelism:
            return Decline("it has enough lines to keep the device busy")
        return Replacement("parts", _in_parts(node))

    replace_nodes(program, log, rule)


def _in_parts(node: Scan) -> list[Node]:
    axis, value = node.axis, node.store.value
    lines = tuple(loop for loop in node.variables if loop != axis)
    part, step = Var("part", ceil_div(axis.extent, _PART)), Var("inside", _PART)
    line, place, neutral = (
        indices_of(lines),
        part.index * _PART + step.index,
        identity(node.reduction, value.dtype),
    )

    def scan(loops: tuple[Var, ...], terms: Expr) -> Scan:
        buffer = Buffer(extents_of(loops), value.dtype, order=tuple(range(len(loops))))
        return replace(node, variables=loops, axis=loops[-1], store=Store(buffer, indices_of(loops), terms))

    within = scan(
        (*lines, part, step),
        guarded(nonneg(axis.extent - 1 - place), substitute(value, {axis: place}), neutral),
    )
    last = load(within.store.buffer, [*line, part.index - 1, as_index(_PART - 1)])
    before = scan((*lines, part), guarded(nonneg(part.index - 1), last, neutral))
    total = combine(
        node.reduction,
        load(before.store.buffer, [*line, axis.index // _PART]),
        load(within.store.buffer, [*line, axis.index // _PART, axis.index % _PART]),
    )
    return [within, before, Map(node.variables, [replace(node.store, value=total)], origins=node.origins)]


PASS = LoopPass("split-scans", split_scans, optional=True)
