"""Reductions, normalisations and scans."""

import math
from collections.abc import Callable, Sequence

from ..loops import dtypes
from ..loops.buffer import Buffer
from ..loops.domain import indices_of, variables_for
from ..loops.expr import Expr, apply, cast, index_value, select
from ..loops.functions import at_least, is_nan
from ..loops.index import ONE, ZERO, Var, flatten, product
from ..loops.nodes import Scan, Softmax, Store, identity
from ..loops.stepwise import Segments
from .builder import Indices, LoopBuilder, Rule, Scalar, Tensor, element

Dims = Sequence[int] | int | None
_LONGEST_PLAIN_MEAN = 8192
_NEGLIGIBLE_DRIFT = 2.0**-18  # Of the spread.


class _Axes:
    """The axes of a tensor, divided into those that are reduced and those that are kept."""

    def __init__(self, b: LoopBuilder, x: Tensor, dims: Dims) -> None:
        chosen = [dims] if isinstance(dims, int) else dims or range(x.rank)
        self._builder, self._shape = b, x.shape
        self.reduced = sorted({x.axis(dim) for dim in chosen}) if x.rank else []
        self.kept = [axis for axis in range(x.rank) if axis not in self.reduced]
        self.reduced_shape = [x.shape[axis] for axis in self.reduced]
        self.count = product(self.reduced_shape)

    def reduce(
        self, reduction: str, dtype: str, at: Callable[[Indices], Expr], is_variance: bool = False
    ) -> Tensor:
        """Keeps the reduced axes, with size one, so that the result broadcasts against its source."""

        def whole(outer: Indices, inner: Indices) -> Expr:
            by_axis = dict(zip(self.reduced, inner, strict=True))
            return at([by_axis.get(axis, index) for axis, index in enumerate(outer)])

        shape = [size if axis in self.kept else ONE for axis, size in enumerate(self._shape)]
        return self._builder.reduce(reduction, shape, self.reduced_shape, dtype, whole, is_variance)

    def mean(self, total: Tensor, correction: Scalar = 0) -> Tensor:
        count = element(self.count, (), total.dtype) - element(correction, (), total.dtype)
        return self._builder.map(lambda i: total.at(i) / at_least(count, 0), total.shape, total.dtype)

    def map(self, at: Callable[[Indices], Expr], like: Tensor) -> Tensor:
        return self._builder.map(at, like.shape, like.dtype)

    def result(self, reduced: Tensor, position: int = 0) -> Tensor:
        """In the shape and type of one of the operation's results."""
        shape, dtype = self._builder.shapes[position], self._builder.dtypes[position]

        def at(i: Indices) -> Expr:
            by_axis = dict(enumerate(i) if len(shape) == reduced.rank else zip(self.kept, i, strict=True))
            return reduced.at([by_axis.get(axis, ZERO) for axis in range(reduced.rank)])

        if dtype == reduced.dtype:
            return Tensor(shape, dtype, at)
        return self._builder.map(lambda i: cast(at(i), dtype), shape, dtype)


def _reduction(reduction: str) -> Rule:
    def rule(b: LoopBuilder, x: Tensor, dims: Dims, *_: object) -> Tensor:
        axes = _Axes(b, x, dims)
        return axes.result(axes.reduce(reduction, b.dtype, lambda i: element(x, i, dtypes.computed(b.dtype))))

    return rule


def _mean(b: LoopBuilder, x: Tensor, dims: Dims, *_: object) -> Tensor:
    axes = _Axes(b, x, dims)
    total = axes.reduce("add", b.dtype, lambda i: element(x, i, dtypes.computed(b.dtype)))
    return axes.result(axes.mean(total))


def _moments(axes: _Axes, x: Tensor, correction: Scalar, *, has_eps: bool) -> tuple[Tensor, Tensor]:
    """Variance and mean in two passes: a difference of squares would cancel when the mean is large."""
    mean = axes.mean(axes.reduce("add", x.dtype, x.at))

    def deviation(i: Indices) -> Expr:
        return x.at(i) - mean.broadcast_at(i)

    squares = axes.reduce("add", x.dtype, lambda i: deviation(i) * deviation(i), is_variance=True)
    is_short_norm = has_eps and axes.count.static is not None and axes.count.static <= _LONGEST_PLAIN_MEAN
    # The deviations add up to the mean's error, which dividing by a small spread would magnify, and which
    # would give a constant a spread.
    drift = axes.mean(axes.reduce("add", x.dtype, deviation, is_variance=True))

    def error(i: Indices) -> Expr:
        found = drift.at(i)
        if is_short_norm:
            # Ordinary rows keep the digits of the plain mean, which release 0.1.0 gave.
            variance = squares.at(i) * (1 / max(axes.count.example, 1))
            return select(found * found > variance * _NEGLIGIBLE_DRIFT**2, found, 0)
        return select(abs(found) < math.inf, found, 0)

    def centred(i: Indices) -> Expr:
        return at_least(squares.at(i) - error(i) * error(i) * element(axes.count, (), mean.dtype), 0)

    return (
        axes.mean(axes.map(centred, mean), correction),
        axes.map(lambda i: mean.at(i) + error(i), mean),
    )


