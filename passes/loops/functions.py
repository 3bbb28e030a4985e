"""Elementary functions as arithmetic, for f32 and f64 on every target.

Kernels link no math library, and MLIR's approximations have no f64 and lose large arguments.
Each function is within a few units in the last place, except where a comment says otherwise.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from . import dtypes
from .expr import Expr, apply, bitcast, cast, const, select

_INFINITY = float("inf")
_LN2_HIGH, _LN2_LOW = 0.693359375, math.log(2) - 0.693359375 + 2.3190468138462996e-17
# Minimax fits: exp(r) for |r| <= ln(2)/2, and erf(x)/x as a ratio of polynomials in x*x for |x| <= 4.
_EXP_F32 = (1.0, 0.999999707, 0.499991492, 0.166676366, 0.0418979716, 0.00829030353)
_ERF_NUMERATOR = (1.12837914, 0.193543667, 0.0531015619, 0.00388328295, 0.000284564251, 1.98678994e-06)
_ERF_DENOMINATOR = (1.0, 0.504856165, 0.115349423, 0.0152071312, 0.00118555572, 3.74201665e-05)


def _format(x: Expr) -> tuple[str, int, int]:
    """The integer type of the same size, the bits of mantissa, and the exponent's bias."""
    return ("i32", 23, 127) if x.dtype == "f32" else ("i64", 52, 1023)


def _terms(x: Expr, single: int, double: int) -> range:
    return range(single if x.dtype == "f32" else double)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = apply("fma", result, x, coefficient)
    return result


def is_nan(x: Expr) -> Expr:
    return x.differs(x)


def at_least(x: Expr, floor: float) -> Expr:
    """One instruction on most targets, and NaN stays NaN."""
    return select(x < floor, floor, x)


def at_most(x: Expr, ceiling: float) -> Expr:
    return select(x > ceiling, ceiling, x)


def combine(reduction: str, a: Expr, b: Expr) -> Expr:
    """One step of a reduction. max and min keep a NaN."""
    if a.dtype == "bool":
        return a & b if reduction in ("mul", "min") else a | b
    if reduction in ("add", "mul"):
        return apply(reduction, a, b)
    if reduction == "logaddexp":
        low, high = combine("min", a, b), combine("max", a, b)
        return select(
            low.equals(high) & abs(low).equals(_INFINITY),
            high,
            high + apply("log1p", apply("exp", low - high)),
        )
    if a.op == "const" and not math.isnan(a.detail):
        a, b = b, a
    takes_b = b < a if reduction == "min" else b > a
    if dtypes.is_float(a.dtype) and reduction != "max_of_numbers":
        takes_b |= is_nan(b)
    return select(takes_b, b, a)


def softmax_shift(largest: Expr, safe: bool) -> Expr:
    return select(largest.equals(-math.inf), 0, largest) if safe else largest


def softmax_scale(total: Expr, safe: bool) -> Expr:
    return select(total.equals(0), 0, 1 / total) if safe else 1 / total


def sign_bit(x: Expr) -> Expr:
    return bitcast(x, _format(x)[0]) < 0


def _with_sign_of(x: Expr, magnitude: Expr) -> Expr:
    return select(sign_bit(x), -magnitude, magnitude)


def _power_of_two(exponent: Expr, like: Expr) -> Expr:
    _, mantissa, bias = _format(like)
    return bitcast(apply("shl", exponent + bias, mantissa), like.dtype)


def _exp_parts(x: Expr) -> tuple[Expr, Expr]:
    """(p, k) with exp(x) = p * 2**k, for an x that is clamped already."""
    k = apply("round", x * math.log2(math.e))
    rest = apply("fma", k, -_LN2_LOW, apply("fma", k, -_LN2_HIGH, x))
    series = _EXP_F32 if x.dtype == "f32" else [1 / math.factorial(n) for n in range(14)]
    # Unlike a conversion, adding 1.5 * 2**mantissa gives a NaN defined bits.
    integer, mantissa, _ = _format(x)
    shifted = const(1.5 * 2**mantissa, x.dtype)
    return polynomial(rest, series), bitcast(k + shifted, integer) - bitcast(shifted, integer)


def exp(x: Expr) -> Expr:
    limit = 104.0 if x.dtype == "f32" else 746.0
    value, k = _exp_parts(at_most(at_least(x, -limit), limit))
    half = apply("shr", k, 1)  # Two steps reach both infinity and the subnormals.
    return value * _power_of_two(half, x) * _power_of_two(k - half, x)


