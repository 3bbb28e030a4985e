"""A product that narrows its activations -> a nest that does so once, and a product of bytes or halves.

The results do not change. A quantised product of a few rows rounds them itself, which saves a launch.
"""

from ...._base.encodings import GROUP
from ...loops.buffer import Buffer
from ...loops.expr import apply, cast, guarded, load, nonneg, substitute
from ...loops.index import Var
from ...loops.loop_pass import Log, LoopPass, Replacement, replace_nodes
from ...loops.nodes import Contraction, Map, Node, Reduce, filling
from ...loops.program import Program
from ...loops.quantised import Lines, QuantisedProduct, groups_of, lines_of, magnitude, scale_and_inverse
from ...schedule.phases import hoist_if_constant
from ...step import Decline
from ..backend import GpuBackend
from ..narrow.halves import Halves, with_stored_halves
from ..narrow.operands import RoundedProduct
from ..narrow.plan import FEW_ROWS


def decode_products(program: Program, backend: GpuBackend, log: Log) -> None:
    made: dict[Lines, tuple[Buffer, Buffer]] = {}
    halves: Halves = {}

    def rule(node: Node) -> Replacement | Decline | None:
        if type(node) is Contraction:
            return with_stored_halves(node, backend.gpu, halves)
        if type(node) is not QuantisedProduct:
            return None
        if node.m.extent.example <= FEW_ROWS:
            return Decline("it has few rows, and rounds them itself")
        lines, indices = lines_of(node)
        ahead: list[Node] = []
        if lines not in made:
            ahead = _rounding(lines, node)
            made[lines] = ahead[1].writes[0], ahead[2].writes[0]
        scales, values = made[lines]
        place = [*indices[:-1], indices[-1] // GROUP]
        lhs = cast(load(values, [*place, indices[-1] % GROUP]), "f32")
        fields = vars(node).copy()
        fields.update(lhs=lhs, factor=load(scales, place))
        return Replacement("rounded ahead", [*ahead, RoundedProduct(**fields)])

    replace_nodes(program, log, rule)


def _rounding(lines: Lines, product: Node) -> list[Node]:
    """Each group's largest magnitude, its scale, and its whole numbers."""
    *rows, depth = lines.variables
    groups, step = (*rows, Var("group", groups_of(depth))), Var("step", GROUP)
    position = groups[-1].index * GROUP + step.index
    value = guarded(nonneg(depth.extent - 1 - position), substitute(lines.value, {depth: position}), 0)

    largest = filling(groups, magnitude(value))
    scale, inverse = scale_and_inverse(lines.value, largest.target)
    nodes: list[Node] = [
        Reduce(groups, (step,), "max", largest),
        Map(groups, [filling(groups, scale)]),
        Map((*groups, step), [filling((*groups, step), cast(apply("round", value * inverse), "i8"))]),
    ]
    for node in nodes:
        node.origins = product.origins[:1]
        hoist_if_constant(node)
    return nodes


PASS = LoopPass("decode-products", decode_products)
