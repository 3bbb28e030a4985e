"""Primitives that ATen lacks, and how eager runs each."""

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("fxkiln", "FRAGMENT")
_LIBRARY.define("fourier(Tensor x, int length, bool is_inverse, str real) -> Tensor")
_LIBRARY.define("gather_clamped(Tensor x, int dim, Tensor index) -> Tensor")
_LIBRARY.define("reduce_segments(Tensor rows, Tensor starts, Tensor stops, str reduction) -> Tensor")
FOURIER = torch.ops.fxkiln.fourier.default
GATHER_CLAMPED = torch.ops.fxkiln.gather_clamped.default
REDUCE_SEGMENTS = torch.ops.fxkiln.reduce_segments.default


def _fourier(x: Tensor, length: int, is_inverse: bool, real: str) -> Tensor:
    """Unscaled, along the last dimension. `real` names the side that is: "input", "output" or neither."""
    if x.numel() == 0:
        return x.new_zeros(*x.shape[:-1], fourier_size(length, real))
    if real == "input":
        return torch.view_as_real(torch.fft.rfft(x)).flatten(-2)
    z = torch.complex(x[..., 0::2], x[..., 1::2])
    if real == "output":
        return torch.fft.irfft(z, length, norm="forward")  # type: ignore[no-any-return]
    return torch.view_as_real(torch.fft.ifft(z, norm="forward") if is_inverse else torch.fft.fft(z)).flatten(
        -2
    )


def fourier_size(length: int, real: str) -> int:
    """Of the result's last dimension, in which a complex number takes two elements."""
    return {"": 2 * length, "input": length // 2 * 2 + 2, "output": length}[real]


def _gather_clamped(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return x.gather(dim, index.long().clamp(0, x.shape[dim] - 1)) if x.numel() else x.new_zeros(index.shape)


def _reduce_segments(rows: Tensor, starts: Tensor, stops: Tensor, reduction: str) -> Tensor:
    """A row for each start: the "add", "mul", "max" or "min" of the rows from there to its stop."""
    limits = (-torch.inf, torch.inf) if rows.is_floating_point() else (-(2**63), 2**63 - 1)
    neutral = {"add": 0, "mul": 1, "max": limits[0], "min": limits[1]}[reduction]
    reduce = getattr(torch, {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}[reduction])
    result = rows.new_full((len(starts), rows.shape[1]), neutral)
    for row, start, stop in zip(
        result, starts.clamp(min=0).tolist(), stops.clamp(min=0).tolist(), strict=True
    ):
        if len(segment := rows[start:stop]):
            row.copy_(reduce(segment, 0))
    return result


_LIBRARY.impl("fourier", _fourier, "CPU")
_LIBRARY.impl("gather_clamped", _gather_clamped, "CPU")
_LIBRARY.impl("reduce_segments", _reduce_segments, "CPU")
