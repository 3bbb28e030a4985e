"""Products in which each run of rows has a matrix of its own, as a mixture of experts has."""

from ..loops import dtypes
from ..loops.buffer import Buffer
from ..loops.expr import cast, const, index_value, lookup, slot
from ..loops.functions import combine
from ..loops.index import Var, product
from ..loops.nodes import Contraction, Store
from .builder import LoopBuilder, Rule, Tensor, element


def _grouped_mm(b: LoopBuilder, x: Tensor, matrices: Tensor, starts: Tensor) -> Tensor:
    (rows, depth), (groups, _, columns) = x.shape, matrices.shape
    dtype = dtypes.computed(b.dtype)
    if product([*b.shape, depth]) == 0:
        return b.map(lambda _: const(0, b.dtype))
    if rows == 1 or not dtypes.is_float(dtype):
        # A row uses each weight of its own matrix once, so a tile would gain nothing.
        begun = b.reduce(
            "add", [rows], [groups], "i64", lambda i, r: cast(starts.at(r) <= index_value(i[0]), "i64")
        )
        sums = b.reduce(
            "add",
            b.shape,
            [depth],
            dtype,
            lambda i, r: combine(
                "mul", x.at([i[0], r[0]]), matrices.at([lookup(begun.at(i[:1]) - 1, groups), r[0], i[1]])
            ),
        )
        return b.map(lambda i: element(sums, i, b.dtype))
    group, m, n, k = Var("b", groups), Var("m", rows), Var("n", columns), Var("k", depth)
    result = Buffer(b.shape, b.dtype)
    store = Store(result, (m.index, n.index), slot("result", dtype))
    lhs, rhs = x.at([m.index, k.index]), matrices.at([group.index, k.index, n.index])
    start = starts.at([group.index]) if groups != 1 else None
    b.add(Contraction(group, m, n, dtype, [store], (k,), lhs, rhs, operand_dtype=x.dtype, starts=start))
    return Tensor.of(result)


RULES: dict[str, Rule] = {"fxkiln.grouped_mm": _grouped_mm}
