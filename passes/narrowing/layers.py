"""Narrows one product or one embedding, or says why not."""

from collections.abc import Mapping
from dataclasses import dataclass

from ..._base.encodings import BITS, GROUP, PANEL, Encoding, zero_of
from ..loops.domain import extents_of, order_loops, volume
from ..loops.expr import Expr, Rewriter, cast, load, substitute
from ..loops.index import ONE, ZERO, Var, unflatten
from ..loops.nodes import Contraction, Map, Node
from ..loops.quantised import QuantisedProduct, scale_at, step_of, whole_number, word_at
from ..step import Decline
from .sources import NO_WEIGHT, Sources, strided
from .storage import NarrowWeights

# With less, the padding to whole groups and panels would take more room than f32 does.
LEAST_DEPTH, FEWEST_COLUMNS = GROUP // 2, PANEL // 2
_FEWEST_TABLE_ROWS = 16
_SMALL_TABLE = 32
_MANY_PIXELS = 512
TABLES_KEEP_8_BITS = "an embedding and its tied head keep 8 bits"
_NOT_A_VIEW = Decline("it does not read its weight by fixed strides and sizes")


@dataclass(frozen=True)
class Narrowed:
    node: Node
    weight: str
    precision: str
    reason: str = ""  # Why that is wider than was asked for.
    ahead: tuple[Node, ...] = ()


def product_read(node: Contraction, sources: Sources) -> Expr | Decline:
    """The load by which a product reads its weight."""
    if sources.is_constant(node.lhs) and sources.is_constant(node.rhs):
        return Decline("it depends on weights alone")
    reads = [sources.weight(operand) for operand in (node.rhs, node.lhs)]
    return next((read for read in reads if read is not NO_WEIGHT), NO_WEIGHT)


def narrow_product(
    node: Contraction, precision: str, sources: Sources, weights: NarrowWeights, wider: Mapping[str, str]
) -> Narrowed | Decline:
    """`wider` has the weights that keep 8 bits at int4, each with the reason."""
    if isinstance(found := product_read(node, sources), Decline):
        return found
    read: Expr = found
    name, is_left = read.buffer.name, sources.is_constant(node.lhs)
    m, n, lhs = (node.n, node.m, node.rhs) if is_left else (node.m, node.n, node.lhs)
    k = tuple(loop for loop in node.k if loop.extent != 1) or node.k[-1:]
    is_shallow = node.k[-1].extent.example < LEAST_DEPTH

    def in_bf16(reason: str = "") -> Narrowed:
        narrow, other = _as_bf16(read, weights), cast(lhs, "bf16")
        node.lhs, node.rhs = (narrow, other) if is_left else (other, narrow)
        node.operand_dtype = "bf16"
        return Narrowed(node, name, "bf16", reason)

    if precision == "bf16":
        return in_bf16()
    if node.starts is not None:
        return in_bf16("no kernel of whole numbers takes groups of rows")
    if is_shallow and volume([m, *k]).example > sum(each.buffer.numel.example for each in lhs.loads):
        return in_bf16(f"whole numbers gain nothing on overlapping windows of under {LEAST_DEPTH} channels")
    own_batch = node.batch if node.batch in read.variables else Var("b", ONE)
    if volume([own_batch, n, *k]).static is None:
        return _NOT_A_VIEW
    if volume(k).example < LEAST_DEPTH or n.extent.example < FEWEST_COLUMNS:
        return Decline(f"it gains nothing below a depth of {LEAST_DEPTH} or {FEWEST_COLUMNS} columns")
    if node.is_convolution and _is_thin(m, n, k):
        return in_bf16("rounding so many pixels costs more than whole numbers save on so few channels")
    if is_shallow:
        # Patches that do not overlap are the rows of a plain product.
        loops, k = order_loops(k, [read.address]), (Var("k", volume(k)),)
        places = dict(zip(loops, unflatten(k[0].index, extents_of(loops)), strict=True))
        lhs, read = substitute(lhs, places), substitute(read, places)
    if (view := strided(read, [own_batch, n, *k])) is None:
        return _NOT_A_VIEW
    precision, shape = (
        "int8" if name in wider else precision,
        tuple(v.extent.example for v in (own_batch, n, *k)),
    )
    words, scales = weights.buffers(Encoding("", name, precision, shape, view[1], view[0]))
    place, bits = (own_batch.index, n.index, step_of(k)), BITS[precision]
    word, scale = word_at(words, *place, bits), scale_at(scales, *place)
    product = QuantisedProduct(
        node.batch, m, n, "f32", node.stores, k, bits, lhs, word, scale, origins=node.origins
    )
    product = with_batches_as_rows(product) if own_batch != node.batch else product
    return Narrowed(product, name, precision, wider.get(name, ""))


