"""Runs a product's stores from the sums of wgmma. Each warp works alone, on its 16 rows of each block."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

from ...codegen.arithmetic import operation
from ...codegen.writer import Value
from ...loops import dtypes
from ...loops.domain import extents_of, indices_of
from ...loops.expr import Expr, Rewriter, in_range, substitute, walk
from ...loops.index import ZERO, Index, Var, flatten
from ...loops.nodes import Product, Store
from ...step import Decline
from ..cuda import CudaEmitter
from ..lanes import WIDTH, is_multiple
from ..tiles import Operand
from .boxes import UNIT, ends_in_zeros, view_of
from .mbarriers import fence_async_proxy
from .sides import Side
from .tiles import PlacedTile, SwizzledTile
from .tma import TensorMap, TileSource, await_stores
from .warps import one_lane, sync_warp

BYTES_PER_WARP = 4096
_ROWS = 16
# In registers, the code for a store is written out for each pair of sums.
_MOST_OPERATIONS = 48


def _flat(side: Side) -> Index:
    return flatten(indices_of(side.digits), extents_of(side.digits))


def target_of(node: Product, rows: Side, columns: Side) -> TileSource | None:
    """Where TMA can put the results, if they are halves that need no more than a bias from memory."""
    store, *others = node.stores
    if others or not dtypes.is_half(store.buffer.dtype) or not rows.is_line:
        return None
    if any({node.m, node.n} <= load.variables or load.children for load in store.value.loads):
        return None
    m, n = rows.digits[-1], columns.digits[-1]
    tile = SwizzledTile(_ROWS, math.gcd(columns.length, 64), store.buffer.dtype, along_k=True)
    target = substitute(store.target, {node.m: _flat(rows), node.n: _flat(columns)})
    view = view_of(target, tile.dtype, {n: tile.depth, m: _ROWS})
    if isinstance(view, Decline) or sum(1 for _ in walk([store.value])) > _MOST_OPERATIONS:
        return None
    across, down, *_ = view.axes
    is_clipped = ends_in_zeros(across, n, columns.length) and ends_in_zeros(down, m, rows.length)
    return TileSource(view, tile) if is_clipped and is_multiple(n.extent, UNIT) else None


class Epilogue:
    """For one warp, with `BYTES_PER_WARP` of its own at `memory`. `target` is the map for `target_of`."""

    def __init__(
        self,
        g: CudaEmitter,
        node: Product,
        rows: Side,
        columns: Side,
        memory: Index,
        target: TensorMap | None,
    ) -> None:
        self._g, self._node, self._rows, self._columns = g, node, rows, columns
        self._memory, self._target, self._lane = memory, target, g.thread % 32
        if target:
            target.acquire()

    def run(self, sums: Sequence[Value], corner: Mapping[Var, Index], first_row: Index) -> None:
        """`corner` has the batch and the tile's first digits. The warp's rows start `first_row` into it."""
        if self._target:
            self._by_tma(self._target, sums, corner, first_row)
        else:
            self._by_threads(sums, corner, first_row)

    def finish(self) -> None:
        """The workgroup's memory must outlast the copies from it."""
        if self._target:
            await_stores(self._g, 0)

    def _at(self, corner: Mapping[Var, Index], m: Index, n: Index, total: Value) -> list[Store]:
        node = self._node
        here = Rewriter(
            {node.batch: corner[node.batch], node.m: m, node.n: n}, {node.result: self._g.wrap(total)}
        )
        return [store.rewritten(here) for store in node.stores]

    def _by_tma(
        self, target: TensorMap, sums: Sequence[Value], corner: Mapping[Var, Index], first_row: Index
    ) -> None:
        g, lane, tile = self._g, self._lane, target.source.tile
        m, n, each = self._rows.digits[-1], self._columns.digits[-1], tile.depth // 2
        own = g.index(lane % _ROWS * tile.span + lane // _ROWS * 16)
        own = operation(g, "xor", own, g.index(lane % 8 * tile.span // 128 * 16))
        for number, first in enumerate(range(0, len(sums), each)):
            block, column = divmod(2 * first, self._columns.length)
            row = first_row + block * 64
            words = self._packed(sums[first : first + each], corner, row, column)
            # Two buffers take turns.
            memory = self._memory + number % 2 * (BYTES_PER_WARP // 2)
            await_stores(g, min(number, 1))
            sync_warp(g)
            for step in range(0, len(words), 4):
                place = operation(g, "add", g.index(memory), operation(g, "xor", own, g.index(step * 8)))
                text = "stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {$1, $2, $3, $4}"
                g.ptx(text, [place, *words[step : step + 4]])
            fence_async_proxy(g)
            sync_warp(g)
            with one_lane(g):
                target.store(PlacedTile(tile, memory), {**corner, m: corner[m] + row, n: corner[n] + column})

    def _packed(
        self, sums: Sequence[Value], corner: Mapping[Var, Index], row: Index, column: int
    ) -> list[Value]:
        g, lane, dtype, words = self._g, self._lane, self._node.stores[0].buffer.dtype, []
        rows = [self._rows.position(g, corner, row + lane // 4 + half)[0] for half in (0, 8)]
        for first in range(0, len(sums), 4):
            n = self._columns.position(g, corner, lane % 4 * 2 + (column + 2 * first), 2)[0]
            for m, start in zip(rows, (first, first + 2), strict=True):
                value = self._at(corner, m, n, g.from_elements(sums[start : start + 2]))[0].value
                value = value.args[0] if value.op == "round_to" and value.detail == dtype else value
                words.append(g.pack_halves(g.elements(g.broadcast(g.value(value), 2)), dtype))
        return words

    def _by_threads(self, sums: Sequence[Value], corner: Mapping[Var, Index], first_row: Index) -> None:
        """Pieces pass through shared memory, so the stores are written once, and fill their sectors."""
        g, node, lane = self._g, self._node, self._lane
        columns = 32 if self._columns.length % 32 == 0 else 16
        along_n = Operand(node.stores[0].target, node.m, node.n).along_k
        side = self._columns if along_n else self._rows
        is_whole = is_multiple(side.digits[-1].extent, WIDTH) and side.box[-1] % WIDTH == 0
        width, length = WIDTH if is_whole else 1, columns if along_n else _ROWS
        # The padding moves the next line to other banks.
        pitch = length + (8 if along_n else 4)

        def address(line: Index, element: Index) -> Index:
            return self._memory + (line * pitch + element) * 4

        def put(piece: Sequence[Value]) -> None:
            for first in range(0, len(piece), 2):
                row, column = lane // 4 + first // 2 % 2 * 8, lane % 4 * 2 + first // 4 * 8
                if along_n:
                    _store_shared(g, address(row, column), piece[first : first + 2])
                    continue
                for step in (0, 1):
                    _store_shared(g, address(column + step, row), [piece[first + step]])

        def finish(piece: Index, count: int, turn: Index) -> None:
            """Reads all that `count` runs need before it stores any, so that those loads overlap."""
            block, first_column = _divided(piece * columns, self._columns.length)
            ready: list[tuple[Expr, list[Store]]] = []
            for step in range(count):
                line, element = _divided(((turn * count + step) * 32 + lane) * width, length)
                row, column = (line, element) if along_n else (element, line)
                m, has_m = self._rows.position(
                    g, corner, first_row + block * 64 + row, 1 if along_n else width
                )
                n, has_n = self._columns.position(g, corner, first_column + column, width if along_n else 1)
                stores = self._at(corner, m, n, _load_shared(g, address(line, element), width))
                for store in stores:
                    g.value(store.value)
                ready.append((has_m & has_n, stores))
            for inside, stores in ready:
                with g.where(inside):
                    g.store_all(stores)

        each, runs = columns // 2, _ROWS * columns // 32 // width
        together = min(runs, 4 if sum(1 for _ in walk(node.exprs)) < 4 * _MOST_OPERATIONS else 1)

        def pass_on(piece: Index) -> None:
            sync_warp(g)
            for first in range(0, len(sums), each):
                with g.where(in_range(piece - first // each, 1)):
                    put(sums[first : first + each])
            sync_warp(g)
            g.each(runs // together, partial(finish, piece, together))

        g.each(len(sums) // each, pass_on)


def _divided(value: Index, divisor: int) -> tuple[Index, Index]:
    return value // divisor, value % divisor


def _shared_operand(g: CudaEmitter, address: Index) -> tuple[Value, int]:
    constant = address.groups.get((), ZERO).example
    return g.index(address - constant), constant


def _registers(first: int, count: int) -> tuple[str, str]:
    listed = ", ".join(f"${first + n}" for n in range(count))
    return (f".v{count}", f"{{{listed}}}") if count > 1 else ("", listed)


def _store_shared(g: CudaEmitter, address: Index, values: Sequence[Value]) -> None:
    (base, offset), (vector, listed) = _shared_operand(g, address), _registers(1, len(values))
    g.ptx(f"st.shared{vector}.f32 [$0+{offset}], {listed}", [base, *values])


def _load_shared(g: CudaEmitter, address: Index, width: int) -> Value:
    (base, offset), (vector, listed) = _shared_operand(g, address), _registers(0, width)
    return g.from_elements(
        g.ptx(f"ld.shared{vector}.f32 {listed}, [${width}+{offset}]", [base], ["f32"] * width)
    )
