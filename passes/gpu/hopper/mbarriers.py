"""mbarriers, and the ring of stages that a producer fills and consumers empty."""

from ...loops.expr import nonneg
from ...loops.index import Index, IndexLike, as_index
from ..cuda import CudaEmitter
from .tiles import Arena

_BYTES = 8


def fence_async_proxy(g: CudaEmitter) -> None:
    """Lets TMA and wgmma see what this thread has stored to shared memory."""
    g.ptx("fence.proxy.async.shared::cta", [])


class Barriers:
    """A row of mbarriers. A barrier of the whole workgroup must come between making and using them."""

    def __init__(self, g: CudaEmitter, arena: Arena, count: int, arrivals: int) -> None:
        self._g, self._first = g, arena.take_small(count, _BYTES)
        with g.where(nonneg(-g.thread)):
            for number in range(count):
                g.ptx(f"mbarrier.init.shared::cta.b64 [$0], {arrivals}", [g.index(self.address(number))])
            fence_async_proxy(g)

    def address(self, number: IndexLike) -> Index:
        return self._first + number * _BYTES

    def wait(self, number: IndexLike, phase: IndexLike) -> None:
        """Until that phase is over, counting from 0. Phase -1 is over from the start.

        Only its parity is told, so the barrier must be in this phase or the next.
        """
        poll = "mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1"
        operands = [self._g.index(self.address(number)), self._g.index(as_index(phase) % 2)]
        self._g.ptx(f"{{ .reg .pred p; again: {poll}; @!p bra again; }}", operands)

    def arrive_as_warp(self, number: IndexLike) -> None:
        """One arrival for the whole warp."""
        text = "{ .reg .pred p; elect.sync _|p, -1; @p mbarrier.arrive.shared::cta.b64 _, [$0]; }"
        self._g.ptx(text, [self._g.index(self.address(number))])

    def arrive_expecting(self, number: IndexLike, nbytes: int) -> None:
        text = f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {nbytes}"
        self._g.ptx(text, [self._g.index(self.address(number))])


class Ring:
    """Stages that are used in turn. A `turn` counts from 0 for as long as the workgroup runs.

    Each turn is filled by one thread, and awaited and released by each of `warps` warps.
    """

    def __init__(self, g: CudaEmitter, arena: Arena, stages: int, stage_bytes: int, warps: int) -> None:
        self._stages, self._stage_bytes = stages, stage_bytes
        self._start = arena.take(stages * stage_bytes)
        self._full, self._empty = Barriers(g, arena, stages, 1), Barriers(g, arena, stages, warps)

    def address(self, turn: Index) -> Index:
        return self._start + turn % self._stages * self._stage_bytes

    def acquire(self, turn: Index, nbytes: int) -> Index:
        """Waits until the stage is free. Returns the mbarrier for the copies, of `nbytes` in all."""
        self._empty.wait(turn % self._stages, turn // self._stages - 1)
        self._full.arrive_expecting(turn % self._stages, nbytes)
        return self._full.address(turn % self._stages)

    def wait(self, turn: Index) -> None:
        self._full.wait(turn % self._stages, turn // self._stages)

    def release(self, turn: Index) -> None:
        """Only once every wgmma that reads the stage has been awaited."""
        self._empty.arrive_as_warp(turn % self._stages)
