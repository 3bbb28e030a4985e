"""Measures products of whole numbers against this machine's int8 peak and its memory bandwidth.

    python benchmarks/narrow_rates.py [--threads N]

Each figure is the best of several calls, from host tensor to host tensor.
"""

import argparse
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

import fxkiln
from fxkiln._base import dtypes, machine
from fxkiln._compiler import driver
from fxkiln._diagnose.bench.peak import bandwidth
from fxkiln._diagnose.bench.plain import HOST_FLAGS, PlainModule
from fxkiln.passes.codegen.writer import Value, Writer
from fxkiln.passes.cpu.intrinsics import as_vector_of, call
from fxkiln.passes.cpu.machine import Machine
from fxkiln.pipelines import parse_target

_SUMS, _STEPS, _WORKGROUPS_PER_THREAD = 12, 100_000, 7
# Far more than any cache holds.
_STREAMED_WEIGHTS = 1 << 29
_TURNS = 7


def _best_seconds(function: Callable[[], object], threads: int, calls: int) -> float:
    """One thread's processor time is its own, however busy the machine is."""
    clock, times = time.process_time if threads == 1 else time.perf_counter, []
    for _ in range(calls):
        start = clock()
        function()
        times.append(clock() - start)
    return min(times)


def int8_peak(threads: int) -> float | None:
    """The operations a second of a kernel that only issues the dot product, if the processor has one."""
    host = parse_target("cpu")
    instruction = Machine.of(host.arch, host.features, host.cache_bytes).instructions_for("i8")[0]
    if instruction.engine not in ("vnni", "sdot", "mmla"):
        return None
    w, lanes, workgroups = Writer(), instruction.lanes, threads * _WORKGROUPS_PER_THREAD
    memref, vector = f"memref<{_SUMS}x{lanes}xi32>", f"vector<{lanes}xi32>"
    places = [f"[{w.constant(n)}, {w.constant(0)}] : {memref}, {vector}" for n in range(_SUMS)]
    for name in "xy":
        w.line(f"%{name} = stream.binding.subspan %{name}s[{w.constant(0)}] : !stream.binding -> {memref}")
    starts = [w.op(f"vector.load %x{place}", "i32", lanes) for place in places]
    operands = [as_vector_of(w, each, "i8") for each in starts[:2]]

    def step(_: Value, sums: list[Value]) -> list[Value]:
        return [call(w, instruction.intrinsic, "i32", lanes, total, *operands) for total in sums]

    for total, place in zip(
        w.for_range(w.constant(0), w.constant(_STEPS), starts, step), places, strict=True
    ):
        w.line(f"vector.store {total}, %y{place}")
    tensor = memref.replace("memref", "tensor")
    text = f"""
    stream.executable private @kernel {{
      stream.executable.export public @dots workgroups() -> (index, index, index) {{
        %count = arith.constant {workgroups} : index
        %one = arith.constant 1 : index
        stream.return %count, %one, %one : index, index, index
      }}
      builtin.module {{ func.func @dots(%xs: !stream.binding, %ys: !stream.binding) {{ {w.text}\nreturn }} }}
    }}
    func.func @main(%x: {tensor}) -> {tensor} {{
      %y = flow.dispatch @kernel::@dots(%x) : ({tensor}) -> {tensor}
      return %y : {tensor}
    }}"""
    module = PlainModule(driver.run_iree(text.encode(), HOST_FLAGS), threads)
    views = [module.upload(np.ones((_SUMS, lanes), np.int32))]
    each = 2 * lanes * instruction.shape[2]
    return each * _SUMS * _STEPS * workgroups / _best_seconds(lambda: module.call("main", views), threads, 20)


class _Layers(nn.Module):
    """Each has its own memory once it is narrowed, though they are given the same values."""

    def __init__(self, count: int, size: int) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.empty(size, size) for _ in range(count))

    def forward(self, x: Tensor) -> Tensor:
        for weight in self.weights:
            x = nn.functional.linear(x, weight)
        return x


def _product(
    rows: int, size: int, count: int, precision: str, threads: int
) -> tuple[Callable[[], object], int]:
    """A call, and the bytes of its weights."""
    model, x, values = _Layers(count, size), torch.randn(rows, size), torch.randn(size, size) / size**0.5
    compiled = fxkiln.capture(model, (x,)).lower(precision=precision).compile()
    module = compiled.load(weights=dict.fromkeys(model.state_dict(), values), threads=threads)
    stored = (kind for encoding in module.report.encodings for kind in encoding.types.values())
    return lambda: module(x), sum(map(dtypes.byte_count, stored))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--threads", type=int, default=machine.core_count())
    threads = parser.parse_args().threads
    peak = int8_peak(threads)
    print(f"{threads} threads: int8 peak {peak / 1e9:.0f} GOP/s" if peak else "no int8 dot product")
    for precision in ("int8", "int4"):
        for size in (1024, 2048):
            rate = 2 * size**3 / _best_seconds(_product(size, size, 1, precision, threads)[0], threads, 12)
            share = f", {rate / peak:.0%} of the peak" if peak else ""
            print(f"{precision}, {size} cubed: {rate / 1e9:.0f} GOP/s{share}", flush=True)
        for rows in (1, 4):
            run, size = _product(rows, 4096, _STREAMED_WEIGHTS // 4096**2, precision, threads)
            # In turns, since the bandwidth of a virtual machine changes as its cores are moved.
            turns = [(size / _best_seconds(run, threads, 4), bandwidth(threads)) for _ in range(_TURNS)]
            rate, memory = sorted(turns, key=lambda turn: turn[0] / turn[1])[_TURNS // 2]
            shown = f"{rate / 1e9:.1f} GB/s, {rate / memory:.0%} of a plain read's {memory / 1e9:.1f}"
            print(f"{precision}, {rows} x 4096 x 4096: {shown}", flush=True)


if __name__ == "__main__":
    main()
