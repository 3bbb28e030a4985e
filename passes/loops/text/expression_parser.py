"""Indices and scalar expressions from Python's syntax trees. They are simplified as they are built."""

import ast
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from ...._base.errors import ReadError
from .. import dtypes, operations
from ..buffer import Buffer
from ..expr import Expr, apply, bitcast, cast, const, index_value, load, lookup, nonneg, select, slot
from ..index import Index, as_index, maximum, minimum

# A bare number takes its type from what it is used with.
Term: TypeAlias = Expr | Index | int | float

_OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.FloorDiv: "//", ast.Mod: "%"},
    **{ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le"},
}
_MIRRORED: dict[type, str] = {ast.Gt: "lt", ast.GtE: "le"}
_ON_INDICES: dict[str, Any] = {
    **{"add": operator.add, "sub": operator.sub, "mul": operator.mul, "min": minimum, "max": maximum},
    **{"//": operator.floordiv, "%": operator.mod},
    "le": lambda low, high: nonneg(high - low),
    "lt": lambda low, high: nonneg(high - low - 1),
}
_NUMBERS = {"inf": math.inf, "nan": math.nan}
# A few lines could otherwise spell a polynomial that fills the memory.
_MOST_TERMS, _LONGEST_INDEX = 1000, 1_000_000


def error(at: ast.AST, message: str) -> ReadError:
    return ReadError(message, line=getattr(at, "lineno", None))


def items_of(tree: ast.expr) -> list[ast.expr]:
    return tree.elts if isinstance(tree, ast.Tuple | ast.List) else [tree]


class ExpressionParser:
    """`scope` holds the sizes, loops and named subexpressions.

    In a node with a `slot_dtype`, any other name is a slot, and goes to `slots` to be checked.
    """

    def __init__(self, buffers: Mapping[str, Buffer], scope: Mapping[str, Term]) -> None:
        self.buffers, self.scope = buffers, dict(scope)
        self.slot_dtype: str | None = None
        self.slots: dict[Expr, ast.expr] = {}

    def define(self, name: ast.Name, value: Term) -> None:
        if name.id in self.scope or name.id in _NUMBERS:
            raise error(name, f"{name.id} is already defined")
        self.scope[name.id] = value

    def expr(self, tree: ast.expr, dtype: str | None = None) -> Expr:
        """`dtype` is for a bare number."""
        return _as_expr(tree, self.term(tree), dtype)

    def index(self, tree: ast.expr) -> Index:
        return _as_index(tree, self.term(tree))

    def size(self, tree: ast.expr) -> Index:
        size = self.index(tree)
        if not size.is_size or (size.static or 0) < 0:
            raise error(tree, "a size cannot be negative, or depend on a loop or on data")
        return size

    def buffer(self, tree: ast.expr) -> Buffer:
        if not isinstance(tree, ast.Name):
            raise error(tree, "expected the name of a buffer")
        if tree.id not in self.buffers:
            raise error(tree, f"no buffer {tree.id} has been declared")
        return self.buffers[tree.id]

    def element(self, tree: ast.Subscript) -> tuple[Buffer, tuple[Index, ...]]:
        buffer, indices = self.buffer(tree.value), [self.index(item) for item in items_of(tree.slice)]
        if len(indices) != len(buffer.shape):
            raise error(tree, f"{buffer.label} has rank {len(buffer.shape)}, not {len(indices)}")
        return buffer, tuple(indices)

    def term(self, tree: ast.expr) -> Term:
        term = self._term(tree)
        if isinstance(term, Expr):
            # Cached now, while its operands' are: asked of a long chain, it would overflow the stack.
            _ = term.loads
        elif isinstance(term, Index) and _is_too_large(term):
            raise error(tree, "this index is too large")
        return term

    def _term(self, tree: ast.expr) -> Term:
        match tree:
            case ast.Constant(value=bool(value)):
                return const(value, "bool")
            case ast.Constant(value=int(value) | float(value)):
                return value
            case ast.Name():
                return self._name(tree)
            case ast.Subscript():
                return load(*self.element(tree))
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -self.term(operand)
            case ast.UnaryOp(op=ast.Invert(), operand=operand):
                inverted = self.expr(operand)
                return _applied(tree, "xor", [inverted, 1 if inverted.dtype == "bool" else -1])
            case (
                ast.BinOp(left=left, op=op, right=right)
                | ast.Compare(left=left, ops=[op], comparators=[right])
            ) if type(op) in _OPERATORS:
                return _applied(tree, _OPERATORS[type(op)], [self.term(left), self.term(right)])
            case ast.Compare(left=left, ops=[op], comparators=[right]) if type(op) in _MIRRORED:
                return _applied(tree, _MIRRORED[type(op)], [self.term(left), self.term(right)][::-1])
            case ast.Call(func=ast.Name(id=function), args=arguments, keywords=[]):
                return self._call(tree, function, arguments)
        raise error(tree, "this is not an expression of the loop IR")

    def _name(self, tree: ast.Name) -> Term:
        if tree.id in self.scope:
            return self.scope[tree.id]
        if tree.id in _NUMBERS:
            return _NUMBERS[tree.id]
        if self.slot_dtype is None:
            hint = ": a buffer is read as NAME[indices]" if tree.id in self.buffers else ""
            raise error(tree, f"{tree.id} is not defined{hint}")
        supplied = slot(tree.id, self.slot_dtype)
        self.slots.setdefault(supplied, tree)
        return supplied

    def _call(self, tree: ast.expr, function: str, arguments: Sequence[ast.expr]) -> Term:
        match function, arguments:
            case dtype, [operand] if dtype in dtypes.SIZES:
                return cast(self.expr(operand, dtype), dtype)
            case "bitcast", [operand, ast.Name(id=dtype)] if dtype in dtypes.SIZES:
                value = self.expr(operand)
                if dtypes.bits(dtype) != dtypes.bits(value.dtype) or dtypes.is_half(dtype):
                    raise error(tree, f"the bits of {value.dtype} cannot be taken as {dtype}")
                return bitcast(value, dtype)
            case "index", [operand]:
                return index_value(self.index(operand))
            case "lookup", [operand, extent]:
                if (value := self.expr(operand, "i64")).dtype != "i64":
                    raise error(tree, f"lookup takes an i64, not {value.dtype}")
                return lookup(value, self.size(extent))
            case "select" | "guarded", [test, yes, no]:
                operands = [self.expr(test), *_alike(tree, [self.term(yes), self.term(no)])]
                _check(tree, function, operands)
                return select(operands[0], operands[1], operands[2], function)
        if function not in operations.OPERAND_COUNTS:
            raise error(tree, f"there is no operation {function} of {len(arguments)} operands")
        return _applied(tree, function, [self.term(argument) for argument in arguments])


