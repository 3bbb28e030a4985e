"""What a lowering rule works with: tensors as functions of their indices, and a way to add nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from ..._base.report import SourceOp
from ..loops import dtypes
from ..loops.buffer import Buffer
from ..loops.domain import indices_of, variables_for
from ..loops.expr import TRUE, Expr, cast, const, index_value, load, substitute
from ..loops.index import ZERO, Index, product
from ..loops.nodes import Check, Map, Node, Reduce, Store, identity
from ..loops.program import Program

Indices: TypeAlias = Sequence[Index]
Scalar: TypeAlias = bool | int | float | Index | Expr
Rule: TypeAlias = Callable[..., Any]


class Unsupported(Exception):
    """A rule cannot lower this use of its operation. The argument says why."""


@dataclass(frozen=True)
class Tensor:
    shape: tuple[Index, ...]
    dtype: str
    at: Callable[[Indices], Expr]

    @staticmethod
    def of(buffer: Buffer) -> Tensor:
        return Tensor(buffer.shape, buffer.dtype, lambda indices: load(buffer, indices))

    @property
    def rank(self) -> int:
        return len(self.shape)

    def axis(self, dim: int) -> int:
        return dim % max(self.rank, 1)

    def broadcast_at(self, indices: Indices) -> Expr:
        trailing = indices[len(indices) - self.rank :]
        return self.at([ZERO if size == 1 else i for size, i in zip(self.shape, trailing, strict=True)])


def replaced(indices: Indices, axis: int, *new: Index) -> tuple[Index, ...]:
    return (*indices[:axis], *new, *indices[axis + 1 :])


def element(operand: Tensor | Scalar, indices: Indices, dtype: str) -> Expr:
    """A tensor's broadcast element, or a scalar, converted to `dtype`."""
    if isinstance(operand, Tensor):
        value = operand.broadcast_at(indices)
        return value if operand.dtype == dtype else cast(value, dtype)
    if isinstance(operand, Index):
        return cast(index_value(operand), dtype)
    return cast(operand, dtype) if isinstance(operand, Expr) else const(operand, dtype)


class LoopBuilder:
    """Adds nodes to a program. `shapes` and `dtypes` are of the results of the operation being lowered."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.origins: tuple[SourceOp, ...] = ()
        self.shapes: list[tuple[Index, ...]] = []
        self.dtypes: list[str] = []
        self._known: dict[tuple[Any, ...], Tensor] = {}
        self._checked: set[tuple[Any, ...]] = set()

    @property
    def shape(self) -> tuple[Index, ...]:
        return self.shapes[0]

    @property
    def dtype(self) -> str:
        return self.dtypes[0]

    def add(self, node: Node) -> None:
        node.origins = self.origins
        self.program.nodes.append(node)

    def view(self, at: Callable[[Indices], Expr]) -> Tensor:
        """The operation's result, with no node: readers compute `at` themselves."""
        dtype = self.dtype
        if product(self.shape) == 0:
            return Tensor(self.shape, dtype, lambda _: const(0, dtype))
        return Tensor(self.shape, dtype, at)

    def fill(self, buffer: Buffer, at: Callable[[Indices], Expr]) -> Buffer:
        variables = variables_for(buffer.shape)
        indices = indices_of(variables)
        if buffer.numel != 0:
            self.add(Map(variables, [Store(buffer, indices, at(indices))]))
        return buffer

    def map(
        self, at: Callable[[Indices], Expr], shape: Sequence[Index] | None = None, dtype: str | None = None
    ) -> Tensor:
        shape, dtype = self.shape if shape is None else tuple(shape), dtype or self.dtype
        variables = variables_for(shape)
        value = const(0, dtype) if product(shape) == 0 else at(indices_of(variables))
        assert value.dtype == dtypes.computed(dtype), (value.dtype, dtype)
        if not value.children:
            return Tensor(shape, dtype, lambda i: substitute(value, dict(zip(variables, i, strict=True))))
        key = (shape, dtype, value)
        if key not in self._known:
            self._known[key] = Tensor.of(self.fill(Buffer(shape, dtype), lambda _: value))
        return self._known[key]

    def reduce(
        self,
        reduction: str,
        shape: Sequence[Index],
        reduced_shape: Sequence[Index],
        dtype: str,
        at: Callable[[Indices, Indices], Expr],
        is_variance: bool = False,
    ) -> Tensor:
        """The result has the type that `dtype` is computed in."""
        dtype = dtypes.computed(dtype)
        if product([*shape, *reduced_shape]) == 0:
            return self.map(lambda _: identity(reduction, dtype), shape, dtype)
        variables, reduced = variables_for(shape), variables_for(reduced_shape, "r")
        value = at(indices_of(variables), indices_of(reduced))
        key = (reduction, variables, reduced, value)
        if key not in self._known:
            buffer = Buffer(tuple(shape), dtype)
            store = Store(buffer, indices_of(variables), value)
            self.add(Reduce(variables, reduced, reduction, store, is_variance))
            self._known[key] = Tensor.of(buffer)
        return self._known[key]

    def check(self, shape: Sequence[Index], holds: Callable[[Indices], Expr], problem: str) -> None:
        if product(shape) == 0:
            return
        variables = variables_for(shape)
        condition = holds(indices_of(variables))
        if condition is not TRUE and (variables, condition) not in self._checked:
            self._checked.add((variables, condition))
            origin = self.origins[0]
            self.add(Check(variables, condition, f"{problem} in {origin.op} at {origin.location}"))
