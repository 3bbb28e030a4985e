"""The discrete Fourier transform of a line, and Stockham's steps, which every target computes it by."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from ..._base.dtypes import NUMPY
from ..._base.primitives import FOURIER_PRIMES, LONGEST_FOURIER
from .buffer import Buffer
from .expr import Expr, const, load, nonneg, select
from .index import ONE, ZERO, Index, Var, as_index, minimum
from .nodes import Nest, Store

_RADICES = (8, 4, *FOURIER_PRIMES)


@dataclass(eq=False)
class Fourier(Nest):
    """For each point of `variables`, fills a line of `store` with the unscaled transform of its value.

    The value is read over `along` and the line is written over `axis`, two turns for each complex number.
    `real` names the side, "input" or "output", with no imaginary parts. The other then ends at the middle.
    """

    along: Var
    axis: Var
    store: Store
    length: int
    is_inverse: bool = field(default=False, kw_only=True)
    real: str = field(default="", kw_only=True)

    @property
    def loops(self) -> tuple[Var, ...]:
        return *self.variables, self.along

    @property
    def turns_held(self) -> int:
        """The most that a line takes between two steps."""
        return self.length + 2 if self.real and self.length % 2 == 0 else 2 * self.length

    def problem(self) -> str | None:
        whole, half = 2 * self.length, self.length // 2 * 2 + 2
        turns = {"": (whole, whole), "input": (self.length, half), "output": (half, self.length)}
        if not 0 < self.length <= LONGEST_FOURIER or math.prod(_radices(self.length)) != self.length:
            return f"a transform's length is at most {LONGEST_FOURIER}, with factors among {FOURIER_PRIMES}"
        if turns.get(self.real) != (self.along.extent, self.axis.extent):
            return "a transform's loops do not suit its length"
        return None


class Complex(NamedTuple):
    real: Expr
    imaginary: Expr

    def plus(self, other: "Complex") -> "Complex":
        return Complex(self.real + other.real, self.imaginary + other.imaginary)

    def minus(self, other: "Complex") -> "Complex":
        return Complex(self.real - other.real, self.imaginary - other.imaginary)

    def scaled(self, factor: float) -> "Complex":
        return Complex(self.real * factor, self.imaginary * factor)

    def times(self, other: "Complex") -> "Complex":
        (a, b), (c, d) = self, other
        return Complex(a * c - b * d, a * d + b * c)

    def turned(self, sign: int) -> "Complex":
        """Times `sign` i."""
        return Complex(-self.imaginary, self.real) if sign > 0 else Complex(self.imaginary, -self.real)


class Step(NamedTuple):
    """For each point of `loops`, numbers and their places in the line that the next step reads."""

    loops: tuple[Var, ...]
    results: list[tuple[Index, Complex]]


Line = Callable[[Index], Complex]


def transform(node: Fourier, read: Callable[[Index], Expr], keep: Callable[[Step], Line]) -> Index:
    """`read` gives a turn of `node.along`. `keep` stores a step's results, and says how to read them.

    Returns where a turn of `node.axis` finds its number in what the last step stored, counting both parts.
    """
    length, dtype, sign = node.length, node.store.value.dtype, 1 if node.is_inverse else -1
    table, half = _roots_of_unity(length, sign, dtype), length // 2

    def root(turns: Index) -> Complex:
        return Complex(load(table, [turns, ZERO]), load(table, [turns, ONE]))

    def pairs(place: Index) -> Complex:
        return Complex(read(2 * place), read(2 * place + 1))

    def spectrum(place: Index) -> Complex:
        return _real_at_ends(pairs(place), place, length)

    def joined(own: Complex, opposite: Complex, place: Index) -> Complex:
        """A real line is half as many complex numbers. This leads from one's spectrum to the other's."""
        mirror = Complex(opposite.real, -opposite.imaginary)
        return own.plus(mirror).plus(own.minus(mirror).times(root(place)).turned(sign))

    def mirrored(place: Index) -> Complex:
        z = spectrum(minimum(place, length - place))
        return Complex(z.real, select(nonneg(length - 2 * place), z.imaginary, -z.imaginary))

    steps = partial(_steps, root=root, order=length, sign=sign, keep=keep)
    place = Var("place", half + 1).index
    if not node.real:
        steps(pairs, length)
    elif node.real == "output" and length % 2:
        steps(mirrored, length)
        return 2 * node.axis.index
    elif node.real == "output":
        steps(lambda at: joined(spectrum(at), spectrum(half - at), at), half)
    else:
        if length % 2:
            z = steps(lambda at: Complex(read(at), const(0, dtype)), length)(place)
        else:
            line = steps(pairs, half)
            z = joined(line(place % half), line((half - place) % half), place).scaled(0.5)
        keep(Step(tuple(place.variables), [(place, _real_at_ends(z, place, length))]))
    return node.axis.index


def _real_at_ends(z: Complex, place: Index, length: int) -> Complex:
    """As the spectrum of a real line is. In an input, eager ignores what stands there."""
    return Complex(z.real, select(nonneg(-place) | nonneg(2 * place - length), 0, z.imaginary))


def _steps(
    line: Line,
    length: int,
    root: Callable[[Index], Complex],
    order: int,
    sign: int,
    keep: Callable[[Step], Line],
) -> Line:
    done = 1
    for radix in _radices(length) or [1]:
        count = length // radix
        block, inside = Var("block", count // done), Var("inside", done)
        terms = [line(block.index * done + inside.index + n * count) for n in range(radix)]
        for n in range(1, radix) if done > 1 else ():
            terms[n] = terms[n].times(root(inside.index * n * (order // done // radix)))
        places = [(block.index * radix + n) * done + inside.index for n in range(radix)]
        line = keep(Step((block, inside), list(zip(places, _small_transform(terms, sign), strict=True))))
        done *= radix
    return line


def _radices(length: int) -> list[int]:
    radices = []
    for radix in _RADICES:
        while length % radix == 0:
            radices.append(radix)
            length //= radix
    return radices


def _roots_of_unity(order: int, sign: int, dtype: str) -> Buffer:
    turns = np.arange(order)
    roots = np.exp(sign * 2j * np.pi * turns / order)
    exact = np.where(4 * turns % order == 0, roots.round(), roots)
    data = exact.view(np.float64).astype(NUMPY[dtype]).tobytes()
    return Buffer((as_index(order), as_index(2)), dtype, "literal", data=data)


def _small_transform(terms: Sequence[Complex], sign: int) -> list[Complex]:
    count = len(terms)
    if count % 2 == 0:
        even, odd = (_small_transform(terms[start::2], sign) for start in (0, 1))
        odd = [_rotated(z, n / count, sign) for n, z in enumerate(odd)]
        return [join(a, b) for join in (Complex.plus, Complex.minus) for a, b in zip(even, odd, strict=True)]
    # Terms at opposite places share their cosines and sines.
    pairs = [(n, terms[n].plus(terms[-n]), terms[n].minus(terms[-n])) for n in range(1, count // 2 + 1)]
    results = [reduce(Complex.plus, (total for _, total, _ in pairs), terms[0])] * count
    for k in range(1, count // 2 + 1):
        angle = 2 * math.pi * k / count
        cosines = reduce(Complex.plus, (z.scaled(math.cos(n * angle)) for n, z, _ in pairs), terms[0])
        sines = reduce(Complex.plus, (z.scaled(math.sin(n * angle)) for n, _, z in pairs)).turned(sign)
        results[k], results[-k] = cosines.plus(sines), cosines.minus(sines)
    return results


def _rotated(z: Complex, turns: float, sign: int) -> Complex:
    """By a multiple of an eighth of a turn, below a half."""
    if turns >= 1 / 4:
        return _rotated(z.turned(sign), turns - 1 / 4, sign)
    return z.plus(z.turned(sign)).scaled(math.sqrt(0.5)) if turns else z
