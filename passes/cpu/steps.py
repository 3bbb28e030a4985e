"""One kernel for several nodes, once or for many steps of a loop: they are quicker than their launches."""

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
_LONGEST_IN_A_CHAIN = 1_500_000
_MOST_THREADS = 16
_PHASES_IN_A_STEP = 1024


class _StepsEmitter(CpuEmitter):
    has_weights_in_cache = True
    scratch_bytes = 0
    turn = ZERO
    lockstep: Lockstep | None = None  # While it emits a node that threads share.
    _phases = 0
    is_fresh = False  # Whether the present phase has had no runs yet.

    def __init__(self, machine: Machine, nodes: Sequence[tuple[Node, Site]], most_threads: int) -> None:
        super().__init__(machine, Site())
        self._nodes, counters = nodes, nodes[0][1].claims
        self.cycles = [_cycles(node, machine) for node, _ in nodes]
        self._threads = min(max(max(self.cycles) // _LEAST_SHARE, 1), most_threads)
        self._team = Lockstep(self, counters) if counters and self._threads > 1 else None

    def run_nodes(self) -> bool:
        """Returns whether they can all run so."""
        leads = self._team.leads if self._team else TRUE
        for (node, site), cycles in zip(self._nodes, self.cycles, strict=True):
            self.site = site
            self.lockstep = self._team if cycles >= 2 * _LEAST_SHARE else None
            with self.phase() if self.lockstep else self.when(self.value(leads)), self.kernel(node.in_place):
                generator_for(node, self.machine).run(self, node.plan)
            if self.is_fresh:  # The node shares out no units, so a thread that came late would repeat it.
                return False
        return True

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

    def completed(self, kind: str) -> Kernel | None:
        if self._team:
            self._team.leave()
        self._grid = minimum(THREADS.index, self._threads if self._team else 1)
        try:
            return self.finished(kind) if self.scratch_bytes <= self.machine.scratch_bytes else None
        except CompileError:  # Together, the nodes bind more buffers than one kernel may.
            return None


def _cycles(node: Node, machine: Machine) -> int:
    if isinstance(node, Product):
        # With few rows, a product takes as long as reading its right operand does.
        rows = max(node.m.extent.example, 1)
        return node.flops * (rows + 2) // rows // (2 * machine.lanes)
    return volume(node.loops).example * (2 + 2 * cost(*node.exprs)) // machine.lanes


def is_short(node: Node, machine: Machine) -> bool:
    return _cycles(node, machine) <= _LONGEST_IN_A_CHAIN


def chain_kernel(nodes: Sequence[tuple[Node, Site]], machine: Machine) -> Kernel | None:
    e = _StepsEmitter(machine, nodes, _MOST_THREADS)
    e.has_weights_in_cache = False
    return e.completed("chain") if e.run_nodes() else None


def steps_kernel(
    nodes: Sequence[tuple[Node, Site]], step: Symbol | None, flag: Buffer | None, machine: Machine
) -> Kernel | None:
    e = _StepsEmitter(machine, nodes, _MOST_THREADS if flag is None else 1)
    if sum(e.cycles) > (_LONGEST_STEP if flag is None else _LONGEST_ON_ONE_THREAD):
        return None
    turn = e.variable("turn", STEPS.index)
    e.turn = turn.index
    with e.loop(turn), e.when(e.value(TRUE if flag is None else load(flag, ()).differs(0))):
        if step is not None:
            e.known[step] = e.index(step.index + turn.index)
        if not e.run_nodes():
            return None
    return e.completed("loop")
