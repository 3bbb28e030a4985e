"""Times each kernel of a module on the CPU, in place among the others."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import iree.runtime as rt
import numpy as np

from ... import _stages
from ..._base import machine
from ..._base.progress import announce
from ..._base.report import Dispatch
from ..._runtime import trees
from ..._runtime.module import Module
from .. import against_eager
from .peak import bandwidth, fma_contestant

if TYPE_CHECKING:
    from ..._graph.graph import Graph

_FEWEST_CALLS = 3


@dataclass(frozen=True)
class KernelTime:
    """`seconds` runs from the kernel's start to the next one's, so it includes the cost of a launch."""

    dispatch: Dispatch
    seconds: float


@dataclass(frozen=True)
class Profile:
    kernels: tuple[KernelTime, ...]
    call_seconds: float
    fma_peak_flops: float
    bandwidth_bytes: float  # Each second, from main memory.

    def share_of_peak(self, kernel: KernelTime) -> float:
        """Of the FMA peak for a product, else of the bandwidth, which data in a cache can exceed."""
        work, seconds = kernel.dispatch, max(kernel.seconds, 1e-9)
        return (work.flops / self.fma_peak_flops or work.bytes_moved / self.bandwidth_bytes) / seconds


def profile(
    graph: "Graph",
    inputs: Sequence[Any],
    weights: Mapping[str, Any] | None = None,
    *,
    threads: int | None = None,
    seconds: float = 1.0,
    iree_flags: Sequence[str] = (),
    **options: Any,
) -> Profile:
    """`inputs` are flat, without constants, and are not changed."""
    threads = threads or machine.core_count()
    compiled = _stages.lower(graph, profile=True, **options).compile(iree_flags=iree_flags)
    module = compiled.load(weights=weights or None, threads=threads)
    announce("profile")
    kernels, call_seconds = time_kernels(module, inputs, seconds)
    contestant, flops = fma_contestant(threads)
    peak = flops / min(contestant.time_once() for _ in range(5))
    return Profile(kernels, call_seconds, peak, bandwidth(threads))


def time_kernels(
    module: Module, inputs: Sequence[Any], seconds: float
) -> tuple[tuple[KernelTime, ...], float]:
    """Medians for each kernel and for the call, of a module that was compiled with `profile`."""
    session = module._session
    dispatches = [dispatch for dispatch in module.report.dispatches if not dispatch.at_load]
    view = session.invoke("__timeline", rt.VmVariantList(0), 1).get_as_object(0, rt.HalBufferView)
    timeline = session.device.read(view, len(dispatches) + 1, np.dtype(np.int64))
    ticks, ends = [], []
    calls: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(calls) <= _FEWEST_CALLS or time.perf_counter() < deadline:
        arguments = trees.arguments(module.signature, against_eager.copy_mutated(module.signature, inputs))
        module.reset_state()
        start = time.perf_counter()
        module(*arguments)
        ends.append(time.perf_counter())
        calls.append(ends[-1] - start)
        ticks.append(timeline.copy())
    # The processor's counter has no stated rate, so the calls themselves calibrate it.
    tick_seconds = (ends[-1] - ends[1]) / int(ticks[-1][-1] - ticks[1][-1])
    medians = np.median(np.diff(ticks[1:], axis=1), axis=0) * tick_seconds
    kernels = tuple(KernelTime(dispatch, float(t)) for dispatch, t in zip(dispatches, medians, strict=True))
    return kernels, float(np.median(calls[1:]))
