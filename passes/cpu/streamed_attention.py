"""Attention for a few queries, as in decoding. Packing its keys would cost more than using them."""

import math
from collections.abc import Iterator, Sequence

from ..codegen.planner import Planner, unless_multiple
from ..codegen.writer import Value
from ..loops import dtypes
from ..loops.expr import Expr, Rewriter, apply, load, substitute
from ..loops.index import ZERO, Index, Var, ceil_div, maximum, minimum
from ..loops.nodes import Attention, AttentionGradient, Store
from .elementwise import emit_map
from .emitter import CpuEmitter
from .machine import CACHE_LINE_BYTES, Machine
from .plans import CpuStreamPlan
from .running_softmax import RunningSoftmax

MOST_QUERIES = 16
_FEWEST_LANES = 4
# Of a block of keys and its values, which should stay in the level-1 cache for each tile of queries.
_BLOCK_BYTES = 16 << 10
_MOST_ROWS, _MOST_KEYS = 4, 1024


def _lanes(node: Attention, machine: Machine) -> int:
    return math.gcd(machine.lanes_of(node.dtype), node.depth.extent.example, node.n.extent.example)


def _stored(value: Expr, along: Var) -> Expr | None:
    """The one load that varies along this loop, if its elements are consecutive."""
    loads = [found for found in value.loads if along in found.variables]
    return loads[0] if len(loads) == 1 and loads[0].address.stride(along) == 1 else None


def is_streamed(node: Attention, machine: Machine) -> bool:
    if isinstance(node, AttentionGradient) or not 0 < (node.m.extent.static or 0) <= MOST_QUERIES:
        return False
    in_rows = _stored(node.keys, node.depth) is not None and _stored(node.values, node.n) is not None
    # Where the keys are as few as the queries, there is no stream to speak of.
    return (
        in_rows
        and _lanes(node, machine) >= _FEWEST_LANES
        and (node.key.extent.static or math.inf) > MOST_QUERIES
    )


