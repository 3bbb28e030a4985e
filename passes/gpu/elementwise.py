"""Kernels with one thread for each point, or each short vector of points."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..codegen.backend import Site
from ..loops.expr import Rewriter, nonneg
from ..loops.index import Index, ceil_div
from ..loops.nodes import Check
from ..schedule.layout import main_addresses
from .elementwise_plan import MapPlanner, threads_for
from .emitter import GpuEmitter
from .plans import GpuMapPlan
from .walk import walk_of


@contextmanager
def thread_for_each(g: GpuEmitter, count: Index, threads: int | None = None) -> Iterator[Index]:
    threads = threads or threads_for(count, g.device)
    g.require_narrow(count)
    with g.workgroups(ceil_div(count, threads), threads) as workgroup:
        number = workgroup * threads + g.thread
        with g.where(nonneg(count - 1 - number)):
            yield g.let("item", number, count)


def generate_map(g: GpuEmitter, nest: MapPlanner, plan: GpuMapPlan) -> None:
    node, walk = nest.node, nest.walk(plan)
    with thread_for_each(g, walk.steps, plan.threads) as step:
        here = Rewriter(walk.at(step, g.lane(walk.width)))
        g.store_all([walk.arranged.store(store).rewritten(here) for store in node.stores])


def generate_check(g: GpuEmitter, node: Check, site: Site) -> None:
    assert site.status is not None
    walk = walk_of(node.variables, node.exprs, main_addresses(node.loads))
    with thread_for_each(g, walk.steps) as step, g.where(~Rewriter(walk.at(step))(walk.arranged(node.holds))):
        # An earlier failure is the cause, so it is the one to report.
        g.set_if_zero(site.status, g.constant(site.code, "i32"))