def exp_nonpositive(x: Expr) -> Expr:
    """A shorter exp for x up to 88. It gives zero in place of a subnormal."""
    value, k = _exp_parts(at_least(x, -88.0 if x.dtype == "f32" else -709.0))
    return value * _power_of_two(k, x)


def expm1(x: Expr) -> Expr:
    series = x * polynomial(x, [1 / math.factorial(n + 1) for n in _terms(x, 8, 15)])
    return select(abs(x) < 0.5, series, exp(x) - 1)


def exp2(x: Expr) -> Expr:
    whole = apply("round", at_most(at_least(x, -2.0 * _format(x)[2] + 4), 2.0 * _format(x)[2] - 4))
    k = cast(whole, _format(x)[0])
    half = apply("shr", k, 1)
    return exp((x - whole) * math.log(2)) * _power_of_two(half, x) * _power_of_two(k - half, x)


def _log_parts(x: Expr) -> tuple[Expr, Expr]:
    """(log(m), k) with x = m * 2**k and m near one."""
    integer, mantissa, bias = _format(x)
    tiny = x < 2.0 ** (1 - bias)
    bits = bitcast(select(tiny, x * 2.0**mantissa, x), integer)
    k = apply("shr", bits - bitcast(const(math.sqrt(0.5), x.dtype), integer), mantissa)
    m = bitcast(bits - apply("shl", k, mantissa), x.dtype)
    s = (m - 1) / (m + 1)
    series = s * polynomial(s * s, [2 / (2 * n + 1) for n in _terms(x, 5, 11)])
    special = select(x.equals(0), -_INFINITY, select(x > 0, x, math.nan))
    whole = cast(k, x.dtype)
    return select((x > 0) & (x < _INFINITY), series, special), select(tiny, whole - mantissa, whole)


def log(x: Expr) -> Expr:
    fraction, k = _log_parts(x)
    return apply("fma", k, math.log(2), fraction)


def log2(x: Expr) -> Expr:
    fraction, k = _log_parts(x)
    return apply("fma", fraction, math.log2(math.e), k)


def log1p(x: Expr) -> Expr:
    s = x / (x + 2)
    series = s * polynomial(s * s, [2 / (2 * n + 1) for n in _terms(x, 5, 11)])
    return select(abs(x) < 0.25, series, log(x + 1))


@cache
def _turn_digits(word_bits: int, count: int) -> list[int]:
    """A word of zeros, then the words of the binary fraction 1 / (2 * pi)."""
    import mpmath  # Few graphs need it, and it is slow to import.

    with mpmath.workprec(word_bits * count):
        digits = int(mpmath.ldexp(1 / (2 * mpmath.pi), word_bits * (count - 1)))
    return [digits >> word_bits * n & (1 << word_bits) - 1 for n in reversed(range(count))]


def _reduce_exactly(x: Expr) -> tuple[Expr, Expr]:
    """What is left of a large x after whole quarter turns, and their number (Payne and Hanek, 1983).

    With x = m * 2**e, the digits of 1 / (2 * pi) before the e-th give only whole turns.
    """
    signed, mantissa, bias = _format(x)
    word, unsigned = dtypes.bits(signed), signed.replace("i", "u")
    bits = bitcast(abs(x), unsigned)
    m = (bits & (1 << mantissa) - 1) | 1 << mantissa
    start = apply("shr", bits, mantissa) + (word - bias - mantissa)
    last = (word + bias - mantissa) // word
    digits = _turn_digits(word, last + 3)
    words = [const(digit, unsigned) for digit in digits[:3]]
    for n in range(1, last + 1):
        words = [select(start >= n * word, digits[n + k], old) for k, old in enumerate(words)]
    shift = start & word - 1
    high, low = (
        apply("shl", first, shift) | apply("shr", apply("shr", second, 1), shift ^ word - 1)
        for first, second in itertools.pairwise(words)
    )
    half_low = cast(bitcast(apply("shr", low, 1), signed), x.dtype)
    carried = cast(cast(bitcast(m, signed), x.dtype) * 2.0 ** (1 - word) * half_low, signed)
    turns = bitcast(m * high, signed) + carried  # A fraction of a turn, in units of 2**-word.
    turns = select(x < 0, 0 - turns, turns)
    rest = cast(apply("shl", turns, 2), x.dtype) * (math.pi / 2 * 2.0**-word)
    return rest, cast(apply("shr", turns + (1 << word - 3), word - 2), "i32")


