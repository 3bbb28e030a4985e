"""Matrix products, and convolutions as matrix products over their windows."""

from collections.abc import Sequence

from ..loops import dtypes
from ..loops.buffer import Buffer
from ..loops.domain import indices_of, variables_for
from ..loops.expr import Expr, load, slot
from ..loops.functions import combine
from ..loops.index import ONE, Index, Var, product, unflatten
from ..loops.nodes import Contraction, Store
from .builder import Indices, LoopBuilder, Rule, Tensor, Unsupported, element
from .views import padded


def _matmul(b: LoopBuilder, x: Tensor, y: Tensor, *_: object) -> Tensor:
    *batches, rows, depth = x.shape
    columns = y.shape[-1]
    dtype = dtypes.computed(b.dtype)
    # A dot product for each element has nothing to gain from a register tile.
    if not dtypes.is_float(dtype) or columns == 1 or depth == 1 or product([*b.shape, depth]) == 0:

        def term(i: Indices, r: Indices) -> Expr:
            return combine("mul", x.at([*i[:-1], r[0]]), y.at([*i[:-2], r[0], i[-1]]))

        sums = b.reduce("add", b.shape, [depth], dtype, term)
        return b.map(lambda i: element(sums, i, b.dtype))
    batch, m, n, k = Var("b", product(batches)), Var("m", rows), Var("n", columns), Var("k", depth)
    leading = [batch.index] * len(batches)
    result = Buffer(b.shape, b.dtype)
    store = Store(result, (*leading, m.index, n.index), slot("result", dtype))
    lhs, rhs = x.at([*leading, m.index, k.index]), y.at([*leading, k.index, n.index])
    b.add(Contraction(batch, m, n, dtype, [store], (k,), lhs, rhs, operand_dtype=x.dtype))
    return Tensor.of(result)


def _per_axis(values: Sequence[int], rank: int) -> list[int]:
    return list(values) * (rank if len(values) == 1 else 1)


def _convolution(
    b: LoopBuilder,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    strides: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    _: object,
    groups: int | Index,
) -> Tensor:
    if transposed:
        raise Unsupported("it is transposed")
    images, _, *space = x.shape
    filters, depth, *window = weight.shape
    output_size, per_group = b.shape[2:], filters // groups
    strides, padding, dilation = (_per_axis(values, len(space)) for values in (strides, padding, dilation))
    grown = [size + 2 * amount for size, amount in zip(space, padding, strict=True)]
    source = padded(b, x, [0, 0, *padding], [*x.shape[:2], *grown], 0)
    dtype = dtypes.computed(b.dtype)
    channels_last = (0, *range(2, x.rank), 1)

    def read(image: Index, channel: Index, place: Indices, taps: Indices) -> Expr:
        steps = zip(place, strides, taps, dilation, strict=True)
        return source.at([image, channel, *(p * stride + tap * gap for p, stride, tap, gap in steps)])

    if not dtypes.is_float(dtype) or product([*b.shape, depth]) == 0 or (depth == 1 and groups != 1):
        # Channels are the vector axis, so each tap's weights must lie side by side.
        by_tap = b.fill(Buffer(weight.shape, dtype, order=(*range(1, x.rank), 0)), weight.at)

        def term(i: Indices, r: Indices) -> Expr:
            channel = i[1] // per_group * depth + r[0]
            return combine("mul", read(i[0], channel, i[2:], r[1:]), load(by_tap, [i[1], *r]))

        sums = b.reduce("add", b.shape, [depth, *window], dtype, term)
        if bias is None:
            return b.map(lambda i: element(sums, i, b.dtype))
    else:
        group, m, n = Var("b", ONE * groups), Var("m", product([images, *output_size])), Var("n", per_group)
        taps, channel = variables_for(window, "t"), Var("k", depth)
        image, *place = unflatten(m.index, [images, *output_size])
        filter_index = group.index * per_group + n.index
        result = Buffer(b.shape, b.dtype, order=channels_last)
        store = Store(result, (image, filter_index, *place), slot("result", dtype))
        lhs = read(image, group.index * depth + channel.index, place, indices_of(taps))
        rhs = weight.at([filter_index, channel.index, *indices_of(taps)])
        sliding = output_size if set(strides) == set(dilation) == {1} else ()
        k = (*taps, channel)
        b.add(
            Contraction(
                group, m, n, dtype, [store], k, lhs, rhs, sliding, operand_dtype=x.dtype, is_convolution=True
            )
        )
        sums = Tensor.of(result)
    return b.map(lambda i: sums.at(i) if bias is None else sums.at(i) + element(bias, [i[1]], dtype))


RULES: dict[str, Rule] = {
    "aten.mm": _matmul,
    "aten.mm.dtype": _matmul,
    "aten.bmm": _matmul,
    "aten.bmm.dtype": _matmul,
    "aten.convolution": _convolution,
}