def _is_thin(m: Var, n: Var, k: tuple[Var, ...]) -> bool:
    """Whether it is pointwise, and too few products share each group that is rounded or scaled."""
    has_few_channels = n.extent.example < 2 * GROUP or k[0].extent.example <= GROUP
    return len(k) == 1 and (m.extent.static or _MANY_PIXELS) >= _MANY_PIXELS and has_few_channels


def with_batches_as_rows(node: QuantisedProduct) -> QuantisedProduct:
    rows = Var("rows", volume([node.batch, node.m]))
    node.rewrite(Rewriter({node.batch: rows.index // node.m.extent, node.m: rows.index % node.m.extent}))
    node.batch, node.m = Var("b", ONE), rows
    return node


def _as_bf16(read: Expr, weights: NarrowWeights) -> Expr:
    if read.buffer.dtype == "bf16":
        return read
    shape = tuple(size.example for size in read.buffer.shape)
    return load(weights.buffers(Encoding("", read.buffer.name, "bf16", shape))[0], read.indices)


def table_read(node: Map, sources: Sources) -> Expr | Decline:
    """The load by which an embedding reads a table that is worth narrowing."""
    value = node.stores[0].value
    if value.op != "load":
        return _NOT_A_VIEW
    read = sources.definition(value)
    if read.op != "load" or len(read.indices) != 2 or read.indices[1].lookups:
        return _NOT_A_VIEW
    if isinstance(whole := sources.weight(load(read.buffer, [ZERO, ZERO])), Decline):
        return whole
    rows, columns = (size.example for size in read.buffer.shape)
    if rows < _FEWEST_TABLE_ROWS or columns < LEAST_DEPTH:
        return Decline(f"it gains nothing below {_FEWEST_TABLE_ROWS} rows or {LEAST_DEPTH} columns")
    return read


def narrow_table(
    node: Map, precision: str, sources: Sources, weights: NarrowWeights, multiplied: set[str], largest: int
) -> Narrowed | Decline:
    """A table among `multiplied` is a product's weight too, and is looked up in that product's panels."""
    if isinstance(read := table_read(node, sources), Decline):
        return read
    name, (row, column) = read.buffer.name, read.indices
    if name not in multiplied and _SMALL_TABLE * read.buffer.numel.example < largest:
        return Decline("it is small beside the largest table, and would lose as much")
    reason = TABLES_KEEP_8_BITS if precision == "int4" else ""
    if precision == "bf16":
        value = _as_bf16(read, weights)
    else:
        precision, (rows, columns) = "int8", (size.example for size in read.buffer.shape)
        in_panels = name in multiplied
        values, scales = weights.buffers(
            Encoding("", name, precision, (1, rows, columns), (0, columns, 1), in_panels=in_panels)
        )
        if in_panels:
            whole = whole_number(word_at(values, ZERO, row, column, 8), column, 8)
            value = whole * scale_at(scales, ZERO, row, column)
        else:
            value = (cast(load(values, [row, column]), "f32") - zero_of(8)) * load(scales, [row])
    node.rewrite(Rewriter(exprs={node.stores[0].value: value}))
    return Narrowed(node, name, precision, reason)
