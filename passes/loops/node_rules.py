"""The verifier's rules for one node: its loops, and the types and indices of what it computes."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from . import dtypes, operations
from .buffer import Buffer
from .expr import Expr, walk
from .fourier import Fourier
from .index import Atom, Index, Symbol, Var
from .nodes import (
    AlongAxis,
    Attention,
    Check,
    Contraction,
    Node,
    Product,
    Reduce,
    Rows,
    Scan,
    Scatter,
    Sort,
    Store,
)
from .quantised import QuantisedProduct
from .stepwise import Deal, Segments

# Their constructors leave nothing to check.
_WELL_FORMED = ("const", "slot", "index", "nonneg", "cast", "bitcast", "round_to")


class Violation(Exception):
    """A broken rule. `part` is the store, operand or buffer at fault, where that is known."""

    def __init__(self, message: str, node: Node | None, part: object = None) -> None:
        super().__init__(message)
        self.node, self.part = node, part


@dataclass(frozen=True)
class _Part:
    """A store or an operand, with those of its node's loops and slots that it cannot see."""

    part: Store | Expr
    hidden: Collection[Var | Expr] = ()
    dtype: str | None = None  # That an operand must have.
    reduced: Collection[Var] = ()  # Loops that a store's value sees, and its place does not.


def verify_node(node: Node, symbols: Collection[Symbol]) -> None:
    loops = set(_declared([getattr(node, item.name) for item in fields(node) if item.name != "origins"]))
    if problem := _problem_of_node(node, loops, symbols):
        raise Violation(problem, node)
    declared: set[Atom | Expr] = {*loops, *node.slots, *symbols}
    can_run = all(loop.extent != 0 for loop in loops)
    for each in _parts(node):
        problem = _problem_of_part(each, declared.difference(each.hidden))
        if not problem and can_run:
            problem = _overrun(each.part)
        if problem:
            raise Violation(problem, node, each.part)


def _declared(values: Sequence[Any]) -> Iterator[Var]:
    for value in values:
        if isinstance(value, Var):
            yield value
        elif isinstance(value, tuple):
            yield from _declared(value)
        elif is_dataclass(value) and not isinstance(value, Store):
            yield from _declared([getattr(value, item.name) for item in fields(value)])


def _problem_of_node(node: Node, declared: Collection[Var], symbols: Collection[Symbol]) -> str | None:
    loops = [loop for loop in node.loops if loop.extent != 1]
    if repeated := next((loop for loop in loops if loops.count(loop) > 1), None):
        return f"two loops are both {repeated.name}"
    if not all(is_size_of(loop.extent, symbols) for loop in declared):
        return "a loop's extent is not made of the function's sizes"
    if not node.all_stores and not isinstance(node, Check):
        return f"this {type(node).__name__} stores nothing"
    reductions: list[str | None] = []
    match node:
        case Product() if node.dtype not in ("f32", "f64"):
            return f"a product is summed in f32 or f64, not {node.dtype}"
        case Product() if node.operand_dtype not in ("", *dtypes.SIZES):
            return f"there is no element type {node.operand_dtype!r}"
        case Contraction(k=()) | QuantisedProduct(k=()):
            return f"a {type(node).__name__} needs a loop to sum over"
        case Attention() if node.parts < 1 or node.batch.extent % node.parts != 0:
            return "the batches must be whole runs of `parts`"
        case Contraction(starts=Expr()) if node.batch.extent.static is None:
            return "the number of groups cannot be dynamic"
        case AlongAxis() if node.axis not in node.variables:
            return "the axis is not one of the loops"
        case Sort() if (node.store.buffer.dtype, node.spare.buffer.dtype) != ("u64", "u64"):
            return "a Sort works on u64"
        case Fourier():
            return node.problem()
        case Segments() if not node.variables or not (node.start.variables | node.stop.variables) <= {
            node.variables[0]
        }:
            return "a segment's ends may depend only on the first loop"
        case Scatter() if not set(node.independent) <= set(node.variables):
            return "an independent loop is not one of the loops"
        case Rows() if any(stage.per_column and stage.reduction for stage in node.stages):
            return "a stage that reduces the columns cannot be per column"
        case Rows() if _reads_columns_once_a_row(node):
            return "only a reduction or a stage for each column can read what is made for each column"
        case Rows():
            reductions = [stage.reduction for stage in node.stages]
        case Reduce() | Scan() | Segments():
            reductions = [node.reduction]
        case Scatter():
            reductions = [node.combine]
    if unknown := [each for each in reductions if each not in (None, *operations.REDUCTIONS)]:
        return f"{unknown[0]!r} is not a reduction: those are {', '.join(operations.REDUCTIONS)}"
    return None


def _reads_columns_once_a_row(node: Rows) -> bool:
    made = {stage.store.buffer for stage in node.stages if stage.per_column}
    once = (stage.store for stage in node.stages if not stage.per_column and not stage.reduction)
    return any(found.buffer in made for store in once for expr in store.exprs for found in expr.loads)


def is_size_of(size: Index, symbols: Collection[Symbol]) -> bool:
    return size.is_size and all(atom in symbols for atom in size.nested_atoms() if isinstance(atom, Symbol))


