"""Scalar expressions. Equal expressions are one object, so sharing and comparing them is free."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from ..._base.dtypes import NUMPY
from . import dtypes
from .buffer import Buffer
from .index import ZERO, Atom, Index, IndexLike, Lookup, Var, as_index, nonnegative, within

_INTERNED: WeakValueDictionary[tuple[Any, ...], Expr] = WeakValueDictionary()
_SERIALS = itertools.count()
_MOST_ATOMS = 120
_LARGEST_DYNAMIC_FACTOR = 64
_PREDICATES = frozenset({"eq", "ne", "lt", "le"})


class Expr:
    """One operation. Build it with the functions below, which simplify.

    op        args            indices   detail
    const                               the number
    load                      per axis  the Buffer
    index                     one                     the value of an index, as i64
    nonneg                    one                     whether an index is >= 0
    guarded   test, yes, no                           reads memory only on the side that is taken
    slot                                a name        a value that the kernel supplies
    round_to  x                         f16 or bf16   rounds an f32 to that precision
    any other: an arithmetic operation of `codegen.arithmetic` or `loops.functions`
    """

    def __init__(
        self, op: str, dtype: str, args: tuple[Expr, ...], indices: tuple[Index, ...], detail: Any
    ) -> None:
        self.op = op
        self.dtype = dtype
        self.args = args
        self.indices = indices
        self.detail = detail
        self.serial = next(_SERIALS)
        self.children: tuple[Expr, ...] = args + tuple(a.value for i in indices for a in i.lookups)
        self.variables: frozenset[Var] = frozenset().union(
            *(arg.variables for arg in args), *(index.variables for index in indices)
        )

    def __repr__(self) -> str:
        parts = [*([] if self.detail is None else [self.detail]), *self.args, *self.indices]
        return f"{self.op}({', '.join(map(repr, parts))})"

    @property
    def buffer(self) -> Buffer:
        assert isinstance(self.detail, Buffer)
        return self.detail

    @property
    def address(self) -> Index:
        return self.buffer.address(self.indices)

    @cached_property
    def loads(self) -> tuple[Expr, ...]:
        below = tuple(dict.fromkeys(found for child in self.children for found in child.loads))
        return (*below, self) if self.op == "load" else below

    @cached_property
    def is_tangled(self) -> bool:
        """Whether its indices are too long to build on: each reshape of a transposition multiplies them."""
        return sum(1 for index in self.indices for _ in index.nested_atoms()) > _MOST_ATOMS

    @property
    def is_constant(self) -> bool:
        """Whether all that it reads is known at load."""
        return all(found.buffer.is_constant for found in self.loads)

    def __add__(self, other: Operand) -> Expr:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Expr:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return apply("mul", self, other)

    def __truediv__(self, other: Operand) -> Expr:
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return apply("div", other, self)

    def __neg__(self) -> Expr:
        return apply("neg", self) if dtypes.is_float(self.dtype) else 0 - self

    def __abs__(self) -> Expr:
        return apply("abs", self)

    def __and__(self, other: Operand) -> Expr:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Expr:
        return apply("or", self, other)

    def __xor__(self, other: Operand) -> Expr:
        return apply("xor", self, other)

    def __invert__(self) -> Expr:
        return self ^ (1 if self.dtype == "bool" else -1)

    def __lt__(self, other: Operand) -> Expr:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return apply("le", other, self)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no value until its kernel runs")

    def equals(self, other: Operand) -> Expr:
        return apply("eq", self, other)

    def differs(self, other: Operand) -> Expr:
        return apply("ne", self, other)

    __radd__ = __add__
    __rmul__ = __mul__


Operand: TypeAlias = Expr | int | float


def _make(
    op: str, dtype: str, args: Sequence[Expr] = (), indices: Sequence[Index] = (), detail: Any = None
) -> Expr:
    # repr keeps 0.0 apart from -0.0 and makes NaN equal to itself.
    key = (op, dtype, tuple(args), tuple(indices), repr(detail) if op == "const" else detail)
    found = _INTERNED.get(key)
    if found is None:
        found = _INTERNED[key] = Expr(op, dtype, tuple(args), tuple(indices), detail)
    return found


def const(value: float, dtype: str) -> Expr:
    if dtypes.is_float(dtype):
        with np.errstate(over="ignore"):
            value = float(NUMPY[dtype].type(float(value)))
    elif dtype == "bool":
        value = int(bool(value))
    else:
        low, high = map(int, dtypes.limits(dtype))
        value = (int(value if math.isfinite(value) else low) - low) % (high - low + 1) + low
    return _make("const", dtypes.computed(dtype), detail=value)


TRUE, FALSE = const(1, "bool"), const(0, "bool")


def load(buffer: Buffer, indices: Sequence[Index]) -> Expr:
    if buffer.numel == 0:
        return const(0, buffer.dtype)
    return _make("load", dtypes.computed(buffer.dtype), indices=indices, detail=buffer)


def slot(name: str, dtype: str) -> Expr:
    return _make("slot", dtype, detail=name)


def index_value(value: IndexLike) -> Expr:
    index = as_index(value)
    return const(index.static, "i64") if index.static is not None else _make("index", "i64", indices=[index])


def nonneg(index: Index) -> Expr:
    if nonnegative(index):
        return TRUE
    return FALSE if nonnegative(-index - 1) else _make("nonneg", "bool", indices=[index])


def in_range(index: Index, extent: IndexLike) -> Expr:
    return nonneg(index) & nonneg(extent - index - 1)


def conjuncts(test: Expr) -> list[Expr]:
    """The conditions that must all hold for `test` to."""
    if test.op == "and":
        return [each for side in test.args for each in conjuncts(side)]
    return [] if test is TRUE else [test]


def lookup(value: Expr, extent: Index) -> Index:
    """`value` as an index into an axis of `extent`. It is clamped; reporting that is a Check's job."""
    known = _as_index(value)
    if known is not None and within(known, extent):
        return known
    return ZERO if extent == 1 else Lookup(value, extent).index


