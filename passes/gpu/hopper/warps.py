"""The roles of a workgroup's warps: one warpgroup copies, and the others compute."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ...codegen.arithmetic import operation
from ...codegen.writer import Value
from ...loops.expr import nonneg
from ...loops.index import Index
from ..cuda import CudaEmitter

WARPGROUP = 128
# By the number of consumers: the registers of a producer's thread, and of a consumer's. Together they are
# no more than the workgroup starts with, or the consumers would wait for ever.
_REGISTERS = {2: (40, 232), 3: (32, 160)}


def own_warp(g: CudaEmitter) -> Index:
    """By a shuffle, from which ptxas learns that it is uniform, and so are descriptors made of it."""
    (warp,) = g.ptx("shfl.sync.idx.b32 $0, $1, 0, 31, -1", [g.index(g.thread // 32)], ["i32"])
    return g.named("warp", warp, g.threads // 32)


@contextmanager
def one_lane(g: CudaEmitter) -> Iterator[None]:
    """The whole warp must get here. It is the same lane every time."""
    (chosen,) = g.ptx("{ .reg .pred p; elect.sync _|p, -1; selp.b32 $0, 1, 0, p; }", [], ["i32"])
    with g.when(operation(g, "ne", chosen, g.constant(0, "i32"))):
        yield


def sync_warp(g: CudaEmitter) -> None:
    g.ptx("bar.warp.sync -1", [])


def specialise(
    g: CudaEmitter, warp: Index, produce: Callable[[], None], consume: Callable[[Index], None]
) -> None:
    """One thread of the first warpgroup runs `produce`, and every other warpgroup `consume`.

    That is given the number of its warp among the consumers'. Nothing may follow, and a barrier inside
    must count its threads.
    """
    consumers = g.threads // WARPGROUP - 1
    registers = _REGISTERS.get(consumers)

    def producer() -> list[Value]:
        if registers:
            g.ptx(f"setmaxnreg.dec.sync.aligned.u32 {registers[0]}", [])
        with g.where(nonneg(-warp)), one_lane(g):
            produce()
        return []

    def consumer() -> list[Value]:
        if registers:
            g.ptx(f"setmaxnreg.inc.sync.aligned.u32 {registers[1]}", [])
        consume(g.let("warp", warp - 4, 4 * consumers))
        return []

    g.branch(g.value(nonneg(3 - warp)), producer, consumer)