def _parts(node: Node) -> list[_Part]:
    special = _special_parts(node)
    known = {id(each.part) for each in special}
    parts: list[Store | Expr] = [*node.operands, *node.all_stores]
    return [*special, *(_Part(part) for part in parts if id(part) not in known)]


def _special_parts(node: Node) -> list[_Part]:
    match node:
        case Check():
            return [_Part(node.holds, dtype="bool")]
        case Reduce():
            return [_Part(node.store, reduced=node.reduced)]
        case Segments():
            ends = [_Part(end, [node.place], "i64") for end in (node.start, node.stop)]
            return [*ends, _Part(node.store, reduced=[node.place])]
        case Fourier():
            return [_Part(node.store, reduced=[node.along])]
        case Deal():
            return [_Part(node.inside, dtype="bool")]
        case Rows():
            column = [node.column]
            return [
                _Part(stage.store, reduced=column) if stage.reduction else _Part(stage.store, column)
                for stage in node.stages
                if not stage.per_column
            ]
        case Contraction():
            group = [] if node.starts is None else [node.batch]
            return [
                *(_Part(s, [*node.loops[1:], *node.slots], "i64") for s in [node.starts] if s is not None),
                _Part(node.lhs, [*group, node.n, *node.slots], node.dtype),
                _Part(node.rhs, [node.m, *node.slots], node.dtype),
                *(_Part(store, [*group, *node.k]) for store in node.stores),
            ]
        case QuantisedProduct():
            return [
                _Part(node.lhs, [node.n, *node.slots], node.dtype),
                _Part(node.word, [node.m, *node.slots], "u32"),
                _Part(node.scale, [node.m, *node.slots], node.dtype),
                *(_Part(store, node.k) for store in node.stores),
            ]
        case Attention():
            return _parts_of_attention(node)
    return []


def _parts_of_attention(node: Attention) -> list[_Part]:
    everything: set[Var | Expr] = {*node.loops, *node.slots}
    batch, m, key = node.batch, node.m, node.key

    def seeing(part: Store | Expr, *visible: Var | Expr) -> _Part:
        return _Part(part, everything - {batch, *visible}, node.dtype)

    dots = node.dots
    return [
        *(seeing(dot.queries, m, dot.depth) for dot in dots),
        *(seeing(dot.keys, key, dot.depth) for dot in dots),
        seeing(node.values, key, node.n),
        seeing(node.score, m, key, node.dot),
        seeing(node.weight, m, key, *(dot.slot for dot in dots[1:])),
        *(seeing(store, m, node.n, node.result) for store in node.result_stores),
        *(seeing(store, m, node.largest, node.total) for store in node.row_stores),
    ]


def _problem_of_part(each: _Part, visible: Collection[Atom | Expr]) -> str | None:
    part = each.part
    if isinstance(part, Store):
        value, dtype, exprs = part.value, dtypes.computed(part.buffer.dtype), part.exprs
        if any(not index.variables.isdisjoint(each.reduced) for index in part.indices):
            return "a reduction's place depends on a loop that it reduces"
        if problem := _wrong_rank(part.buffer, part.indices) or _unbound(part.indices, visible):
            return problem
    else:
        value, dtype, exprs = part, each.dtype or part.dtype, [part]
    if value.dtype != dtype:
        return f"expected a value of type {dtype}, not {value.dtype}"
    return next((problem for expr in walk(exprs) if (problem := _problem_of_expr(expr, visible))), None)


def _problem_of_expr(expr: Expr, visible: Collection[Atom | Expr]) -> str | None:
    if expr.op == "slot" and expr not in visible:
        return f"{expr.detail} is not defined here"
    if expr.op == "load":
        return _wrong_rank(expr.buffer, expr.indices) or _unbound(expr.indices, visible)
    if expr.op in _WELL_FORMED:
        return _unbound(expr.indices, visible)
    return operations.misuse(expr.op, [arg.dtype for arg in expr.args])


def _wrong_rank(buffer: Buffer, indices: Sequence[Index]) -> str | None:
    rank = len(buffer.shape)
    return None if len(indices) == rank else f"{buffer} has rank {rank}, not {len(indices)}"


def _unbound(indices: Sequence[Index], visible: Collection[Atom | Expr]) -> str | None:
    for index in indices:
        for atom in index.nested_atoms():
            if isinstance(atom, Var | Symbol) and atom not in visible:
                return f"{atom.name} is not defined here"
    return None


def _overrun(part: Store | Expr) -> str | None:
    """Finds only what is certain: a linear index, under no guard, that leaves its axis."""
    accesses = [(part.buffer, part.indices)] if isinstance(part, Store) else []
    pending, seen = part.exprs if isinstance(part, Store) else [part], set()
    while pending:
        if (expr := pending.pop()) not in seen:
            seen.add(expr)
            accesses += [(expr.buffer, expr.indices)] if expr.op == "load" else []
            pending += expr.args[:1] if expr.op == "guarded" else expr.children
    for buffer, indices in accesses:
        for axis, (index, size) in enumerate(zip(indices, buffer.shape, strict=True)):
            if index.is_linear and index.bounds is not None:
                low, high = (bound.example for bound in index.bounds)
                if low < 0 or (size.static is not None and high >= size.static):
                    return f"an index from {low} to {high} leaves axis {axis} of {buffer}"
    return None
