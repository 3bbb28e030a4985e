"""Operations that only move elements, and those that make a tensor from nothing."""

from collections.abc import Sequence

from ..loops.expr import Expr, cast, guarded, in_range, index_value, nonneg
from ..loops.index import (
    ZERO,
    Index,
    IndexLike,
    as_index,
    flatten,
    maximum,
    minimum,
    nonnegative,
    product,
    total,
    unflatten,
)
from .builder import Indices, LoopBuilder, Rule, Scalar, Tensor, Unsupported, element, replaced

# A kernel takes a limited number of buffers, so longer concatenations are built in steps.
_WIDEST_CAT = 8


def _reshape(b: LoopBuilder, x: Tensor, *_: object) -> Tensor:
    shape = b.shape
    # Axes that both ends share keep their indices, which the simplifier could not always recover.
    head = tail = 0
    limit = min(x.rank, len(shape))
    while head < limit and x.shape[head] == shape[head]:
        head += 1
    while head + tail < limit and x.shape[-1 - tail] == shape[-1 - tail]:
        tail += 1
    new, old = slice(head, len(shape) - tail), slice(head, x.rank - tail)

    def at(i: Indices) -> Expr:
        return x.at([*i[:head], *unflatten(flatten(i[new], shape[new]), x.shape[old]), *i[new.stop :]])

    return b.view(at)


def _permute(b: LoopBuilder, x: Tensor, dims: Sequence[int]) -> Tensor:
    axes = [x.axis(dim) for dim in dims]
    return b.view(lambda i: x.at([i[axes.index(axis)] for axis in range(x.rank)]))


