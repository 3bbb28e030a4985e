"""Loop nests. Lowering makes one for each operation; scheduling merges them; each left is a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from ..._base.report import SourceOp
from . import dtypes
from .buffer import Buffer
from .domain import extents_of, indices_of, volume
from .expr import Expr, Rewriter, const, load, slot, walk
from .index import Index, Var, flatten


@dataclass(frozen=True)
class Store:
    buffer: Buffer
    indices: tuple[Index, ...]
    value: Expr

    @property
    def address(self) -> Index:
        return self.buffer.address(self.indices)

    @property
    def position(self) -> Index:
        """The element's row-major number, whatever the layout."""
        return flatten(self.indices, self.buffer.shape)

    @property
    def exprs(self) -> list[Expr]:
        return [self.value, *(atom.value for index in self.indices for atom in index.lookups)]

    @property
    def target(self) -> Expr:
        return load(self.buffer, self.indices)

    def rewritten(self, rewrite: Rewriter) -> Store:
        return Store(self.buffer, tuple(rewrite.index(i) for i in self.indices), rewrite(self.value))


def filling(variables: Sequence[Var], value: Expr) -> Store:
    """Of a new buffer, in the order of `variables`."""
    buffer = Buffer(extents_of(variables), value.dtype, order=tuple(range(len(variables))))
    return Store(buffer, indices_of(variables), value)


@dataclass(frozen=True)
class Stage:
    """One step of a Rows nest: a store for each row or each column, or a reduction over the columns."""

    store: Store
    per_column: bool
    reduction: str | None = None

    def rewritten(self, rewrite: Rewriter) -> Stage:
        return replace(self, store=self.store.rewritten(rewrite))


def _rewritten(value: Any, rewrite: Rewriter) -> Any:
    if isinstance(value, list):
        return [_rewritten(item, rewrite) for item in value]
    if isinstance(value, Store | Stage):
        return value.rewritten(rewrite)
    return rewrite(value) if isinstance(value, Expr) else value


@dataclass(frozen=True)
class Plan:
    """How a back end's kernel computes a node. Each back end has its own kinds."""


@dataclass(eq=False)
class Node:
    # For reports and errors only: no pass decides anything by them.
    origins: tuple[SourceOp, ...] = field(default=(), kw_only=True)
    at_load: bool = field(default=False, kw_only=True)
    # Writes memory that the caller sees, so it must not run once a guard has failed.
    in_place: bool = field(default=False, kw_only=True)
    plan: Plan | None = field(default=None, kw_only=True)

    def _parts(self) -> list[Expr | Store]:
        parts: list[Expr | Store] = []
        for value in vars(self).values():
            if isinstance(value, (Expr, Store)):
                parts.append(value)
            elif isinstance(value, list):
                items = (item.store if isinstance(item, Stage) else item for item in value)
                parts += [item for item in items if isinstance(item, (Expr, Store))]
        return parts

    @property
    def all_stores(self) -> list[Store]:
        return [part for part in self._parts() if isinstance(part, Store)]

    @property
    def operands(self) -> list[Expr]:
        """The expressions that are not part of a store."""
        return [part for part in self._parts() if isinstance(part, Expr)]

    @property
    def exprs(self) -> list[Expr]:
        return [e for part in self._parts() for e in (part.exprs if isinstance(part, Store) else [part])]

    @property
    def loads(self) -> list[Expr]:
        return list(dict.fromkeys(found for expr in self.exprs for found in expr.loads))

    @property
    def writes(self) -> list[Buffer]:
        return list(dict.fromkeys(store.buffer for store in self.all_stores))

    @property
    def reads(self) -> list[Buffer]:
        """The buffers that must be filled before this runs."""
        writes = self.writes
        taken_over = [buffer.overwrites for buffer in writes if buffer.overwrites]
        buffers = dict.fromkeys([*(found.buffer for found in self.loads), *taken_over])
        return [buffer for buffer in buffers if buffer not in writes]

    @property
    def loops(self) -> tuple[Var, ...]:
        raise NotImplementedError

    @property
    def slots(self) -> tuple[Expr, ...]:
        """The values that its kernel supplies to its expressions."""
        return ()

    @property
    def members_or_self(self) -> list[Node]:
        """The nodes that its one launch runs."""
        return [self]

    def rewrite(self, rewrite: Rewriter) -> None:
        for item in fields(self):
            setattr(self, item.name, _rewritten(getattr(self, item.name), rewrite))

    def inherit(self, other: Node) -> None:
        self.origins = tuple(dict.fromkeys((*self.origins, *other.origins)))

    @property
    def flops(self) -> int:
        """Of matrix products only."""
        return 0


