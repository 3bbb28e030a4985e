"""A sum in i32 of bytes times a weight of bytes, as `_int_mm` makes -> a product of whole numbers. Exact."""

from functools import reduce

from ..._base.encodings import GROUP
from ..loops.domain import volume
from ..loops.expr import Expr, cast, const, guarded, load, nonneg, slot, substitute
from ..loops.index import Var, as_index
from ..loops.nodes import Map, Node, Reduce, Store, filling
from ..loops.quantised import QuantisedProduct
from .affine import Affine, as_affine, is_zero
from .layers import FEWEST_COLUMNS, LEAST_DEPTH
from .repacking import repacked

# The kernels add their groups in f32, which holds a sum of so many products of bytes exactly.
_EXACT_DEPTH = 2**24 // 128**2
_MOST_PARTS = 32


def in_exact_parts(node: Reduce, lhs: Expr, rhs: Expr) -> list[Node] | None:
    """`rhs` is the weight. The last nest is the one that stores the result."""
    if (len(node.variables), len(node.reduced), node.store.buffer.dtype) != (2, 1, "i32"):
        return None
    (m, n), (k,) = (
        node.variables if node.variables[1] in rhs.variables else node.variables[::-1],
        node.reduced,
    )
    x, w = (as_affine(each, lambda part: k in part.variables) for each in (lhs, rhs))
    if x is None or w is None or x.zero.op != "const" or not is_zero(w.zero) or volume([n, k]).static is None:
        return None
    if any(each.has_offset or each.scale is not const(1, "f32") for each in (x, w)) or n in lhs.variables:
        return None
    count = -(-k.extent.example // _EXACT_DEPTH)
    if k.extent.example < LEAST_DEPTH or n.extent.example < FEWEST_COLUMNS or count > _MOST_PARTS:
        return None
    part = Var("b", count)
    step = Var("k", k.extent if count == 1 else -(-k.extent.example // (count * GROUP)) * GROUP)
    place = part.index * step.extent + step.index

    def in_parts(whole: Expr) -> Expr:
        return guarded(nonneg(k.extent - 1 - place), substitute(whole, {k: place}), 0)

    packing, word, scale = repacked(Affine(in_parts(w.whole), w.bits, const(0, "f32")), part, n, [step])
    rows = filling((m, part, step), cast(in_parts(x.whole), "i8"))
    sums = filling((part, m, n), slot("result", "f32"))
    product = QuantisedProduct(
        part, m, n, "f32", [sums], (step,), w.bits, cast(rows.target, "f32"), word, scale
    )
    nodes = [*packing, Map((m, part, step), [rows]), product]
    partial = (load(sums.buffer, [as_index(number), m.index, n.index]) for number in range(count))
    total = reduce(Expr.__add__, (cast(each, "i32") for each in partial))
    if not is_zero(x.zero):
        nodes.insert(0, Reduce((n,), (k,), "add", columns := filling((n,), w.whole)))
        total -= columns.target * int(x.zero.detail)
    return [*nodes, Map(node.variables, [Store(node.store.buffer, node.store.indices, total)])]