def _var_mean(b: LoopBuilder, x: Tensor, dims: Dims, correction: Scalar | None, _: bool) -> list[Tensor]:
    axes = _Axes(b, x, dims)
    variance, mean = _moments(axes, x, 1 if correction is None else correction, has_eps=False)
    return [axes.result(variance), axes.result(mean, 1)]


def _layer_norm(
    b: LoopBuilder, x: Tensor, shape: Sequence[object], weight: Tensor | None, bias: Tensor | None, eps: float
) -> list[Tensor]:
    axes = _Axes(b, x, range(x.rank - len(shape), x.rank))
    variance, mean = _moments(axes, x, 0, has_eps=True)
    scale = b.map(lambda i: 1 / apply("sqrt", variance.at(i) + eps), mean.shape, mean.dtype)

    def at(i: Indices) -> Expr:
        value = (x.at(i) - mean.broadcast_at(i)) * scale.broadcast_at(i)
        value = value if weight is None else value * element(weight, i, value.dtype)
        return value if bias is None else value + element(bias, i, value.dtype)

    return [b.map(at), axes.result(mean, 1), axes.result(scale, 2)]


def _position_of(reduction: str) -> Rule:
    def rule(b: LoopBuilder, x: Tensor, dim: int | None, _: bool) -> Tensor:
        axes = _Axes(b, x, dim)
        best = axes.reduce(reduction, x.dtype, x.at)

        def candidate(i: Indices) -> Expr:
            position = index_value(flatten([i[axis] for axis in axes.reduced], axes.reduced_shape))
            found = x.at(i).equals(best.broadcast_at(i)) | is_nan(x.at(i))
            return select(found, position, index_value(axes.count - 1))

        return axes.result(axes.reduce("min", "i64", candidate))

    return rule


def _along_axis(node_type: type[Softmax] | type[Scan], option: object) -> Rule:
    def rule(b: LoopBuilder, x: Tensor, dim: int, *_: object) -> Tensor:
        if product(x.shape) == 0:
            return b.map(x.at)
        buffer = Buffer(x.shape or (ONE,), b.dtype)
        variables = variables_for(buffer.shape)
        indices = indices_of(variables)
        store = Store(buffer, indices, element(x, indices, dtypes.computed(b.dtype)))
        b.add(node_type(variables, variables[x.axis(dim)], store, option))  # type: ignore[arg-type]
        return b.view(lambda i: Tensor.of(buffer).at(i or [ZERO]))

    return rule


def _running_extreme(reduction: str) -> Rule:
    def rule(b: LoopBuilder, x: Tensor, dim: int) -> list[Tensor]:
        if product(x.shape) == 0:
            return [b.map(x.at), b.map(x.at, dtype="i64")]
        variables = variables_for(x.shape)
        here, axis = indices_of(variables), variables[x.axis(dim)]
        best = Store(Buffer(x.shape, x.dtype), here, x.at(here))
        # Ties go to the later element, and NaN beats everything.
        is_best = best.value.equals(best.target) | is_nan(best.value)
        places = Store(Buffer(x.shape, "i64"), here, select(is_best, index_value(axis.index), 0))
        b.add(Scan(variables, axis, best, reduction))
        b.add(Scan(variables, axis, places, "max"))
        return [Tensor.of(best.buffer), Tensor.of(places.buffer)]

    return rule


def _reduce_segments(b: LoopBuilder, rows: Tensor, starts: Tensor, stops: Tensor, reduction: str) -> Tensor:
    if product([*b.shape, rows.shape[0]]) == 0:
        return b.map(lambda _: identity(reduction, dtypes.computed(b.dtype)))
    (segment, column), place = variables_for(b.shape), Var("place", rows.shape[0])
    value = rows.at(indices_of((place, column)))
    store = Store(Buffer(b.shape, b.dtype), indices_of((segment, column)), value)
    start, stop = (element(ends, [segment.index], "i64") for ends in (starts, stops))
    b.add(Segments((segment, column), place, reduction, start, stop, store))
    return Tensor.of(store.buffer)


RULES: dict[str, Rule] = {
    "aten.sum.dim_IntList": _reduction("add"),
    "aten.prod.dim_int": _reduction("mul"),
    "aten.amax": _reduction("max"),
    "aten.amin": _reduction("min"),
    "aten.mean.dim": _mean,
    "aten.var_mean.correction": _var_mean,
    "aten.native_layer_norm": _layer_norm,
    "aten.argmax": _position_of("max"),
    "aten.argmin": _position_of("min"),
    "aten._softmax": _along_axis(Softmax, False),
    "aten._safe_softmax": _along_axis(Softmax, True),
    "aten.cumsum": _along_axis(Scan, "add"),
    "aten.cumprod": _along_axis(Scan, "mul"),
    "aten.logcumsumexp": _along_axis(Scan, "logaddexp"),
    "aten.cummax": _running_extreme("max"),
    "aten.cummin": _running_extreme("min"),
    "fxkiln.reduce_segments": _reduce_segments,
}
