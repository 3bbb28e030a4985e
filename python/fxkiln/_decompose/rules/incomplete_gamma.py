"""The regularised incomplete gamma functions P(a, x) and Q(a, x) = 1 - P."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import flow
from ..registry import rule
from .common import prims
from .special import binary, lgamma, lgamma_excess

# Above this, Temme's expansion replaces the sums, which take a few times sqrt(a) terms.
_LARGEST_SUMMED = 1e4
_TERMS_PER_STEP, _MOST_TERMS = 4, 2000
_TEMME = ((-1 / 3, 1 / 12, -2 / 135, 1 / 864, 1 / 2835, -139 / 777600), (-1 / 540, -1 / 288, 1 / 378))


def _shortfall(a: Tensor, x: Tensor) -> Tensor:
    """u - log(1 + u) for u = x / a - 1, without the cancellation near x = a."""
    u, t = (x - a) / a, (x - a) / (x + a)
    series = sum((t * t) ** n / (2 * n + 3) for n in range(10 if a.dtype == torch.float64 else 5))
    return torch.where(u.abs() < 0.25, u * t - 2 * t**3 * series, u - (x / a).log())


def _sums(a: Tensor, x: Tensor, by_series: Tensor) -> Tensor:
    """P's power series or Q's continued fraction, by Lentz's method, without the factor that both have."""
    eps = torch.finfo(a.dtype).eps

    def step(given: Sequence[Tensor]) -> list[Tensor]:
        n, total, change, c, d = given
        for _ in range(_TERMS_PER_STEP):
            n = n + 1
            top, bottom = n * (a - n), x + (2 * n + 1 - a)
            c, d = bottom + top / c, 1 / (bottom + top * d)
            change = torch.where(by_series, change * x / (a + n), total * (c * d - 1))
            total = total + change
        return [n, total, change, c, d]

    def is_moving(given: Sequence[Tensor]) -> Tensor:
        n, total, change, *_ = given
        return (change.abs() > total * torch.where(by_series, eps / 32, 2 * eps)).any() & (n < _MOST_TERMS)

    first = 1 / torch.where(by_series, a, x + (1 - a))
    start = [a.new_zeros(()), first, first, torch.full_like(a, math.inf), first]
    return flow.while_loop(is_moving, step, start)[1]


def _parts(a: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """The one of P and Q that is not near 1, and where it is P."""
    a, x = torch.broadcast_tensors(a, x)
    is_ordinary = (a > 0) & (x > 0) & (a < math.inf) & (x < math.inf)
    is_summed, is_lower = is_ordinary & (a <= _LARGEST_SUMMED), x < a + 1
    shortfall = _shortfall(a, x)
    exponent = torch.where(
        a < 3, a * x.log() - x - lgamma(a), (a.log() - 1) / 2 - a * shortfall - lgamma_excess(1 / a)
    )
    summed = exponent.exp() * _sums(
        torch.where(is_summed, a, 1.0), torch.where(is_summed, x, 1.0), is_lower | ~is_summed
    )

    eta = (2 * shortfall).sqrt().copysign(x - a)
    terms = sum(
        c * eta.clamp(-1, 1) ** n / a**order for order, row in enumerate(_TEMME) for n, c in enumerate(row)
    )
    sign = torch.where(is_lower, -1.0, 1.0)
    expanded = (sign * eta * (a / 2).sqrt()).erfc() / 2 + sign * (-a * shortfall).exp() * terms / (
        2 * math.pi * a
    ).sqrt()

    # At these limits eager does not look at the other operand, even if it is NaN.
    is_nothing = (x == 0) | (a == math.inf)
    is_limit = is_nothing | (x == math.inf) | (a == 0) & (x > 0)
    is_undefined = (a < 0) | (x < 0) | ~is_ordinary & ((a == x) | ~is_limit)
    value = torch.where(is_summed, summed, torch.where(is_ordinary, expanded, 0.0))
    return torch.where(is_undefined, math.nan, value), torch.where(is_ordinary, is_lower, is_nothing)


def _lower(a: Tensor, x: Tensor) -> Tensor:
    value, is_lower = _parts(a, x)
    return torch.where(is_lower, value, 1 - value)


def _upper(a: Tensor, x: Tensor) -> Tensor:
    value, is_lower = _parts(a, x)
    return torch.where(is_lower, 1 - value, value)


rule(prims.igamma)(binary(_lower))
rule(prims.igammac)(binary(_upper))
