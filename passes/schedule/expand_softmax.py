"""Softmax -> its maximum, exponentials, sum and scaling, which fuse-nodes joins with their neighbours."""

from ..codegen.backend import Backend
from ..loops.buffer import Buffer
from ..loops.domain import indices_of
from ..loops.expr import Expr, apply
from ..loops.functions import softmax_scale, softmax_shift
from ..loops.index import Var
from ..loops.loop_pass import Log, LoopPass, Replacement, replace_nodes
from ..loops.nodes import Map, Node, Reduce, Softmax, Store
from ..loops.program import Program


def expand_softmax(program: Program, backend: Backend, log: Log) -> None:
    replace_nodes(program, log, _expanded)


def _expanded(node: Node) -> Replacement | None:
    if not isinstance(node, Softmax):
        return None
    rows = tuple(variable for variable in node.variables if variable != node.axis)
    steps: list[Node] = []

    def step(variables: tuple[Var, ...], value: Expr, reduction: str | None = None) -> Expr:
        buffer = Buffer(tuple(variable.extent for variable in variables), value.dtype)
        store = Store(buffer, indices_of(variables), value)
        steps.append(Reduce(rows, (node.axis,), reduction, store) if reduction else Map(variables, [store]))
        return store.target

    scores = node.store.value if node.store.value.op == "load" else step(node.variables, node.store.value)
    shift = softmax_shift(step(rows, scores, "max_of_numbers"), node.safe)
    powers = step(node.variables, apply("exp_nonpositive", scores - shift))
    scale = step(rows, softmax_scale(step(rows, powers, "add"), node.safe))
    steps.append(Map(node.variables, [Store(node.store.buffer, node.store.indices, powers * scale)]))
    for each in steps:
        each.origins, each.at_load = node.origins, node.at_load
        for buffer in each.writes if node.at_load else ():
            buffer.role = "derived"
    return Replacement("softmax", steps)


PASS = LoopPass("expand-softmax", expand_softmax)
