"""Rounds a value of a half type where it is made, if the program could tell that it had not been.

Fusion hands on the f32 that a half was computed in. That only adds precision to arithmetic, but a
comparison, a test, a cast or a result must see the one value that eager has.
"""

from dataclasses import replace

from ..codegen.backend import Backend
from ..loops import dtypes
from ..loops.buffer import Buffer
from ..loops.domain import indices_of, variables_for
from ..loops.expr import cast, load, walk
from ..loops.loop_pass import Log, LoopPass, Replacement, replace_nodes
from ..loops.nodes import AlongAxis, Check, Map, Node, Product, Store
from ..loops.program import Program
from ..step import Decline

_STEPWISE = frozenset({"floor", "ceil", "round", "trunc", "fmod", "bitcast"})


def round_halves(program: Program, backend: Backend, log: Log) -> None:
    readers = program.readers()
    seen = {buffer for buffer in program.escaping if readers[buffer]}
    for node in reversed(program.nodes):
        if _tells_apart(node) or (_only_copies(node) and not seen.isdisjoint(node.writes)):
            seen.update(node.reads)

    def rule(node: Node) -> Replacement | Decline | None:
        if not isinstance(node, Map | Product | AlongAxis) or _only_copies(node):
            return None
        if not (halves := [store for store in node.all_stores if _is_unrounded(node, store)]):
            return None
        if seen.isdisjoint(store.buffer for store in halves):
            return Decline("only arithmetic reads it")
        if isinstance(node, AlongAxis):
            return Replacement("rounded", _through_f32(node))
        node.stores = [_rounded(store) if store in halves else store for store in node.stores]
        return Replacement("rounded", [node])

    replace_nodes(program, log, rule)


def _tells_apart(node: Node) -> bool:
    """Whether what it gives can jump with the digits of an operand that a half does not have."""
    if isinstance(node, Check) or any(not dtypes.is_float(buffer.dtype) for buffer in node.writes):
        return True
    if not isinstance(node, Map):
        return False
    return any(map(_is_cast, node.stores)) or any(expr.op in _STEPWISE for expr in walk(node.exprs))


def _is_cast(store: Store) -> bool:
    value = store.value
    while value.op in ("cast", "round_to"):
        value = value.args[0]
    return value.op == "load" and value.buffer.dtype != store.buffer.dtype


def _only_copies(node: Node) -> bool:
    return isinstance(node, Map) and all(
        store.value.op == "load" and store.value.buffer.dtype == store.buffer.dtype for store in node.stores
    )


def _is_unrounded(node: Node, store: Store) -> bool:
    is_rounded = not isinstance(node, AlongAxis) and _rounded(store) == store
    return dtypes.is_half(store.buffer.dtype) and not is_rounded


def _rounded(store: Store) -> Store:
    return replace(store, value=cast(store.value, store.buffer.dtype))


def _through_f32(node: AlongAxis) -> list[Node]:
    """The store of such a node holds its operand, so its result is rounded by a node of its own."""
    half, wide = node.store.buffer, Buffer(node.store.buffer.shape, "f32")
    node.store = replace(node.store, buffer=wide)
    variables = variables_for(half.shape)
    indices = indices_of(variables)
    rounding = _rounded(Store(half, indices, load(wide, indices)))
    return [node, Map(variables, [rounding], origins=node.origins)]


PASS = LoopPass("round-halves", round_halves)
