"""Discrete Fourier transforms as matrix products, on real and imaginary parts.

The matrices depend on no input, so they are computed once, when the module loads. A long transform
is split into two shorter ones (Cooley and Tukey), which keeps them small.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..registry import Refusal
from .common import widened

Parts = tuple[Tensor, Tensor]

_LONGEST_DIRECT = 512
_LARGEST_PRIME = 4096


def _roots(rows: int, columns: int, order: int, forward: bool, dtype: torch.dtype) -> Parts:
    turns = torch.arange(rows).unsqueeze(1) * torch.arange(columns) % order
    angle = turns.to(dtype) * ((-2 if forward else 2) * math.pi / order)
    # Exact on the real axis, so that the ends of a real signal's spectrum come out real.
    return angle.cos(), torch.where(2 * turns % order == 0, 0.0, angle.sin())


def _along_last(real: Tensor, imaginary: Tensor | None, forward: bool, kept: int | None = None) -> Parts:
    length = int(real.shape[-1])
    inner = max(
        factor for factor in range(1, min(math.isqrt(length), _LARGEST_PRIME) + 1) if length % factor == 0
    )
    if length <= _LONGEST_DIRECT or inner == 1:
        if length > _LARGEST_PRIME:
            raise Refusal(f"its length has a prime factor above {_LARGEST_PRIME}")
        cos, sin = _roots(length, kept or length, length, forward, real.dtype)
        if imaginary is None:
            return real @ cos, real @ sin
        return real @ cos - imaginary @ sin, real @ sin + imaginary @ cos
    outer = length // inner

    def split(part: Tensor) -> Tensor:
        return part.unflatten(-1, (outer, inner)).mT

    a, b = _along_last(split(real), None if imaginary is None else split(imaginary), forward)
    cos, sin = _roots(inner, outer, length, forward, real.dtype)
    a, b = _along_last((a * cos - b * sin).mT, (a * sin + b * cos).mT, forward)
    return a.mT.flatten(-2)[..., :kept], b.mT.flatten(-2)[..., :kept]


def _along(dim: int, real: Tensor, imaginary: Tensor | None, forward: bool, kept: int | None = None) -> Parts:
    last = None if imaginary is None else widened(imaginary).movedim(dim, -1)
    a, b = _along_last(widened(real).movedim(dim, -1), last, forward, kept)
    return a.movedim(-1, dim).to(real.dtype), b.movedim(-1, dim).to(real.dtype)


def _scaled(x: Tensor, lengths: Sequence[Any], normalization: int) -> Tensor:
    """`normalization` is 0 for none, 1 for the root of the size and 2 for the size."""
    return x * int(math.prod(lengths)) ** (-normalization / 2) if normalization else x


def complex_to_complex(parts: Parts, dims: Sequence[int], normalization: int, forward: bool) -> Parts:
    for dim in dims:
        parts = _along(dim, *parts, forward)
    lengths = [parts[0].shape[dim] for dim in dims]
    return _scaled(parts[0], lengths, normalization), _scaled(parts[1], lengths, normalization)


def real_to_complex(x: Tensor, dims: Sequence[int], normalization: int, onesided: bool) -> Parts:
    kept = int(x.shape[dims[-1]]) // 2 + 1 if onesided else None
    scaled = _scaled(x, [x.shape[dim] for dim in dims], normalization)
    return complex_to_complex(_along(dims[-1], scaled, None, True, kept), dims[:-1], 0, True)


def complex_to_real(parts: Parts, dims: Sequence[int], normalization: int, length: Any) -> Tensor:
    last, length = dims[-1], int(length)
    real, imaginary = complex_to_complex(parts, dims[:-1], 0, False)

    def mirrored(part: Tensor, sign: int) -> Tensor:
        rest = part.narrow(last, min(1, part.shape[last]), (length - 1) // 2).flip(last)
        return torch.cat([part.narrow(last, 0, length // 2 + 1), rest if sign > 0 else -rest], last)

    signal = _along(last, mirrored(real, 1), mirrored(imaginary, -1), False)[0]
    return _scaled(signal, [signal.shape[dim] for dim in dims], normalization)
