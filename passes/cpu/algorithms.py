"""Restates a product in the form that suits the CPU, before its epilogue is fused."""

from ..loops.buffer import Buffer
from ..loops.domain import indices_of, merge_loops, split_loops, volume
from ..loops.expr import Rewriter, load
from ..loops.index import ONE, Var
from ..loops.lines import Lines, by_pixel, store_lines
from ..loops.loop_pass import Replacement
from ..loops.nodes import Contraction, Map, Node, Product, Reduce, Store
from ..loops.quantised import is_decoded
from .packed import MOST_STRIDED_STEPS
from .packing import runs_along

# In a smaller image, the rows that fill no whole tile would cost more than scattered stores do.
_FEWEST_PIXELS = 128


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


def store_channels_last(node: Contraction, made: dict[Lines, Buffer]) -> list[Node] | None:
    """Copies a channels-first image once, where each unit of work would gather its overlapping windows.

    Returns what must run first, or None if the product is left as it was.
    """
    channel = node.k[-1]
    if not node.is_convolution or node.at_load or channel.extent.example <= MOST_STRIDED_STEPS:
        return None
    if any(runs_along(node.lhs, v) for v in (node.m, channel)) or not (found := by_pixel(node.lhs, node.k)):
        return None
    lines, indices = found
    if 2 * volume(lines.variables).example > volume([node.batch, node.m, *node.k]).example:
        return None
    copies = store_lines(lines, node.dtype, made, node)
    node.lhs = load(made[lines], indices)
    return copies


def swap_operands(node: Contraction) -> None:
    """Computes the transpose. Only the right operand is packed at load, and it runs along the lanes."""
    node.m, node.n, node.lhs, node.rhs, node.output_size = node.n, node.m, node.rhs, node.lhs, ()


def orient(node: Contraction) -> None:
    """Once the epilogue is known: lets the lanes run the way that the results are stored."""
    target = node.stores[0].target
    if node.starts is not None:
        return  # Only rows can be in groups.
    # Gathering a deep operand would cost more than scattering the results.
    is_cheap = volume(node.k).example < 1024 or any(runs_along(node.lhs, v) for v in (node.m, node.k[-1]))
    if (
        is_cheap
        and not node.rhs.is_constant
        and runs_along(target, node.m)
        and not runs_along(target, node.n)
    ):
        swap_operands(node)


def images_as_batches(node: Product) -> None:
    """Lets channels-first results run along the rows, so that a block of them is transposed as a whole."""
    target = node.stores[0].target
    if runs_along(target, node.n):
        return
    loops, split = split_loops([node.m], [target.address])
    loops, _ = merge_loops(loops, [Rewriter(split).index(target.address)])
    if len(loops) < 2 or loops[-1].extent.example < _FEWEST_PIXELS:
        return
    groups, rows = node.batch.extent, Var("pixel", loops[-1].extent)
    batch = Var("plane", volume(loops[:-1]) * groups)
    at = Rewriter(
        {node.batch: batch.index % groups, node.m: batch.index // groups * rows.extent + rows.index}
    )
    if runs_along(at(target), rows):
        node.rewrite(at)
        node.batch, node.m = batch, rows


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
