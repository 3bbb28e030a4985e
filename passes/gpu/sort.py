"""Sorts each line with one workgroup, by a bitonic network in global memory.

Every comparison puts the smaller word first, so places beyond the end are left out, as if they were largest.
"""

from collections.abc import Callable

from ..codegen.writer import Value
from ..loops.domain import extents_of, volume
from ..loops.expr import Expr, Rewriter, apply, cast, const, index_value
from ..loops.index import Index, ceil_div, unflatten
from ..loops.nodes import Sort, Store
from .emitter import GpuEmitter, power_of_two

_FEWEST_THREADS = 64
_MOST_LEVELS = 31


def generate_sort(g: GpuEmitter, node: Sort) -> None:
    others, length = [loop for loop in node.variables if loop != node.axis], node.axis.extent
    threads = min(max(power_of_two(length // 2), _FEWEST_THREADS), g.device.most_threads)
    g.require_narrow(2 * length)
    with g.workgroups(volume(others), threads) as workgroup:
        line = dict(zip(others, unflatten(workgroup, extents_of(others)), strict=True))
        size = cast(index_value(length), "i32")

        def at(place: Expr) -> Store:
            variable = g.variable("place", length)
            g.known[variable] = g.value(place)
            return node.store.rewritten(Rewriter(line | {node.axis: variable.index}))

        def share(count: Index, work: Callable[[Expr], None]) -> None:
            g.each(
                ceil_div(count, threads),
                lambda turn: work(cast(index_value(turn * threads + g.thread), "i32")),
            )
            g.barrier(orders_global_memory=True)

        def fill(place: Expr) -> None:
            with g.where(place < size):
                g.store_all([at(place)])

        def exchange(pair: Expr, half: Expr, flips: Expr) -> None:
            second = pair + (pair & -half) + half
            with g.where(second < size):
                low, high = at(second ^ flips), at(second)
                words = [g.load(store.buffer, store.address) for store in (low, high)]
                with g.where(g.wrap(words[1]) < g.wrap(words[0])):
                    g.store(low.buffer, low.address, words[1])
                    g.store(high.buffer, high.address, words[0])

        def repeat(count: Expr, body: Callable[[Expr], None]) -> None:
            def step(counter: Value, _: list[Value]) -> list[Value]:
                body(g.wrap(counter))
                return []

            g.for_range(g.constant(0, "i32"), g.value(count), [], step)

        def merge(level: Expr, step: Expr) -> None:
            half = apply("shl", const(1, "i32"), level - step)
            # The first step of a merge pairs each place with its mirror image.
            flips = half + cast(step.equals(0), "i32") * (half - 1)
            share(ceil_div(length, 2), lambda pair: exchange(pair, half, flips))

        share(length, fill)
        levels = sum((cast(size > 2**n, "i32") for n in range(_MOST_LEVELS)), const(0, "i32"))
        repeat(levels, lambda level: repeat(level + 1, lambda step: merge(level, step)))
