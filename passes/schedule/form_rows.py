"""Reduce -> Rows of one stage, the only reduction that a back end emits. Exact.

fuse-nodes does this as it merges, so there is work here only if that was skipped.
"""

from ..codegen.backend import Backend
from ..loops.domain import extents_of, volume
from ..loops.expr import Rewriter
from ..loops.index import Var, unflatten
from ..loops.loop_pass import Log, LoopPass, Replacement, replace_nodes
from ..loops.nodes import Node, Reduce, Rows, Stage
from ..loops.program import Program


def form_rows(program: Program, backend: Backend, log: Log) -> None:
    def rule(node: Node) -> Replacement | None:
        return Replacement("rows", [as_rows(node)]) if isinstance(node, Reduce) else None

    replace_nodes(program, log, rule)
    program.nodes.sort(key=lambda node: not node.at_load)


def natural_order(node: Reduce, row: Var, column: Var) -> Rewriter:
    kept = unflatten(row.index, extents_of(node.variables))
    reduced = unflatten(column.index, extents_of(node.reduced))
    return Rewriter(dict(zip(node.loops, kept + reduced, strict=True)))


def as_rows(node: Reduce) -> Rows:
    row, column = Var("row", volume(node.variables)), Var("col", volume(node.reduced))
    stage = Stage(node.store.rewritten(natural_order(node, row, column)), False, node.reduction)
    return Rows(row, column, [stage], origins=node.origins, at_load=node.at_load)


PASS = LoopPass("form-rows", form_rows)
