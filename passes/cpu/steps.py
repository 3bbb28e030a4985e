"""One kernel, on one thread, for many steps of a loop: a short step is quicker than its launches."""

from collections.abc import Sequence

from ..._base.errors import CompileError
from ..codegen.backend import STEPS, Kernel, Site
from ..loops.buffer import Buffer
from ..loops.domain import volume
from ..loops.expr import TRUE, load
from ..loops.index import ONE, Symbol
from ..loops.nodes import Node, Product
from .emitter import CpuEmitter
from .kernels import generator_for
from .machine import Machine

# In cycles, roughly. A longer step gains more from other threads than it loses to launches.
_LONGEST_STEP = 40_000


class _StepsEmitter(CpuEmitter):
    scratch_bytes = 0

    def allocate(self, buffer: Buffer) -> tuple[str, str]:
        self.scratch_bytes += buffer.nbytes.example
        return super().allocate(buffer)

    def finished(self, kind: str) -> Kernel:
        """With one workgroup, each node's share of its work is all of it."""
        self._grid = ONE
        return super().finished(kind)


def _cycles(node: Node, machine: Machine) -> int:
    if isinstance(node, Product):
        # With few rows, a product takes as long as reading its right operand does.
        return (
            node.flops * (node.m.extent.example + 2) // max(node.m.extent.example, 1) // (4 * machine.lanes)
        )
    return volume(node.loops).example


def steps_kernel(
    nodes: Sequence[tuple[Node, Site]], step: Symbol | None, flag: Buffer | None, machine: Machine
) -> Kernel | None:
    if sum(_cycles(node, machine) for node, _ in nodes) > _LONGEST_STEP:
        return None
    e = _StepsEmitter(machine, Site())
    turn = e.variable("turn", STEPS.index)
    with e.loop(turn), e.when(e.value(TRUE if flag is None else load(flag, ()).differs(0))):
        if step is not None:
            e.known[step] = e.index(step.index + turn.index)
        for node, e.site in nodes:
            with e.scope(), e.kernel(node.in_place):
                generator_for(node, machine).run(e, node.plan)
    try:
        return e.finished("loop") if e.scratch_bytes <= machine.scratch_bytes else None
    except CompileError:  # Together, the nodes bind more buffers than one kernel may.
        return None
