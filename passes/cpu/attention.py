"""Attention in one kernel. Each block of keys and values is packed, for tiles of queries to multiply."""

from contextlib import AbstractContextManager, nullcontext

from ..codegen.writer import Value
from ..loops.buffer import Buffer
from ..loops.domain import volume
from ..loops.expr import FALSE, Expr, Rewriter, apply, index_value, load, substitute
from ..loops.index import Index, Var, as_index, ceil_div, minimum
from ..loops.nodes import Dot, Store
from ..schedule.visibility import visibility
from .attention_plan import AttentionPlanner, rounded
from .elementwise import emit_map
from .emitter import CpuEmitter
from .masking import are_ordinary, visible_keys
from .packing import pack_panels, slack
from .plans import CpuAttentionPlan
from .running_softmax import RunningSoftmax
from .tile import Operand, Tile, each_tile, multiply


def emit_attention(e: CpuEmitter, planner: AttentionPlanner, plan: CpuAttentionPlan) -> None:
    AttentionKernel(e, planner, plan).emit()


class AttentionKernel(RunningSoftmax):
    def __init__(self, e: CpuEmitter, planner: AttentionPlanner, plan: CpuAttentionPlan) -> None:
        node, dtype = planner.node, planner.node.dtype
        self._score_tile, self._value_tile = planner.tiles(plan)
        self._queries, self._is_gradient = plan.queries, planner.is_gradient
        self._dots = [self._as_multiplied(dot) for dot in node.dots]
        self._visibility = visibility(node) if self._is_gradient else None
        is_online = ceil_div(node.key.extent, plan.keys) != 1 or self._visibility is not None
        width = rounded(node.n.extent.example, self._value_tile.width)
        super().__init__(e, node, plan.queries, self._score_tile.rows, plan.keys, width, is_online)
        self._depths = [dot.depth.extent.example for dot in self._dots]
        self._query_copies = [e.scratch(self._queries * depth, dtype) for depth in self._depths]
        spare = slack(e, self._score_tile.width)
        self._key_copies = [e.scratch(self._keys * depth + spare, dtype) for depth in self._depths]
        self._value_copy = e.scratch(self._keys * self._width + slack(e, self._value_tile.width), dtype)
        self._products = [
            self._scores,
            *(e.scratch(self._tile_rows * self._pitch, dtype) for _ in self._dots[1:]),
        ]
        self._hidden = planner.hidden if plan.skips_hidden_keys else None

    def _as_multiplied(self, dot: Dot) -> Dot:
        return dot

    def _steps(self, key: Var) -> Var:
        """Of the product with the values, for these keys."""
        return key

    def _pack_keys(self, copy: Buffer, depth: Var, key: Var, keys: Expr) -> None:
        width = self._score_tile.width
        pack_panels(self._e, copy, width, depth.extent.example * width, [depth], key, keys)

    def _pack_values(self, key: Var, values: Expr) -> None:
        width = self._value_tile.width
        pack_panels(self._e, self._value_copy, width, self._keys * width, [key], self._node.n, values)

    def _numbers_in(self, copied: Expr) -> list[Expr]:
        return [copied]

    def emit(self) -> None:
        e, node = self._e, self._node
        query_block = e.variable("queries", ceil_div(node.m.extent, self._queries))
        key_block = e.variable("keys", ceil_div(node.key.extent, self._keys))
        pairs = volume([node.batch, node.key]) * (node.m.extent + 8)
        cycles = pairs * (sum(self._depths) + self._width + 32) // (2 * e.machine.lanes)
        with e.shared_run([node.batch, query_block], cycles):
            row = e.variable("row", e.block(query_block.index, self._queries, node.m.extent))
            first = query_block.index * self._queries
            for dot, copy in zip(self._dots, self._query_copies, strict=True):
                queries = substitute(dot.queries, {node.m: first + row.index})
                place = row.index * dot.depth.extent + dot.depth.index
                emit_map(e, [row, dot.depth], [Store(copy, (place,), queries)])
            self._start()
            keys = key_block.index * self._keys, (key_block.index + 1) * self._keys
            with e.nest([key_block]), self._if_seen(first, row.extent, *keys):
                self._attend(first, row.extent, key_block)
            self._finish(first, row, normalises=not self._is_gradient)

    def _if_seen(
        self, first_row: Index, rows: Index, first_key: Index, end: Index
    ) -> AbstractContextManager[None]:
        """A gradient passes over the keys that positions hide from all of these rows."""
        e, node = self._e, self._node
        if self._visibility is None:
            return nullcontext()
        row, span = e.variable("row", rows), self._visibility.seen
        overlaps = (span.first < index_value(end)) & (span.end > index_value(first_key))
        sees = substitute(overlaps, {node.m: first_row + row.index})
        (is_seen,) = e.fold(row, [e.value(FALSE)], lambda so_far: [e.value(e.wrap(so_far[0]) | sees)])
        return e.when(is_seen)

    def _attend(self, first_query: Index, queries: Index, key_block: Var) -> None:
        e, node = self._e, self._node
        key = e.variable("key", e.block(key_block.index, self._keys, node.key.extent))
        place = Rewriter({node.key: key_block.index * self._keys + key.index})
        for dot, copy in zip(self._dots, self._key_copies, strict=True):
            self._pack_keys(copy, dot.depth, key, place(dot.keys))
        self._pack_values(key, place(node.values))

        may_skip = FALSE
        if self._hidden is not None:
            corner = substitute(place(self._hidden), {node.m: first_query, key: key.extent - 1})
            (ordinary,) = e.branch(
                e.value(corner), lambda: [self._has_ordinary_copies(queries, key)], lambda: [e.value(FALSE)]
            )
            may_skip = e.wrap(ordinary)

        def product(
            tile: Tile,
            depth: Var,
            lhs: Operand,
            copy: Buffer,
            size: int,
            columns: Index,
            target: Buffer,
            starts: list[Index],
        ) -> None:
            panel = e.variable("panel", ceil_div(columns, tile.width))
            vectors = [panel.index * size * tile.width + n * tile.lanes for n in range(tile.vectors)]
            rhs, starts = (
                Operand(copy, vectors, depth.index * tile.width),
                [s + panel.index * tile.width for s in starts],
            )
            with e.nest([panel]):
                multiply(e, tile, [depth], lhs, rhs, target, starts, self._is_online and target is self._sums)

        def tile_at(tile: Tile, first: Index) -> None:
            is_whole = (node.m.extent % self._score_tile.rows).static is not None
            row = e.variable(
                "row", tile.rows if is_whole else e.size(minimum(queries - first, tile.rows), tile.rows)
            )
            at, seen = Rewriter({node.m: first_query + first + row.index}), key
            width = e.machine.lanes_of(node.dtype) * (2 if key.extent.example > 8 * e.machine.lanes else 1)
            if self._hidden is not None:
                seen = e.variable("key", visible_keys(e, at(place(self._hidden)), row, key, width, may_skip))
            score, weight = (substitute(at(place(x)), {key: seen.index}) for x in (node.score, node.weight))

            rows = range(tile.rows)
            score_rows = [as_index(row * self._pitch) for row in rows]
            for n, (dot, depth) in enumerate(zip(self._dots, self._depths, strict=True)):
                lhs = Operand(self._query_copies[n], [(first + row) * depth for row in rows], dot.depth.index)
                keys, products = self._key_copies[n], self._products[n]
                product(tile, dot.depth, lhs, keys, depth, seen.extent, products, score_rows)
            if self._is_gradient:
                self._weigh_gradient(row, seen, apply("exp", score) * weight, width)
            else:
                self._weigh(row, first + row.index, seen, score, weight, width)
            step, sums = self._steps(seen), [(first + r) * self._width for r in rows]
            lhs = Operand(self._scores, score_rows, step.index)
            value_tile = self._value_tile.with_rows(tile.rows)
            product(value_tile, step, lhs, self._value_copy, self._keys, node.n.extent, self._sums, sums)

        def unless_hidden(tile: Tile, first: Index) -> None:
            rows, first_key = minimum(queries - first, tile.rows), key_block.index * self._keys
            with self._if_seen(first_query + first, rows, first_key, first_key + self._keys):
                tile_at(tile, first)

        each_tile(e, self._score_tile, queries, node.m.extent, unless_hidden)

    def _has_ordinary_copies(self, queries: Index, key: Var) -> Value:
        """Leaves out the ends of short panels, which hold anything."""
        e, node = self._e, self._node
        element, steps = e.variable("element", queries * self._depths[0]), self._steps(key).extent
        runs = [([element], load(self._query_copies[0], [element.index]))]
        for copy, width, columns, depth, pitch in (
            (
                self._key_copies[0],
                self._score_tile.width,
                key.extent,
                self._dots[0].depth.extent,
                self._depths[0],
            ),
            (self._value_copy, self._value_tile.width, node.n.extent, steps, self._keys),
        ):
            panel, step = e.variable("panel", columns // width), e.variable("step", depth)
            whole, rest = e.variable("element", depth * width), e.variable("column", columns % width)
            runs += [
                ([panel, whole], load(copy, [panel.index * pitch * width + whole.index])),
                ([step, rest], load(copy, [(panel.extent * pitch + step.index) * width + rest.index])),
            ]
        return are_ordinary(e, [(loops, each) for loops, copied in runs for each in self._numbers_in(copied)])

    def _weigh_gradient(self, row: Var, key: Var, weight: Expr, width: int) -> None:
        e = self._e

        def weight_at(position: Index, _: list[Value]) -> list[Value]:
            dots = (load(products, [row.index * self._pitch + position]) for products in self._products)
            slots = dict(zip((dot.slot for dot in self._dots), dots, strict=True))
            self._put(row, position, e.value(Rewriter({key: position}, slots)(weight)))
            return []

        with e.nest([row]):
            e.vector_fold(key.extent, width, [], weight_at)
