"""One kernel for many steps of a loop: a short step is quicker than its launches would be."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ..._base.errors import CompileError
from ..codegen.backend import STEPS, THREADS, Kernel, Site
from ..loops.buffer import Buffer
from ..loops.domain import extents_of, volume
from ..loops.expr import TRUE, load
from ..loops.index import ZERO, Index, Symbol, Var, minimum, unflatten
from ..loops.nodes import Node, Product
from ..schedule.inline import cost
from .emitter import CpuEmitter
from .kernels import generator_for
from .lockstep import Lockstep
from .machine import Machine

# In cycles, roughly: the least that is worth handing to another thread, and the longest step that is not
# better launched. One thread runs a loop that has no count: others could not tell when it ends.
_LEAST_SHARE = 4_000
_LONGEST_STEP = 400_000
_LONGEST_ON_ONE_THREAD = 40_000
_MOST_THREADS = 16
_PHASES_IN_A_STEP = 1024


class _StepsEmitter(CpuEmitter):
    has_weights_in_cache = True
    scratch_bytes = 0
    turn = ZERO
    lockstep: Lockstep | None = None  # While it emits a node that threads share.
    _phases = 0
    is_fresh = False  # Whether the present phase has had no runs yet.

    @contextmanager
    def phase(self) -> Iterator[None]:
        """Around a whole node, which may read its operands before it shares out its units."""
        assert self.lockstep is not None
        self._phases, self.is_fresh = self._phases + 1, True
        with self.lockstep.begun(self.turn * _PHASES_IN_A_STEP + self._phases):
            yield

    @contextmanager
    def shared_run(self, loops: Sequence[Var], cycles: Index) -> Iterator[None]:
        """Backwards at every other step, so that it starts with the weights that are still in the cache."""
        with self._own_units(volume(loops)) as (first, count):
            unit = self.variable("unit", count)
            with self.nest([unit]):
                turned = first + unit.index + self.turn % 2 * (count - 1 - 2 * unit.index)
                places = unflatten(self.let("unit", turned, volume(loops)), extents_of(loops))
                for loop, place in zip(loops, places, strict=True):
                    self.known[loop] = self.index(place)
                yield

    @contextmanager
    def _own_units(self, units: Index) -> Iterator[tuple[Index, Index]]:
        if self.lockstep is None:
            yield ZERO, units
            return
        with (
            self.scope() if self.is_fresh else self.phase(),
            self.lockstep.runs(self.turn * _PHASES_IN_A_STEP + self._phases) as run,
        ):
            self.is_fresh = False
            first, end = (self.size((run + n) * units // self.workgroup_count, 0) for n in (0, 1))
            yield first, end - first

    def allocate(self, buffer: Buffer) -> tuple[str, str]:
        self.scratch_bytes += buffer.nbytes.example
        return super().allocate(buffer)

    def finished_for(self, threads: int) -> Kernel:
        self._grid = minimum(THREADS.index, threads)
        return self.finished("loop")


def _cycles(node: Node, machine: Machine) -> int:
    if isinstance(node, Product):
        # With few rows, a product takes as long as reading its right operand does.
        rows = max(node.m.extent.example, 1)
        return node.flops * (rows + 2) // rows // (2 * machine.lanes)
    return volume(node.loops).example * (2 + 2 * cost(*node.exprs)) // machine.lanes


def steps_kernel(
    nodes: Sequence[tuple[Node, Site]], step: Symbol | None, flag: Buffer | None, machine: Machine
) -> Kernel | None:
    cycles, counters = [_cycles(node, machine) for node, _ in nodes], nodes[0][1].claims
    if sum(cycles) > (_LONGEST_STEP if flag is None else _LONGEST_ON_ONE_THREAD):
        return None
    threads = min(max(max(cycles) // _LEAST_SHARE, 1), _MOST_THREADS) if flag is None else 1
    e = _StepsEmitter(machine, Site())
    lockstep = Lockstep(e, counters) if counters and threads > 1 else None
    turn = e.variable("turn", STEPS.index)
    e.turn = turn.index
    with e.loop(turn), e.when(e.value(TRUE if flag is None else load(flag, ()).differs(0))):
        if step is not None:
            e.known[step] = e.index(step.index + turn.index)
        for (node, e.site), own_cycles in zip(nodes, cycles, strict=True):
            e.lockstep = lockstep if own_cycles >= 2 * _LEAST_SHARE else None
            leads = lockstep.leads if lockstep else TRUE
            with e.phase() if e.lockstep else e.when(e.value(leads)), e.kernel(node.in_place):
                generator_for(node, machine).run(e, node.plan)
            if e.is_fresh:  # The node shares out no units, so a thread that came late would repeat it.
                return None
    if lockstep:
        lockstep.leave()
    try:
        return (
            e.finished_for(threads if lockstep else 1) if e.scratch_bytes <= machine.scratch_bytes else None
        )
    except CompileError:  # Together, the nodes bind more buffers than one kernel may.
        return None
