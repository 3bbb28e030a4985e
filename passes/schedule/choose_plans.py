"""Writes on each node the plan that its back end ranks first. One that is already there stays, if it works.

Plans differ in the order in which they add, and in nothing else.
"""

from collections.abc import Hashable

from ..codegen.backend import Backend
from ..codegen.likeness import Likeness
from ..loops.loop_pass import Log, LoopPass
from ..loops.nodes import Plan
from ..loops.program import Program


def choose_plans(program: Program, backend: Backend, log: Log) -> None:
    chosen: dict[Hashable, Plan] = {}
    for node in program.nodes:
        if node.plan is not None:
            backend.check_plan(node)
            log.declined(node, "it already has a plan")
            continue
        if (key := Likeness(node).key) in chosen:
            log.applied(node, "as an earlier node")
        else:
            chosen[key] = next(backend.candidates(node))
            log.applied(node, "first candidate")
        node.plan = chosen[key]


PASS = LoopPass("choose-plans", choose_plans)