def _quarter_turns(x: Expr) -> tuple[Expr, Expr, Expr]:
    """sin and cos of what is left of x after whole quarter turns, and their number modulo four."""
    pieces, rest_of_angle = [], math.pi / 2
    for _ in _terms(x, 2, 1):
        pieces.append(const(rest_of_angle, x.dtype).detail)
        rest_of_angle -= pieces[-1]
    pieces.append(rest_of_angle + 6.123233995736766e-17)
    rest, turns = x, apply("round", x * (2 / math.pi))
    for piece in pieces:
        rest = apply("fma", turns, -piece, rest)
    is_large = (abs(x) > (2.0**17 if x.dtype == "f32" else 2.0**30)) & (abs(x) < _INFINITY)
    exact_rest, exact_turns = _reduce_exactly(x)
    rest, quadrant = select(is_large, exact_rest, rest), select(is_large, exact_turns, cast(turns, "i32"))
    square = rest * rest
    sine = rest * polynomial(square, [(-1) ** n / math.factorial(2 * n + 1) for n in _terms(x, 5, 9)])
    cosine = polynomial(square, [(-1) ** n / math.factorial(2 * n) for n in _terms(x, 6, 10)])
    return sine, cosine, quadrant


def _turned(sine: Expr, cosine: Expr, quadrant: Expr) -> Expr:
    value = select((quadrant & 1).equals(0), sine, cosine)
    return select((quadrant & 2).equals(0), value, -value)


def sin(x: Expr) -> Expr:
    return _turned(*_quarter_turns(x))


def cos(x: Expr) -> Expr:
    sine, cosine, quadrant = _quarter_turns(x)
    return _turned(sine, cosine, quadrant + 1)


def atan(x: Expr) -> Expr:
    size = abs(x)
    large, medium = size > math.tan(3 * math.pi / 8), size > math.tan(math.pi / 8)
    t = select(large, -1 / size, select(medium, (size - 1) / (size + 1), size))
    base = select(large, math.pi / 2, select(medium, const(math.pi / 4, x.dtype), 0))
    series = t * polynomial(t * t, [(-1) ** n / (2 * n + 1) for n in _terms(x, 9, 21)])
    return _with_sign_of(x, base + series)


def atan2(y: Expr, x: Expr) -> Expr:
    ratio = select(abs(y).equals(abs(x)), cast(y.differs(0), y.dtype), abs(y) / abs(x))
    angle = atan(ratio)
    return _with_sign_of(y, select(sign_bit(x), math.pi - angle, angle))


def tanh(x: Expr) -> Expr:
    grown = expm1(2 * at_most(abs(x), 20))
    return _with_sign_of(x, grown / (grown + 2))


def sigmoid(x: Expr) -> Expr:
    limit = 88.0 if x.dtype == "f32" else 709.0
    return select(x < -limit, 0, 1 / (1 + exp_nonpositive(at_most(-x, limit))))


def _half_exp(x: Expr) -> Expr:
    root = exp(x * 0.5)  # exp(x) alone overflows before exp(x) / 2 does.
    return root * 0.5 * root


def sinh(x: Expr) -> Expr:
    grown = expm1(abs(x))
    return _with_sign_of(x, select(abs(x) > 20, _half_exp(abs(x)), 0.5 * (grown + grown / (grown + 1))))


def cosh(x: Expr) -> Expr:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def asinh(x: Expr) -> Expr:
    size = abs(x)
    small = log1p(size + size * size / (1 + apply("sqrt", size * size + 1)))
    return _with_sign_of(x, select(size > 1e9, log(size) + math.log(2), small))


def acosh(x: Expr) -> Expr:
    excess = x - 1
    small = log1p(excess + apply("sqrt", excess * (x + 1)))
    return select(x < 1, math.nan, select(x > 1e9, log(x) + math.log(2), small))


@cache
def _scaled_erfc_series(degree: int) -> list[float]:
    """Chebyshev coefficients of (1 + x) * exp(x*x) * erfc(x) in t = (x - 3) / (x + 3)."""

    def scaled(t: float) -> float:
        x = 3 * (1 + t) / (1 - t)
        if x < 2:
            return (1 + x) * math.exp(x * x) * math.erfc(x)
        fraction = x
        for n in range(400, 0, -1):
            fraction = x + n / 2 / fraction
        return (1 + x) / (fraction * math.sqrt(math.pi))

    return list(map(float, np.polynomial.chebyshev.chebinterpolate(np.vectorize(scaled), degree)))


