"""Matrix products and convolutions, by register tiles.

A short epilogue runs on each tile's registers. Any other runs over a block of sums in scratch memory.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from ..codegen.arithmetic import operation
from ..codegen.writer import Value
from ..loops.buffer import Buffer
from ..loops.domain import merge_loops, volume
from ..loops.expr import Expr, Rewriter, const, index_value, load, nonneg, substitute
from ..loops.index import ZERO, Index, Var, ceil_div, minimum
from ..loops.nodes import Store
from .elementwise import emit_map
from .emitter import CpuEmitter
from .matmul_plan import ProductPlanner
from .packed import Packed, flat_depth, row_and_step
from .packing import pack_panels, slack
from .plans import CpuProductPlan
from .prefetch import Prefetcher
from .row_groups import shared_groups
from .tile import Operand, Tile, each_tile, multiply


def emit_matmul(e: CpuEmitter, planner: ProductPlanner, plan: CpuProductPlan) -> None:
    _MatmulKernel(e, planner.node, plan, planner.tile(plan)).emit(planner.whole)


class _MatmulKernel:
    def __init__(self, e: CpuEmitter, node: Packed, plan: CpuProductPlan, tile: Tile) -> None:
        self._e, self._node, self._plan, self._tile = e, node, plan, tile
        self._prefetcher = Prefetcher(e, node, plan, tile)
        self._row_block = e.variable("rows", ceil_div(node.m.extent, plan.block_rows))
        self._column_block = e.variable("columns", ceil_div(node.n.extent, plan.block_columns))
        self._first_row = self._row_block.index * plan.block_rows
        self._first_column = self._column_block.index * plan.block_columns
        self._sums = e.scratch(plan.block_rows * plan.block_columns, node.dtype)
        # Which block the copy of each operand holds.
        self._held = e.scratch(1, "i64"), e.scratch(1, "i64")
        self._rows = self._columns = ZERO

    def emit(self, whole: Packed) -> None:
        e, node, plan = self._e, self._node, self._plan
        # One row at a time, the product is bound by memory, not by arithmetic.
        cycles = volume([node.batch, node.n, *node.k]) * (node.m.extent + 8) // (2 * self._tile.lanes)
        blocks = [self._row_block, self._column_block]
        units = [node.batch, *(reversed(blocks) if plan.by_columns else blocks)]
        for held in self._held:
            e.store(held, ZERO, e.constant(-1, "i64"))
        with (
            e.shared_run(units, cycles)
            if whole.starts is None
            else shared_groups(e, whole, plan.block_rows, self._row_block, self._column_block, cycles)
        ):
            self._rows = e.block(self._row_block.index, plan.block_rows, node.m.extent)
            self._columns = e.block(self._column_block.index, plan.block_columns, node.n.extent)
            lhs = self._copy_lhs() if plan.lhs_copy else node.lhs
            self._sum(lhs)
            if not plan.stores_from_registers:
                self._run_epilogue()

    def _run_epilogue(self) -> None:
        e, node, plan = self._e, self._node, self._plan
        row, column = e.variable("row", self._rows), e.variable("column", self._columns)
        place = Rewriter(
            {node.m: self._first_row + row.index, node.n: self._first_column + column.index},
            {node.result: load(self._sums, [row.index * plan.block_columns + column.index])},
        )
        emit_map(e, [row, column], [store.rewritten(place) for store in node.stores])

    @contextmanager
    def _unless_held(self, held: Buffer, block: Var) -> Iterator[None]:
        e = self._e
        batch = self._node.batch
        is_grouped = self._node.starts is not None  # Then the number of blocks differs between batches.
        number = (
            block.index * batch.extent + batch.index
            if is_grouped
            else batch.index * block.extent + block.index
        )
        wanted = e.value(index_value(number))
        with e.when(operation(e, "ne", e.load(held, ZERO), wanted)):
            e.store(held, ZERO, wanted)
            yield

    def _copy_lhs(self) -> Expr:
        """Copies the block's rows, unless the previous unit did. Returns how to read them."""
        e, node, plan = self._e, self._node, self._plan
        depth, row = volume(node.k).example, e.variable("row", self._rows)
        if plan.lhs_copy == "rows":
            # An odd number of cache lines keeps a tile's rows in different cache sets.
            pitch = (-(-depth // 16) | 1) * 16
            size, address = plan.block_rows * pitch, row.index * pitch + flat_depth(node.k)
        else:
            size, address = plan.block_rows * depth, flat_depth(node.k) * plan.block_rows + row.index
        copy = e.scratch(size, node.dtype)
        with self._unless_held(self._held[0], self._row_block):
            value = substitute(node.lhs, {node.m: self._first_row + row.index})
            emit_map(e, [row, *node.k], [Store(copy, (address,), value)])
        return substitute(load(copy, [address]), {row: node.m.index - self._first_row})

    def _sum(self, lhs: Expr) -> None:
        e, node, plan = self._e, self._node, self._plan
        if not plan.block_depth:
            self._sum_block(lhs, node.rhs, node.k)
            return
        element = e.variable("element", self._sums.numel)
        emit_map(e, [element], [Store(self._sums, (element.index,), const(0, node.dtype))])
        blocked = node.k[plan.blocked_loop]
        block = e.variable("block", ceil_div(blocked.extent, plan.block_depth))
        with e.nest([*node.k[: plan.blocked_loop], block]):
            part = e.variable("part", e.block(block.index, plan.block_depth, blocked.extent))
            place = Rewriter({blocked: block.index * plan.block_depth + part.index})
            self._sum_block(place(lhs), place(node.rhs), [part, *node.k[plan.blocked_loop + 1 :]])

    def _sum_block(self, lhs: Expr, rhs: Expr, depth: Sequence[Var]) -> None:
        e, node, plan, width = self._e, self._node, self._plan, self._tile.width
        panel = e.variable("panel", ceil_div(self._columns, width))
        if node.copies_rhs:
            column = e.variable("column", self._columns)
            panel_size = (plan.block_depth or depth[0].extent.example) * volume(depth[1:]).example * width
            copy = e.scratch(plan.block_columns // width * panel_size + slack(e, width), node.dtype)
            placed = substitute(rhs, {node.n: self._first_column + column.index})
            with e.scope() if plan.block_depth else self._unless_held(self._held[1], self._column_block):
                pack_panels(e, copy, width, panel_size, depth, column, placed)
            buffer, start = copy, panel.index * panel_size
        else:
            packed = substitute(rhs, {node.n: self._first_column + panel.index * width})
            buffer, start = packed.buffer, row_and_step(packed.address, depth)[0]
        row_start, row_step = row_and_step(lhs.address, depth)
        loops, merged = merge_loops(depth, [row_step])
        row_step = Rewriter(merged).index(row_step)

        def tile_at(columns: int, tile: Tile, first: Index) -> None:
            rows = [self._first_row + first + row for row in range(tile.rows)]
            if (node.m.extent % self._tile.rows).static is None:
                rows = [minimum(row, node.m.extent - 1) for row in rows]
            starts = [Rewriter({node.m: row}).index(row_start) for row in rows]
            if row_start.stride(node.m) is None or node.m.extent.static is None:
                starts = [e.size(each, 0, -(2**62)) for each in starts]
            left = self._first_column + panel.index * width
            self._prefetcher.for_epilogue(rows, left)

            def each_pass(at: Rewriter, steps: int) -> None:
                row, step = first + self._first_row * plan.by_columns, at.index(flat_depth(loops))
                self._prefetcher.next_rows(lhs, self._first_row + first, step, steps)
                if node.copies_rhs:
                    self._prefetcher.source_panel(rhs, depth[0], left, row, step, steps)
                else:
                    self._prefetcher.packed_panel(buffer, start, row, volume(loops), step, steps)

            multiply(
                e,
                tile,
                loops,
                Operand(lhs.buffer, starts, row_step),
                Operand(
                    buffer, [start + n * tile.lanes for n in range(tile.vectors)], flat_depth(loops) * width
                ),
                self._sums,
                [(first + row) * plan.block_columns + panel.index * width for row in range(tile.rows)],
                accumulate=plan.block_depth > 0,
                each_pass=each_pass,
                finish=partial(self._finish, tile, first, left, columns)
                if plan.stores_from_registers
                else None,
            )

        def tiles_like(tile: Tile, columns: int) -> list[Value]:
            each_tile(e, tile, self._rows, node.m.extent, partial(tile_at, columns))
            return []

        whole = partial(tiles_like, self._tile, width)
        rest = (node.n.extent % width).static or width
        last = partial(tiles_like, self._tile.cut_to(rest), rest)
        with e.nest([panel]):
            if rest == width or (self._tile.cut_to(rest) == self._tile and not plan.stores_from_registers):
                whole()
            elif node.n.extent == rest:
                last()
            else:
                is_whole = nonneg(node.n.extent - self._first_column - (panel.index + 1) * width)
                e.branch(e.value(is_whole), whole, last)

    def _finish(self, tile: Tile, first: Index, left: Index, columns: int, sums: list[Value]) -> None:
        e, node = self._e, self._node
        is_whole = (node.m.extent % self._tile.rows).static is not None
        for row in range(tile.rows):
            m = self._first_row + first + row
            with e.scope() if is_whole or not row else e.when(e.value(nonneg(node.m.extent - 1 - m))):
                for vector, width in enumerate(tile.widths):
                    start, total = vector * tile.lanes, e.wrap(sums[row * tile.vectors + vector])
                    with e.vector(width, min(columns - start, width)) as lane:
                        place = Rewriter({node.m: m, node.n: left + start + lane}, {node.result: total})
                        e.store_all([store.rewritten(place) for store in node.stores])
