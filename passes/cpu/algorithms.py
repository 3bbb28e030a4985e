"""Restates a product in the form that suits the CPU, before its epilogue is fused."""

from ..loops.buffer import Buffer
from ..loops.domain import indices_of, volume
from ..loops.expr import Rewriter, load
from ..loops.index import ONE, Var
from ..loops.loop_pass import Replacement
from ..loops.nodes import Contraction, Map, Node, Reduce, Store
from ..loops.quantised import is_decoded
from .packing import runs_along


def restate(node: Contraction) -> Replacement | None:
    rule = None
    if node.lhs.is_constant and not node.rhs.is_constant:
        swap_operands(node)
        rule = "transposed"
    if node.batch.extent != 1 and node.batch not in node.rhs.variables:
        rows = Var("m", volume([node.batch, node.m]))
        if rows == node.n:  # A transposed product's columns are called m, and a loop is its name and extent.
            rows = Var("n", rows.extent)
        node.rewrite(Rewriter({node.batch: rows.index // node.m.extent, node.m: rows.index % node.m.extent}))
        node.batch, node.m, node.output_size = Var("b", ONE), rows, ()
        rule = "batches as rows"
    if node.m.extent == 1 and _is_read_along_the_depth(node):
        return Replacement("dot products", _as_dot_products(node))
    return Replacement(rule, [node]) if rule else None


def _is_read_along_the_depth(node: Contraction) -> bool:
    if is_decoded(node.rhs):
        return runs_along(max(node.rhs.loads, key=lambda each: each.buffer.numel.example), node.k[-1])
    return not node.rhs.is_constant and runs_along(node.rhs, node.k[-1])


def swap_operands(node: Contraction) -> None:
    """Computes the transpose. Only the right operand is packed at load, and it runs along the lanes."""
    node.m, node.n, node.lhs, node.rhs, node.output_size = node.n, node.m, node.rhs, node.lhs, ()


def orient(node: Contraction) -> None:
    """Once the epilogue is known: lets the lanes run the way that the results are stored."""
    target = node.stores[0].target
    if node.starts is not None:
        return  # Only rows can be in groups.
    if volume(node.k).example >= 1024 and not any(runs_along(node.lhs, v) for v in (node.m, node.k[-1])):
        return  # Gathering a deep operand would cost more than scattering the results.
    if not node.rhs.is_constant and runs_along(target, node.m) and not runs_along(target, node.n):
        swap_operands(node)


def _as_dot_products(node: Contraction) -> list[Node]:
    """With one row, packing the other operand would cost more than the product."""
    variables = (node.batch, node.n)
    sums = Buffer((node.batch.extent, node.n.extent), node.dtype, order=(0, 1))
    term = Store(sums, indices_of(variables), node.lhs * node.rhs)
    finish = Rewriter(exprs={node.result: load(sums, term.indices)})
    return [
        Reduce(variables, node.k, "add", term, origins=node.origins),
        Map(variables, [store.rewritten(finish) for store in node.stores], origins=node.origins),
    ]
