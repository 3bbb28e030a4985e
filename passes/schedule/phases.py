"""Which nodes run at all, and which run only once, when the module is loaded."""

from ..loops.buffer import Buffer
from ..loops.expr import TRUE, positions
from ..loops.index import Symbol
from ..loops.nodes import Check, Map, Node, Product, Scatter
from ..loops.program import Program


def remove_dead_code(program: Program) -> None:
    needed = program.escaping
    kept = []
    for node in reversed(program.nodes):
        if isinstance(node, Map | Product):
            node.stores = [store for store in node.stores if store.buffer in needed]
        if node.holds is not TRUE if isinstance(node, Check) else not needed.isdisjoint(node.writes):
            kept.append(node)
            needed.update(node.reads)
    program.nodes = kept[::-1]


def is_static(node: Node) -> bool:
    indices = [*(loop.extent for loop in node.loops), *positions(node.exprs)]
    return not any(isinstance(atom, Symbol) for index in indices for atom in index.nested_atoms())


def hoist_if_constant(node: Node) -> bool:
    if not all(buffer.is_constant for buffer in node.reads) or not is_static(node):
        return False
    node.at_load = True
    for buffer in node.writes:
        buffer.role = "derived"
    return True


def pinned_buffers(program: Program) -> set[Buffer]:
    """Those that each call must write to memory."""
    scattered = [buffer for node in program.nodes if isinstance(node, Scatter) for buffer in node.writes]
    return program.escaping | {*scattered, *(buffer.overwrites for buffer in scattered if buffer.overwrites)}
