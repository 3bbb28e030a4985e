"""Discrete Fourier transforms of any length, from those of short lines with small factors.

A complex tensor is a real one whose last dimension holds the two parts. A long transform is split into two
shorter ones (Cooley and Tukey), and one with a large prime factor is a convolution (Bluestein). The factors
that these need depend on no input, so they are computed once, when the module loads.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._base.primitives import FOURIER_PRIMES, LONGEST_FOURIER
from ..._graph.own_primitives import FOURIER, fourier_size
from ..state import tracer
from .common import is_known, pad_dim, positions, widened

# A CPU has a line in each lane, so a few lines are better split into many short ones.
_FEW_LINES, _LONGEST_OF_FEW = 4, 256


def _has_small_factors(length: int, primes: Sequence[int] = FOURIER_PRIMES) -> bool:
    return pow(math.prod(primes), length.bit_length(), length) == 0


def _is_direct(length: int, lines: Sequence[Any]) -> bool:
    longest = _LONGEST_OF_FEW if is_known(math.prod(lines) < _FEW_LINES) else LONGEST_FOURIER
    return length <= longest and _has_small_factors(length)


def _direct(x: Tensor, length: int, is_inverse: bool, real: str = "") -> Tensor:
    """Along the last dimension, which has two elements for each complex number."""
    result = tracer().recorder.blank([*x.shape[:-1], fourier_size(length, real)], x.dtype)
    return tracer().recorder.record(FOURIER, (x, length, is_inverse, real), {}, result)


def _roots(turns: Tensor, order: int, is_inverse: bool, dtype: torch.dtype) -> Tensor:
    angle = (turns % order).to(dtype) * ((2 if is_inverse else -2) * math.pi / order)
    return torch.stack([angle.cos(), angle.sin()], -1)


def _times(z: Tensor, factor: Tensor) -> Tensor:
    """Each part comes from its own place and its neighbour, so that pairs stay side by side."""
    cos, sin = factor.unbind(-1)
    return z * torch.stack([cos, cos], -1) + z.flip(-1) * torch.stack([-sin, sin], -1)


def _along_last(z: Tensor, is_inverse: bool) -> Tensor:
    length = int(z.shape[-2])
    if _is_direct(length, z.shape[:-2]):
        return _direct(z.flatten(-2), length, is_inverse).unflatten(-1, (length, 2))
    if not _has_small_factors(length):
        return _as_convolution(z, is_inverse)
    inner = max(factor for factor in range(1, math.isqrt(length) + 1) if length % factor == 0)
    z = _along_last(z.unflatten(-2, (length // inner, inner)).transpose(-3, -2), is_inverse)
    z = _times(
        z, _roots(torch.arange(inner)[:, None] * torch.arange(length // inner), length, is_inverse, z.dtype)
    )
    return _along_last(z.transpose(-3, -2), is_inverse).transpose(-3, -2).flatten(-3, -2)


def _as_convolution(z: Tensor, is_inverse: bool) -> Tensor:
    length = int(z.shape[-2])
    padded = next(
        n for n in itertools.count((2 * length + 15) // 16 * 16, 16) if _has_small_factors(n, (2, 3, 5))
    )
    chirp = _roots(torch.arange(length) ** 2, 2 * length, is_inverse, z.dtype)
    distance = torch.minimum(torch.arange(padded), padded - torch.arange(padded))
    response = _along_last(_roots(distance**2, 2 * length, not is_inverse, z.dtype), False) / padded
    spectrum = _along_last(pad_dim(_times(z, chirp), -2, 0, padded - length), False)
    return _times(_along_last(_times(spectrum, response), True)[..., :length, :], chirp)


def _along(z: Tensor, dims: Sequence[int], is_inverse: bool) -> Tensor:
    for dim in dims:
        z = _along_last(z.movedim(dim, -2), is_inverse).movedim(-2, dim)
    return z


def _scaled(x: Tensor, lengths: Sequence[Any], normalization: int) -> Tensor:
    """`normalization` is 0 for none, 1 for the root of the size and 2 for the size."""
    return widened(x) * int(math.prod(lengths)) ** (-normalization / 2) if normalization else widened(x)


def _with_real_ends(z: Tensor, length: int) -> Tensor:
    """As the spectrum of a real signal has them."""
    return torch.where((2 * positions(z, -2) % length == 0) & (positions(z, -1) == 1), 0.0, z)


def complex_to_complex(z: Tensor, dims: Sequence[int], normalization: int, forward: bool) -> Tensor:
    return _along(_scaled(z, [z.shape[dim] for dim in dims], normalization), dims, not forward).to(z.dtype)


def real_to_complex(x: Tensor, dims: Sequence[int], normalization: int, onesided: bool) -> Tensor:
    length = int(x.shape[dims[-1]])
    lines = _scaled(x, [x.shape[dim] for dim in dims], normalization).movedim(dims[-1], -1)
    if _is_direct(length, lines.shape[:-1]):
        z = _direct(lines, length, False, "input").unflatten(-1, (length // 2 + 1, 2))
    else:
        z = _along_last(pad_dim(lines.unsqueeze(-1), -1, 0, 1), False)
        z = _with_real_ends(z[..., : length // 2 + 1, :], length)
    z = z if onesided else _mirrored(z, length)
    return _along(z.movedim(-2, dims[-1]), dims[:-1], False).to(x.dtype)


def _mirrored(z: Tensor, length: int) -> Tensor:
    rest = z[..., 1 : (length + 1) // 2, :].flip(-2)
    return torch.cat([z, rest * (1 - 2 * positions(rest, -1))], -2)


def complex_to_real(z: Tensor, dims: Sequence[int], normalization: int, length: Any) -> Tensor:
    last, length = dims[-1], int(length)
    scaled = _scaled(
        z.narrow(last, 0, length // 2 + 1), [*(z.shape[d] for d in dims[:-1]), length], normalization
    )
    lines = _along(scaled, dims[:-1], True).movedim(last, -2)
    if _is_direct(length, lines.shape[:-2]):
        signal = _direct(lines.flatten(-2), length, True, "output")
    else:
        signal = _along_last(_mirrored(_with_real_ends(lines, length), length), True)[..., 0]
    return signal.movedim(-1, last).to(z.dtype)
