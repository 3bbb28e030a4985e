"""Chooses how many points of an elementwise nest a thread takes, and how many threads a workgroup has."""

from collections.abc import Iterator
from dataclasses import replace

from ..codegen.planner import unless_among
from ..loops.index import Index
from ..loops.nodes import Map
from ..schedule.layout import main_addresses
from .device import Device
from .emitter import power_of_two
from .planner import MemberPlanner, unless_it_fits
from .plans import GpuMapPlan
from .walk import Walk, walk_of

# In the order that suits a group, whose members are small.
_THREADS = (128, 256, 64)


def threads_for(count: Index, device: Device) -> int:
    """Small workgroups spread a small kernel over more processors."""
    return min(max(power_of_two(count // device.processors), min(_THREADS)), max(_THREADS))


class MapPlanner(MemberPlanner[GpuMapPlan]):
    plan_type = GpuMapPlan

    def __init__(self, node: Map, device: Device) -> None:
        self.node, self._device = node, device
        targets = [store.target for store in node.all_stores]
        addresses = [*(target.address for target in targets), *main_addresses(node.loads)]
        self._widest = walk_of(node.variables, [*node.exprs, *targets], addresses).vectorised()

    def walk(self, plan: GpuMapPlan) -> Walk:
        walk = replace(self._widest, width=plan.width)
        return walk.crossed() if plan.crossed else walk

    def _best(self, width: int) -> GpuMapPlan:
        walk = replace(self._widest, width=width)
        threads = threads_for(walk.steps, self._device)
        return GpuMapPlan(threads=threads, width=width, crossed=walk.crossed() is not walk)

    def proposals(self) -> Iterator[GpuMapPlan]:
        best = self._best(self._widest.width)
        yield best
        yield from (replace(best, threads=threads) for threads in _THREADS)
        yield self._best(width=1)
        yield replace(best, crossed=False)

    def in_group(self, members: int) -> list[tuple[float, GpuMapPlan]]:
        best = self._best(self._widest.width)
        return list(enumerate(replace(best, threads=threads) for threads in _THREADS))

    def threads(self, plan: GpuMapPlan) -> int:
        return plan.threads

    def objections(self, plan: GpuMapPlan) -> Iterator[str]:
        yield from unless_among(plan, "width", sorted({1, self._widest.width}))
        yield from unless_it_fits(self._device, plan.threads)
