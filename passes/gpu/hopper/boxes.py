"""Finds the tensor map by which TMA can copy tiles of an operand, or says why there is none."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ...loops.buffer import Buffer
from ...loops.expr import Expr, const
from ...loops.index import ONE, ZERO, Index, Var, as_index, exact_quotient, minimum, nonnegative, total
from ...step import Decline
from ..lanes import is_multiple

_MOST_AXES = 5
_LONGEST_BOX = 256
# The halves in 16 bytes, of which a map's start and strides, and a box's start, are multiples.
UNIT = 8


@dataclass(frozen=True)
class Axis:
    """Coordinates outside [0, size) read as zeros. A box takes `box` of them."""

    coordinate: Index
    size: Index
    stride: Index  # In elements.
    box: int = 1


@dataclass(frozen=True)
class TensorView:
    buffer: Buffer
    start: Index
    axes: tuple[Axis, ...]  # The contiguous one first.

    @property
    def box_bytes(self) -> int:
        return 2 * math.prod(axis.box for axis in self.axes)


def guarded_load(value: Expr) -> tuple[Expr, list[Expr]]:
    """What lies under any guards that give zero, and the tests that they all make."""

    def conjuncts(test: Expr) -> Iterator[Expr]:
        yield from (each for arg in test.args for each in conjuncts(arg)) if test.op == "and" else [test]

    tests: list[Expr] = []
    while value.op == "guarded" and value.args[2] is const(0, value.dtype):
        tests += conjuncts(value.args[0])
        value = value.args[1]
    return value, tests


def view_of(value: Expr, dtype: str, box: Mapping[Var, int]) -> TensorView | Decline:
    """For boxes of that many steps of each variable, the first of which is contiguous in shared memory.

    A box must start at a multiple of its extents. For what it has beyond a variable, see `ends_in_zeros`.
    """
    loaded, tests = guarded_load(value)
    if loaded.op != "load" or loaded.buffer.dtype != dtype:
        return Decline("it is computed or converted as it is read")
    if loaded.children or any(test.op != "nonneg" or test.children for test in tests):
        return Decline("it is read through an index or a mask")
    bounded = _bounded_axes([test.indices[0] for test in tests], loaded.address)
    if bounded is None:
        return Decline("its padding is not that of a box")
    rest = loaded.address - total(axis.coordinate * axis.stride for axis in bounded)
    axes: list[Axis] = []
    for variable, extent in box.items():
        own = [axis for axis in bounded if variable in axis.coordinate.variables]
        stride = rest.stride(variable)
        if stride is None or len(own) > 1 or (own and stride != 0):
            return Decline("a tile of it is not a box")
        axis = own[0] if own else Axis(variable.index, variable.extent, stride)
        if variable.extent == 1:
            axis = replace(axis, stride=as_index(UNIT) if axes else ONE)
        if (stepped := _in_steps(axis, variable)) is None:
            return Decline("a tile of it is not a box")
        axes.append(replace(stepped[0], box=extent))
        bounded = [other for other in bounded if other not in own]
        rest += stepped[1] - variable.index * stride
    start = rest.groups.get((), ZERO)
    if any(variable in axis.coordinate.variables for axis in bounded for variable in box):
        return Decline("a tile of it is not a box")
    if rest != start:
        if (last := _remaining_axis(rest - start)) is None:
            return Decline("it is read backwards")
        bounded.append(last)
    view = TensorView(loaded.buffer, start, (*axes, *bounded))
    return next(map(Decline, _objections(view, next(iter(box)))), view)


def _bounded_axes(tests: Sequence[Index], address: Index) -> list[Axis] | None:
    """An axis for each sum of variables that the tests, which must not be negative, put bounds on."""
    lows: dict[Index, list[Index]] = {}
    highs: dict[Index, list[Index]] = {}
    for test in tests:
        constant = test.groups.get((), ZERO)
        varying = test - constant
        is_low = all(factor > 0 for factor in varying.terms.values())
        (lows if is_low else highs).setdefault(varying if is_low else -varying, []).append(constant)
    axes = []
    for varying in {**lows, **highs}:
        if varying == 0 or varying.bounds is None or not nonnegative(varying):
            return None
        shift, *others = lows.get(varying, [ZERO])
        last = varying.bounds[1]
        for high in highs.get(varying, ()):
            last = minimum(last, high)
        monomial, factor = next(iter(varying.groups.items()))
        stride = exact_quotient(address.groups.get(monomial, ZERO), factor)
        # A map has no empty axis.
        if others or stride is None or not nonnegative(last + shift):
            return None
        axes.append(Axis(varying + shift, last + shift + 1, stride))
    return axes


def _in_steps(axis: Axis, variable: Var) -> tuple[Axis, Index] | None:
    """The axis counted in steps of the variable, as of a strided convolution, and the offset that is left."""
    step = ONE if variable.extent == 1 else axis.coordinate.stride(variable)
    if step is None or not step.static or not is_multiple(axis.size, step.static):
        return None
    stepped = Axis(axis.coordinate // step, axis.size // step, axis.stride * step)
    return stepped, axis.coordinate % step * axis.stride


def _remaining_axis(offset: Index) -> Axis | None:
    """All that is the same throughout a box, as one axis."""
    stride, *others = offset.groups.values()
    if others:
        stride = as_index(math.gcd(*offset.terms.values()))
    coordinate = exact_quotient(offset, stride)
    if coordinate is None or coordinate.bounds is None or not nonnegative(coordinate):
        return None
    return Axis(coordinate, coordinate.bounds[1] + 1, stride)


def _objections(view: TensorView, innermost: Var) -> Iterator[str]:
    first, *others = view.axes
    if first.stride != 1:
        yield "neither of its axes is contiguous"
    offsets = [view.start, first.coordinate - innermost.index, *(axis.stride for axis in others)]
    if not all(is_multiple(offset, UNIT) for offset in offsets):
        yield "its rows are not known to start at multiples of 16 bytes"
    if not all(nonnegative(axis.stride) and axis.stride != 0 for axis in others):
        yield "it is broadcast, or read backwards"
    if len(view.axes) > _MOST_AXES:
        yield f"it has more than {_MOST_AXES} axes"
    if any(axis.box > _LONGEST_BOX for axis in view.axes):
        yield f"a box can be at most {_LONGEST_BOX} long"


def ends_in_zeros(axis: Axis, variable: Var, tile: int) -> bool:
    """Whether the last tile of that length holds only zeros beyond the extent of the axis's variable."""
    beyond = axis.coordinate + variable.extent - variable.index
    return is_multiple(variable.extent, tile) or nonnegative(beyond - axis.size)
