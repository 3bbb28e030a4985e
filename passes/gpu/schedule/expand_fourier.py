"""A Fourier transform -> a Map for each of its steps, with a thread for each small transform in it."""

from ...loops.buffer import Buffer
from ...loops.domain import extents_of, indices_of
from ...loops.expr import load, substitute
from ...loops.fourier import Complex, Fourier, Line, Step, transform
from ...loops.index import as_index
from ...loops.loop_pass import Log, LoopPass, Replacement, replace_nodes
from ...loops.nodes import Map, Node, Store
from ...loops.program import Program
from ..backend import GpuBackend


def expand_fourier(program: Program, backend: GpuBackend, log: Log) -> None:
    replace_nodes(program, log, lambda node: _in_steps(node) if isinstance(node, Fourier) else None)


def _in_steps(node: Fourier) -> Replacement:
    store, lines, steps = node.store, indices_of(node.variables), list[Node]()
    shape = (*extents_of(node.variables), as_index(node.turns_held))

    def keep(step: Step) -> Line:
        role = "derived" if node.at_load else "temporary"
        buffer = Buffer(shape, store.value.dtype, role, order=tuple(range(len(shape))))  # type: ignore[arg-type]
        stores = [
            Store(buffer, (*lines, 2 * place + n), part)
            for place, number in step.results
            for n, part in enumerate(number)
        ]
        steps.append(Map((*node.variables, *step.loops), stores, origins=node.origins, at_load=node.at_load))
        return lambda place: Complex(*(load(buffer, [*lines, 2 * place + n]) for n in (0, 1)))

    turn = transform(node, lambda at: substitute(store.value, {node.along: at}), keep)
    result = load(steps[-1].writes[0], [*lines, turn])
    copy = [Store(store.buffer, store.indices, result)]
    last = Map((*node.variables, node.axis), copy, origins=node.origins, at_load=node.at_load)
    return Replacement("steps", [*steps, last])


PASS = LoopPass("expand-fourier", expand_fourier)
