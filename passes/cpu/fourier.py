"""Fourier transforms, with a line in each lane. All of their steps stay in scratch memory."""

from functools import partial

from ..loops import dtypes
from ..loops.buffer import Buffer
from ..loops.domain import extents_of, indices_of, step_size, volume
from ..loops.expr import Expr, Rewriter, load, substitute
from ..loops.fourier import Complex, Fourier, Line, Step, transform
from ..loops.index import ONE, Index, Var, ceil_div, flatten
from ..loops.nodes import Store
from .elementwise import emit_map
from .emitter import CpuEmitter
from .machine import CACHE_LINE_BYTES

_MOST_PREFETCHES = 16


def emit_fourier(e: CpuEmitter, node: Fourier) -> None:
    dtype = node.store.value.dtype
    width, turns = e.machine.lanes_of(dtype), node.turns_held
    while width > 1 and 2 * turns * width * dtypes.SIZES[dtype] > e.machine.scratch_bytes * 7 // 8:
        width //= 2
    across = _loop_of_lanes(node, width)
    block, lane = e.variable("block", ceil_div(across.extent, width)), e.variable("lane", width)
    halves = [e.scratch(turns * width, dtype) for _ in range(2)]

    own = block.index * width + lane.index
    wanted = [(substitute(found, {across: own + width}), node.along) for found in node.loads[:1]]
    wanted.append((substitute(node.store.target, {across: own}), node.axis))

    def read(half: Buffer, turn: Index) -> Expr:
        return load(half, [turn * width + lane.index])

    def keep(step: Step) -> Line:
        halves.reverse()
        half = halves[0]
        stores = [
            Store(half, ((2 * place + n) * width + lane.index,), part)
            for place, number in step.results
            for n, part in enumerate(number)
        ]
        with e.nest(step.loops):
            if wanted:
                access, turns = wanted.pop()
                _prefetch(e, access, lane, turns, width, step)
            with e.vector(width) as lanes:
                e.store_all([store.rewritten(Rewriter({lane: lanes})) for store in stores])
        return lambda place: Complex(read(half, 2 * place), read(half, 2 * place + 1))

    units = [*(loop for loop in node.variables if loop != across), block]
    with e.shared_nest(units, volume(units) * node.length * (16 + 4 * node.length.bit_length())):
        line = e.variable("line", e.block(block.index, width, across.extent))
        store = node.store.rewritten(Rewriter({across: block.index * width + line.index}))
        emit_map(
            e, [node.along, line], [Store(halves[0], (node.along.index * width + line.index,), store.value)]
        )
        turn = transform(node, partial(read, halves[0]), keep)
        result = load(halves[0], [turn * width + line.index])
        _copy_out(e, Store(store.buffer, store.indices, result), line, node.axis)


def _copy_out(e: CpuEmitter, store: Store, line: Var, axis: Var) -> None:
    if store.address.stride(line) != 2 or axis.extent % 2 != 0 or store.address.stride(axis) is not None:
        emit_map(e, [line, axis], [store])
        return
    # The lines' numbers lie side by side, so both of their parts make whole vectors.
    place = e.variable("place", axis.extent // 2)

    def pairs(position: Index) -> None:
        e.store_all([store.rewritten(Rewriter({line: position // 2, axis: 2 * place.index + position % 2}))])

    with e.nest([place]):
        e.vectors(2 * line.extent, e.machine.lanes_of(store.value.dtype), pairs)


def _prefetch(e: CpuEmitter, access: Expr, line: Var, turns: Var, count: int, step: Step) -> None:
    """Each turn of `step` asks for its part of `count` lines. The processor follows only a few."""
    if access.op != "load" or access.address.lookups:
        return
    each = CACHE_LINE_BYTES // dtypes.SIZES[access.buffer.dtype]
    if access.address.stride(turns) == 1:
        across, down = (turns, each, -(-turns.extent.example // each)), (line, 1, count)
    elif access.address.stride(line) == 2:
        across, down = (line, each // 2, -(-2 * count // each)), (turns, 2, turns.extent.example // 2)
    else:
        return
    share = -(-across[2] * down[2] // volume(step.loops).example)
    for n in range(min(share, _MOST_PREFETCHES)):
        number = flatten(indices_of(step.loops), extents_of(step.loops)) * share + n
        at = {across[0]: number % across[2] * across[1], down[0]: number // across[2] * down[1]}
        e.prefetch(access.buffer, Rewriter(at).index(access.address))


def _loop_of_lanes(node: Fourier, width: int) -> Var:
    """One that fills the lanes well and, of those, has the nearest neighbours in the source."""
    addresses = [found.address for found in node.loads]

    def rank(loop: Var) -> tuple[float, int]:
        length = max(loop.extent.example, 1 if loop.extent.static else width)
        filled = length / (-(-length // width) * width)
        return -min(filled, 0.75), max((step_size(address, loop) for address in addresses), default=0)

    return min(node.variables, key=rank, default=Var("line", ONE))
