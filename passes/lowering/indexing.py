"""Reads and writes at positions that come from data. Each is clamped, and checked by a node of its own."""

from collections.abc import Callable, Sequence

from ..loops import dtypes
from ..loops.buffer import Buffer
from ..loops.domain import indices_of, variables_for
from ..loops.expr import Expr, cast, index_value, lookup, select
from ..loops.index import ONE, ZERO, Index, product
from ..loops.nodes import Scatter, Store
from .builder import Indices, LoopBuilder, Rule, Tensor, Unsupported, element, replaced

Position = Callable[[Indices], Index]


def _checked(b: LoopBuilder, index: Tensor, extent: Index, wraps: bool = False) -> Position:
    if dtypes.category(index.dtype) != 1:
        raise Unsupported("its indices must be integers")
    size = index_value(extent)

    def value(i: Indices) -> Expr:
        raw = cast(index.broadcast_at(i), "i64")
        return select(raw < 0, raw + size, raw) if wraps else raw

    described = "" if extent.static is None else f" for a dimension of size {extent.static}"
    b.check(index.shape, lambda i: (value(i) >= 0) & (value(i) < size), f"index out of range{described}")
    return lambda i: lookup(value(i), extent)


def _at_least_1d(x: Tensor) -> Tensor:
    return x if x.rank else Tensor((ONE,), x.dtype, lambda _: x.at(()))


def _embedding(b: LoopBuilder, table: Tensor, index: Tensor, *_: object) -> Tensor:
    row = _checked(b, index, table.shape[0])
    return b.map(lambda i: table.at([row(i[: index.rank]), *i[index.rank :]]))


def _index_select(b: LoopBuilder, x: Tensor, dim: int, index: Tensor) -> Tensor:
    x = _at_least_1d(x)
    axis = x.axis(dim)
    position = _checked(b, index, x.shape[axis])
    return b.map(lambda i: x.at(replaced(i, axis, position(i[axis : axis + 1] or [ZERO]))))


def _gather(b: LoopBuilder, x: Tensor, dim: int, index: Tensor, *_: object) -> Tensor:
    x = _at_least_1d(x)
    axis = x.axis(dim)
    position = _checked(b, index, x.shape[axis])
    return b.map(lambda i: x.at(replaced(i, axis, position(i))))


def _gather_clamped(b: LoopBuilder, x: Tensor, dim: int, index: Tensor) -> Tensor:
    axis = x.axis(dim)
    return b.map(lambda i: x.at(replaced(i, axis, lookup(cast(index.at(i), "i64"), x.shape[axis]))))


class _AdvancedIndex:
    """x[indices]: the indices broadcast together, and stay in place only if they are adjacent."""

    def __init__(self, b: LoopBuilder, x: Tensor, indices: Sequence[Tensor | None]) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        rank = max((index.rank for index in given.values()), default=0)
        padded = [(ONE,) * (rank - index.rank) + index.shape for index in given.values()]
        joint = [next((size for size in sizes if size != 1), ONE) for sizes in zip(*padded, strict=True)]
        self._positions = {axis: _checked(b, index, x.shape[axis], True) for axis, index in given.items()}
        self._free = [axis for axis in range(x.rank) if axis not in given]
        first = min(given, default=0)
        start = first if sorted(given) == list(range(first, first + len(given))) else 0
        self.block = slice(start, start + rank)
        sizes = [x.shape[axis] for axis in self._free]
        self.shape = (*sizes[:start], *joint, *sizes[start:])

    def __call__(self, i: Indices) -> tuple[Index, ...]:
        by_axis = dict(zip(self._free, [*i[: self.block.start], *i[self.block.stop :]], strict=True))
        by_axis |= {axis: position(i[self.block]) for axis, position in self._positions.items()}
        return tuple(by_axis[axis] for axis in sorted(by_axis))


def _index(b: LoopBuilder, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    locate = _AdvancedIndex(b, x, indices)
    return b.map(lambda i: x.at(locate(i)))


def _scattered(
    b: LoopBuilder,
    x: Tensor,
    shape: Sequence[Index],
    colliding: slice,
    combine: str | None,
    update: Callable[[Indices], tuple[tuple[Index, ...], Expr]],
) -> Tensor:
    """x after `update` at each point of `shape`. Only the `colliding` loops can repeat an element."""
    if product([*shape, *x.shape]) == 0:
        return x
    dtype = dtypes.computed(x.dtype) if combine else x.dtype
    result = Buffer(x.shape, dtype, overwrites=b.fill(Buffer(x.shape, dtype), x.at))
    variables = variables_for(shape)
    independent = variables[: colliding.start] + variables[colliding.stop :]
    b.add(Scatter(variables, Store(result, *update(indices_of(variables))), combine, independent))
    return b.map(lambda i: element(Tensor.of(result), i, x.dtype), x.shape)


def _index_put(
    b: LoopBuilder, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, add: bool
) -> Tensor:
    locate = _AdvancedIndex(b, x, indices)
    spare = (ZERO,) * max(values.rank - len(locate.shape), 0)

    def update(i: Indices) -> tuple[tuple[Index, ...], Expr]:
        return locate(i), element(values, (*spare, *i), x.dtype)

    return _scattered(b, x, locate.shape, locate.block, "add" if add else None, update)


def _scatter(
    b: LoopBuilder, x: Tensor, dim: int, index: Tensor, source: Tensor, combine: str | None = None
) -> Tensor:
    if product(index.shape) == 0:
        return x
    flat, index, source = _at_least_1d(x), _at_least_1d(index), _at_least_1d(source)
    axis = flat.axis(dim)
    position = _checked(b, index, flat.shape[axis])

    def update(i: Indices) -> tuple[tuple[Index, ...], Expr]:
        return replaced(i, axis, position(i)), source.at(i)

    result = _scattered(b, flat, index.shape, slice(axis, axis + 1), combine, update)
    return b.view(lambda i: result.at(i or [ZERO]))


def _scatter_reduce(
    b: LoopBuilder, x: Tensor, dim: int, index: Tensor, source: Tensor, kind: str, include_self: bool
) -> Tensor:
    combine = {"sum": "add", "prod": "mul", "amax": "max", "amin": "min"}.get(kind)
    if combine is None or not include_self:
        raise Unsupported("it must include self, and not take a mean")
    return _scatter(b, x, dim, index, source, combine)


def _put_row(b: LoopBuilder, x: Tensor, row: Tensor, place: Index) -> Tensor:
    """A loop's own step needs no guard."""
    return _scattered(b, x, row.shape, slice(0, 0), None, lambda i: ((place, *i), row.at(i)))


def _assert(b: LoopBuilder, condition: Tensor, message: str) -> list[Tensor]:
    b.check(condition.shape, lambda i: element(condition, i, "bool"), message)
    return []


RULES: dict[str, Rule] = {
    "aten.embedding": _embedding,
    "aten.index_select": _index_select,
    "aten.gather": _gather,
    "fxkiln.gather_clamped": _gather_clamped,
    "aten.index.Tensor": _index,
    "aten.index_put": _index_put,
    "aten.scatter.src": _scatter,
    "aten.scatter_add": lambda b, x, dim, index, source: _scatter(b, x, dim, index, source, "add"),
    "aten.scatter_reduce.two": _scatter_reduce,
    "fxkiln.put_row": _put_row,
    "aten._assert_async.msg": _assert,
}
