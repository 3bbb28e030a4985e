"""What the CPU's attention kernels share: as keys pass by, a running maximum rescales the sums so far."""

from ..codegen.writer import Value
from ..loops.buffer import Buffer
from ..loops.expr import Expr, Rewriter, apply, const, load, nonneg, select, substitute
from ..loops.functions import combine, softmax_scale, softmax_shift
from ..loops.index import Index, Var
from ..loops.nodes import Attention, Store, identity
from .attention_plan import rounded
from .elementwise import emit_map
from .emitter import CpuEmitter


class RunningSoftmax:
    """Holds `queries` rows of `width` sums, and `tile_rows` rows of scores for a block of `keys`."""

    def __init__(
        self,
        e: CpuEmitter,
        node: Attention,
        queries: int,
        tile_rows: int,
        keys: int,
        width: int,
        is_online: bool,
    ) -> None:
        self._e, self._node, self._tile_rows, self._keys, self._width = e, node, tile_rows, keys, width
        self._is_online = is_online
        self._pitch = rounded(keys, 2 * e.machine.lanes)
        self._scores = e.scratch(tile_rows * self._pitch, node.dtype)
        self._sums = e.scratch(queries * width, node.dtype)
        self._largest, self._totals = (e.scratch(queries, node.dtype) for _ in range(2))

    def _start(self) -> None:
        if self._is_online:
            dtype = self._node.dtype
            self._fill(self._sums, const(0, dtype))
            self._fill(self._totals, const(0, dtype))
            self._fill(self._largest, identity("max", dtype))

    def _finish(self, first: Index, row: Var, normalises: bool = True) -> None:
        e, node = self._e, self._node
        column = e.variable("column", node.n.extent)
        result = load(self._sums, [row.index * self._width + column.index])
        if normalises:
            result *= self._finish_rows(first, row)
        here = Rewriter({node.m: first + row.index, node.n: column.index}, {node.result: result})
        if node.result_stores:
            emit_map(e, [row, column], [store.rewritten(here) for store in node.result_stores])

    def _finish_rows(self, first: Index, row: Var) -> Expr:
        """Runs the stores of rows, and gives the factor that normalises each."""
        e, node = self._e, self._node
        largest, total = (load(each, [row.index]) for each in (self._largest, self._totals))
        if node.row_stores:
            here = Rewriter({node.m: first + row.index}, {node.largest: largest, node.total: total})
            emit_map(e, [row], [store.rewritten(here) for store in node.row_stores])
        scale = select(nonneg(node.key.extent - 1), softmax_scale(total, node.safe), 0)
        emit_map(e, [row], [Store(self._totals, (row.index,), scale)])
        return total

    def _fill(self, buffer: Buffer, value: Expr) -> None:
        element = self._e.variable("element", buffer.numel)
        emit_map(self._e, [element], [Store(buffer, (element.index,), value)])

    def _put(self, row: Var, position: Index, value: Value) -> None:
        """Rows are padded to whole vectors, which are quicker to store than masked ones."""
        e, lanes = self._e, self._e.lanes
        assert lanes is not None
        with e.vector(lanes.width) as lane:
            e.store(self._scores, row.index * self._pitch + position - lanes.lane.index + lane, value)

    def _put_weights(self, row: Var, position: Index, value: Value) -> None:
        self._put(row, position, value)

    def _weigh(self, row: Var, query: Index, key: Var, score: Expr, weight: Expr, width: int) -> None:
        """Turns a tile's rows of dot products into weights that are not yet normalised."""
        e, node = self._e, self._node
        lowest, zero = identity("max", node.dtype), const(0, node.dtype)

        def score_at(position: Index, largest: list[Value]) -> list[Value]:
            dot = load(self._scores, [row.index * self._pitch + position])
            value = e.value(Rewriter({key: position}, {node.dot: dot})(score))
            self._put(row, position, value)
            return [e.combine("max_of_numbers", largest[0], value)]

        def power_at(position: Index, total: list[Value]) -> list[Value]:
            power = apply("exp_nonpositive", load(self._scores, [row.index * self._pitch + position]) - shift)
            self._put_weights(row, position, e.value(power * substitute(weight, {key: position})))
            return [e.combine("add", total[0], e.value(power))]

        # Two loops, so that one row's maximum is found while the next row is being read.
        maxima = e.scratch(self._tile_rows, node.dtype)
        with e.nest([row]):
            (largest,) = e.vector_fold(key.extent, width, [e.broadcast(e.value(lowest), width)], score_at)
            e.store(maxima, row.index, e.across_lanes("max_of_numbers", largest))
        with e.nest([row]):
            peak = e.wrap(e.load(maxima, row.index))
            if self._is_online:
                before = e.wrap(e.load(self._largest, query))
                peak = combine("max_of_numbers", before, peak)
            if self._is_online or node.row_stores:
                e.store(self._largest, query, e.value(peak))
            shift = e.wrap(e.value(softmax_shift(peak, True)))
            (totals,) = e.vector_fold(key.extent, width, [e.broadcast(e.value(zero), width)], power_at)
            total = e.wrap(e.across_lanes("add", totals))
            if self._is_online:
                decay = e.wrap(e.value(apply("exp_nonpositive", before - shift)))
                total = total + e.wrap(e.load(self._totals, query)) * decay
                column = e.variable("column", self._width)
                sums = load(self._sums, [query * self._width + column.index])
                emit_map(e, [column], [Store(self._sums, sums.indices, sums * decay)])
            e.store(self._totals, query, e.value(total))
