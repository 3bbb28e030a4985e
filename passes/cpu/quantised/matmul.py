"""Products and convolutions of whole numbers, by register tiles. The weights are read as they are stored."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial, reduce
from itertools import product

from ...._base.encodings import GROUP, PANEL
from ...codegen.arithmetic import convert, operation, reinterpret
from ...codegen.writer import Value
from ...loops import dtypes
from ...loops.domain import extents_of, indices_of, volume
from ...loops.expr import TRUE, Expr, Rewriter, cast, index_value, load, nonneg, substitute
from ...loops.index import ZERO, Index, Var, ceil_div, flatten, minimum
from ...loops.nodes import Store
from ...loops.quantised import groups_of, is_byte
from ..elementwise import emit_map
from ..emitter import CpuEmitter
from ..machine import CACHE_LINE_BYTES
from ..packed import row_and_step
from ..prefetch import prefetch_epilogue
from ..tile import Operand, Tile, each_tile, multiply_add
from .engines import Group
from .nodes import BINARY_BIAS, SCALE, block_of, blocks_for
from .plan import CpuQuantisedPlan, QuantisedPlanner
from .rounding import round_lines

_SMALLEST_PREFETCHED_BYTES = 64 << 10
_GROUPS_AHEAD = 24


def emit_quantised(e: CpuEmitter, planner: QuantisedPlanner, plan: CpuQuantisedPlan) -> None:
    _Kernel(e, planner, plan).emit()


def _add_scaled(totals: list[Value], group: Group, scales: Callable[[], list[Value]] | None) -> list[Value]:
    """`scales` loads those of the weights, if each group has its own."""
    e, sums, updated = group.e, group.sums(), list[Value]()
    own = scales() if scales else None
    for row in group.rows:
        factor = group.block(row, SCALE, None)
        for vector, whole in enumerate(sums[row]):
            scale = factor if own is None else operation(e, "mul", own[vector], factor)
            total = totals[len(updated)]
            updated.append(multiply_add(e, group.tile.instruction, convert(e, whole, "f32"), scale, total))
    return updated


def _add_half(totals: list[Value], half: Group) -> list[Value]:
    e = half.e
    terms = (
        operation(e, "sub", reinterpret(e, raised, "f32"), half.block(row, SCALE, None))
        for row, sums in enumerate(half.sums())
        for raised in sums
    )
    return [operation(e, "add", total, term) for total, term in zip(totals, terms, strict=True)]


class _Kernel:
    def __init__(self, e: CpuEmitter, planner: QuantisedPlanner, plan: CpuQuantisedPlan) -> None:
        node = planner.node
        self._e, self._node, self._plan, self._tile = e, node, plan, planner.tile(plan)
        self._row_block = e.variable("rows", ceil_div(node.m.extent, plan.block_rows))
        self._column_block = e.variable("columns", ceil_div(node.n.extent, plan.block_columns))
        self._first_row = self._row_block.index * plan.block_rows
        self._first_column = self._column_block.index * plan.block_columns
        self._sums = e.scratch(plan.block_rows * plan.block_columns, "f32")
        self._held = e.scratch(1, "i64")  # Which block of rows this thread has rounded.
        self._groups = planner.groups
        self._group = e.variable("group", groups_of(node.k[-1]))
        self._depth = [*node.k[:-1], self._group]
        self._at_group = Rewriter({node.k[-1]: self._group.index * GROUP})
        self._rows = self._columns = ZERO

    def emit(self) -> None:
        e, node, plan = self._e, self._node, self._plan
        # One row at a time, the product is bound by memory, not by arithmetic.
        cycles = volume([node.batch, node.n, *node.k]) * (node.m.extent + 8) // (6 * self._tile.lanes)
        blocks = [self._row_block, self._column_block]
        e.store(self._held, ZERO, e.constant(-1, "i64"))
        with e.shared_run([node.batch, *(reversed(blocks) if plan.by_columns else blocks)], cycles):
            self._rows = e.block(self._row_block.index, plan.block_rows, node.m.extent)
            self._columns = e.block(self._column_block.index, plan.block_columns, node.n.extent)
            lhs = self._at_group(node.lhs if node.reads_blocks else self._round_lhs())
            strip = e.variable("strip", ceil_div(self._columns, self._tile.width))
            with e.nest([strip]):
                each_tile(
                    e,
                    self._tile,
                    self._rows,
                    node.m.extent,
                    lambda tile, first: self._sum_tile(lhs, tile, first, strip.index * tile.width),
                )
            self._finish_block()

    def _round_lhs(self) -> Expr:
        """Rounds the block's rows, unless the previous unit did. Returns how to read them."""
        e, node = self._e, self._node
        row = e.variable("row", self._rows)
        layout = blocks_for([ZERO + self._plan.block_rows, *extents_of(node.k)], node.block)
        copy = e.scratch(layout.numel.example, "f32")
        address = layout.address(block_of([row.index, *indices_of(node.k)]))
        wanted = e.value(index_value(node.batch.index * self._row_block.extent + self._row_block.index))
        with e.when(operation(e, "ne", e.load(self._held, ZERO), wanted)):
            e.store(self._held, ZERO, wanted)
            value = substitute(node.lhs, {node.m: self._first_row + row.index})
            round_lines(e, [*node.k[:-1], row], node.k[-1], Store(copy, (address,), value), node.block)
        return substitute(load(copy, [address]), {row: node.m.index - self._first_row})

    def _row_starts(self, start: Index, tile: Tile, first: Index) -> list[Index]:
        e, m = self._e, self._node.m
        rows = [self._first_row + first + row for row in range(tile.rows)]
        if (m.extent % self._tile.rows).static is None:
            rows = [minimum(row, m.extent - 1) for row in rows]
        starts = [Rewriter({m: row}).index(start) for row in rows]
        is_plain = start.stride(m) is not None and m.extent.static is not None
        return starts if is_plain else [e.size(each, 0, -(2**62)) for each in starts]

    def _columns_of(self, tile: Tile, left: Index) -> list[Index]:
        """The first of each vector. One that lies past the last panel repeats another."""
        e, lanes = self._e, tile.lanes
        count = ceil_div(self._node.n.extent, PANEL) * (PANEL // lanes)
        vectors = [(self._first_column + left) // lanes + vector for vector in range(tile.vectors)]
        if count % tile.vectors != 0:
            vectors = [e.let("vector", minimum(vector, count - 1), count) for vector in vectors]
        return [vector * lanes for vector in vectors]

    def _sum_tile(self, lhs: Expr, tile: Tile, first: Index, left: Index) -> None:
        e, node, lanes = self._e, self._node, tile.lanes
        start, step = row_and_step(lhs.address, self._depth)
        starts, columns = self._row_starts(start, tile, first), self._columns_of(tile, left)
        words = node.word.buffer
        panels = [words.address([node.word.indices[0], c // PANEL, ZERO, c % PANEL]) for c in columns]
        group = flatten(indices_of(self._depth), extents_of(self._depth))
        rows = [self._first_row + first + row for row in range(tile.rows)]
        prefetch_epilogue(e, node, rows, self._first_column + left, tile.width)
        if node.writes_blocks:
            self._prefetch_blocks(rows, self._first_column + left)

        def read(blocks: Operand, row: int, word: int, count: int | None) -> Value:
            with e.vector(count or lanes) as each:
                return e.load(blocks.buffer, blocks.starts[row] + blocks.step + word + (each if count else 0))

        def stored(vector: int, word: int) -> Value:
            return e.load(words, panels[vector] + (group * node.bits + word) * PANEL + lane)

        def scales() -> list[Value]:
            placed = (substitute(self._at_group(node.scale), {node.n: c + lane}) for c in columns)
            return [e.broadcast(e.value(each), lanes) for each in placed]

        def add_group(blocks: Operand, length: int, totals: list[Value]) -> list[Value]:
            self._prefetch(columns, first, group)
            whole = Group(e, tile, node.bits, length, node.has_headroom, partial(read, blocks), stored)
            if node.has_binary_scales:
                return reduce(_add_half, whole.halves(), totals)
            return _add_scaled(totals, whole, scales if node.has_group_scales else None)

        def loops(remaining: Sequence[Var], totals: list[Value]) -> list[Value]:
            if len(remaining) == 1:
                blocks = Operand(lhs.buffer, starts, step).along(e, self._group)
                whole, rest = divmod(node.k[-1].extent.example, GROUP)
                if whole:
                    totals = e.fold(self._group, totals, partial(add_group, blocks, GROUP), 0, whole)
                if rest:
                    totals = e.fold(self._group, totals, partial(add_group, blocks, rest), whole)
                return totals
            inner = partial(loops, remaining[1:])
            if node.is_inside is None or remaining[0] != node.k[0]:
                return e.fold(remaining[0], totals, inner)
            is_needed = reduce(Expr.__or__, (substitute(node.is_inside, {node.m: row}) for row in rows))
            return e.fold(
                remaining[0],
                totals,
                lambda kept: e.branch(e.value(is_needed), partial(inner, kept), lambda: kept),
            )

        with e.vector(lanes) as lane:
            totals = loops(self._depth, [e.constant(0, "f32", lanes)] * (tile.rows * tile.vectors))
            factors = [e.constant(1, "f32")] * tile.vectors if node.has_group_scales else scales()
            unit = 2.0 ** (BINARY_BIAS if node.has_binary_scales else node.bits - 8)
            results = [
                e.wrap(total) * (e.wrap(factors[place % tile.vectors]) * unit)
                for place, total in enumerate(totals)
            ]
            for row, vector in product(range(tile.rows), range(tile.vectors)):
                self._put(results[row * tile.vectors + vector], first + row, left + vector * lanes, lane)

    def _put(self, result: Expr, row: Index, column: Index, lane: Index) -> None:
        """One vector, at its place in the block."""
        e, node = self._e, self._node
        own = row * self._plan.block_columns + column + lane
        if not self._plan.stores_from_registers:
            e.store(self._sums, own, e.value(result))
            return
        m, n, inside = self._first_row + row, self._first_column + column, TRUE
        if (node.m.extent % self._tile.rows).static is None:
            inside &= nonneg(node.m.extent - 1 - m)
        if node.n.extent % self._tile.width != 0 and column % self._tile.width != 0:
            inside &= nonneg(node.n.extent - 1 - n)
        place = Rewriter({node.m: m, node.n: n + lane}, {node.result: result})
        with nullcontext() if inside is TRUE else e.when(e.value(inside)):
            e.store_all(self._epilogue(place, own))

    def _prefetch(self, columns: Sequence[Index], first: Index, group: Index) -> None:
        """While the tiles pass over some panels, each fetches its part of those that follow."""
        e, node, tile = self._e, self._node, self._tile
        if node.word.buffer.nbytes.example < _SMALLEST_PREFETCHED_BYTES:
            return
        tiles = -(-min(self._plan.block_rows, max(node.m.extent.example, 1)) // tile.rows)
        count = max(tile.width // PANEL, 1)
        is_one_stream = tiles == 1 and tile.width == PANEL
        for read in [node.word, *(node.scale.loads if node.has_group_scales else ())]:
            size = dtypes.SIZES[read.buffer.dtype]
            start = Rewriter({node.n: columns[0], **dict.fromkeys(node.k, ZERO)}).index(read.address)
            panel = read.buffer.shape[2].example * PANEL
            share = -(-panel // (self._groups * tiles))
            own = (first // tile.rows * self._groups + group) * share
            aheads = [_GROUPS_AHEAD * share] if is_one_stream else [(count + n) * panel for n in range(count)]
            for ahead, offset in product(aheads, range(0, share, CACHE_LINE_BYTES // size)):
                e.prefetch(read.buffer, start + ahead + own + offset, 1 if is_one_stream else 2)

    def _prefetch_blocks(self, rows: Sequence[Index], left: Index) -> None:
        """By their last words: the line of a block's first word came with the block before it."""
        node, store = self._node, self._node.stores[-1]
        for row, column in product(rows, range(0, self._tile.width, GROUP)):
            start = Rewriter({node.m: row, node.n: left + column}).index(store.address)
            self._e.prefetch(store.buffer, start + store.buffer.shape[-1] - 1)

    def _epilogue(self, place: Rewriter, own: Index) -> list[Store]:
        """A value that is to be rounded waits in scratch memory, at `own`."""
        *others, last = (store.rewritten(place) for store in self._node.stores)
        return [*others, Store(self._sums, (own,), last.value) if self._node.writes_blocks else last]

    def _finish_block(self) -> None:
        e, node = self._e, self._node
        row, column = e.variable("row", self._rows), e.variable("column", self._columns)
        address = row.index * self._plan.block_columns + column.index
        own = load(self._sums, [address])
        variables = {node.m: self._first_row + row.index, node.n: self._first_column + column.index}
        place = Rewriter(variables, {node.result: own})
        if not self._plan.stores_from_registers:
            emit_map(e, [row, column], self._epilogue(place, address))
        if node.writes_blocks:
            last = node.stores[-1].rewritten(place)
            value = cast(cast(own, "i8"), "f32") if is_byte(last.value) else own
            round_lines(e, [row], column, Store(last.buffer, last.indices, value), last.buffer.shape[-1])
