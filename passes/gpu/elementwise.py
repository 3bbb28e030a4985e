"""Kernels with one thread for each point, or each short vector of points."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..codegen.backend import Site
from ..loops.expr import Rewriter, nonneg
from ..loops.index import Index, ceil_div
from ..loops.nodes import Check, Map, Nest
from ..schedule.layout import main_addresses
from .emitter import GpuEmitter, power_of_two
from .walk import Walk, walk_of

_THREADS = 256


@contextmanager
def thread_for_each(g: GpuEmitter, count: Index) -> Iterator[Index]:
    # Small workgroups spread a small kernel over more processors.
    threads = 128 if g.is_group else min(max(power_of_two(count // g.device.processors), 64), _THREADS)
    g.require_narrow(count)
    with g.workgroups(ceil_div(count, threads), threads) as workgroup:
        number = workgroup * threads + g.thread
        with g.where(nonneg(count - 1 - number)):
            yield g.let("item", number, count)


def _walk(node: Nest) -> Walk:
    targets = [store.target for store in node.all_stores]
    addresses = [*(target.address for target in targets), *main_addresses(node.loads)]
    walk = walk_of(node.variables, [*node.exprs, *targets], addresses)
    return walk.vectorised().crossed()


def generate_map(g: GpuEmitter, node: Map) -> None:
    walk = _walk(node)
    with thread_for_each(g, walk.steps) as step:
        here = Rewriter(walk.at(step, g.lane(walk.width)))
        g.store_all([walk.arranged.store(store).rewritten(here) for store in node.stores])


def generate_check(g: GpuEmitter, node: Check, site: Site) -> None:
    assert site.status is not None
    walk = walk_of(node.variables, node.exprs, main_addresses(node.loads))
    with thread_for_each(g, walk.steps) as step, g.where(~Rewriter(walk.at(step))(walk.arranged(node.holds))):
        # An earlier failure is the cause, so it is the one to report.
        g.set_if_zero(site.status, g.constant(site.code, "i32"))