def _transpose(b: LoopBuilder, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    swap = {x.axis(first): x.axis(second), x.axis(second): x.axis(first)}
    return _permute(b, x, [swap.get(axis, axis) for axis in range(x.rank)])


def _wrapped(position: IndexLike, size: Index) -> Index:
    """A position that counts from the end if it is negative."""
    position = as_index(position)
    if nonnegative(position):
        return position
    return position + size * (1 if nonnegative(-position - 1) else minimum(maximum(-position, 0), 1))


def _slice_start(start: IndexLike | None, size: Index) -> Index:
    if isinstance(start, int):
        start = max(min(start, 2**61), -(2**61))
    return ZERO if start is None else minimum(maximum(_wrapped(start, size), 0), size)


def _slice(
    b: LoopBuilder, x: Tensor, dim: int, start: IndexLike | None, _: object, step: IndexLike
) -> Tensor:
    axis = x.axis(dim)
    first = _slice_start(start, x.shape[axis])
    return b.view(lambda i: x.at(replaced(i, axis, first + i[axis] * step)))


def _select(b: LoopBuilder, x: Tensor, dim: int, index: IndexLike) -> Tensor:
    axis = x.axis(dim)
    position = _wrapped(index, x.shape[axis])
    return b.view(lambda i: x.at([*i[:axis], position, *i[axis:]]))


def _flip(b: LoopBuilder, x: Tensor, dims: Sequence[int]) -> Tensor:
    axes = {x.axis(dim) for dim in dims}
    return b.view(lambda i: x.at([x.shape[a] - 1 - i[a] if a in axes else i[a] for a in range(x.rank)]))


def _roll(b: LoopBuilder, x: Tensor, shifts: Sequence[IndexLike], dims: Sequence[int]) -> Tensor:
    def at(i: Indices) -> Expr:
        shape, indices = (x.shape, list(i)) if dims else ((product(x.shape),), [flatten(i, x.shape)])
        for shift, dim in zip(shifts, dims or [0], strict=True):
            if shape:
                indices[dim] = (indices[dim] + (shape[dim] - shift) % shape[dim]) % shape[dim]
        return x.at(indices if dims else unflatten(indices[0], x.shape))

    return b.view(at)


def _unfold(b: LoopBuilder, x: Tensor, dim: int, _: object, step: IndexLike) -> Tensor:
    axis = x.axis(dim)
    return b.view(lambda i: x.at(replaced(i[:-1], axis, i[axis] * step + i[-1]) if x.rank else ()))


def _as_strided(
    b: LoopBuilder, x: Tensor, _: object, strides: Sequence[IndexLike], offset: IndexLike | None
) -> Tensor:
    if x.rank != 1:
        raise Unsupported("its operand must have one dimension")
    return b.view(lambda i: x.at([total(a * s for a, s in zip(i, strides, strict=True)) + (offset or 0)]))


def _join(b: LoopBuilder, parts: Sequence[Tensor], axis: int) -> Tensor:
    if len(parts) > _WIDEST_CAT:
        groups = [parts[start : start + _WIDEST_CAT] for start in range(0, len(parts), _WIDEST_CAT)]
        return _join(b, [_join(b, group, axis) for group in groups], axis)

    def pick(i: Indices, parts: Sequence[Tensor], position: Index) -> Expr:
        first, *rest = parts
        value = first.at(replaced(i, axis, position))
        value = value if first.dtype == b.dtype else cast(value, b.dtype)
        if not rest:
            return value
        beyond = position - first.shape[axis]
        return guarded(nonneg(-beyond - 1), value, pick(i, rest, beyond))

    shape = replaced(b.shape, axis, total(part.shape[axis] for part in parts))
    return b.map(lambda i: pick(i, parts, i[axis]), shape)


def _cat(b: LoopBuilder, parts: Sequence[Tensor], dim: int) -> Tensor:
    axis = dim % len(b.shape)
    filled = [part for part in parts if part.rank == len(b.shape) and part.shape[axis] != 0]
    return Tensor(b.shape, b.dtype, _join(b, filled, axis).at) if filled else _full(b, (), 0)


def padded(
    b: LoopBuilder, x: Tensor, before: Sequence[IndexLike], shape: Sequence[Index], fill: Scalar
) -> Tensor:
    def at(i: Indices) -> Expr:
        inner = [index - amount for index, amount in zip(i, before, strict=True)]
        inside = nonneg(ZERO)
        for index, size in zip(inner, x.shape, strict=True):
            inside &= in_range(index, size)
        return guarded(inside, x.at(inner), element(fill, (), x.dtype))

    return b.map(at, shape, x.dtype)


def _constant_pad(b: LoopBuilder, x: Tensor, amounts: Sequence[IndexLike], fill: Scalar) -> Tensor:
    before = list(reversed(amounts[::2]))
    return padded(b, x, [0] * (x.rank - len(before)) + before, b.shape, fill)


def _slice_scatter(
    b: LoopBuilder, x: Tensor, source: Tensor, dim: int, start: IndexLike | None, _: object, step: IndexLike
) -> Tensor:
    axis = x.axis(dim)
    first = _slice_start(start, x.shape[axis])

    def at(i: Indices) -> Expr:
        position, gap = (i[axis] - first) // step, (i[axis] - first) % step
        inside = in_range(position, source.shape[axis]) & nonneg(-gap)
        return guarded(inside, element(source, replaced(i, axis, position), x.dtype), x.at(i))

    return b.map(at)


def _select_scatter(b: LoopBuilder, x: Tensor, source: Tensor, dim: int, index: IndexLike) -> Tensor:
    axis = x.axis(dim)
    position = _wrapped(index, x.shape[axis])
    return b.map(
        lambda i: guarded(
            in_range(i[axis] - position, 1), element(source, replaced(i, axis), x.dtype), x.at(i)
        )
    )


def _full(b: LoopBuilder, _: object, value: Scalar, *options: object) -> Tensor:
    return b.map(lambda _: element(value, (), b.dtype))


def _iota(b: LoopBuilder, _: object, start: IndexLike, step: IndexLike, *options: object) -> Tensor:
    return b.map(lambda i: cast(index_value(i[0]) * index_value(step) + index_value(start), b.dtype))


RULES: dict[str, Rule] = {
    **dict.fromkeys(
        [
            f"aten.{name}"
            for name in [
                "view",
                "reshape",
                "_unsafe_view",
                "squeeze",
                "squeeze.dim",
                "squeeze.dims",
                "unsqueeze",
            ]
        ],
        _reshape,
    ),
    **dict.fromkeys(["aten.clone", "aten.alias", "aten.detach", "aten.lift_fresh_copy"], lambda b, x, *_: x),
    "aten.permute": _permute,
    "aten.t": _transpose,
    "aten.transpose.int": _transpose,
    "aten.expand": lambda b, x, *_: b.view(x.broadcast_at),
    "aten.slice.Tensor": _slice,
    "aten.select.int": _select,
    "aten.flip": _flip,
    "aten.roll": _roll,
    "aten.unfold": _unfold,
    "aten.as_strided": _as_strided,
    "aten.cat": _cat,
    "aten.constant_pad_nd": _constant_pad,
    "aten.slice_scatter": _slice_scatter,
    "aten.select_scatter": _select_scatter,
    "aten.full": _full,
    "aten.scalar_tensor": lambda b, value, *_: _full(b, (), value),
    "prims.iota": _iota,
}
