"""Orthogonal polynomials, whose degree is a tensor too."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..registry import rule
from .common import aten, floating, widened
from .pointwise import as_operand

# The recurrence is unrolled, so the degree is checked against this at run time.
_HIGHEST_DEGREE = 32

Step = Callable[[int, Tensor, Tensor, Tensor], Tensor]


def _family(name: str, first: Callable[[Tensor], Tensor], step: Step, shifted: bool = False) -> None:
    """`first` is the polynomial of degree 1, and `step(k, x, p[k], p[k - 1])` that of degree k + 1."""

    @rule(getattr(aten, f"special_{name}"))
    def polynomial(x: Any, n: Any) -> Tensor:
        highest = _HIGHEST_DEGREE if isinstance(n, Tensor) else int(n)
        x, n = as_operand(x, n), as_operand(n, x)
        dtype = floating(x.to(torch.result_type(x, n))).dtype
        x, degree = widened(x.to(dtype)), n.long()
        aten._assert_async((degree <= highest).all(), f"{name}: a degree is above {highest}")
        x = x + x - 1 if shifted else x
        previous, current = torch.ones_like(x), first(x)
        result = torch.where(degree == 1, current, torch.where(degree == 0, previous, 0.0))
        for k in range(1, highest):
            previous, current = current, step(k, x, current, previous)
            result = torch.where(degree == k + 1, current, result)
        return result.to(dtype)


for _kind, _first in {
    "t": lambda x: x,
    "u": lambda x: x + x,
    "v": lambda x: x + x - 1,
    "w": lambda x: x + x + 1,
}.items():
    for _prefix in ("", "shifted_"):
        _family(
            f"{_prefix}chebyshev_polynomial_{_kind}",
            _first,
            lambda k, x, q, p: (x + x) * q - p,
            bool(_prefix),
        )

_family("hermite_polynomial_h", lambda x: x + x, lambda k, x, q, p: (x + x) * q - 2 * k * p)
_family("hermite_polynomial_he", lambda x: x, lambda k, x, q, p: x * q - k * p)
_family("laguerre_polynomial_l", lambda x: 1 - x, lambda k, x, q, p: ((2 * k + 1 - x) * q - k * p) / (k + 1))
_family("legendre_polynomial_p", lambda x: x, lambda k, x, q, p: ((2 * k + 1) * x * q - k * p) / (k + 1))