class StreamPlanner(Planner[CpuStreamPlan]):
    plan_type = CpuStreamPlan

    def __init__(self, node: Attention, machine: Machine) -> None:
        self.node, self.machine, self.lanes = node, machine, _lanes(node, machine)

    def proposals(self) -> Iterator[CpuStreamPlan]:
        node, queries = self.node, self.node.m.extent.example
        rows = -(-queries // -(-queries // _MOST_ROWS))
        stored = _stored(node.keys, node.depth)
        assert stored is not None
        length = (node.depth.extent + node.n.extent).example * dtypes.SIZES[stored.buffer.dtype]
        keys = min(max(_BLOCK_BYTES // length // self.lanes, 2) * self.lanes, _MOST_KEYS // 4)
        for factor in (1, 2, 4):
            yield CpuStreamPlan(tile_rows=rows, keys=keys * factor)
        yield CpuStreamPlan(tile_rows=-(-rows // 2), keys=keys)

    def objections(self, plan: CpuStreamPlan) -> Iterator[str]:
        yield from unless_multiple(plan, "keys", self.lanes)
        if plan.tile_rows > _MOST_ROWS or plan.keys > _MOST_KEYS:
            yield f"a tile can have at most {_MOST_ROWS} rows, and a block {_MOST_KEYS} keys"


def emit_streamed(e: CpuEmitter, planner: StreamPlanner, plan: CpuStreamPlan) -> None:
    _StreamedKernel(e, planner, plan).emit()


class _StreamedKernel(RunningSoftmax):
    def __init__(self, e: CpuEmitter, planner: StreamPlanner, plan: CpuStreamPlan) -> None:
        node = planner.node
        self._queries, self._depth, self._lanes = (
            node.m.extent.example,
            node.depth.extent.example,
            planner.lanes,
        )
        super().__init__(
            e, node, self._queries, plan.tile_rows, plan.keys, node.n.extent.example, is_online=True
        )
        self._query_copy = e.scratch(self._queries * self._depth, node.dtype)

    def emit(self) -> None:
        e, node = self._e, self._node
        share = ceil_div(node.key.extent, node.parts * self._lanes) * self._lanes
        cycles = node.batch.extent * share * (self._queries + 2) * (self._depth + self._width) // self._lanes
        with e.shared_run([node.batch], cycles):
            row = e.variable("row", self._queries)
            copy = Store(
                self._query_copy,
                (row.index * self._depth + node.depth.index,),
                substitute(node.queries, {node.m: row.index}),
            )
            emit_map(e, [row, node.depth], [copy])
            self._start()
            first = e.size(node.batch.index % node.parts * share, 0)
            count = e.size(maximum(minimum(node.key.extent - first, share), 0), share.example)
            block = e.variable("keys", ceil_div(count, self._keys))
            with e.nest([block]):
                key = e.variable("key", e.block(block.index, self._keys, count))
                start = e.size(first + block.index * self._keys, 0)
                whole, rest = divmod(self._queries, self._tile_rows)
                tile = e.variable("tile", whole)
                if whole:
                    with e.nest([tile]):
                        self._attend(tile.index * self._tile_rows, self._tile_rows, start, key)
                if rest:
                    self._attend(ZERO + whole * self._tile_rows, rest, start, key)
            self._finish(ZERO, row)

    def _attend(self, first_row: Index, rows: int, start: Index, key: Var) -> None:
        e, node = self._e, self._node
        step = e.variable("step", ceil_div(key.extent, self._lanes))
        with e.nest([step]):
            # Past the end, the last key stands in, and its score is not used.
            places = (minimum(step.index * self._lanes + n, key.extent - 1) for n in range(self._lanes))
            dots = self._dots(first_row, rows, [start + e.size(place, 0) for place in places])
            with e.vector(self._lanes) as lane:
                for number, vector in enumerate(dots):
                    e.store(self._scores, number * self._pitch + step.index * self._lanes + lane, vector)
        row = e.variable("row", rows)
        here = Rewriter({node.m: first_row + row.index, node.key: start + key.index})
        self._weigh(row, first_row + row.index, key, here(node.score), here(node.weight), self._lanes)
        # As many sums as leave registers for their operands.
        vectors = max(e.machine.instructions_for(node.dtype)[0].tiles[0][1] * 5 // rows, 1)
        columns = range(0, self._width, self._lanes)
        passes = -(-len(columns) // vectors)
        for number in range(passes):
            self._add_values(
                first_row,
                rows,
                start,
                key,
                columns[number * len(columns) // passes : (number + 1) * len(columns) // passes],
            )

    def _dots(self, first_row: Index, rows: int, keys: Sequence[Index]) -> list[Value]:
        """For each row, a vector with an equal run of lanes for each key, which sum to its dot product."""
        e, node = self._e, self._node
        if len(keys) > 1:
            halves = (
                self._dots(first_row, rows, half) for half in (keys[: len(keys) // 2], keys[len(keys) // 2 :])
            )
            return [
                e.combine("add", *(e.shuffle(left, right, range(n, 2 * self._lanes, 2)) for n in (0, 1)))
                for left, right in zip(*halves, strict=True)
            ]
        self._prefetch(node.values, node.n, keys[0], range(self._width))
        sums: list[Expr | None] = [None] * rows
        with e.vector(self._lanes) as lane:
            for depth in range(0, self._depth, self._lanes):
                stored = substitute(node.keys, {node.key: keys[0], node.depth: depth + lane})
                for row, so_far in enumerate(sums):
                    query = load(self._query_copy, [(first_row + row) * self._depth + depth + lane])
                    sums[row] = (
                        query * stored if so_far is None else self._plus_product(so_far, query, stored)
                    )
            return [e.broadcast(e.value(total), self._lanes) for total in sums if total is not None]

    def _add_values(self, first_row: Index, rows: int, start: Index, key: Var, columns: range) -> None:
        e, node = self._e, self._node
        cells = [(row, column) for column in columns for row in range(rows)]

        def add(sums: list[Value]) -> list[Value]:
            if columns[0] == 0:
                self._prefetch(node.keys, node.depth, start + self._keys + key.index, range(self._depth))
            with e.vector(self._lanes) as lane:
                return [
                    e.value(
                        self._plus_product(
                            e.wrap(total),
                            load(self._scores, [row * self._pitch + key.index]),
                            substitute(node.values, {node.key: start + key.index, node.n: column + lane}),
                        )
                    )
                    for (row, column), total in zip(cells, sums, strict=True)
                ]

        places = [(first_row + row) * self._width + column for row, column in cells]
        with e.vector(self._lanes) as lane:
            before = [e.load(self._sums, place + lane) for place in places]
        after = e.fold(key, before, add)
        with e.vector(self._lanes) as lane:
            for place, total in zip(places, after, strict=True):
                e.store(self._sums, place + lane, total)

    def _plus_product(self, total: Expr, a: Expr, b: Expr) -> Expr:
        is_fused = self._e.machine.instructions_for(self._node.dtype)[0].is_fused
        return apply("fma", a, b, total) if is_fused else total + a * b

    def _prefetch(self, operand: Expr, along: Var, key: Index, elements: range) -> None:
        """Reading keys asks for their values, and reading values for the next block's keys."""
        stored = _stored(operand, along)
        assert stored is not None
        # Past the last key, looking up where one lies would read outside a tensor.
        if any(self._node.key in atom.value.variables for atom in stored.address.lookups):
            return
        for element in elements[:: CACHE_LINE_BYTES // dtypes.SIZES[stored.buffer.dtype]]:
            self._e.prefetch(
                stored.buffer, Rewriter({self._node.key: key, along: ZERO + element}).index(stored.address)
            )