def erfc(x: Expr) -> Expr:
    size = at_most(abs(x), 30)
    t = (size - 3) / (size + 3)
    first, *rest = _scaled_erfc_series(len(_terms(x, 11, 27)))
    ahead = further = const(0, x.dtype)
    for coefficient in reversed(rest):
        ahead, further = 2 * t * ahead - further + coefficient, ahead
    tail = (t * ahead - further + first) / (1 + size) * exp(-(size * size))
    return select(x < 0, 2 - tail, tail)


def erf(x: Expr) -> Expr:
    if x.dtype == "f32":
        held = at_most(at_least(x, -4), 4)
        square = held * held
        ratio = held * polynomial(square, _ERF_NUMERATOR) / polynomial(square, _ERF_DENOMINATOR)
        return select(abs(x) >= 4, held * 0.25, ratio)
    series = [(-1) ** n * 2 / (math.sqrt(math.pi) * math.factorial(n) * (2 * n + 1)) for n in range(13)]
    return select(abs(x) < 0.5, x * polynomial(x * x, series), 1 - erfc(x))


def gelu(x: Expr, form: str) -> Expr:
    if form == "tanh":
        scale = 2 * math.sqrt(2 / math.pi)
        return x * apply("sigmoid", x * (x * x * (0.044715 * scale) + scale))
    return x * (apply("erf", x * math.sqrt(0.5)) * 0.5 + 0.5)


FMOD_LARGEST_QUOTIENT = 2.0**60


def fmod(x: Expr, y: Expr) -> Expr:
    """Exact up to FMOD_LARGEST_QUOTIENT: each round removes a mantissa of bits."""
    size, rest = abs(y), abs(x)
    for _ in range(3):
        rest = apply("fma", -apply("trunc", rest / size), size, rest)
    rest = select(rest < 0, rest + size, rest)
    return select(size.equals(_INFINITY) & (abs(x) < _INFINITY), x, _with_sign_of(x, rest))


def power(x: Expr, y: Expr) -> Expr:
    if y.op == "const" and y.detail in (0.5, -0.5):
        return apply("sqrt", x) if y.detail > 0 else 1 / apply("sqrt", x)
    if y.op == "const" and float(y.detail).is_integer() and abs(y.detail) <= 64:
        result, square = const(1, x.dtype), x
        for bit in reversed(f"{abs(int(y.detail)):b}"):
            result, square = result * square if bit == "1" else result, square * square
        return result if y.detail >= 0 else 1 / result
    return apply("pow", x, y)


def _power(x: Expr, y: Expr) -> Expr:
    """The relative error grows with the logarithm of the result, to 1e-5 at the ends of f32."""
    magnitude = exp2(y * log2(abs(x)))
    whole = apply("floor", y).equals(y)
    odd = whole & apply("floor", y * 0.5).differs(y * 0.5)
    signed = select(sign_bit(x) & odd, -magnitude, magnitude)
    real = select((x < 0) & (x > -_INFINITY) & ~whole, math.nan, signed)
    return select(y.equals(0) | x.equals(1) | (x.equals(-1) & abs(y).equals(_INFINITY)), 1, real)


# Scheduling sees each of these as one operation; a kernel's emitter expands it.
EXPANSIONS: dict[str, Callable[..., Expr]] = {
    **{f.__name__: f for f in (exp, exp_nonpositive, exp2, expm1, log, log2, log1p, sin, cos, atan)},
    **{f.__name__: f for f in (tanh, sigmoid, sinh, cosh, asinh, acosh, erf, erfc)},
    "atan2": atan2,
    "exact_div": lambda x, y: x / y,  # Rounded to nearest, even on a device whose division is not.
    "fmod": fmod,
    "pow": _power,
    "tan": lambda x: sin(x) / cos(x),
    "asin": lambda x: atan2(x, apply("sqrt", (1 - x) * (1 + x))),
    "acos": lambda x: atan2(apply("sqrt", (1 - x) * (1 + x)), x),
    "atanh": lambda x: _with_sign_of(x, 0.5 * log1p(2 * abs(x) / (1 - abs(x)))),
    "log10": lambda x: log(x) * math.log10(math.e),
}