@dataclass(eq=False)
class Nest(Node):
    """A node over one plain list of loops."""

    variables: tuple[Var, ...]

    @property
    def loops(self) -> tuple[Var, ...]:
        return self.variables


@dataclass(eq=False)
class Map(Nest):
    """Independent iterations. Each computes all of its values before it stores any."""

    stores: list[Store]

    @property
    def is_plain(self) -> bool:
        """Whether it fills one buffer, each of whose axes is one of its loops, in order."""
        own = indices_of(self.variables), extents_of(self.variables)
        return [(store.indices, store.buffer.shape) for store in self.stores] == [own]


@dataclass(eq=False)
class Check(Nest):
    """Fails the call with `message` unless `holds` everywhere."""

    holds: Expr
    message: str


@dataclass(eq=False)
class Scatter(Nest):
    """Updates elements of the buffer that its target overwrites, in loop order.

    `combine` is a reduction, or None to replace. `independent` loops never meet at one element.
    """

    store: Store
    combine: str | None
    independent: tuple[Var, ...]


@dataclass(eq=False)
class AlongAxis(Nest):
    """Works on whole lines of `store.value` along `axis`, one of the variables."""

    axis: Var
    store: Store


@dataclass(eq=False)
class Softmax(AlongAxis):
    safe: bool  # A line of nothing but -inf gives zeros, not NaN.


@dataclass(eq=False)
class Scan(AlongAxis):
    reduction: str


@dataclass(eq=False)
class Sort(AlongAxis):
    """Puts u64 values in ascending order. The low half of each must be its place along the axis."""

    spare: Store  # Of the same shape, for the kernel to work in.


@dataclass(eq=False)
class Reduce(Node):
    variables: tuple[Var, ...]
    reduced: tuple[Var, ...]
    reduction: str  # add, mul, max, min or max_of_numbers (which may ignore a NaN)
    store: Store
    # It sums deviations from their own mean, or their squares, so its parts may measure from theirs.
    is_variance: bool = False

    @property
    def loops(self) -> tuple[Var, ...]:
        return self.variables + self.reduced


@dataclass(eq=False)
class Rows(Node):
    """For each row, the stages in turn. A stage reads earlier stages only at the element they wrote."""

    row: Var
    column: Var
    stages: list[Stage]

    @property
    def loops(self) -> tuple[Var, ...]:
        return self.row, self.column


@dataclass(eq=False)
class Product(Node):
    """Computes a value for each (batch, m, n), which `stores` read as `result`."""

    batch: Var
    m: Var
    n: Var
    dtype: str
    stores: list[Store]
    # The type of the source's operands, if it is known: a back end may round them to it.
    operand_dtype: str = field(default="", kw_only=True)

    @property
    def result(self) -> Expr:
        return slot("result", self.dtype)

    @property
    def slots(self) -> tuple[Expr, ...]:
        return (self.result,)

    @property
    def row_stores(self) -> list[Store]:
        """Those of its stores that run once for each (batch, m)."""
        return []

    def would_scatter(self, store: Store) -> bool:
        """Whether a kernel of its own would be quicker at that store than this one's epilogue."""
        return False


@dataclass(eq=False)
class Contraction(Product):
    """result = the sum over `k` of lhs(batch, m, k) * rhs(batch, k, n)."""

    k: tuple[Var, ...]
    lhs: Expr
    rhs: Expr
    output_size: tuple[
        Index, ...
    ] = ()  # Of a unit-stride convolution: m is (image, *this), k (*taps, channel).
    is_convolution: bool = field(default=False, kw_only=True)  # Or a step of one. It names the kernel.
    # An i64 of `batch`, ascending from 0. If there is one, a batch computes only the rows from its start to
    # the next one's, and `lhs` and the stores do not depend on the batch.
    starts: Expr | None = field(default=None, kw_only=True)

    @property
    def loops(self) -> tuple[Var, ...]:
        return self.batch, self.m, self.n, *self.k

    @property
    def flops(self) -> int:
        return 2 * volume(self.loops[self.starts is not None :]).example


