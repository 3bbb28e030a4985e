"""Special functions, from Chebyshev series that are fitted to PyTorch's own f64 functions when needed."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, special
from torch.utils._python_dispatch import _disable_current_modes

from ..registry import Refusal, rule
from .common import aten, floating, prims, widened
from .pointwise import as_operand

Function = Callable[[Tensor], Tensor]

_MAX_DEGREE = 47
# B(2k) / (2k)!, the coefficients of the Euler-Maclaurin formula.
_BERNOULLI = [
    b / math.factorial(2 * k)
    for k, b in enumerate((1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6), 1)
]


def _fit(function: Function, low: float, high: float) -> Function:
    """Approximates `function`, which must be smooth on [low, high], as exactly as the dtype allows."""

    @functools.cache
    def series() -> np.ndarray:
        def sampled(points: np.ndarray) -> np.ndarray:
            with _disable_current_modes():
                return function(torch.from_numpy((points + 1) * (high - low) / 2 + low)).numpy()

        return np.polynomial.chebyshev.chebinterpolate(sampled, _MAX_DEGREE)

    def approximation(x: Tensor) -> Tensor:
        sizes = np.abs(series())
        terms = series()[
            : np.flatnonzero(sizes > sizes.max() * torch.finfo(x.dtype).eps / 2)[-1] + 1
        ].tolist()
        twice = (x - (low + high) / 2) * (4 / (high - low))
        current: Any = 0.0
        previous: Any = 0.0
        for term in reversed(terms[1:]):
            current, previous = twice * current - previous + term, current
        return twice * current * 0.5 - previous + terms[0]

    return approximation


def _unary(*ops: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        rule(*ops)(lambda x: function(widened(floating(x))).to(floating(x).dtype))
        return function

    return register


def _stirling(x: Tensor) -> Tensor:
    return (x - 0.5) * (x.log() - 1)


_lgamma_near_roots = _fit(lambda x: x.lgamma() / ((x - 1) * (x - 2)), 0.5, 3)
lgamma_excess = _fit(lambda t: (1 / t).lgamma() - _stirling(1 / t), 0, 1 / 3)


@_unary(prims.lgamma)
def lgamma(x: Tensor) -> Tensor:
    y = torch.where(x < 0.5, 1 - x, x)
    value = torch.where(y < 3, (y - 1) * (y - 2) * _lgamma_near_roots(y), _stirling(y) + lgamma_excess(1 / y))
    reflected = math.log(math.pi) - torch.sin(math.pi * (x - x.round())).abs().log() - value
    return torch.where(x.isinf(), math.inf, torch.where(x < 0.5, reflected, value))


_digamma_excess = _fit(lambda t: (1 / t).digamma() + t.log(), 0, 1 / 4)


@_unary(prims.digamma)
def digamma(x: Tensor) -> Tensor:
    y = torch.where(x < 0, 1 - x, x)
    value = (y + 4).log() + _digamma_excess(1 / (y + 4)) - sum(1 / (y + k) for k in range(4))
    reflected = value - math.pi / torch.tan(math.pi * (x - x.round()))
    return torch.where(x < 0, torch.where(x == x.round(), math.nan, reflected), value)


def _hurwitz(s: Any, q: Tensor) -> Tensor:
    """Zeta for a positive `q`."""
    direct = 12 if q.dtype == torch.float64 else 6
    rest = q + direct
    power = rest.pow(-s)
    total = sum((q + k).pow(-s) for k in range(direct)) + power * (rest / (s - 1) + 0.5)
    term = power * s / rest
    for k, coefficient in enumerate(_BERNOULLI):
        total = total + coefficient * term
        term = term * ((s + 2 * k + 1) / rest) * ((s + 2 * k + 2) / rest)
    return total


def _zeta(s: Tensor, q: Tensor) -> Tensor:
    fraction = q - q.floor()
    ahead = _hurwitz(s, torch.where(q > 0, q, fraction))
    behind = (_hurwitz(s, q.ceil() - q) - _hurwitz(s, 1 - q)) * (1 - 2 * (s % 2))
    negative = torch.where(fraction == 0, math.inf, torch.where(s == s.floor(), ahead + behind, math.nan))
    return torch.where(s == 1, math.inf, torch.where(s < 1, math.nan, torch.where(q <= 0, negative, ahead)))


def binary(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Any, Any], Tensor]:
    def promoting(x: Any, y: Any) -> Tensor:
        x, y = as_operand(x, y), as_operand(y, x)
        dtype = floating(x.to(torch.result_type(x, y))).dtype
        return function(widened(x.to(dtype)), widened(y.to(dtype))).to(dtype)

    return promoting


rule(prims.zeta)(binary(_zeta))


@rule(aten.polygamma)
def polygamma(n: int, x: Tensor) -> Tensor:
    if n == 0:
        return aten.digamma(x)
    wide = widened(floating(x))
    return (_zeta(wide.new_full((), n + 1), wide) * (math.factorial(n) * (-1.0) ** (n + 1))).to(
        floating(x).dtype
    )


def _quantile_ratio(w: Tensor) -> Tensor:
    """erfinv(x) / x as a function of w = -log(1 - x**2), which is smooth even in the tails."""
    x = (-torch.expm1(-w)).sqrt()
    return -special.ndtri(torch.exp(-w) / (2 * (1 + x))) / (math.sqrt(2) * x)


_quantile_centre = _fit(_quantile_ratio, 0, 6.25)
_quantile_tail = _fit(lambda t: _quantile_ratio(t**-2) * t, 1 / 26, 1 / 2.5)


def _scaled_quantile(x: Tensor, w: Tensor) -> Tensor:
    ratio = torch.where(w < 6.25, _quantile_centre(w), _quantile_tail(w.rsqrt()) * w.sqrt())
    return x * torch.where(w == math.inf, math.inf, ratio)


_unary(prims.erf_inv)(lambda x: _scaled_quantile(x, -((1 - x) * (1 + x)).log()))
_unary(prims.ndtri)(lambda p: math.sqrt(2) * _scaled_quantile(2 * p - 1, -(4 * p * (1 - p)).log()))

_erfcx_series = _fit(lambda t: special.erfcx(3 / t - 3) / t, 0, 1)


@_unary(prims.erfcx)
def erfcx(x: Tensor) -> Tensor:
    t = 3 / (x.abs() + 3)
    value = _erfcx_series(t) * t
    return torch.where(x < 0, 2 * (x * x).exp() - value, value)


def _scaled_bessel_i(order: int, exact: Function) -> Function:
    near = _fit(lambda x: exact(x) / x**order, 0, 8)
    far = _fit(lambda t: exact(1 / t) / t.sqrt(), 0, 1 / 8)

    def scaled(x: Tensor) -> Tensor:
        size = x.abs()
        value = torch.where(size <= 8, near(size) * size**order, far(1 / size) * size.rsqrt())
        return value * x.sign() if order else value

    return scaled


i0e = _unary(prims.bessel_i0e)(_scaled_bessel_i(0, special.i0e))
i1e = _unary(prims.bessel_i1e)(_scaled_bessel_i(1, special.i1e))
i0 = _unary(prims.bessel_i0, aten.special_modified_bessel_i0)(lambda x: x.abs().exp() * i0e(x))
i1 = _unary(prims.bessel_i1, aten.special_modified_bessel_i1)(lambda x: x.abs().exp() * i1e(x))


def _bessel_k(order: int, first_kind: Function) -> None:
    name = f"modified_bessel_k{order}"
    exact, exact_i = getattr(special, name), getattr(special, f"i{order}")
    sign = 1 if order else -1
    near = _fit(lambda x: (exact(x) - sign * (x / 2).log() * exact_i(x)) * x**order, 0, 2)
    far = _fit(lambda t: getattr(special, f"scaled_{name}")(1 / t) / t.sqrt(), 0, 1 / 2)

    def small(x: Tensor) -> Tensor:
        return torch.where(x == 0, math.inf, near(x) / x**order + sign * (x / 2).log() * first_kind(x))

    _unary(getattr(aten, f"special_{name}"))(
        lambda x: torch.where(x <= 2, small(x), far(1 / x) * x.rsqrt() * (-x).exp())
    )
    _unary(getattr(aten, f"special_scaled_{name}"))(
        lambda x: torch.where(x <= 2, small(x) * x.exp(), far(1 / x) * x.rsqrt())
    )


_bessel_k(0, i0)
_bessel_k(1, i1)


def _bessel_j_and_y(order: int) -> None:
    exact_j, exact_y = getattr(special, f"bessel_j{order}"), getattr(special, f"bessel_y{order}")
    near_j = _fit(lambda x: exact_j(x) / x**order, 0, 5)
    near_y = _fit(lambda x: (exact_y(x) - 2 / math.pi * x.log() * exact_j(x)) * x**order, 0, 5)
    # Far out, J + iY is a slowly varying amplitude times exp(ix) / sqrt(x).
    real = _fit(
        lambda t: (exact_j(1 / t) * (1 / t).cos() + exact_y(1 / t) * (1 / t).sin()) / t.sqrt(), 0, 1 / 5
    )
    imaginary = _fit(
        lambda t: (exact_y(1 / t) * (1 / t).cos() - exact_j(1 / t) * (1 / t).sin()) / t.sqrt(), 0, 1 / 5
    )

    @_unary(getattr(prims, f"bessel_j{order}"))
    def first_kind(x: Tensor) -> Tensor:
        if x.dtype == torch.float64:
            raise Refusal("its approximation has single precision only")
        size = x.abs()
        far = (real(1 / size) * size.cos() - imaginary(1 / size) * size.sin()) * size.rsqrt()
        value = torch.where(size <= 5, near_j(size) * size**order, far)
        return value * x.sign() if order else value

    @_unary(getattr(aten, f"special_bessel_y{order}"))
    def second_kind(x: Tensor) -> Tensor:
        near = near_y(x) / x**order + 2 / math.pi * x.log() * first_kind(x)
        far = (real(1 / x) * x.sin() + imaginary(1 / x) * x.cos()) * x.rsqrt()
        return torch.where(x == 0, -math.inf, torch.where(x <= 5, near, far))


_bessel_j_and_y(0)
_bessel_j_and_y(1)

_unary(prims.spherical_bessel_j0)(
    lambda x: torch.where(x == 0, 1.0, torch.where(x.isinf(), 0.0, x.sin() / x))
)

_airy_near = _fit(special.airy_ai, -8, 2)
_airy_falling = _fit(lambda x: special.airy_ai(x) * (2 / 3 * x**1.5).exp(), 2, 8)
_AIRY_SERIES = [math.prod(range(2 * k + 1, 6 * k, 2)) / (216**k * math.factorial(k)) for k in range(6)]


@_unary(aten.special_airy_ai)
def airy_ai(x: Tensor) -> Tensor:
    if x.dtype == torch.float64:
        raise Refusal("its approximation has single precision only")
    phase, size = 2 / 3 * x.abs() ** 1.5, x.abs() ** -0.25 / math.sqrt(math.pi)
    # The even and odd terms of the asymptotic series alternate in sign where the function oscillates.
    square = x.sign() / (phase * phase)
    even, odd = (functools.reduce(lambda s, c: s * square + c, _AIRY_SERIES[n::2][::-1]) for n in (0, 1))
    waving = size * (even * (phase - math.pi / 4).cos() + odd / phase * (phase - math.pi / 4).sin())
    falling = (-phase).exp() * torch.where(x < 8, _airy_falling(x), size / 2 * (even - odd / phase))
    value = torch.where(x < -8, waving, torch.where(x < 2, _airy_near(x), falling))
    return torch.where(x.isinf(), math.nan, value)


_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


@rule(prims.nextafter)
def nextafter(x: Tensor, y: Tensor) -> Tensor:
    dtype = torch.result_type(x, y)
    x, y, bits = x.to(dtype), y.to(dtype), _BITS[dtype.itemsize]
    away_from_zero = (y > x) == (x > 0)
    stepped = x.view(bits) + torch.where(away_from_zero, 1, -1).to(bits)
    smallest = torch.where(y > 0, 1, torch.iinfo(bits).min + 1).to(bits)
    result = torch.where(x == 0, smallest, stepped).view(dtype)
    return torch.where(x.isnan() | y.isnan(), math.nan, torch.where(x == y, y, result))


@rule(prims.frexp)
def frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    wide = widened(x)
    limits = torch.finfo(wide.dtype)
    digits, bias = -round(math.log2(limits.eps)), 1 - round(math.log2(limits.tiny))
    subnormal = wide.abs() < limits.tiny
    bits = torch.where(subnormal, wide * 2.0**digits, wide).view(_BITS[wide.dtype.itemsize])
    exponent = ((bits >> digits) & (2 * bias + 1)) - (bias - 1)
    mantissa = (bits - (exponent << digits)).view(wide.dtype).to(x.dtype)
    ordinary = x.isfinite() & (x != 0)
    return torch.where(ordinary, mantissa, x), torch.where(ordinary, exponent - subnormal * digits, 0).int()