def _unify(operands: Sequence[Operand]) -> list[Expr]:
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Expr))
    args = [operand if isinstance(operand, Expr) else const(operand, dtype) for operand in operands]
    assert all(arg.dtype == dtype for arg in args), [arg.dtype for arg in args]
    return args


def select(test: Expr, yes: Operand, no: Operand, op: str = "select") -> Expr:
    first, second = _unify([yes, no])
    if test.op == "const" or first is second:
        return second if test is FALSE else first
    return _make(op if first.loads or second.loads else "select", first.dtype, [test, first, second])


def guarded(test: Expr, yes: Operand, no: Operand) -> Expr:
    return select(test, yes, no, "guarded")


def cast(value: Expr, dtype: str) -> Expr:
    if value.op == "const":
        return const(value.detail, dtype)
    if dtypes.is_half(dtype):
        stored = value.buffer.dtype if value.op == "load" else value.detail
        return value if stored == dtype else _make("round_to", "f32", [cast(value, "f32")], detail=dtype)
    if value.dtype == dtype:
        return value
    return value.differs(0) if dtype == "bool" else _make("cast", dtype, [value])


def bitcast(value: Expr, dtype: str) -> Expr:
    """Reinterprets bits between types of one size. Not for halves, which are computed as f32."""
    return value if value.dtype == dtype else _make("bitcast", dtype, [value])


def _as_index(value: Expr) -> Index | None:
    if value.op == "const" and value.dtype == "i64" and abs(value.detail) < 2**31:
        return as_index(value.detail)
    return value.indices[0] if value.op == "index" else None