@dataclass(frozen=True)
class Dot:
    """`slot` is the sum over `depth` of queries(batch, m, depth) * keys(batch, key, depth)."""

    slot: Expr
    depth: Var
    queries: Expr
    keys: Expr


@dataclass(eq=False)
class Attention(Product):
    """result = the sum over `key` of softmax(score) * weight * values(batch, key, n).

    `score` is an expression of (batch, m, key) and of `dot`, the sum over `depth` of
    queries(batch, m, depth) * keys(batch, key, depth). `weight` is one of (batch, m, key).

    A store of (batch, m) may read the `largest` score, and the `total` of exp(score - largest).
    """

    key: Var
    depth: Var
    queries: Expr
    keys: Expr
    values: Expr
    score: Expr
    weight: Expr
    safe: bool
    # A key that the mask hides need not be read, though a NaN there would then not reach the result.
    skips_hidden: bool = field(default=False, kw_only=True)
    # Each run of this many batches has the same operands, and the kernel shares out the keys among them.
    parts: int = field(default=1, kw_only=True)

    @property
    def dot(self) -> Expr:
        return slot("dot", self.dtype)

    @property
    def largest(self) -> Expr:
        return slot("largest", self.dtype)

    @property
    def total(self) -> Expr:
        return slot("total", self.dtype)

    @property
    def slots(self) -> tuple[Expr, ...]:
        return self.result, self.dot, self.largest, self.total

    @property
    def row_stores(self) -> list[Store]:
        return [s for s in self.stores if not {self.largest, self.total}.isdisjoint(walk(s.exprs))]

    @property
    def result_stores(self) -> list[Store]:
        by_row = self.row_stores
        return [store for store in self.stores if store not in by_row]

    @property
    def dots(self) -> list[Dot]:
        return [Dot(self.dot, self.depth, self.queries, self.keys)]

    @property
    def loops(self) -> tuple[Var, ...]:
        return self.batch, self.m, self.n, self.key, self.depth

    @property
    def flops(self) -> int:
        length = sum((dot.depth.extent for dot in self.dots), self.n.extent)
        return 2 * (volume((self.batch, self.m, self.key)) * length).example // self.parts


@dataclass(eq=False)
class AttentionGradient(Attention):
    """result = the sum over `key` of exp(score) * weight * values(batch, key, n), with no softmax.

    `weight` may read `other_dot`, the sum over `other_depth` of `other_queries` times `other_keys`. The
    gradients of attention's three operands all have this form, two of them with queries as the keys.
    """

    other_depth: Var
    other_queries: Expr
    other_keys: Expr
    # The half type that the source rounds exp(score) * weight to, if any: a back end may do so too.
    weight_dtype: str = ""

    @property
    def other_dot(self) -> Expr:
        return slot("other_dot", self.dtype)

    @property
    def slots(self) -> tuple[Expr, ...]:
        return self.result, self.dot, self.other_dot

    @property
    def loops(self) -> tuple[Var, ...]:
        return *super().loops, self.other_depth

    @property
    def dots(self) -> list[Dot]:
        other = Dot(self.other_dot, self.other_depth, self.other_queries, self.other_keys)
        return [*super().dots, other] if self.other_dot in walk([self.weight]) else super().dots


def identity(reduction: str, dtype: str) -> Expr:
    low, high = dtypes.limits(dtype)
    return const({"add": 0, "mul": 1, "min": high}.get(reduction, low), dtype)


@dataclass(eq=False)
class Compound(Node):
    """Several nodes in one kernel."""

    members: list[Node]

    def _parts(self) -> list[Expr | Store]:
        return [part for member in self.members for part in member._parts()]

    @property
    def members_or_self(self) -> list[Node]:
        return self.members

    @property
    def flops(self) -> int:
        return sum(member.flops for member in self.members)
