"""`floor(0.7 * n)` and its like, in integers, with the very result that f64 gives."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from fractions import Fraction

from ..loops.index import Index, as_index, ceil_div, maximum, minimum

_LARGEST_SIZE = 2**31 - 1
# f64 cannot tell a factor from a fraction that is this close to it.
_RESOLUTION = Fraction(1, 2**53)


def scaled(size: Index, factor: Fraction, upwards: bool) -> Index:
    """`size` times a positive `factor`, rounded to f64 and then down or up to a whole number."""
    simple = next(
        near
        for bits in itertools.count()
        if abs((near := factor.limit_denominator(2**bits)) - factor) <= factor * _RESOLUTION
    )
    top, bottom = simple.numerator, simple.denominator
    runs = list(_inexact_runs(factor, simple, math.ceil if upwards else math.floor))
    # The product can be on the wrong side only of a whole number, and the smallest step takes it there.
    depths = (minimum(size - (first - 1), as_index(last + 1) - size) for first, last in runs)
    nudge = minimum(functools.reduce(maximum, depths, as_index(0)), as_index(1))
    return ceil_div(size * top + nudge, as_index(bottom)) if upwards else (size * top - nudge) // bottom


def _inexact_runs(
    factor: Fraction, simple: Fraction, whole: Callable[[float], int]
) -> Iterator[tuple[int, int]]:
    """The ranges of sizes in which f64 misses each whole product, as it does in 0.7 * 90 = 62.99...

    The error grows with the product while the spacing of f64 stays, so each ends at a power of two.
    """
    top, bottom = simple.numerator, simple.denominator

    def misses(multiple: int) -> bool:
        return whole(float(factor * multiple * bottom)) != multiple * top

    for bits in range(_LARGEST_SIZE.bit_length() + math.ceil(factor).bit_length() + 1):
        # Just below a power of two, the spacing is the smaller one.
        low, high = ((2**n // 2 - (whole is math.ceil)) // top + 1 for n in (bits, bits + 1))
        multiples = range(low, min(high, _LARGEST_SIZE // bottom))
        if missed := multiples[bisect.bisect_left(multiples, True, key=misses) :]:
            yield missed[0] * bottom, missed[-1] * bottom
