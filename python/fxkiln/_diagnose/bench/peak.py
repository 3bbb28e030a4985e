"""Measures this machine's f32 FMA rate, with kernels that do nothing else, and its memory bandwidth."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ..._base import machine
from ..._compiler import cache, driver
from .plain import HOST_FLAGS, PlainModule
from .timing import Contestant

# Lanes and independent sums: enough sums to hide the FMA's latency, few enough to stay in registers.
_SHAPES = ((4, 12), (4, 24), (8, 12), (16, 16))
_STEPS = 250_000
# From eight on, IREE 3.14 hands them out eight at a time, and one thread is often left with more than its
# share.
_WORKGROUPS_PER_THREAD = 7
_STREAMED_BYTES = 512 << 20


def _kernel(lanes: int, sums: int, workgroups: int) -> str:
    name, vector = f"fma_{lanes}x{sums}", f"vector<{lanes}xf32>"
    source, result = f"{sums + 2}x{lanes}xf32", f"{workgroups}x{sums}x{lanes}xf32"
    types = ", ".join([vector] * sums)
    rows = "\n".join(
        f"%i{n} = arith.constant {n} : index\n"
        f"%v{n} = vector.load %x[%i{n}, %zero] : memref<{source}>, {vector}"
        for n in range(sums + 2)
    )
    carried = ", ".join(f"%s{n} = %v{n}" for n in range(sums))
    steps = "\n".join(f"%n{n} = vector.fma %v{sums}, %v{sums + 1}, %s{n} : {vector}" for n in range(sums))
    stores = "\n".join(
        f"vector.store %sums#{n}, %y[%group, %i{n}, %zero] : memref<{result}>, {vector}" for n in range(sums)
    )
    return f"""
    stream.executable private @{name}_kernel {{
      stream.executable.export public @{name} workgroups() -> (index, index, index) {{
        %count = arith.constant {workgroups} : index
        %one = arith.constant 1 : index
        stream.return %count, %one, %one : index, index, index
      }}
      builtin.module {{
        func.func @{name}(%source: !stream.binding, %result: !stream.binding) {{
          %zero = arith.constant 0 : index
          %steps = arith.constant {_STEPS} : index
          %group = stream.dispatch.workgroup.id[0] : index
          %x = stream.binding.subspan %source[%zero] : !stream.binding -> memref<{source}>
          %y = stream.binding.subspan %result[%zero] : !stream.binding -> memref<{result}>
          {rows}
          %sums:{sums} = scf.for %step = %zero to %steps step %i1 iter_args({carried}) -> ({types}) {{
            {steps}
            scf.yield {", ".join(f"%n{n}" for n in range(sums))} : {types}
          }}
          {stores}
          return
        }}
      }}
    }}
    func.func @{name}(%x: tensor<{source}>) -> tensor<{result}> {{
      %y = flow.dispatch @{name}_kernel::@{name}(%x) : (tensor<{source}>) -> tensor<{result}>
      return %y : tensor<{result}>
    }}"""


def fma_contestant(threads: int) -> tuple[Contestant, int]:
    """The kernel that is fastest here, and the FLOPs of one call to it."""
    workgroups = threads * _WORKGROUPS_PER_THREAD
    text = "".join(_kernel(lanes, sums, workgroups) for lanes, sums in _SHAPES)
    key = cache.key("peak", text, machine.cpu_identity())
    module = PlainModule(
        cache.fetch_or_build(key, lambda: driver.run_iree(text.encode(), HOST_FLAGS)), threads
    )

    def contestant(lanes: int, sums: int) -> tuple[Contestant, int]:
        views = [module.upload(np.ones((sums + 2, lanes), np.float32))]
        flops = 2 * lanes * sums * _STEPS * workgroups
        return Contestant(lambda: module.call(f"fma_{lanes}x{sums}", views)), flops

    candidates = [contestant(*shape) for shape in _SHAPES]
    return max(candidates, key=lambda pair: pair[1] / min(_processor_seconds(pair[0]) for _ in range(5)))


def _processor_seconds(contestant: Contestant) -> float:
    """Unlike elapsed time, this does not let other processes decide which kernel seems fastest."""
    start = time.process_time()
    contestant.call()
    return time.process_time() - start


def bandwidth(threads: int) -> float:
    """The bytes that `threads` threads read from main memory in a second."""
    parts = np.ones((threads, _STREAMED_BYTES // 4 // threads), np.int32)
    with ThreadPoolExecutor(threads) as pool:
        reading = Contestant(lambda: list(pool.map(np.max, parts)))
        return parts.nbytes / min(reading.time_once() for _ in range(4))
