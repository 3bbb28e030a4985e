"""Tensors made from nothing: `full` and `iota`. Uninitialised memory is zeros."""

import math
from typing import Any

import torch
from torch import Tensor

from ..registry import Refusal, rule
from ..scalars import depends_on_data
from ..state import tracer
from .common import aten, prims, widened
from .movement import strides_like

_INTEGERS = (int, torch.SymInt)


def dtype_of(number: Any) -> torch.dtype:
    if isinstance(number, bool | torch.SymBool):
        return torch.bool
    return torch.int64 if isinstance(number, _INTEGERS) else torch.get_default_dtype()


@rule(aten.full.default, prims.full)
def full(shape: Any, value: Any, *, dtype: Any = None, layout: Any = None, **_: Any) -> Tensor:
    if layout not in (None, torch.strided):
        raise Refusal(f"{layout} tensors are not supported")
    dtype = dtype or dtype_of(value)
    if depends_on_data(value) or isinstance(value, torch.SymBool):
        return tracer().scalars.tensor(value).to(dtype).expand(shape)
    result = tracer().recorder.blank(shape, dtype)
    return tracer().recorder.record(aten.full.default, (list(shape), value), {"dtype": dtype}, result)


@rule(aten.scalar_tensor, prims.scalar_tensor)
def scalar_tensor(value: Any, *, dtype: Any, **_: Any) -> Tensor:
    return full((), value, dtype=dtype or torch.get_default_dtype())


@rule(aten.full_like, prims.full_like)
def full_like(x: Tensor, value: Any, *, dtype: Any = None, memory_format: Any = None, **_: Any) -> Tensor:
    result = full(x.shape, value, dtype=dtype or x.dtype)
    return tracer().copy(result, strides_like(x, memory_format))


@rule(aten.empty.memory_format, aten._efficientzerotensor, aten.empty_permuted)
def empty(shape: Any, *_: Any, dtype: Any, layout: Any, **__: Any) -> Tensor:
    return full(shape, 0, dtype=dtype or torch.get_default_dtype(), layout=layout)


@rule(prims.empty_strided)
def empty_strided(shape: Any, strides: Any, *, dtype: Any, **_: Any) -> Tensor:
    return tracer().copy(full(shape, 0, dtype=dtype or torch.get_default_dtype()), strides)


@rule(prims.fill)
def fill(x: Tensor, value: Any) -> Tensor:
    return full_like(x, value)


@rule(prims.iota)
def iota(length: Any, *, start: Any, step: Any, dtype: torch.dtype, **_: Any) -> Tensor:
    if depends_on_data(start):
        return (iota(length, start=0, step=step, dtype=torch.int64) + start).to(dtype)
    options = {"start": start, "step": step, "dtype": dtype, "device": torch.device("cpu")}
    result = tracer().recorder.blank([length], dtype)
    return tracer().recorder.record(
        prims.iota.default, (length,), {**options, "requires_grad": False}, result
    )


@rule(aten.arange.start_step, because="it counts in f64, which not every GPU has")
def arange(start: Any, end: Any, step: Any, *, dtype: Any, **_: Any) -> Tensor:
    integral = all(isinstance(bound, _INTEGERS) for bound in (start, end, step))
    dtype = dtype or (torch.int64 if integral else torch.get_default_dtype())
    if depends_on_data(end - start):
        torch._check((end - start) * step >= 0, lambda: "a range cannot reach its end with this step")
    elif step == 0 or ((end < start) if step > 0 else (end > start)):
        raise RuntimeError(f"a range cannot go from {start} to {end} in steps of {step}")
    if dtype == torch.int64 and not integral:
        start, end, step = (n if isinstance(n, _INTEGERS) else math.trunc(n) for n in (start, end, step))
        integral = True
    if integral:
        length = (end - start + step + (-1 if step > 0 else 1)) // step
        return iota(length, start=start, step=step, dtype=torch.int64).to(dtype)
    length = math.ceil((end - start) / step)
    if depends_on_data(length):
        length = tracer().scalars.size(tracer().scalars.tensor(length).clamp(min=0))
    counts = iota(length, start=0, step=1, dtype=torch.int64)
    return (counts.to(torch.float64 if dtype == torch.float64 else torch.float32) * step + start).to(dtype)


def _cosine_window(length: int, periodic: bool, weights: list[float], dtype: Any) -> Tensor:
    dtype = dtype or torch.get_default_dtype()
    if length <= 1:
        return torch.ones(length, dtype=dtype)
    angle = widened(torch.arange(length).to(dtype)) * (2 * math.pi / (length - (not periodic)))
    window = torch.full_like(angle, weights[0])
    for harmonic, weight in enumerate(weights[1:], 1):
        window = window + weight * torch.cos(angle * harmonic)
    return window.to(dtype)


@rule(aten.hamming_window)
def hamming_window(
    length: int, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, *, dtype: Any, **_: Any
) -> Tensor:
    return _cosine_window(length, periodic, [alpha, -beta], dtype)


@rule(aten.blackman_window)
def blackman_window(length: int, periodic: bool = True, *, dtype: Any, **_: Any) -> Tensor:
    return _cosine_window(length, periodic, [0.42, -0.5, 0.08], dtype)