def _fold_indices(op: str, left: Index, right: Index) -> Expr | None:
    """Arithmetic on positions stays an index, whose range is known and which needs no guard."""
    if op in ("add", "sub"):
        return index_value(left + right if op == "add" else left - right)
    if op == "mul" and (left.is_size or right.is_size):
        scaled = left * right
        is_static = scaled.bounds is not None and all(bound.static is not None for bound in scaled.bounds)
        # A GPU takes an index to fit 32 bits at any size, which a hash or a square of a size does not.
        grows_slowly = left.static is not None or right.static is not None
        largest = 2**31 if is_static else _LARGEST_DYNAMIC_FACTOR * grows_slowly
        return index_value(scaled) if all(abs(c) < largest for c in scaled.terms.values()) else None
    if op in ("lt", "le"):
        return nonneg(right - left - (op == "lt"))
    if op in ("div", "rem") and right.is_size and nonnegative(left) and nonnegative(right - 1):
        return index_value(left // right if op == "div" else left % right)
    return None


_CONSTANT_FOLDS: dict[str, Callable[[Any, Any], Any]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "and": lambda a, b: a & b,
    "or": lambda a, b: a | b,
    "xor": lambda a, b: a ^ b,
    "eq": lambda a, b: a == b,
    "ne": lambda a, b: a != b,
    "lt": lambda a, b: a < b,
    "le": lambda a, b: a <= b,
}
# x + 0 differs from x only in the sign of a zero.
_IDENTITIES = {"add": 0, "sub": 0, "mul": 1, "div": 1, "or": 0, "xor": 0}


def apply(op: str, *operands: Operand) -> Expr:
    args = _unify(operands)
    dtype = "bool" if op in _PREDICATES else args[0].dtype
    if len(args) == 2:
        left, right = args
        if left.op == right.op == "const" and op in _CONSTANT_FOLDS:
            return const(_CONSTANT_FOLDS[op](left.detail, right.detail), dtype)
        if left.op == "const" and op in ("add", "mul", "and", "or", "xor"):
            args = [left, right] = [right, left]
        if right.op == "const" and right.detail == _IDENTITIES.get(op):
            return left
        if right.op == "const" and dtype == "bool" and op in ("and", "or"):
            return left if op == "and" and right is TRUE else right
        a, b = _as_index(left), _as_index(right)
        if a is not None and b is not None and (folded := _fold_indices(op, a, b)) is not None:
            return folded
    return _make(op, dtype, args)


def _rebuild(old: Expr, args: list[Expr], indices: list[Index]) -> Expr:
    match old.op:
        case "load":
            return load(old.buffer, indices)
        case "index":
            return index_value(indices[0])
        case "nonneg":
            return nonneg(indices[0])
        case "select" | "guarded":
            return select(args[0], args[1], args[2], old.op)
        case "cast" | "round_to":
            return cast(args[0], old.detail or old.dtype)
        case "bitcast":
            return bitcast(args[0], old.dtype)
    return apply(old.op, *args)


class Rewriter:
    """Replaces variables and whole subexpressions, all at once. Replacements are not visited again."""

    def __init__(
        self, variables: Mapping[Var, Index] | None = None, exprs: Mapping[Expr, Expr] | None = None
    ) -> None:
        self._variables = {old: new for old, new in (variables or {}).items() if old.index != new}
        self._replaces_exprs = bool(exprs)
        self._done: dict[Expr, Expr] = dict(exprs or {})
        self._done_indices: dict[Index, Index] = {}

    def __call__(self, expr: Expr) -> Expr:
        if not self._replaces_exprs and expr.variables.isdisjoint(self._variables):
            return expr
        if expr not in self._done:
            args, indices = [self(arg) for arg in expr.args], [self.index(i) for i in expr.indices]
            unchanged = (tuple(args), tuple(indices)) == (expr.args, expr.indices)
            self._done[expr] = expr if unchanged else _rebuild(expr, args, indices)
        return self._done[expr]

    def index(self, index: Index) -> Index:
        if not index.lookups and index.variables.isdisjoint(self._variables):
            return index
        if index not in self._done_indices:
            self._done_indices[index] = index.replace(self._atom)
        return self._done_indices[index]

    def _atom(self, atom: Atom) -> Index | None:
        if isinstance(atom, Lookup):
            return lookup(self(atom.value), atom.extent)
        return self._variables.get(atom) if isinstance(atom, Var) else None


def substitute(expr: Expr, variables: Mapping[Var, Index]) -> Expr:
    return Rewriter(variables)(expr)


def walk(roots: Iterable[Expr]) -> Iterator[Expr]:
    """Every distinct subexpression."""
    seen: set[Expr] = set()
    stack = list(roots)
    while stack:
        if (expr := stack.pop()) not in seen:
            seen.add(expr)
            yield expr
            stack.extend(expr.children)


def operands_first(roots: Iterable[Expr]) -> list[Expr]:
    """Every distinct subexpression, each after its own."""
    done: dict[Expr, None] = {}

    def visit(expr: Expr) -> None:
        if expr not in done:
            for child in expr.children:
                visit(child)
            done[expr] = None

    for root in roots:
        visit(root)
    return list(done)


def positions(roots: Iterable[Expr]) -> list[Index]:
    """Every address and index that the expressions compute."""
    return [e.address if e.op == "load" else e.indices[0] for e in walk(roots) if e.indices]
