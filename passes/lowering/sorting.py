"""Stable sorts, with NaN last and the two zeros equal."""

from collections.abc import Callable, Sequence

from ..loops import dtypes
from ..loops.buffer import Buffer
from ..loops.domain import indices_of, variables_for
from ..loops.expr import Expr, apply, bitcast, cast, const, index_value, load, lookup, select
from ..loops.functions import is_nan
from ..loops.index import Index, flatten, product, unflatten
from ..loops.nodes import Scatter, Sort, Store
from .builder import Indices, LoopBuilder, Rule, Tensor, replaced

_LONGEST_COUNTED = 96


def _sort(b: LoopBuilder, x: Tensor, _: object, dim: int, descending: bool) -> list[Tensor]:
    if x.rank == 0 or product(x.shape) == 0:
        return [x, b.map(lambda _: const(0, "i64"), x.shape, "i64")]
    axis = x.axis(dim)
    length = x.shape[axis]
    is_short = length.static is not None and length.static <= _LONGEST_COUNTED
    order = (_by_counting if is_short else _by_keys)(b, x, axis, descending)
    return [b.map(lambda i: x.at(replaced(i, axis, lookup(order.at(i), length)))), order]


def _by_counting(b: LoopBuilder, x: Tensor, axis: int, descending: bool) -> Tensor:
    """Each element's place is the number that precede it: quadratic in the length, but wholly parallel."""
    length = x.shape[axis]

    def precedes(i: Indices, r: Indices) -> Expr:
        own, other = x.at(i), x.at(replaced(i, axis, r[0]))
        low, high = (own, other) if descending else (other, own)
        tied = low.equals(high) | (is_nan(low) & is_nan(high))
        earlier = index_value(r[0]) < index_value(i[axis])
        return cast((low < high) | (is_nan(high) & ~is_nan(low)) | (tied & earlier), "i32")

    place = b.reduce("add", x.shape, [length], "i32", precedes)
    blank = b.fill(Buffer(x.shape, "i64"), lambda _: const(0, "i64"))
    order = Buffer(x.shape, "i64", overwrites=blank)
    variables = variables_for(x.shape)
    own: Sequence[Index] = indices_of(variables)
    target = replaced(own, axis, lookup(cast(place.at(own), "i64"), length))
    b.add(Scatter(variables, Store(order, target, index_value(own[axis])), None, variables))
    return Tensor.of(order)


def _by_keys(b: LoopBuilder, x: Tensor, axis: int, descending: bool) -> Tensor:
    """A key of 64 bits takes two stable sorts: by its low half, then by its high half."""
    length, others = x.shape[axis], replaced(x.shape, axis)
    shape = (product(others), length)

    def key(line: Index, place: Index) -> Expr:
        outer = unflatten(line, others)
        ascending = _ordered_bits(x.at((*outer[:axis], place, *outer[axis:])))
        return ~ascending if descending else ascending

    low = _order(b, shape, lambda i: cast(key(*i), "u32"))
    order = low
    if dtypes.bits(x.dtype) == 64:
        high = _order(b, shape, lambda i: cast(apply("shr", key(i[0], lookup(low(i), length)), 32), "u32"))

        def order(i: Indices) -> Expr:
            return low([i[0], lookup(high(i), length)])

    return b.map(lambda i: order([flatten(replaced(i, axis), others), i[axis]]), x.shape, "i64")


def _ordered_bits(x: Expr) -> Expr:
    """An unsigned number that compares as `x` does."""
    bits = max(dtypes.bits(x.dtype), 32)
    unsigned, middle = f"u{bits}", 1 << bits - 1
    if not dtypes.is_float(x.dtype):
        return (
            cast(x, unsigned)
            if dtypes.is_unsigned(x.dtype)
            else bitcast(cast(x, f"i{bits}"), unsigned) ^ middle
        )
    word, infinity = bitcast(x, unsigned), 0x7F800000 if bits == 32 else 0x7FF << 52
    size = word & middle - 1
    return select(size > infinity, -1, select(word >= middle, middle - size, size + middle))


def _order(
    b: LoopBuilder, shape: tuple[Index, Index], key: Callable[[Indices], Expr]
) -> Callable[[Indices], Expr]:
    """For each line and place in the stable order of 32-bit keys, the place that its key came from."""
    # With an order of their own, the keys are computed in vectors and not inside the sort.
    keys = b.fill(Buffer(shape, "u32", order=(0, 1)), key)
    variables = variables_for(shape)
    here = indices_of(variables)
    word = apply("shl", cast(load(keys, here), "u64"), 32) | cast(index_value(here[1]), "u64")
    result, spare = (Store(Buffer(shape, "u64", order=(0, 1)), here, word) for _ in range(2))
    b.add(Sort(variables, variables[1], result, spare))
    return lambda i: cast(cast(load(result.buffer, i), "u32"), "i64")


RULES: dict[str, Rule] = {"aten.sort.stable": _sort}