def _is_too_large(index: Index) -> bool:
    return len(index.key) > _LONGEST_INDEX or any(abs(factor) >= 2**63 for factor in index.terms.values())


def _as_index(at: ast.expr, term: Term) -> Index:
    if isinstance(term, Expr) and term.op == "slot":
        raise error(at, f"{term.detail} is not a loop or a size")
    if isinstance(term, Expr | float):
        raise error(at, "expected an index: integers, sizes and loops, or lookup(value, extent)")
    if isinstance(term, int) and abs(term) >= 2**63:
        raise error(at, "this index is too large")
    return as_index(term)


def _as_expr(at: ast.expr, term: Term, dtype: str | None) -> Expr:
    if isinstance(term, Expr | Index):
        return term if isinstance(term, Expr) else index_value(term)
    if dtype is None:
        raise error(at, "this number needs a type, as in f32(1.0)")
    low, high = (-(2**1023), 2**1023) if dtypes.is_float(dtype) else dtypes.limits(dtype)
    if not (dtypes.is_float(dtype) if isinstance(term, float) else low <= term <= high):
        raise error(at, f"this number is not of type {dtype}")
    return const(term, dtype)


def _alike(at: ast.expr, terms: Sequence[Term]) -> list[Expr]:
    types = [
        term.dtype if isinstance(term, Expr) else "i64" for term in terms if isinstance(term, Expr | Index)
    ]
    return [_as_expr(at, term, types[0] if types else None) for term in terms]


def _check(at: ast.expr, op: str, operands: Sequence[Expr]) -> None:
    if problem := operations.misuse(op, [operand.dtype for operand in operands]):
        raise error(at, problem)


def _applied(at: ast.expr, op: str, terms: Sequence[Term]) -> Term:
    are_indices = len(terms) == 2 and all(isinstance(term, Index | int) for term in terms)
    if op in ("//", "%") or (op in _ON_INDICES and are_indices):
        left, right = (_as_index(at, term) for term in terms)
        if op in ("//", "%") and right.static is not None and right.static <= 0:
            raise error(at, "a divisor must be positive")
        if op in ("mul", "//", "%") and len(left.terms) * len(right.terms) > _MOST_TERMS:
            raise error(at, "this index is too large")
        result: Term = _ON_INDICES[op](left, right)
        return result
    operands = _alike(at, terms)
    _check(at, op, operands)
    return apply(op, *operands)
