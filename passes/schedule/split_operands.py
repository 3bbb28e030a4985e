"""Splits each node that binds more buffers than a kernel of the device may. No value changes.

Fusion is undone first, until the node has one result. Then parts of its expression are computed
beforehand or, where no part can be, several of its operands are copied into one buffer.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ..codegen.backend import Backend
from ..codegen.limits import bound_by, operand_budget
from ..loops.buffer import Buffer
from ..loops.domain import extents_of, indices_of, order_loops
from ..loops.expr import Expr, Rewriter, cast, guarded, load, nonneg, walk
from ..loops.index import ZERO, Index, Var, flatten, unflatten
from ..loops.loop_pass import Log, LoopPass, Replacement, replace_nodes
from ..loops.nodes import Check, Map, Node, Product, Rows, Store
from ..loops.program import Program
from .layout import main_addresses


def split_operands(program: Program, backend: Backend, log: Log) -> None:
    budget = operand_budget(program, backend.device)

    def rule(node: Node) -> Replacement | None:
        return Replacement("split", list(_fitted(node, budget))) if _count(node) > budget else None

    replace_nodes(program, log, rule)


def _count(node: Node) -> int:
    """What a guard writes is the status word."""
    return len(bound_by(node)) + isinstance(node, Check)


def _fitted(node: Node, budget: int) -> Iterator[Node]:
    if _count(node) <= budget:
        yield node
        return
    if isinstance(node, Rows) and len(node.stages) > 1:
        parts = _cut_stages(node, budget)
    elif isinstance(node, Map) and len(node.writes) > 1:
        parts = _cut_stores(node, budget)
    elif isinstance(node, Product) and _has_epilogue(node):
        parts = _detach_epilogue(node)
    else:
        parts = _compute_beforehand(node, budget) or _join_operands(node, budget)
    for part in parts:
        yield from _fitted(part, budget)


def _cut_stages(node: Rows, budget: int) -> list[Node]:
    def cut(count: int) -> tuple[Rows, Rows, list[Buffer]]:
        first, rest = replace(node, stages=node.stages[:count]), replace(node, stages=node.stages[count:])
        return first, rest, [buffer for buffer in rest.reads if buffer.role == "local"]

    cuts = [cut(count) for count in range(len(node.stages) - 1, 0, -1)]
    first, rest, passed = next((c for c in cuts if _count(c[0]) + len(c[2]) <= budget), cuts[-1])
    for buffer in passed:
        buffer.role = "derived" if node.at_load else "temporary"
    return [first, rest]


def _cut_stores(node: Map, budget: int) -> list[Node]:
    def writing(buffers: Sequence[Buffer]) -> Map:
        return replace(node, stores=[store for store in node.stores if store.buffer in buffers])

    buffers = node.writes
    count = next((n for n in range(len(buffers) - 1, 1, -1) if _count(writing(buffers[:n])) <= budget), 1)
    first, rest = writing(buffers[:count]), writing(buffers[count:])
    # Reading a value back spares its operands, unless storing it rounded it.
    exact = [s for s in first.stores if len(s.value.loads) > 1 and cast(s.value, s.buffer.dtype) is s.value]
    rest.rewrite(Rewriter(exprs={store.value: store.target for store in exact}))
    return [first, rest]


def _has_epilogue(node: Product) -> bool:
    values = [store.value for store in node.stores]
    return len(set(values)) < len(values) or any(value.op != "slot" for value in values)


def _detach_epilogue(node: Product) -> list[Node]:
    by_row, kept, maps = node.row_stores, [], []
    for stores in filter(None, ([store for store in node.stores if store not in by_row], by_row)):
        variables = _ordered(stores[0].position.variables, [stores[0].address])
        read = {node.result} if stores is not by_row else set(walk(e for s in stores for e in s.exprs))
        made = [_stored(node, variables, slot) for slot in node.slots if slot in read]
        from_memory = Rewriter(exprs={store.value: store.target for store in made})
        kept += made
        maps.append(_map(node, variables, [store.rewritten(from_memory) for store in stores]))
    return [replace(node, stores=kept), *maps]


def _compute_beforehand(node: Node, budget: int) -> list[Node] | None:
    """Stores the part that reads the most buffers, of those that leave the node with fewer."""
    sources = {part: len({found.buffer for found in part.loads}) for part in _unconditional(node.exprs)}
    for part in sorted(sources, key=lambda part: -sources[part]):
        if not 1 < sources[part] < budget or any(expr.op == "slot" for expr in walk([part])):
            continue
        variables = _ordered(part.variables, main_addresses(part.loads)[:1])
        store, rest = _stored(node, variables, part), replace(node)
        rest.rewrite(Rewriter(exprs={part: store.target}))
        if _count(rest) < _count(node):
            return [_map(node, variables, [store]), rest]
    return None


def _unconditional(roots: Sequence[Expr]) -> list[Expr]:
    """The subexpressions that no guard protects, which are safe to compute at every point."""
    found = list(dict.fromkeys(roots))
    seen = set(found)
    for expr in found:
        children = dict.fromkeys(expr.args[:1] if expr.op == "guarded" else expr.children)
        found += [child for child in children if child not in seen]
        seen.update(children)
    return found


def _join_operands(node: Node, budget: int) -> list[Node]:
    """Copies the smallest operands of the commonest type, end to end."""
    by_dtype: defaultdict[str, list[Buffer]] = defaultdict(list)
    for buffer in dict.fromkeys(found.buffer for found in node.loads):
        by_dtype[buffer.dtype].append(buffer)
    commonest = max(by_dtype.values(), key=len)
    alike = sorted(commonest, key=lambda buffer: buffer.numel.example)
    starts, length = {}, ZERO
    for buffer in alike[: min(_count(node) - budget + 1, budget - 1)]:
        starts[buffer], length = length, length + buffer.numel

    place = Var("i0", length)
    *others, value = (load(b, unflatten(place.index - start, b.shape)) for b, start in starts.items())
    for other, end in zip(reversed(others), reversed(starts.values()), strict=False):
        value = guarded(nonneg(end - 1 - place.index), other, value)
    store, rest = _stored(node, (place,), value, alike[0].dtype), replace(node)
    # Again and again, since a load's own indices may hold another.
    while moved := [found for found in rest.loads if found.buffer in starts]:
        places = {found: starts[found.buffer] + flatten(found.indices, found.buffer.shape) for found in moved}
        rest.rewrite(Rewriter(exprs={found: load(store.buffer, [at]) for found, at in places.items()}))
    return [_map(node, (place,), [store]), rest]


def _ordered(variables: Iterable[Var], addresses: Sequence[Index]) -> tuple[Var, ...]:
    return tuple(order_loops(sorted(variables, key=repr), addresses))


def _stored(node: Node, variables: Sequence[Var], value: Expr, dtype: str | None = None) -> Store:
    buffer = Buffer(extents_of(variables), dtype or value.dtype, "derived" if node.at_load else "temporary")
    return Store(buffer, indices_of(variables), value)


def _map(node: Node, variables: tuple[Var, ...], stores: list[Store]) -> Map:
    return Map(variables, stores, origins=node.origins, at_load=node.at_load)


PASS = LoopPass("split-operands", split_operands)
